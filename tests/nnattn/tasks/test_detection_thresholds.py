"""Score thresholds and masks in runs, exports and `predict`."""

import json
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

import nnattn
from nnattn.cli import app
from nnattn.engine.aggregation import aggregate_folds
from nnattn.onnx.directory import Export, write_export
from nnattn.tasks.detection import TASK
from nnattn.tasks.detection.pooling import DetectionRunScorer, write_fold_prediction
from nnattn_core.boxes import Detections
from nnattn_core.data.layouts import DataSettings
from nnattn_core.data.partitioning import partition_dataset
from nnattn_core.io.images import read_mask
from nnattn_core.masks import Mask, to_object_array
from nnattn_core.runs import Run
from tests.helpers import TESTS_DIRECTORY, write_blobs

STORED = TESTS_DIRECTORY / "stored_runs/format_1"


def read_json(path):
    return json.loads(path.read_text())


def predict_first_scan(run, dataset, out, **options):
    (path,) = nnattn.predict(run, dataset / "imagesTr/case_00.nii.gz", out=out, tta=False, device="cpu", **options)
    return read_json(path)


def test_another_fold_changes_the_pooled_flags_and_masks_but_not_the_first_folds_files(tmp_path, monkeypatch):
    partitioned = partition_dataset(write_blobs(tmp_path / "data", 6), DataSettings(), None, None, use_folds=False)
    metadata, run = partitioned.metadata, Run(tmp_path / "run")
    rule, case_ids = metadata.dataset.rule, [case.id for case in metadata.cases]
    run.store_splits([{"train": [], "val": case_ids[:3]}, {"train": [], "val": case_ids[3:]}])
    monkeypatch.setattr(type(TASK.get_evaluator()), "write_report", lambda *arguments, **context: None)
    monkeypatch.setattr("nnattn.tasks.detection.pooling.build_report_figures", lambda *arguments: {})

    def validate_fold(name, cases, true_score, false_score):
        for case in cases:
            boxes = np.vstack([case.objects.boxes, [28, 0, 0, 30, 1, 1]]).astype(int)
            masks = to_object_array([Mask(row[:3], np.ones(row[3:] - row[:3], bool)) for row in boxes])
            scores = np.array([true_score, true_score, false_score])
            detections = Detections(1.0 * boxes, np.append(case.objects.classes, 1), scores, masks)
            write_fold_prediction(run.get_fold(name), case.id, detections, case.grid, rule)
        return aggregate_folds(run, TASK, metadata, DetectionRunScorer(rule, metadata, {n: n for n in case_ids}))

    # The other two patients have too few objects, so the default rejects what the fold's own threshold would accept.
    scores = validate_fold("0", metadata.cases[:3], 0.4, 0.2)
    assert scores["thresholds"]["by_class"] == {"1": 0.3, "3": 0.3}
    assert (scores["at_threshold"]["sensitivity"], scores["dice"]) == (0, 0)
    assert not read_mask(run.path / "predictions/masks/case_00.nii.gz")[0].any()
    fold_files = {path: path.read_bytes() for path in run.path.glob("fold_0/*/*")}

    scores = validate_fold("1", metadata.cases[3:], 0.35, 0.32)
    assert all(path.read_bytes() == content for path, content in fold_files.items())
    first, last = (read_json(run.path / f"predictions/{case}.json") for case in (case_ids[0], case_ids[-1]))
    assert (first["thresholds"]["1"], last["thresholds"]["1"]) == (0.335, 0.3)
    assert [entry["accepted"] for entry in first["detections"] + last["detections"]] == [True, True, False] + [True] * 3
    assert np.unique(read_mask(run.path / "predictions/masks/case_00.nii.gz")[0]).tolist() == [0, 1, 2]
    assert (scores["at_threshold"]["sensitivity"], scores["at_threshold"]["false_positives_per_scan"]) == (1, 0.5)
    assert scores["by_fold"]["0"]["dice"] == 1 > scores["dice"] > 0.95
    assert run.read_thresholds().thresholds.by_class == {1: 0.335, 3: 0.175}

    (run.path / "predictions/masks/case_00.nii.gz").write_text("corrected")
    with pytest.raises(nnattn.InputError, match=r"case_00\.nii\.gz: was edited"):
        validate_fold("1", [], 0, 0)


def test_predict_applies_the_runs_thresholds_or_a_request(trained, tmp_path, capsys):
    (dataset, run), out = trained, tmp_path / "out"
    content = predict_first_scan(run, dataset, out)
    assert content["thresholds"] == read_json(run / "metrics.json")["thresholds"]["by_class"]
    assert "best F1 on the run's 6 held-out" in " ".join(capsys.readouterr().err.split())
    assert sorted(entry["class_id"] for entry in content["detections"] if entry["accepted"]) == [1, 3]

    arguments = [run, dataset / "imagesTr/case_00.nii.gz", "--out", out, "--no-tta", "--viewers"]
    result = CliRunner().invoke(app, ["predict", *map(str, arguments), "--false-positives-per-scan", "1000"])
    assert result.exit_code == 0, result.output
    content = read_json(out / "case_00.json")
    assert set(content["thresholds"].values()) == {Run(run).read_thresholds().curve.scores[-1]}
    accepted = [entry for entry in content["detections"] if entry["accepted"]]
    assert len(accepted) == len(read_json(out / "slicer/case_00.mrk.json")["markups"])


def test_predict_writes_masks_and_preserves_the_users(trained, tmp_path):
    (dataset, run), mask_path = trained, tmp_path / "masks/case_00.nii.gz"
    entries = predict_first_scan(run, dataset, tmp_path)["detections"]
    labels, grid = read_mask(mask_path)
    reference, reference_grid = read_mask(dataset / "labelsTr/case_00.nii.gz")
    assert grid.is_close(reference_grid)
    for entry in filter(lambda entry: entry["accepted"], entries):
        mask, expected = labels == entry["detection_id"], reference == entry["class_id"]
        assert entry["volume_ml"] == pytest.approx(mask.sum() * 1.25 / 1000)
        assert np.sum(mask & expected) > 0.5 * np.sum(mask | expected)

    predict_first_scan(STORED / "detr", dataset, tmp_path)  # a model without masks removes the stale file
    assert not mask_path.exists()
    shutil.copy(dataset / "labelsTr/case_00.nii.gz", mask_path)
    with pytest.raises(nnattn.InputError, match="was not written by nnattn"):
        predict_first_scan(run, dataset, tmp_path)
    scan = shutil.copytree(dataset / "imagesTr", tmp_path / "images") / "case_01.nii.gz"
    with pytest.raises(nnattn.InputError, match="would be read as labels"):
        nnattn.predict(run, scan, out=tmp_path, device="cpu")


def test_an_export_carries_the_thresholds_and_the_curve(trained, tmp_path):
    write_export(source := Run(trained[1]), lambda run, write_graph: {"folds": ["0"]}, tmp_path / "export")
    assert Export(tmp_path / "export").read_thresholds() == source.read_thresholds() is not None


def test_a_run_without_thresholds_says_that_it_uses_the_default(dataset, tmp_path, capsys):
    content = predict_first_scan(STORED / "detr", dataset, tmp_path / "out")
    assert content["thresholds"] == {"1": 0.5, "3": 0.5} and not content["has_mask_file"]
    assert "Score threshold: 0.5. The default" in capsys.readouterr().err
    assert not (tmp_path / "out/masks").exists() and "volume_ml" not in content["detections"][0]
    run = shutil.copytree(STORED / "detr", tmp_path / "run")
    for text, match in (("{}", "is damaged"), ('{"thresholds": {"by_class": {"1": 0.2}, "source": ""}}', "class ids")):
        (run / "score_thresholds.json").write_text(text)
        with pytest.raises(nnattn.InputError, match=match):
            predict_first_scan(run, dataset, tmp_path / "out")


@pytest.mark.parametrize(
    ("model", "options", "match"),
    [
        ("nndetr", {"sensitivity": 0.9}, "needs the scores of held-out cases"),
        ("nndetr", {"sensitivity": 90}, "out of range"),
        ("nndetr", {"false_positives_per_scan": float("nan")}, "out of range"),
        ("nndetr", {"sensitivity": 0.9, "false_positives_per_scan": 1}, "both set"),
        ("unet", {"false_positives_per_scan": 0}, "not supported"),
    ],
)
def test_an_invalid_request_is_refused_before_any_output(tmp_path, model, options, match):
    with pytest.raises(nnattn.InputError, match=match):
        predict_first_scan(STORED / model, tmp_path, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
