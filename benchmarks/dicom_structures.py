"""Time the writing and the reading of SEG, RTSTRUCT and SR for a CT series of 512 x 512 x 300.

python -m benchmarks.dicom_structures [--findings 500]

One row has 30 classes: a body outline with two holes, and ellipsoids of 10 to 160 mm. The other has overlapping
detections of 5 to 30 mm. Times are CPU seconds, without imports. Memory is the peak of the process so far.
"""

import argparse
import resource
import tempfile
from pathlib import Path
from time import process_time

import numpy as np

from nnattn_core.io.dicom.index import open_series
from nnattn_core.io.dicom.results import DICOM_FILE_NAMES, DicomFinding, write_dicom_results
from nnattn_core.io.dicom.series import Series
from nnattn_core.io.dicom.structures import open_structures
from nnattn_core.masks import Mask
from tests.dicom_writer import write_series

SHAPE, SPACING = np.array([512, 512, 300]), np.array([0.8, 0.8, 1.5])


def create_ellipsoids(count: int, sizes_mm: tuple[float, float]) -> list[Mask]:
    random, masks = np.random.default_rng(0), []
    for shape in (random.uniform(*sizes_mm, (count, 3)) / SPACING).astype(int):
        x, y, z = np.ix_(*(np.linspace(-0.99, 0.99, length) ** 2 for length in shape))
        masks.append(Mask(random.integers(0, SHAPE - shape), np.asfortranarray(x + y < 1 - z)))
    return masks


def create_body() -> Mask:
    x, y = np.ix_(np.linspace(-1, 1, 440), np.linspace(-1, 1, 320))
    plane = (np.hypot(x, y) < 1) & (np.hypot(np.abs(x) - 0.45, y / 2) > 0.3)
    return Mask(np.array([36, 96, 0]), np.repeat(plane.T[None], SHAPE[2], 0).T)


def measure_row(directory: Path, series: Series, masks: list[Mask], merge_classes: bool) -> str:
    labels = [f"organ {index}" if merge_classes else "nodule" for index in range(len(masks))]
    findings = [
        DicomFinding(number, label, np.r_[mask.start, mask.stop], mask, 0.5, 1.0, 10.0)
        for number, (label, mask) in enumerate(zip(labels, masks), 1)
    ]
    times = [process_time()]
    write_dicom_results(directory, series, series.grid, findings, list(dict.fromkeys(labels)), "unet", merge_classes)
    times.append(process_time())
    for name in DICOM_FILE_NAMES[:2]:
        source = open_structures(directory / name).bind_series(series)
        counts = [np.count_nonzero(mask.values) for _, mask in source.iterate_masks(source.names, series.grid, print)]
        times.append(process_time())
        if counts != [np.count_nonzero(mask.values) for mask in masks]:
            raise RuntimeError(f"The masks in {name} differ from those that were written.")
    sizes = [f"{(directory / name).stat().st_size / 1e6:.0f} MB" for name in DICOM_FILE_NAMES[:2]]
    memory = f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB"
    cells = [f"{len(masks)} {'classes' if merge_classes else 'detections'}", *(f"{t:.1f} s" for t in np.diff(times))]
    return f"| {' | '.join([*cells, *sizes, memory])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--findings", type=int, default=500)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write_series(directory / "images", np.zeros(SHAPE, np.int16), np.diag([*SPACING, 1]))
        series = open_series(directory / "images")
        write_dicom_results(directory, series, series.grid, [], ["nodule"], "unet")  # loads highdicom's tables
        print("| Content | Write all three | Read SEG | Read RTSTRUCT | SEG | RTSTRUCT | Memory |\n" + "|---" * 7 + "|")
        print(measure_row(directory, series, create_ellipsoids(arguments.findings, (5, 30)), merge_classes=False))
        print(measure_row(directory, series, [create_body(), *create_ellipsoids(29, (10, 160))], merge_classes=True))


if __name__ == "__main__":
    main()
