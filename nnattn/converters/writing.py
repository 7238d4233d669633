"""Writing converted cases as an nnU-Net v2 data set or an nnDetection task."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from threading import Lock

import numpy as np

from nnattn.converters.downloads import Download
from nnattn_core.data.objects import get_instance_path
from nnattn_core.files import compute_digest, list_directory, read_text, write_atomically, write_json, write_text
from nnattn_core.geometry import Grid
from nnattn_core.io.images import write_image
from nnattn_core.io.tables import write_table
from nnattn_core.outputs import OutputDirectory
from nnattn_core.progress import map_cases, print_status

SUFFIXES = (".nii.gz", ".nii", ".json")


@dataclass(frozen=True)
class ConvertedCase:
    """A file is linked, and an array (i, j, k) is written on `grid`. `instances` gives each instance's class."""

    scan: Path | np.ndarray
    label: Path | np.ndarray
    grid: Grid
    instances: dict[int, int] | None = None


@dataclass(frozen=True)
class SourceCase:
    """One case. It is converted again if its `files` change."""

    case: str
    patient: str
    files: list[Path]
    read: Callable[[], ConvertedCase]


def write_dataset(
    download: Download, sources: list[SourceCase], classes: list[str], has_instances: bool, expected_case_count: int
) -> Path:
    """Class ids start at 0 with `has_instances`, else at 1. A complete download has `expected_case_count` cases.

    dataset.json exists only while every case is complete, so that a partial conversion cannot be trained on.
    """
    output_directory, problems = download.output_directory, download.problems
    data_directory, record_directory = (
        output_directory / "raw_splitted" if has_instances else output_directory,
        output_directory / ".converted",
    )
    record_directory.mkdir(exist_ok=True)
    if not sources and not problems.items:
        download.report_missing(download.path, "scan with a label")

    directory = OutputDirectory(output_directory)
    # Version 0.2.0 recorded its cases without checksums.
    directory.is_legacy |= bool(list_directory(record_directory)) and not directory.record.path.exists()
    directory.create()
    description_lock = Lock()  # every case's thread checks and removes dataset.json

    def remove_case(case: str) -> None:
        """Remove the case's earlier files. Raise if the user has edited or replaced one."""
        stems = f"imagesTr/{case}_0000", f"labelsTr/{case}"
        paths = [
            path for stem in stems for suffix in SUFFIXES if os.path.lexists(path := data_directory / (stem + suffix))
        ]
        names = [
            "dataset.json",
            *(path.relative_to(output_directory).as_posix() for path in paths if not path.is_symlink()),
        ]
        with description_lock:
            directory.require_replaceable(names)
            directory.remove_files(names)
        for path in (*filter(Path.is_symlink, paths), record_directory / case):
            path.unlink(missing_ok=True)

    def convert_case(source: SourceCase) -> None:
        case, record = source.case, record_directory / source.case
        source_digest = compute_digest(
            [(path.resolve(), (s := path.stat()).st_size, s.st_mtime_ns) for path in source.files]
        )
        record_lines = record.exists() and read_text(record).split("\n")
        if (
            record_lines
            and record_lines[0] == source_digest
            and all((output_directory / name).exists() for name in record_lines[1:])
        ):
            return
        with problems.collect_errors():
            remove_case(case)
            write_text(record, "begun")
            converted = source.read()
            with directory.guard_writes(is_dataset=True):
                written = [
                    _link_or_write(data_directory / "imagesTr", f"{case}_0000", converted.scan, converted.grid),
                    _link_or_write(data_directory / "labelsTr", case, converted.label, converted.grid),
                ]
                if converted.instances is not None:
                    written.append(get_instance_path(written[-1]))
                    write_json(written[-1], {"instances": converted.instances})
            write_text(
                record, "\n".join([source_digest, *(str(path.relative_to(output_directory)) for path in written)])
            )

    map_cases("Converting", convert_case, sources)
    problems.raise_any()
    for case in {path.name for path in list_directory(record_directory)} - {source.case for source in sources}:
        remove_case(case)
    if len(sources) != expected_case_count:
        print_status(f"Warning: {download.path} gives {len(sources)} cases instead of {expected_case_count}.")
    if has_instances:
        description = {"modalities": {0: "CT"}, "labels": dict(enumerate(classes)), "dim": 3}
    else:
        labels = {name: number for number, name in enumerate(["background", *classes])}
        description = {"channel_names": {0: "CT"}, "labels": labels, "file_ending": ".nii.gz"}
    with directory.guard_writes(is_dataset=True):
        write_table(
            output_directory / "patients.csv",
            ("case", "patient"),
            ((source.case, source.patient) for source in sources),
        )
        write_json(output_directory / "dataset.json", description | {"numTraining": len(sources)})
    return output_directory


def _link_or_write(directory: Path, name: str, content: Path | np.ndarray, grid: Grid) -> Path:
    path = directory / f"{name}.nii.gz"
    if isinstance(content, np.ndarray):
        write_image(path, content, grid)
        return path
    path = path if content.suffix == ".gz" else path.with_suffix("")
    directory.mkdir(parents=True, exist_ok=True)
    try:
        path.symlink_to(content.resolve())
    except OSError:  # Windows, and some network drives
        with write_atomically(path) as partial:
            shutil.copyfile(content, partial)
    return path
