"""Data sets in nnU-Net's layout, for the rows that run its commands."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from timing import BenchmarkOptions, CommandResult, Skipped, run_command

from nnattn_core.data.label_maps import read_label_map
from nnattn_core.data.layouts import DataSettings
from nnattn_core.data.metadata import inspect_dataset
from nnattn_core.files import write_json
from nnattn_core.geometry import Grid
from nnattn_core.io.images import read_scan, write_image

NAME = "Dataset001_Speed"
Labelled = tuple[np.ndarray, np.ndarray, Grid]


def read_small_cases(setting: BenchmarkOptions, count: int) -> tuple[list[Labelled], list[str]]:
    """The first cases of the user's data set as (C, i, j, k), (i, j, k) and grid, and its channels' names."""
    if not setting.segmentation_data:
        raise Skipped("give --segmentation-data, such as the Decathlon's Task04_Hippocampus")
    metadata = inspect_dataset(setting.segmentation_data, DataSettings())
    sources = [case.source for case in metadata.cases[:count]]
    cases = [(read_scan(case.images)[0], *read_label_map(case.label, metadata.dataset.rule)) for case in sources]
    return cases, metadata.dataset.channels


def write_task(directory: Path, cases: Iterable[Labelled], channels: list[str]) -> Path:
    count = highest = 0
    for count, (scan, labels, grid) in enumerate(cases, 1):
        for number, channel in enumerate(scan):
            write_image(directory / f"imagesTr/case{count:03d}_{number:04d}.nii.gz", channel, grid)
        write_image(directory / f"labelsTr/case{count:03d}.nii.gz", labels, grid)
        highest = max(highest, int(labels.max()))
    description = {"channel_names": dict(enumerate(channels)), "numTraining": count, "file_ending": ".nii.gz"}
    labels = {"background": 0} | {f"label {value}": value for value in range(1, highest + 1)}
    write_json(directory / "dataset.json", description | {"labels": labels})
    return directory


def get_nnunet_variables(work: Path) -> dict[str, Path]:
    return {f"nnUNet_{kind}": work / kind for kind in ("raw", "preprocessed", "results")}


def plan_and_preprocess(work: Path, threads: int) -> CommandResult:
    """One process for each core, and only the configuration that `nnattn train` prepares."""
    options = "-c", "3d_fullres", "-np", threads, "-npfp", threads, "--clean"
    return run_command("nnUNetv2_plan_and_preprocess", "-d", 1, *options, **get_nnunet_variables(work))


def build_ras_grid(shape: Iterable[int], spacing: Iterable[float]) -> Grid:
    """Along RAS, as NIfTI files usually are."""
    return Grid(tuple(shape), np.diag([*np.multiply([-1, -1, 1], list(spacing)), 1.0]))
