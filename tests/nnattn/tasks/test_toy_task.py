"""A task from outside the package passes through every verb, after one line in the registry."""

import pytest
from typer.testing import CliRunner

import nnattn
from nnattn.cli import app
from nnattn_core.files import read_json
from tests.toy_task import SAMPLES_FILE, register_task, write_samples


@pytest.fixture(scope="module", autouse=True)
def _register_task():
    with pytest.MonkeyPatch.context() as patch:
        register_task(patch)
        yield


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return write_samples(tmp_path_factory.mktemp("toy") / "samples")


@pytest.fixture(scope="module")
def linear_run(samples):
    nnattn.train(samples, out=samples.with_name("linear"), model="linear", folds="0,1", device="cpu")
    return samples.with_name("linear")


def run_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_check(samples):
    assert nnattn.check(samples)["validation_cases"] == [6, 6, 6]
    assert "18 feature vectors" in run_command("check", samples)


def test_train(samples, linear_run):
    scores = read_json(linear_run / "metrics.json")
    assert (scores["cases"], list(scores["by_fold"])) == (12, ["0", "1"])
    assert scores["closeness"] > 0.9
    assert len(list(linear_run.glob("predictions/*.value"))) == 12
    assert "Closeness" in (linear_run / "report.html").read_text(encoding="utf-8")
    options = ["--model", "linear", "--folds", "0,1", "--device", "cpu"]
    assert f"{scores['closeness']:.3f}" in run_command("train", samples, "--out", linear_run, *options)


def test_train_calibrates_the_step_count(samples, tmp_path):
    nnattn.train(samples, out=tmp_path / "run", model="linear", folds="all", time=0.1, device="cpu")
    assert "measured" in read_json(tmp_path / "run/plan.json")["steps"]["reason"]


def test_train_checks_for_leakage(samples, linear_run, tmp_path):
    options = {"out": tmp_path / "run", "model": "linear", "init": linear_run, "device": "cpu", "steps": 1}
    with pytest.raises(nnattn.InputError, match="has no fold 2 to start from"):
        nnattn.train(samples, folds=2, **options)
    scores = nnattn.train(samples, settings={"learning_rate": 1e-9}, **options)
    assert scores["closeness"] == pytest.approx(read_json(linear_run / "metrics.json")["closeness"])
    assert list(scores["by_fold"]) == ["0", "1"]


def test_another_tasks_model_names_the_models_that_fit(samples, tmp_path):
    with pytest.raises(nnattn.InputError, match=r"(?s)holds no 3D scans for nndetr.*--model of linear, bounded"):
        nnattn.train(samples, out=tmp_path / "run")


def test_predict_and_evaluate(samples, linear_run, tmp_path):
    assert len(nnattn.predict(linear_run, samples, out=tmp_path / "out", device="cpu")) == 18
    assert nnattn.evaluate(tmp_path / "out", samples)["closeness"] > 0.9
    assert "Closeness" in run_command("evaluate", tmp_path / "out", samples)


def test_a_call_saves_the_commands_value(samples, linear_run, tmp_path):
    case, sample = next(iter(read_json(samples / SAMPLES_FILE).items()))
    result = nnattn.load_model(linear_run, device="cpu")(sample["features"], case_id=case)
    nnattn.predict(linear_run, samples, out=tmp_path / "command", device="cpu")
    (path,) = result.save_outputs(tmp_path / "call")
    assert read_json(path) == pytest.approx(read_json(tmp_path / "command" / path.name), abs=1e-5)


def test_export_predicts_as_the_run_does(samples, linear_run, tmp_path):
    export = nnattn.export(linear_run, out=tmp_path / "export")
    expected = nnattn.predict(linear_run, samples, out=tmp_path / "expected", device="cpu")
    actual = nnattn.predict(export, samples, out=tmp_path / "actual", device="cpu")
    assert list(map(read_json, actual)) == pytest.approx(list(map(read_json, expected)), abs=1e-5)


def test_benchmark_and_compare(samples, linear_run, tmp_path):
    result = nnattn.benchmark(samples, out=tmp_path / "benchmark", models="linear,bounded", folds="0,1", device="cpu")
    (group,) = result["groups"]
    assert (group["job"], [row["name"] for row in group["runs"]]) == ("regression", ["linear", "bounded"])
    comparison = nnattn.compare([tmp_path / "benchmark/samples/bounded", linear_run], out=tmp_path / "comparison")
    assert comparison["pairs"][0]["better"] == "linear"
