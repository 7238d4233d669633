"""Exports stored by released versions must keep predicting as their runs do. Never edit one."""

import json

import nibabel
import numpy as np
import pytest

import nnattn
from nnattn_classify.outputs import read_predictions
from nnattn_classify.phantom import write_pairs
from tests.helpers import TESTS_DIRECTORY, write_blobs


def predict_with_export(model, directory):
    """Return the paths of the stored export's prediction and of its run's stored prediction."""
    scans = write_blobs(directory / "data", cases=1) / "imagesTr"
    (path,) = nnattn.predict(
        TESTS_DIRECTORY / "stored_exports/format_1" / model, scans, out=directory / "out", device="cpu"
    )
    return path, TESTS_DIRECTORY / "stored_runs/format_1" / model / "predictions" / path.name


def test_a_stored_export_of_a_unet_predicts_what_its_run_did(tmp_path):
    actual, expected = (nibabel.load(path).get_fdata() for path in predict_with_export("attention-unet", tmp_path))
    assert np.sum(actual != expected) < 0.01 * np.count_nonzero(expected)


def test_a_stored_export_of_a_detector_predicts_what_its_run_did(tmp_path):
    actual, expected = (json.loads(p.read_text())["detections"][0] for p in predict_with_export("nndetr", tmp_path))
    assert (actual["label"], actual["score"]) == (expected["label"], pytest.approx(expected["score"], abs=0.002))
    assert actual["center_mm"] == pytest.approx(expected["center_mm"], abs=0.01)


def test_a_stored_export_of_a_2d_system_predicts_what_its_run_did(tmp_path):
    export, run = (TESTS_DIRECTORY / name / "format_1/tienet" for name in ("stored_exports", "stored_runs"))
    path, *_ = nnattn.predict(export, write_pairs(tmp_path / "data", 3, 32), out=tmp_path / "out", device="cpu")
    for actual, expected in zip(
        *(read_predictions(p)[1] for p in (path, run / "predictions" / path.name)), strict=True
    ):
        assert actual.probabilities == pytest.approx(expected.probabilities, abs=0.002)
        assert actual.report == expected.report
