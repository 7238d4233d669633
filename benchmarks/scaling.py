"""Time and peak memory of the commands at ten times the cases, the voxels and the objects.

python benchmarks/scaling.py DIRECTORY DETECTOR_RUN UNET_RUN

The runs must take one channel. Scans are noise with cubes in it, at the detector's spacing. Each line gives the
smaller input, then the larger.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from nnattn_core.files import write_json
from nnattn_core.geometry import Grid
from nnattn_core.io.images import write_image

# Cases, shape and objects in each case.
SIZES = {
    "cases": ((100, (36, 50, 36), 2), (1000, (36, 50, 36), 2)),
    "voxels": ((1, (236, 236, 140), 8), (1, (512, 512, 300), 8)),
    "objects": ((1, (256, 256, 128), 2000), (1, (256, 256, 128), 20000)),
}


def write_dataset(directory: Path, cases: int, shape: tuple[int, ...], objects: int, spacing: list[float]) -> None:
    random, grid = np.random.default_rng(0), Grid(shape, np.diag([*spacing[::-1], 1]))
    cells = np.array(shape) // 6
    for case in range(cases):
        corners = 6 * np.column_stack(np.unravel_index(random.choice(cells.prod(), objects, replace=False), cells))
        mask = np.zeros(shape, np.uint8, order="F")
        for corner in corners:
            mask[tuple(map(slice, corner, corner + 4))] = 1
        write_image(directory / f"imagesTr/c{case}.nii.gz", random.integers(90, 110, shape, np.int16) + 60 * mask, grid)
        write_image(directory / f"labelsTr/c{case}.nii.gz", mask, grid)
        detections = [
            {"class_id": 1, "score": 0.5, "voxel_min": c.tolist(), "voxel_max": (c + 3).tolist()} for c in corners
        ]
        write_json(directory / f"boxes/c{case}.json", {"detections": detections})
    write_json(directory / "dataset.json", {"modality": {"0": "MRI"}, "labels": {"0": "background", "1": "cube"}})


def measure_command(*arguments: object) -> str:
    start = time.perf_counter()
    command = [sys.executable, "-m", "nnattn", *map(str, arguments)]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).pid, 0)
    assert status == 0, command
    return f"{time.perf_counter() - start:6.1f} s {usage.ru_maxrss / 2**20:4.1f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("directory", "detector", "unet"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    spacing = json.loads((args.detector / "plan.json").read_text())["spacing"]["value"]
    for name, pair in SIZES.items():
        directories = [args.directory / f"{name}_{n}" for n in range(2)]
        for directory, size in zip(directories, pair):
            write_dataset(directory, *size, spacing)
        commands = {
            "evaluate boxes": lambda f: ("evaluate", f / "boxes", f / "labelsTr"),
            "evaluate labels": lambda f: ("evaluate", f / "labelsTr", f / "labelsTr"),
        }
        if name == "cases":
            commands["check"] = lambda f: ("check", f)
        if name != "objects":
            commands["predict boxes"] = lambda f: (
                "predict",
                args.detector,
                f / "imagesTr",
                "--no-tta",
                "--out",
                f / "a",
            )
            commands["predict labels"] = lambda f: ("predict", args.unet, f / "imagesTr", "--no-tta", "--out", f / "b")
        for title, command in commands.items():
            print(
                f"{name:<8}{title:<16}",
                *(measure_command(*command(directory)) for directory in directories),
                flush=True,
            )


if __name__ == "__main__":
    main()
