"""Runs that released versions stored must open, resume and predict the same. Add directories; never edit one.

`format_1` has a finished run of each model. `release_0_2_0` was written by version 0.2.0 on a CPU in float32:
`finished` has runs with other networks, `unfinished` has runs interrupted after 4 of 6 steps, and `expected` has that
version's predictions, final weights and scores. Reports and histories are omitted, and `dataset` in source.json was
made relative. The unfinished TieNet has no dropout, since version 0.2.0 seeded the dropout masks differently.
"""

import json
import shutil

import nibabel
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import nnattn
from nnattn.tasks import list_models
from nnattn_classify.outputs import read_predictions
from nnattn_classify.phantom import write_pairs
from nnattn_classify.plans import PLANS
from nnattn_core.io.tables import read_table, write_table
from tests.helpers import TESTS_DIRECTORY, write_blobs

RUNS = sorted((TESTS_DIRECTORY / "stored_runs").glob("format_*/*"))
RELEASE = TESTS_DIRECTORY / "stored_runs/release_0_2_0"
EXPECTED_DIRECTORIES = {run: run / "predictions" for run in RUNS} | {
    run: RELEASE / "expected" / run.name for run in sorted(RELEASE.glob("finished/*"))
}


def get_run_id(run):
    return f"{run.parent.name}-{run.name}"


def read_arguments(run):
    return json.loads((run / "run.json").read_text())["request"]


def is_2d(run):
    return read_arguments(run)["model"] in PLANS


def read_best_detections(path):
    return {detection["class_id"]: detection for detection in json.loads(path.read_text())["detections"][::-1]}


def read_weights(run):
    if checkpoint := next(run.glob("nnunet_*/fold_*/checkpoint_final.pth"), None):
        return torch.load(checkpoint, weights_only=False)["network_weights"]
    return load_file(next(run.glob("fold_*/weights.safetensors")))


def resume_copy(run, dataset, directory):
    """Repeat the command that began `run`, on a copy in `directory`, and return the scores."""
    settings = {name: value for name, value in read_arguments(run).items() if value is not None}
    options = {name: settings.pop(name) for name in ("model", "seed", "preset") if name in settings}
    folds = "all" if (run / "fold_all").exists() else 0
    out = shutil.copytree(run, directory)
    return nnattn.train(dataset, out=out, folds=folds, settings=settings, device="cpu", **options)


@pytest.fixture(scope="module")
def release_datasets(tmp_path_factory):
    """The training data of `release_0_2_0`: the scans, then the 2D table."""
    directory = tmp_path_factory.mktemp("release")
    return write_blobs(directory / "scans", 5), write_pairs(directory / "pairs", 8, 32)


@pytest.fixture(scope="module")
def format_1_datasets(tmp_path_factory):
    """The training data of `format_1`, by model."""
    directory = tmp_path_factory.mktemp("format_1")
    table = write_pairs(directory / "pairs", 60, 32, seed=3)
    cells = [row.cells for row in read_table(table, ["image"])[1]]
    rows = [[row["image"], "normal" if row["label"] == "No Finding" else "ill"] for row in cells]
    write_table(binary_table := table.with_name("binary.csv"), ["image", "label"], rows)
    scans = write_blobs(directory / "scans", 30)
    return dict.fromkeys(list_models(), scans) | dict.fromkeys(PLANS, table) | {"egdcl": binary_table}


def test_each_model_has_a_stored_run():
    assert {run.name for run in RUNS} == set(list_models())
    assert (len(list(RELEASE.glob("finished/*"))), len(list(RELEASE.glob("unfinished/*")))) == (4, 3)


@pytest.mark.parametrize("run", list(filter(is_2d, EXPECTED_DIRECTORIES)), ids=get_run_id)
def test_a_stored_2d_run_predicts_what_it_did(run, tmp_path):
    path, *_ = nnattn.predict(run, write_pairs(tmp_path / "data", 3, 32), out=tmp_path / "out", device="cpu")
    classes, actual = read_predictions(path)
    expected_classes, expected = read_predictions(EXPECTED_DIRECTORIES[run] / path.name)
    assert classes == expected_classes and [row.report for row in actual] == [row.report for row in expected]
    assert np.allclose([row.probabilities for row in actual], [row.probabilities for row in expected], atol=0.002)


@pytest.mark.parametrize("run", [run for run in EXPECTED_DIRECTORIES if not is_2d(run)], ids=get_run_id)
def test_a_stored_3d_run_predicts_what_it_did(run, tmp_path):
    scans = write_blobs(tmp_path / "data", 1) / "imagesTr"
    (path,) = nnattn.predict(run, scans, out=tmp_path / "out", device="cpu")
    paths = path, EXPECTED_DIRECTORIES[run] / path.name
    if path.suffix == ".gz":
        actual, expected = (np.asarray(nibabel.load(file).dataobj) for file in paths)
        assert np.sum(actual != expected) < 0.01 * np.count_nonzero(expected)
        return
    actual_by_class, expected_by_class = map(read_best_detections, paths)
    assert actual_by_class.keys() == expected_by_class.keys() == {1, 3}
    for class_id, expected in expected_by_class.items():
        actual = actual_by_class[class_id]
        assert (actual["label"], actual["score"]) == (expected["label"], pytest.approx(expected["score"], abs=0.002))
        for key in ("center_mm", "size_mm"):
            assert actual[key] == pytest.approx(expected[key], abs=0.01)


@pytest.mark.parametrize("run", [*RUNS, *sorted(RELEASE.glob("finished/*"))], ids=get_run_id)
def test_resuming_a_finished_run_scores_it_and_keeps_its_weights(run, format_1_datasets, release_datasets, tmp_path):
    if run in RUNS:
        dataset = format_1_datasets[run.name]
        expected = json.loads((RELEASE / "expected/format_1_scores.json").read_text())[run.name]
    else:
        dataset, expected = release_datasets[is_2d(run)], {"cases": 0}
    scores = resume_copy(run, dataset, tmp_path / "run")
    assert {key: scores[key] for key in expected} == pytest.approx(expected, abs=0.02)
    assert (tmp_path / "run/report.html").exists()
    torch.testing.assert_close(read_weights(tmp_path / "run"), read_weights(run), rtol=0, atol=0)


@pytest.mark.parametrize("run", sorted(RELEASE.glob("unfinished/*")), ids=get_run_id)
def test_an_unfinished_run_resumes_to_the_weights_of_its_release(run, release_datasets, tmp_path):
    resume_copy(run, release_datasets[is_2d(run)], tmp_path / "run")
    actual = read_weights(tmp_path / "run")
    expected = load_file(RELEASE / "expected" / run.name / "weights.safetensors")
    initial = torch.load(next(run.glob("fold_all/checkpoint*.pt")))["network"]
    assert actual.keys() == expected.keys()

    def measure_distance(weights):
        # A bias before a norm has a gradient of rounding noise, which Adam scales to a full step.
        return sum((weights[name] - tensor).square().sum() for name, tensor in expected.items() if tensor.dim() > 1)

    assert measure_distance(actual).sqrt() < 0.01 * measure_distance(initial).sqrt()
