"""`compare` and `evaluate` on directories in the hosts' formats. The hosts' own tests cover real trainings."""

import os
import pickle
import shutil

import numpy as np
import pytest
import SimpleITK as sitk
import yaml

import nnattn
from nnunet_ag.training_log import OVERLAP_WARNING
from tests.helpers import write_blobs, write_image, write_json

CASES = [f"case_{index:02d}" for index in range(6)]
SPLITS = [{"train": CASES[3:], "val": CASES[:3]}, {"train": CASES[:3], "val": CASES[3:]}]
SPACING, ORIGIN = (1, 1, 1.25), (10, -20, 30)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_blobs(tmp_path_factory.mktemp("data"), cases=len(CASES))


def read_labels(data, case):
    """Return (k, j, i), with 1 for 'bright' and 3 for 'dark'."""
    return sitk.GetArrayFromImage(sitk.ReadImage(data / f"labelsTr/{case}.nii.gz"))


def write_nnunet_model(directory, data, splits=SPLITS, shift=0):
    """Exact predictions unless they are shifted. The classes are numbered in the opposite order to the data set's."""
    write_json(directory / "dataset.json", {"labels": {"background": 0, "dark": 1, "bright": 2}})
    for index, split in enumerate(splits):
        fold, names = directory / f"fold_{index}", [f"{case}.nii.gz" for case in split["val"]]
        for case, name in zip(split["val"], names):
            labels = np.roll(np.array([0, 2, 0, 1], np.uint8)[read_labels(data, case)], shift, 2)
            write_image(fold / "validation" / name, labels.T, SPACING, ORIGIN)
        rows = [{"prediction_file": f"C:\\results\\validation\\{name}"} for name in names]
        write_json(fold / "validation/summary.json", {"metric_per_case": rows})
        lines = [f"This split has 3 training and {len(names)} validation cases.", "Epoch 0", "Epoch time: 2.5 s"]
        lines += [*(f"predicting {case}" for case in split["val"]), "Validation complete"]
        (fold / "training_log_2026_1_8_09_05_18.txt").write_text("".join(f"09:05:18: {line} \n" for line in lines))
    return directory


def write_nndetection_model(directory, data, version="0.1", target_spacing=(1.25, 1, 1)):
    """Exact boxes as nnDetection restores them: each starts one voxel of `target_spacing` (k, j, i) early."""
    margin = np.divide(target_spacing, SPACING[::-1])
    for index, split in enumerate(SPLITS):
        (predictions := directory / f"fold{index}/val_predictions").mkdir(parents=True)
        (predictions.parent / "config.yaml").write_text(yaml.dump({"data": {"labels": {"0": "dark", "1": "bright"}}}))
        if version == "0.1":
            write_json(predictions.parent / "plan_debug.json", {"target_spacing": str(np.array(target_spacing, float))})
            (predictions.parent / "splits.pkl").write_bytes(pickle.dumps(SPLITS))
        else:
            write_json(predictions.parent / "plan.json", {"target_spacing": target_spacing})
            write_json(predictions.parent / "splits.json", SPLITS)
        for case in split["val"]:
            voxels = [np.argwhere(read_labels(data, case) == value) for value in (3, 1)]
            boxes = np.array([[*(part.min(0) - margin), *(part.max(0) + 1)] for part in voxels])
            content = {
                "pred_boxes": boxes[:, [0, 1, 3, 4, 2, 5]],
                "pred_scores": np.ones(2),
                "pred_labels": np.arange(2.0),
            }
            content |= {"original_size_of_raw_data": np.array([18, 28, 32]), "itk_direction": np.eye(3).ravel()}
            content |= {"itk_origin": ORIGIN, "itk_spacing": SPACING, "restore": True}
            (predictions / f"{case}_boxes.pkl").write_bytes(pickle.dumps(content))
    return directory


def list_file_times(*directories):
    return {path: path.stat().st_mtime_ns for directory in directories for path in (directory, *directory.rglob("*"))}


def test_nnunet_models_are_compared_by_class_name_and_left_unchanged(data, tmp_path):
    models = write_nnunet_model(tmp_path / "exact", data), write_nnunet_model(tmp_path / "shifted", data, shift=1)
    shutil.copytree(models[0] / "fold_0", models[0] / "fold_all")
    file_times = list_file_times(*models)
    result = nnattn.compare(models, dataset=data, out=tmp_path / "out")
    exact, shifted = result["runs"]
    assert (result["folds"], exact["scores"]["dice"], exact["training_cases"]) == (["0", "1"], 1, 3)
    assert 0.7 < shifted["scores"]["dice"] < 0.9
    assert any("fold_all" in note for note in result["notes"])
    assert list_file_times(*models) == file_times


def test_nndetection_boxes_are_exact_at_any_target_spacing(data, tmp_path):
    models = [
        write_nndetection_model(tmp_path / "coarse", data, "0.1", (7.5, 5, 4)),
        write_nndetection_model(tmp_path / "fine", data, "2.0", (0.5, 0.5, 0.25)) / "fold1",
    ]
    result = nnattn.compare(models, dataset=data, out=tmp_path / "out")
    assert list(result["by_case"]) == SPLITS[1]["val"]
    assert [row["scores"]["ap_iou_0.5"] for row in result["runs"]] == [1, 1]
    assert nnattn.evaluate(models[0] / "fold0/val_predictions", data)["ap_iou_0.5"] == 1
    assert nnattn.evaluate(models[0] / "fold0/val_predictions", data, convention="nndetection")["ap_iou_0.5"] < 0.5


def test_other_folds_are_refused_with_the_differing_cases(data, tmp_path):
    other_splits = [{"val": ["case_00", "case_01", "case_05"]}]
    models = write_nnunet_model(tmp_path / "a", data), write_nnunet_model(tmp_path / "b", data, other_splits)
    with pytest.raises(nnattn.InputError, match=r"(?s)(?=.*case_02)(?=.*case_05)"):
        nnattn.compare(models, dataset=data, out=tmp_path / "out")


def assert_refused(predictions, other_model, data, message):
    with pytest.raises(nnattn.InputError, match=message):
        nnattn.evaluate(predictions, data)
    with pytest.raises(nnattn.InputError, match=message):
        nnattn.compare([predictions.parents[1], other_model], dataset=data, out=other_model.with_name("out"))


def append_to_log(fold, line):
    with next(fold.glob("training_log_*")).open("a") as file:
        file.write(line)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda fold: (fold / "validation/case_01.nii.gz").unlink(), r"no prediction file for 1 held-out.*case_01"),
        (
            lambda fold: shutil.copy(fold / "../fold_1/validation/case_04.nii.gz", fold / "validation"),
            "predicts case_04",
        ),
        (lambda fold: append_to_log(fold, OVERLAP_WARNING), "trained on cases that it predicts"),
        (lambda fold: write_json(fold / "../splits_final.json", SPLITS[::-1]), "which fold 0 trained on"),
        (lambda fold: write_json(fold / "../dataset.json", {"labels": {"dark": 1, "grey": 2}}), "has the classes"),
    ],
)
def test_both_commands_refuse_an_invalid_nnunet_fold(data, tmp_path, damage, message):
    model = write_nnunet_model(tmp_path / "model", data)
    damage(model / "fold_0")
    assert_refused(model / "fold_0/validation", write_nnunet_model(tmp_path / "other", data), data, message)


class DirectoryCreator:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda fold: (fold / "val_predictions/case_01_boxes.pkl").unlink(), "no prediction file.*case_01"),
        (
            lambda fold: (fold / "splits.pkl").write_bytes(pickle.dumps([{"train": CASES, "val": CASES[:3]}])),
            "trained on",
        ),
        (
            lambda fold: (fold / "splits.pkl").write_bytes(pickle.dumps(DirectoryCreator(fold / "new"))),
            "only plain data",
        ),
        (lambda fold: (fold / "config.yaml").write_text("data: {labels: {0: dark, 1: grey}}"), "has the classes"),
    ],
)
def test_both_commands_refuse_an_invalid_nndetection_fold(data, tmp_path, damage, message):
    model = write_nndetection_model(tmp_path / "model", data)
    damage(model / "fold0")
    assert_refused(model / "fold0/val_predictions", write_nndetection_model(tmp_path / "other", data), data, message)
    assert not (model / "fold0/new").exists()


def test_fold_all_is_refused(data, tmp_path):
    model = write_nnunet_model(tmp_path / "model", data)
    fold = (model / "fold_0").rename(model / "fold_all")
    with pytest.raises(nnattn.InputError, match="fold_all, which is validated on its training cases"):
        nnattn.compare([fold, model], dataset=data, out=tmp_path / "out")


@pytest.mark.parametrize("record", ["log", "summary", "splits of the data set"])
def test_evaluate_scores_the_cases_of_one_fold_and_refuses_a_missing_one(data, tmp_path, record):
    fold = write_nnunet_model(tmp_path / "model", data) / "fold_1"
    if record != "log":
        next(fold.glob("training_log_*")).unlink()
    if record != "summary":
        (fold / "validation/summary.json").unlink()
    if record == "splits of the data set":
        data = shutil.copytree(data, tmp_path / "data")
        with pytest.raises(nnattn.InputError, match="does not record its held-out cases"):
            nnattn.evaluate(fold / "validation", data)
        write_json(data / "splits_final.json", SPLITS)
    scores = nnattn.evaluate(fold / "validation", data)
    assert (list(scores["by_case"]), scores["dice"]) == (SPLITS[1]["val"], 1)
    (fold / "validation/case_04.nii.gz").unlink()
    with pytest.raises(nnattn.InputError, match=r"no prediction file.*: case_04\n"):
        nnattn.evaluate(fold / "validation", data)
