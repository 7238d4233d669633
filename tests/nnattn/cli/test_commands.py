import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from nnattn.cli import app


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_help_loads_no_heavy_library():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "nnattn", "--help"], capture_output=True, encoding="utf-8"
    )
    assert "evaluate" in result.stdout
    assert "torch" not in result.stderr
    assert "numpy" not in result.stderr


def test_predict_then_evaluate(trained, tmp_path):
    data, run_directory = trained
    assert run_command("predict", run_directory, data / "imagesTr", "--out", tmp_path, "--no-tta").exit_code == 0
    scores = json.loads(run_command("evaluate", tmp_path, data / "labelsTr", "--json", "--set", "labels=3").stdout)
    assert scores["objects"] == 30
    assert min(scores["ap_iou_0.1"], scores["froc"]) > 0.9
    assert "AP at IoU 0.1" in run_command("evaluate", tmp_path, data / "labelsTr").stdout


def test_check_describes_a_good_data_set(dataset):
    result = run_command("check", dataset, "--set", "labels=bright,3", "--set", "one_box_per_label=true")
    assert result.exit_code == 0
    assert "Class 3 (dark): 5 objects" in result.stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model", "yolo"], "not a known model"),
        (["--preset", "paper"], "does not cover nndetr"),
        (["--preset", "lidc", "--model", "dino"], "choose from paper, paper-cada"),
        (["--set", "denoising_queries=8", "--steps", "1"], "only dino"),
        (["--preset", "paper", "--model", "sononet", "--init", "source"], "both set the network"),
        (["--time", "10"], "with a unit"),
        (["--time", "1m", "--steps", "5"], "contradict"),
        (["--steps", "0"], "greater than 0"),
        (["--folds", "7"], "not among the splits"),
        (["--folds", "a"], "not a list of folds"),
        (["--device", "cuda:99"], "no such device"),
        (["--set", "quries=5"], "is not a setting"),
        (["--set", "patch_size=32,32"], "at least 3 items"),
        (["--set", "labels=liver"], "has no label liver"),
        (["--set", "width=30", "--steps", "1"], "multiples of"),
        (["--plan", "absent.json"], "cannot be read"),
    ],
)
def test_a_bad_option_ends_with_status_2_and_a_remedy(dataset, tmp_path, options, message):
    result = run_command("train", dataset, "--out", tmp_path / "run", *options)
    assert result.exit_code == 2
    assert message in result.stderr
    assert "Remedy:" in result.stderr
    assert not (tmp_path / "run/run.json").exists()


def test_the_run_goes_neither_into_the_data_set_nor_over_other_files(dataset, tmp_path):
    assert "only read" in run_command("train", dataset, "--out", dataset / "run").stderr
    assert "is not a run" in run_command("train", dataset, "--out", tmp_path).stderr
