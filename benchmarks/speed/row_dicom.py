"""Indexing 100,000 DICOM files, and reading a series of 300 slices against SimpleITK's series reader."""

import io
import re
from pathlib import Path

import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom import uid
from pydicom.data import get_testdata_file
from timing import BenchmarkOptions, make_timer, print_comparison, run_command, run_interleaved

from nnattn_core.io.images import read_scan

FILE_COUNT, SLICE_COUNT, SERIES_LENGTH = 100_000, 300, 250
LIMIT_SECONDS = 120
INDEX_PROGRAM = (
    "import sys, pathlib; from nnattn_core.io.dicom.index import index_tree; "
    "print('slices', sum(len(series.frames) for series in index_tree(pathlib.Path(sys.argv[1])).series))"
)


def build_template(pixels: np.ndarray, syntax: uid.UID = uid.ExplicitVRLittleEndian) -> bytes:
    """A scanner's full header of 258 elements, from pydicom's sample, with placeholders for what varies."""
    dataset = pydicom.dcmread(str(get_testdata_file("CT_small.dcm", download=False)))
    dataset.set_pixel_data(pixels, "MONOCHROME2", 16)
    if syntax.is_compressed:
        dataset.compress(syntax)
    dataset.StudyInstanceUID, dataset.SeriesInstanceUID = "2.25.18888888", "2.25.28888888"
    dataset.SOPInstanceUID = dataset.file_meta.MediaStorageSOPInstanceUID = "2.25.38888888.16666666"
    dataset.ImagePositionPatient, dataset.InstanceNumber = [0, 0, "16666666"], "16666666"
    dataset.save_as(buffer := io.BytesIO())
    return buffer.getvalue()


def write_series(directory: Path, template: bytes, number: int, slice_count: int) -> None:
    directory.mkdir(parents=True)
    template = template.replace(b"8888888", b"%07d" % number, 4)
    for index in range(slice_count):
        (directory / f"IM{index}").write_bytes(template.replace(b"16666666", b"1%07d" % index, 4))


def measure_index(work: Path, file_count: int) -> None:
    """The pixels are few, since only the headers are read. The files are in the page cache."""
    template = build_template(np.zeros((8, 8), np.int16))
    for number in range(file_count // SERIES_LENGTH):
        write_series(work / "tree" / f"PA{number}/ST1/SE1", template, number, SERIES_LENGTH)
    first, second = (run_command("python", "-c", INDEX_PROGRAM, work / "tree") for _ in range(2))
    assert all(re.search(f"slices {file_count}$", result.output, re.MULTILINE) for result in (first, second))
    verdict = f"{LIMIT_SECONDS} s" + ", **missed**" * (first.seconds > LIMIT_SECONDS)
    note = f"{second.seconds:.1f} s when remembered; peak {first.peak_gb:.2f} GB"
    print(
        "", f"Indexing {file_count:,} DICOM files", "", f"{first.seconds:.1f} s", "", "", verdict, note, "", sep=" | "
    )


def measure_series(directory: Path, syntax: uid.UID, repeats: int) -> None:
    """Both readers start from the directory: they parse the headers, sort the slices and decode them."""
    across = np.linspace(-1, 1, 512)
    noise = np.random.default_rng(0).normal(0, 20, (512, 512))
    pixels = (np.where(across**2 + across[:, None] ** 2 < 0.6, 1064, 100) + noise).astype(np.int16)
    write_series(directory, build_template(pixels, syntax), 0, SLICE_COUNT)

    def read_with_itk() -> sitk.Image:
        return sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory)))

    assert np.array_equal(read_scan([directory])[0][0].T, sitk.GetArrayFromImage(read_with_itk()))
    timers = {"peer": make_timer(read_with_itk), "nnattn": make_timer(lambda: read_scan([directory]))}
    seconds = run_interleaved(timers, repeats)
    work = f"Reading {SLICE_COUNT} DICOM slices of 512 x 512, {syntax.name}"
    print_comparison(work, "SimpleITK's series reader", seconds["nnattn"], seconds["peer"], 1, "Equal voxels")


def measure_row(setting: BenchmarkOptions) -> None:
    measure_index(setting.work, FILE_COUNT)
    for syntax in (uid.ExplicitVRLittleEndian, uid.JPEGLSLossless, uid.RLELossless):
        measure_series(setting.work / syntax.keyword, syntax, setting.repeats or 3)
