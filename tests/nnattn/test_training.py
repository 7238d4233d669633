import csv
import json
import shutil

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from safetensors.torch import load_file

import nnattn
from nnattn_core.runs import Run
from nnattn_core.training import loop
from nndet_detr.pipeline.sampling import BatchDataset
from tests.helpers import TINY, write_image, write_json


def read_json(path):
    return json.loads(path.read_text())


def train_tiny_run(dataset, out, **options):
    return nnattn.train(dataset, out=out, **{"folds": 0, "steps": 6, "settings": TINY, "device": "cpu"} | options)


def read_weights(run):
    return (run / "fold_0/weights.safetensors").read_bytes()


def test_a_run_learns_and_reports(trained):
    _, run = trained
    assert read_json(run / "metrics.json")["ap_iou_0.1"] > 0.95
    assert read_json(run / "metrics.json")["ap_iou_0.5"] > 0.8
    page = (run / "report.html").read_text(encoding="utf-8")
    assert all(text in page for text in ("Best hits", "Worst false positives", "data:image/png", "&lt;script&gt;"))
    assert "<script" not in page


def test_a_copy_of_a_run_predicts_what_it_validated(trained, tmp_path):
    data, run = trained
    copy, validation_cases = shutil.copytree(run, tmp_path / "copy"), read_json(run / "splits_final.json")[0]["val"]
    nnattn.predict(
        copy, [data / f"imagesTr/{case}.nii.gz" for case in validation_cases], out=tmp_path / "out", device="cpu"
    )
    (tmp_path / "labels").mkdir()
    for case in validation_cases:
        actual, expected = (read_json(path / f"{case}.json") for path in (tmp_path / "out", run / "predictions"))
        assert actual | {key: expected[key] for key in ("thresholds", "threshold_source")} == expected
        shutil.copy(data / f"labelsTr/{case}.nii.gz", tmp_path / "labels")
    scores, run_scores = nnattn.evaluate(tmp_path / "out", tmp_path / "labels"), read_json(run / "metrics.json")
    scores["at_threshold"]["source"] = run_scores["at_threshold"]["source"]
    assert scores.items() <= run_scores.items()
    rows = list(csv.DictReader((tmp_path / "out/detections.csv").read_text().splitlines()))
    assert {(row["class_id"], row["label"]) for row in rows} == {("1", "'=bright"), ("3", "<script>$\\dark$")}


@pytest.mark.parametrize("orientation", ["RAS", "SLA", "PIR"])
def test_world_coordinates_are_independent_of_orientation(trained, tmp_path, orientation):
    data, run = trained
    scan = sitk.ReadImage(data / "imagesTr/case_00.nii.gz")
    reoriented = sitk.DICOMOrient(scan, orientation)
    sitk.WriteImage(scan, tmp_path / "a.nrrd")
    sitk.WriteImage(reoriented, tmp_path / "b_0000.nii")
    expected, actual = (
        read_json(path)["detections"][0] for path in nnattn.predict(run, tmp_path, out=tmp_path / "out")
    )
    assert actual["center_mm"] == pytest.approx(expected["center_mm"], abs=1e-2)
    index = (np.add(actual["voxel_min"], actual["voxel_max"]) / 2 - 0.5).tolist()
    assert reoriented.TransformContinuousIndexToPhysicalPoint(index) == pytest.approx(actual["center_mm"], abs=1e-2)
    assert abs(reoriented[np.round(index).astype(int).tolist()] - 100) > 30


def test_an_unreadable_scan_keeps_its_earlier_result_and_others_are_predicted(trained, tmp_path):
    scans, out = tmp_path / "scans", tmp_path / "out"
    write_image(scans / "bad.nii.gz", np.zeros((9, 9, 1), np.int16))
    write_image(scans / "constant.nii.gz", np.full((5, 30, 9), 7, np.int16))
    assert len(nnattn.predict(trained[1], scans, out=out)) == 2
    (scans / "bad.nii.gz").write_text("damaged")
    with pytest.raises(nnattn.InputError, match=r"bad\.nii\.gz"):
        nnattn.predict(trained[1], scans, out=out)
    expected = ["bad.json", "constant.json", "detections.csv", "findings.csv", "masks", "scans.csv"]
    assert sorted(path.name for path in out.glob("[!.]*")) == expected
    assert sorted(path.name for path in (out / "masks").iterdir()) == ["bad.nii.gz", "constant.nii.gz"]


def test_predictions_overwrite_nothing_else(trained, tmp_path):
    data, run = trained
    write_json(tmp_path / "case_00.json", {"instances": {}})
    for out in (data / "labelsTr", tmp_path):
        with pytest.raises(nnattn.InputError, match="--out"):
            nnattn.predict(run, data / "imagesTr/case_00.nii.gz", out=out)


def test_a_newer_format_version_is_reported(tmp_path):
    write_json(tmp_path / "run.json", {"format_version": 99})
    with pytest.raises(nnattn.InputError, match="format_version 99"):
        nnattn.predict(tmp_path, tmp_path, out=tmp_path / "out")


def test_a_resumed_run_equals_an_uninterrupted_run(dataset, tmp_path, monkeypatch):
    train_tiny_run(dataset, tmp_path / "unbroken")
    original, loaded_steps = BatchDataset.__getitem__, []

    def raise_at_fifth_batch(self, step):
        loaded_steps.append(step)
        if loaded_steps == [0, 1, 2, 3, 4]:
            raise OSError
        return original(self, step)

    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(BatchDataset, "__getitem__", raise_at_fifth_batch)
    with pytest.raises(OSError):
        train_tiny_run(dataset, tmp_path / "broken")
    train_tiny_run(dataset, tmp_path / "broken")
    assert loaded_steps[5:] == [4, 5]
    assert read_weights(tmp_path / "broken") == read_weights(tmp_path / "unbroken")


def test_the_plan_of_a_timed_run_reproduces_it(dataset, tmp_path):
    train_tiny_run(dataset, tmp_path / "timed", steps=None, time="1s")
    assert "measured" in read_json(tmp_path / "timed/plan.json")["steps"]["reason"]
    train_tiny_run(dataset, tmp_path / "again", steps=None, settings=None, plan=tmp_path / "timed/plan.json")
    assert read_weights(tmp_path / "again") == read_weights(tmp_path / "timed")


def test_folds_accumulate_and_the_dataset_is_unmodified(dataset, tmp_path):
    before = {path: path.stat().st_mtime_ns for path in dataset.rglob("*")}
    assert train_tiny_run(dataset, tmp_path / "run", folds="all")["cases"] == 0
    assert train_tiny_run(dataset, tmp_path / "run", folds=1)["cases"] == 1
    assert list(train_tiny_run(dataset, tmp_path / "run", folds="0,1")["by_fold"]) == ["0", "1"]
    assert len(nnattn.predict(tmp_path / "run", dataset / "imagesTr", out=tmp_path / "out", tta=False)) == 5
    assert before == {path: path.stat().st_mtime_ns for path in dataset.rglob("*")}


def test_a_run_refuses_other_settings_other_data_and_a_second_process(dataset, tmp_path):
    run = tmp_path / "run"
    train_tiny_run(dataset, run)
    with pytest.raises(nnattn.InputError, match="began with steps = 6"):
        train_tiny_run(dataset, run, steps=7)
    with pytest.raises(nnattn.InputError, match="other folds"):
        train_tiny_run(
            dataset, run, splits=write_json(tmp_path / "s.json", [{"train": ["case_00"], "val": ["case_01"]}])
        )
    with Run(run).get_fold("0").lock(), pytest.raises(nnattn.InputError, match="another process"):
        train_tiny_run(dataset, run)
    sitk.WriteImage(sitk.ReadImage(path := dataset / "imagesTr/case_00.nii.gz") + 1, path)
    with pytest.raises(nnattn.InputError, match="other scans or labels"):
        train_tiny_run(dataset, run)


def test_a_diverging_run_stops_with_the_cause(dataset, tmp_path):
    with pytest.raises(nnattn.InputError, match="the loss became"):
        train_tiny_run(dataset, tmp_path / "run", settings=TINY | {"learning_rate": 1e30})
    assert not list(tmp_path.rglob("weights*"))


def test_boxes_without_masks_train_and_score(dataset, tmp_path):
    shutil.rmtree(dataset / "labelsTr")
    (dataset / "dataset.json").unlink()
    rows = "".join(f"case_0{n},20,-10,40,6\n" for n in range(4))
    (dataset / "annotations.csv").write_text("seriesuid,coordX,coordY,coordZ,diameter_mm\n" + rows)
    train_tiny_run(dataset, tmp_path / "run")
    nnattn.predict(tmp_path / "run", dataset / "imagesTr", out=tmp_path / "out", tta=False)
    scores = nnattn.evaluate(tmp_path / "out", dataset / "annotations.csv")
    assert (scores["cases"], scores["objects"], scores["by_class"]["1"]["label"]) == (5, 4, "nodule")


def test_numbered_ids_are_not_parsed_as_channels(dataset, tmp_path):
    for path in list(dataset.glob("*Tr/*")):
        path.rename(path.with_name(path.name.replace("_", "_00")))
    train_tiny_run(dataset, tmp_path / "run")
    written = nnattn.predict(tmp_path / "run", dataset / "imagesTr", out=tmp_path / "out", tta=False)
    assert [path.stem for path in written] == [f"case_000{n}" for n in range(5)]


@pytest.mark.parametrize("model", ["nndetr", "dino", "attention-unet"])
def test_bfloat16_trains_and_predicts(dataset, tmp_path, monkeypatch, model):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    settings = {"patch_size": [16, 24, 24], "batch_size": 2, "mirror_axes": []}
    assert train_tiny_run(dataset, tmp_path / "run", model=model, steps=2, settings=settings)["cases"] == 1
    assert np.isfinite(read_json(tmp_path / "run/fold_0/history.json")["losses"][-1]["loss"])


def test_zero_padded_channels_get_masked_normalisation(dataset, tmp_path):
    for path in list((dataset / "imagesTr").iterdir()):
        scan = sitk.ReadImage(path)
        scan[:, :10, :] = 0
        for channel in range(2):
            sitk.WriteImage(scan * (channel + 1), path.with_name(path.name.replace(".nii", f"_000{channel}.nii")))
        path.unlink()
    write_json(dataset / "dataset.json", {"channel_names": {"1": "CT", "0": "T2"}, "labels": {"a": 1, "b": 3}})
    train_tiny_run(dataset, tmp_path / "run")
    assert [(c["name"], c["masked"]) for c in read_json(tmp_path / "run/run.json")["channels"]] == [
        ("T2", True),
        ("CT", False),
    ]
    with pytest.raises(nnattn.InputError, match=r"expected 2 channel\(s\), found 1"):
        nnattn.predict(tmp_path / "run", dataset / "imagesTr/case_00_0000.nii.gz", out=tmp_path / "out")


def test_a_label_offset_is_learned_despite_mirroring(trained, tmp_path):
    data = shutil.copytree(trained[0], tmp_path / "data")
    for path in (data / "imagesTr").iterdir():
        sitk.WriteImage(sitk.CyclicShift(sitk.ReadImage(path), (0, 1, 0)), path)
    assert train_tiny_run(data, tmp_path / "run", steps=400)["ap_iou_0.5"] > 0.9
    shift = load_file(tmp_path / "run/fold_0/weights.safetensors")["label_shift"]
    assert shift.tolist() == pytest.approx([0, -1, 0], abs=0.3)


@pytest.mark.parametrize(("model", "preset"), [("dino", None), ("conditional-detr", None), ("detr", "paper-cada")])
def test_the_papers_models_train_and_predict(dataset, tmp_path, model, preset):
    settings = {"patch_size": TINY["patch_size"], "encoder_layers": 1}
    assert (
        train_tiny_run(dataset, tmp_path / "run", model=model, preset=preset, steps=2, settings=settings)["cases"] == 1
    )
    (path,) = nnattn.predict(tmp_path / "run", dataset / "imagesTr/case_00.nii.gz", out=tmp_path / "out", tta=False)
    assert read_json(path)["case"] == "case_00"
    assert read_json(tmp_path / "run/plan.json")["optimizer"]["value"] == ("adamw" if preset else "muon")
