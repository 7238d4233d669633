"""findings.csv and scans.csv, and the outputs of DICOM scans."""

import json
import shutil

import nibabel
import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from typer.testing import CliRunner

import nnattn
from nnattn import InputError
from nnattn.cli import app
from nnattn.tasks.segmentation import results
from nnattn_core.components import describe_components
from nnattn_core.data.objects import ObjectRule
from nnattn_core.io.tables import read_table
from tests.dicom_writer import write_series
from tests.helpers import generate_grids, write_image
from tests.nnattn.inference.test_model_calls import VOXELS
from tests.nnattn.inference.test_output_directories import (
    RUNS,
    assert_refused,
    predict_with_stored_run,
    read_files,
    write_scan,
)


def read_rows(path):
    return [row.cells for row in read_table(path)[1]]


@given(generate_grids(), st.integers(0, 2**16), st.sampled_from("CF"))
def test_components_equal_those_of_scipy_also_for_nested_regions(grid, seed, order):
    labels = np.random.default_rng(seed).choice([0, 1, 3, 300], grid.shape, p=[0.85, 0.05, 0.05, 0.05])
    rule, expected = ObjectRule({1: "outer", 3: "inner", 300: "other"}, {1: [1, 3]}), []
    for class_id in rule.classes:
        components, count = ndimage.label(np.isin(labels, rule.get_mask_values(class_id)), np.ones((3, 3, 3)))
        for indices in (np.argwhere(components == number) for number in range(1, count + 1)):
            box = [*indices.min(0).tolist(), *(indices.max(0) + 1).tolist()]
            centroid = nibabel.affines.apply_affine(grid.affine, indices.mean(0))
            expected.append([class_id, *box, len(indices) * np.prod(grid.spacing) / 1000, *centroid])
    findings = describe_components(labels.astype(np.uint16, order=order), grid, rule)
    actual = [[f["class_id"], *f["voxel_min"], *f["voxel_max"], f["volume_ml"], *f["center_mm"]] for f in findings]
    assert len(actual) == len(expected) and np.allclose(sorted(actual), sorted(expected), atol=1e-4)


def test_the_tables_cover_earlier_calls_and_failures_without_reading_label_maps(tmp_path, monkeypatch):
    out, bad = tmp_path / "out", tmp_path / "=bad.nii.gz"
    monkeypatch.setattr(results, "read_mask", pytest.fail)
    bad.write_text("corrupt")
    with pytest.raises(InputError, match="cannot be read"):
        predict_with_stored_run("unet", [write_scan(tmp_path / "a.nii.gz"), bad], out)
    predict_with_stored_run("unet", write_image(tmp_path / "b.nii.gz", VOXELS + 9000), out)
    failed, usual, unusual = read_rows(out / "scans.csv")
    assert (failed["case"], failed["decision"]) == ("=bad", "failed") and "cannot be read" in failed["error"]
    assert "intensities" in unusual["warnings"] and "intensities" not in usual["warnings"]
    assert "\n'=bad," in (out / "scans.csv").read_text()
    labels, findings = nibabel.load(out / "a.nii.gz").get_fdata(), read_rows(out / "findings.csv")
    assert usual["decision"] == "positive" and int(usual["finding_count"]) == [f["case"] for f in findings].count("a")
    for value, name in ((1, "bright"), (3, "dark")):
        assert float(usual[f"volume_ml_{name}"]) == pytest.approx(np.count_nonzero(labels == value) / 1000)
    (out / "b.nii.gz").unlink()
    predict_with_stored_run("unet", write_scan(bad), out)
    assert [(row["case"], row["error"]) for row in read_rows(out / "scans.csv")] == [("=bad", ""), ("a", "")]


def test_another_task_does_not_replace_the_tables(tmp_path):
    scan, out = write_scan(tmp_path / "a.nii.gz"), tmp_path / "out"
    predict_with_stored_run("nndetr", scan, out)
    assert_refused(out, "another task", predict_with_stored_run, "unet", scan, out)


def test_a_detectors_findings_are_its_accepted_detections_and_are_not_scored(trained, tmp_path):
    data, run = trained
    (path,) = nnattn.predict(run, data / "imagesTr/case_00.nii.gz", out=tmp_path, tta=False, device="cpu")
    accepted = [entry for entry in json.loads(path.read_text())["detections"] if entry["accepted"]]
    findings, (row,) = read_rows(tmp_path / "findings.csv"), read_rows(tmp_path / "scans.csv")
    assert accepted and [(int(f["detection_id"]), f["label"], float(f["volume_ml"])) for f in findings] == [
        (entry["detection_id"], entry["label"], entry["volume_ml"]) for entry in accepted
    ]
    assert (row["decision"], int(row["finding_count"])) == ("positive", len(accepted))
    for name in ("findings.csv", "scans.csv"):
        with pytest.raises(InputError, match="summarises predictions"):
            nnattn.evaluate(tmp_path / name, data / "labelsTr")


@pytest.mark.parametrize("model", ["nndetr", "unet"])
def test_only_the_source_table_names_a_dicom_directory(model, tmp_path):
    tree, out = tmp_path / "tree", tmp_path / "out"
    source = write_series(tree / "Doe_Jane/CT", VOXELS, np.eye(4), patient="1")
    damaged = write_series(tree / "Doe_John/CT", VOXELS, np.eye(4), patient="2")[3]
    damaged.write_bytes(damaged.read_bytes()[:-100])
    with pytest.raises(InputError, match="not DICOM"):
        predict_with_stored_run(model, [tree, write_scan(tmp_path / "a.nii.gz")], out, dicom=True)
    assert not out.exists()
    with pytest.raises(InputError, match="Doe_John"):
        predict_with_stored_run(model, tree, out, dicom=True)
    paths = [path for path in out.rglob("*") if path.is_file()]
    assert [path.name for path in paths if b"Doe_J" in path.read_bytes()] == ["sources.csv"]
    assert sorted(row["decision"] == "failed" for row in read_rows(out / "scans.csv")) == [False, True]
    studies = [pydicom.dcmread(path).StudyInstanceUID for path in out.glob("dicom/*/*.dcm")]
    assert studies == [pydicom.dcmread(source[0]).StudyInstanceUID] * 3
    shutil.rmtree(tree / "Doe_John")
    predict_with_stored_run(model, tree, out)
    assert not any(name.startswith("dicom/") for name in read_files(out))


def test_a_study_has_a_failed_row_until_its_series_is_chosen(tmp_path):
    tree, out = tmp_path / "tree", tmp_path / "out"
    for name in ("arterial", "venous"):
        write_series(tree / name, VOXELS, np.eye(4), series=name, SeriesDescription=name)
    with pytest.raises(InputError, match="2 series"):
        predict_with_stored_run("nndetr", tree, out)
    assert [row["decision"] for row in read_rows(out / "scans.csv")] == ["failed"]
    arguments = ["predict", RUNS / "nndetr", tree, "--out", out, "--no-tta", "--set", "series=venous"]
    assert CliRunner().invoke(app, list(map(str, arguments))).exit_code == 0
    assert [row["error"] for row in read_rows(out / "scans.csv")] == [""]
