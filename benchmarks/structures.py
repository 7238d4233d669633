"""CPU time of checking data sets with one mask file for each structure.

python benchmarks/structures.py DIRECTORY

Each case has 117 ellipsoids, one in each file. The cases of a data set share their mask files through hard links.
"""

import argparse
import resource
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import nibabel
import numpy as np

from nnattn_core.data.layouts import DataSettings
from nnattn_core.data.metadata import inspect_dataset
from nnattn_core.geometry import Grid
from nnattn_core.io.images import read_mask, write_image

CELLS = (5, 5, 5)
STRUCTURE_COUNT = 117
SIZES = ((1, (512, 512, 300)), (10, (20, 20, 20)), (100, (20, 20, 20)))  # cases and shape


def write_dataset(root: Path, case_count: int, shape: tuple[int, ...]) -> None:
    grid, cell_shape = Grid(shape, np.eye(4)), np.array(shape) // CELLS
    offsets = (np.moveaxis(np.indices(cell_shape), 0, -1) + 0.5) / cell_shape - 0.5
    ellipsoid = np.linalg.norm(offsets, axis=-1) < 0.45
    for index in range(STRUCTURE_COUNT):
        start, mask = np.unravel_index(index, CELLS) * cell_shape, np.zeros(shape, np.uint8, order="F")
        mask[tuple(map(slice, start, start + cell_shape))] = ellipsoid
        write_image(root / f"s0/segmentations/structure_{index}.nii.gz", mask, grid)
    for index in range(case_count):
        scan = np.random.default_rng(index).integers(-10, 10, shape[::-1], np.int16).T
        write_image(root / f"s{index}/ct.nii.gz", scan, grid)
        if index:
            source, target = (root / f"s{n}/segmentations" for n in (0, index))
            shutil.copytree(source, target, copy_function=lambda old, new: Path(new).hardlink_to(old))


def measure_call(function: Callable[[], object]) -> str:
    start = time.process_time()
    function()
    return f"{time.process_time() - start:.2f} s"


def measure_dataset(root: Path, cache: Path) -> None:
    def read_with_nibabel() -> None:
        for path in root.glob("*/segmentations/*"):
            np.asarray(nibabel.load(path).dataobj)

    print("  nibabel, reading the masks:", measure_call(read_with_nibabel))
    for title in ("first check", "cached check"):
        print(f"  {title}:", measure_call(lambda: inspect_dataset(root, DataSettings(), cache)), flush=True)
    label_map = inspect_dataset(root, DataSettings(), cache).cases[0].source.mask
    print("  one label map:", measure_call(lambda: read_mask(label_map)))
    print(f"  masks in memory: {sum(len(mask.bits.data) for mask in label_map.masks.values()) / 2**20:.2f} MB a case")
    print(f"  peak memory so far: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path, help="a directory to create")
    directory = parser.parse_args().directory
    directory.mkdir(parents=True)
    for case_count, shape in SIZES:
        write_dataset(root := directory / f"cases_{case_count}", case_count, shape)
        print(f"{case_count} case(s) of {shape}")
        measure_dataset(root, directory / "cache")


if __name__ == "__main__":
    main()
