"""Irregular input files, beyond those in test_datasets.py and test_box_tables.py."""

import gzip
import json
import locale
import re
import resource
import subprocess
import sys

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from typer.testing import CliRunner

import nnattn
from nnattn.cli import app
from nnattn_core.data.label_maps import remap_labels
from nnattn_core.io.images import read_scan
from tests.helpers import TESTS_DIRECTORY, TINY, draw_boxes, write_blobs, write_image, write_json

PATIENT = "Secret^Name"


def write_dicom(directory, scan, shift=lambda index: (0, 0, 0), series="1.2.3"):
    """File names run against the slices' order. `shift` moves a slice, in millimetres."""
    directory.mkdir(parents=True, exist_ok=True)
    writer, axes = sitk.ImageFileWriter(), np.reshape(scan.GetDirection(), (3, 3))
    writer.SetImageIO("GDCMImageIO")
    writer.KeepOriginalImageUIDOn()
    for index in range(scan.GetDepth()):
        plane, position = scan[:, :, index], np.add(scan.TransformIndexToPhysicalPoint((0, 0, index)), shift(index))
        tags = {
            "0008|0060": "CT",
            "0010|0010": PATIENT,
            "0020|000e": series,
            "0020|0032": position,
            "0020|0037": axes.T[:2].ravel(),
        }
        for tag, value in tags.items():
            plane.SetMetaData(tag, value if isinstance(value, str) else "\\".join(f"{x:.6f}" for x in value))
        writer.SetFileName(str(directory / f"IM{series}_{99 - index}"))
        before = locale.setlocale(locale.LC_ALL)
        writer.Execute(plane)
        locale.setlocale(locale.LC_ALL, before)  # the writer leaves it at C
    (directory / "._IM1").write_text("resource fork")
    (directory / "README.txt").write_text("notes")
    return directory


def read_first_detection(path):
    return json.loads(path.read_text())["detections"][0]


@pytest.fixture
def scan(tmp_path_factory):
    """The first scan of the `trained` fixture, which most of these tests need not wait for."""
    return sitk.ReadImage(write_blobs(tmp_path_factory.mktemp("scan"), cases=1) / "imagesTr/case_00.nii.gz")


def test_dicom_gives_what_nifti_gives_and_leaks_no_patient_field(trained, scan, tmp_path):
    sitk.WriteImage(scan, write_dicom(tmp_path / "in/1.2.840.5", sitk.DICOMOrient(scan, "PSR")).parent / "a.nii")
    dicom_output, nifti_output = nnattn.predict(trained[1], tmp_path / "in", out=tmp_path / "out", nndetection=True)
    assert (dicom_output.name, nifti_output.name) == ("1.2.840.5.json", "a.json")
    assert read_first_detection(dicom_output)["center_mm"] == pytest.approx(
        read_first_detection(nifti_output)["center_mm"], abs=1e-2
    )
    assert not any(b"Secret" in path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())
    assert nnattn.predict(trained[1], tmp_path / "in/1.2.840.5", out=tmp_path / "out", tta=False) == [dicom_output]


@pytest.mark.parametrize(
    ("shift", "message"),
    [
        (lambda n: (0, 0.25 * n, 0), "gantry tilt of 11.3"),
        (lambda n: (0, 0, 2.0 * (n > 9)), "uneven gaps.*1.25 to 3.25"),
    ],
)
def test_tilted_or_uneven_dicom_is_resampled_with_a_note(scan, tmp_path, shift, message):
    read_scan([write_dicom(tmp_path, scan, shift)], notify=(notes := []).append)
    assert re.search(message, notes[0])


def test_two_dicom_series_in_a_directory_are_refused(scan, tmp_path):
    with pytest.raises(nnattn.InputError, match="more than one DICOM series"):
        read_scan([write_dicom(write_dicom(tmp_path, scan), scan, series="1.2.4")])


def test_big_endian_and_skewed_headers_are_read(tmp_path):
    array, affine = np.arange(24, dtype=np.int16).reshape(2, 3, 4), np.eye(4)
    affine[0, 1] = 0.003
    nibabel.save(nibabel.Nifti1Image(array, affine, nibabel.Nifti1Header(endianness=">")), tmp_path / "a.nii")
    read, grid = read_scan([tmp_path / "a.nii"])
    assert np.array_equal(read[0], array)
    assert grid.affine[0, 1] == pytest.approx(-0.003)


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".mha", ".nrrd", ".mhd"])
def test_a_truncated_file_of_any_format_is_refused(scan, tmp_path, suffix):
    sitk.WriteImage(scan, path := tmp_path / f"a{suffix}")
    voxels = path.with_suffix(".raw") if suffix == ".mhd" else path
    voxels.write_bytes(voxels.read_bytes()[:-3000])
    with pytest.raises(nnattn.InputError, match=rf"a\{suffix}"):
        read_scan([path])


def test_input_past_the_limits_is_refused_in_little_memory(dataset):
    header = nibabel.Nifti1Header()
    header.set_data_shape((1200, 1200, 1200))
    header.set_data_offset(352)
    (dataset / "imagesTr/case_00.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(100)))
    (dataset / "imagesTr/case_01.nii.gz").unlink()
    text = "NDims = 3\nDimSize = 1200 1200 1200\nElementType = MET_FLOAT\nElementDataFile = LOCAL\n"
    (dataset / "imagesTr/case_01.mha").write_text(text)
    dots = np.zeros((100, 100, 100), np.uint8)
    dots[::2, ::2, ::2] = 1
    for kind in ("imagesTr", "labelsTr"):
        write_image(dataset / kind / "case_02.nii.gz", dots)
    (dataset / "patients.csv").write_text("case,patient\n" + "a,b\n" * 1_000_001)
    result = subprocess.run(
        [sys.executable, "-m", "nnattn", "check", dataset],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (4 * 2**30, 4 * 2**30)),
        capture_output=True,
        encoding="utf-8",
    )
    assert result.returncode == 2
    assert result.stderr.count("is shorter than its header says") == 2
    assert "more than 100,000 objects" in result.stderr
    assert "more rows than the limit" in result.stderr


def test_an_oversized_table_is_not_read(dataset):
    with (dataset / "splits_final.json").open("w") as file:
        file.truncate(2**31)
    with pytest.raises(nnattn.InputError, match="over the limit of 128 MB"):
        nnattn.check(dataset)


def copy_case(dataset, name):
    for kind in ("imagesTr", "labelsTr"):
        image = sitk.DICOMOrient(sitk.ReadImage(dataset / kind / "case_00.nii.gz"), "RAS")
        sitk.WriteImage(sitk.Cast(image, sitk.sitkFloat32), dataset / kind / f"{name}.nrrd")


def test_a_scan_stored_twice_does_not_leak_across_a_split(dataset, tmp_path):
    copy_case(dataset, "zz")
    assert "the same scan is stored as case_00, zz" in CliRunner().invoke(app, ["check", str(dataset)]).stdout
    assert sorted(nnattn.check(dataset)["validation_cases"]) == [1, 1, 1, 1, 2]
    write_json(dataset / "splits_final.json", [{"train": ["case_00", "case_01"], "val": ["zz"]}])
    with pytest.raises(nnattn.InputError, match="same scan, stored as case_00, zz, on both sides"):
        nnattn.train(dataset, out=tmp_path / "run", model="unet")


def test_check_groups_all_problems_with_those_of_the_folds(dataset):
    for case in ("case_01", "case_02"):
        (dataset / f"labelsTr/{case}.nii.gz").unlink()
    write_image(dataset / "labelsTr/case_03.nii.gz", draw_boxes((32, 28, 18), [[0, 0, 0, 2, 2, 2]], [255]))
    write_json(dataset / "splits_final.json", [{"train": ["case_00", "case_01"], "val": ["case_00"]}])
    result = CliRunner().invoke(app, ["check", str(dataset)])
    assert (result.exit_code, result.stderr.count("Error: "), result.stderr.count("Remedy: ")) == (2, 4, 3)


def test_check_shows_how_names_were_parsed(dataset):
    (dataset / "imagesTr/case_00.nii.gz").rename(dataset / "imagesTr/case_00_0000.nii.gz")
    assert "Case case_00: case_00_0000.nii.gz" in CliRunner().invoke(app, ["check", str(dataset)]).stdout


@pytest.mark.parametrize("model", ["nndetr", "unet"])
def test_an_irregular_data_set_trains_and_predicts(tmp_path, model):
    data = write_blobs(tmp_path / "my_seg données v1.2", cases=6)
    for kind in ("imagesTr", "labelsTr"):
        for junk in ("._case_00.nii.gz", ".DS_Store", "Thumbs.db"):
            (data / kind / junk).write_text("junk")
        for case, name in {"case_00": "1.2.é x_seg.nii", "case_01": "NA.mha", "case_02": "007.mhd"}.items():
            sitk.WriteImage(sitk.ReadImage(data / kind / f"{case}.nii.gz"), data / kind / name)
            (data / kind / f"{case}.nii.gz").unlink()
    write_image(data / "imagesTr/constant.nii.gz", np.full((9, 9, 1), 5, np.int16))
    write_image(data / "labelsTr/constant.nii.gz", np.zeros((9, 9, 1), np.uint8))
    nnattn.train(data, out=tmp_path / "run é", model=model, folds="all", steps=8, settings={"patch_size": [16, 16, 16]})
    written = nnattn.predict(tmp_path / "run é", data / "imagesTr", out=tmp_path / "out", tta=False)
    assert {"1.2.é x_seg", "NA", "007", "constant"} < {
        path.name.removesuffix(".json").removesuffix(".nii.gz") for path in written
    }
    assert nnattn.evaluate(tmp_path / "out", data / "labelsTr")["cases"] == 7


def test_accents_match_however_they_are_composed(dataset):
    for kind in ("imagesTr", "labelsTr"):
        (dataset / kind / "case_00.nii.gz").rename(dataset / kind / "e\N{COMBINING ACUTE ACCENT}.nii.gz")
    write_json(dataset / "splits_final.json", [{"train": ["case_01"], "val": ["é"]}])
    (dataset / "patients.csv").write_text(
        "case,patient\né,a\n" + "".join(f"case_0{n},b\n" for n in range(1, 5)), "utf-8"
    )
    assert nnattn.check(dataset)["patients"] == 2


def test_large_ids_are_remapped_without_a_large_lookup_table():
    mask = np.array([0, 2_000_000_000, 300, 5], np.uint32)
    assert remap_labels(mask, {2_000_000_000: 1, 300: 400}).tolist() == [0, 1, 400, 0]


def test_two_inputs_with_one_id_are_refused(tmp_path):
    inputs = [write_blobs(tmp_path / name, cases=1) / "imagesTr" for name in "ab"]
    with pytest.raises(nnattn.InputError, match="shares its case id"):
        nnattn.predict(TESTS_DIRECTORY / "stored_runs/format_1/nndetr", inputs, out=tmp_path / "out")
    assert not list((tmp_path / "out").glob("*.json"))


def test_predict_warns_about_a_scan_outside_the_training_ranges(trained, scan, tmp_path, capsys):
    sitk.WriteImage(scan + 5, tmp_path / "usual.nii")
    sitk.WriteImage(scan + 1024, tmp_path / "shifted.nii")
    sitk.WriteImage(sitk.Cast(scan, sitk.sitkFloat32) / 255, tmp_path / "scaled.nii")
    scan.SetSpacing((1, 1, 6))
    sitk.WriteImage(scan, tmp_path / "thick.nii")
    assert len(nnattn.predict(trained[1], tmp_path, out=tmp_path / "out", tta=False)) == 4
    warnings = sorted(line for line in capsys.readouterr().err.splitlines() if line.startswith("Warning"))
    for line, name, kind in zip(
        warnings, ["scaled", "shifted", "thick"], ["intensities", "intensities", "spacing"], strict=True
    ):
        assert f"{name}.nii is unlike" in line
        assert kind in line.partition("trained on")[2]


def test_insufficient_queries_cause_a_warning(dataset, tmp_path, capsys):
    nnattn.train(
        dataset, out=tmp_path / "run", folds="all", steps=1, settings=TINY | {"patch_size": [24, 32, 48], "queries": 1}
    )
    assert "1 queries cannot find them all" in capsys.readouterr().err
