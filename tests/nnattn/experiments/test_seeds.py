"""Training, pooling and reporting several seeds, on the toy task, whose trainings take milliseconds."""

import shutil
from statistics import fmean, stdev

import pytest

import nnattn
from nnattn.experiments.reports import BENCHMARK_FILES, COMPARISON_FILES
from nnattn_core.files import read_json, write_json
from tests.nnattn.experiments.test_experiments import read_rows
from tests.toy_task import register_task, write_samples

MODELS = "linear,linear:learning_rate=0.001"
OPTIONS = {"folds": 0, "steps": 10, "device": "cpu"}


@pytest.fixture(scope="module", autouse=True)
def _register_task_without_plots():
    with pytest.MonkeyPatch.context() as patch:
        register_task(patch)
        patch.setattr("nnattn.report.plots.to_data_uri", lambda figure: "")
        yield


def get_mtimes(*directories):
    paths = (path for directory in directories for path in directory.rglob("*") if path.is_file())
    return {
        path: path.stat().st_mtime_ns for path in paths if path.name != "source.json" and "/." not in path.as_posix()
    }


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A benchmark of one model with --seed, to which a second command adds a model and two seeds."""
    root = tmp_path_factory.mktemp("seeds")
    data, out, options = write_samples(root / "samples"), root / "out", OPTIONS | {"cache": root / "cache"}
    first = nnattn.benchmark(data, models="linear", seed=1, out=out, **options)
    before = get_mtimes(out / "samples", root / "cache/scores")
    return root, first, before, nnattn.benchmark(data, models=MODELS, seeds="0,1,2", out=out, **options)


def test_added_seeds_and_models_leave_the_earlier_run_and_its_scores_untouched(study):
    root, _, before, result = study
    assert any(path.suffix == ".npz" for path in before) and before.items() < get_mtimes(root).items()
    names = ["linear-seed0", "linear", "linear-seed2", *(f"linear_learning_rate-0.001-seed{n}" for n in range(3))]
    entries = [entry for row in result["groups"][0]["runs"] for entry in row["by_seed"]]
    assert [entry["run"] for entry in entries] == [f"samples/{name}" for name in names]
    requests = [read_json(root / "out" / entry["run"] / "run.json")["request"] for entry in entries]
    assert [(r["seed"], r["learning_rate"]) for r in requests] == [(n, lr) for lr in (None, 0.001) for n in range(3)]


def test_the_table_has_the_mean_and_spread_of_the_runs_own_scores(study):
    out = study[0] / "out"
    rows, seed_rows = read_rows(out / "benchmark.csv"), read_rows(out / "benchmark_seeds.csv")
    assert [row["model"] for row in rows] == MODELS.split(",")
    for row, seeds in zip(rows, (seed_rows[:3], seed_rows[3:])):
        expected = [read_json(out / seed["run"] / "metrics.json")["closeness"] for seed in seeds]
        assert len(set(expected)) == 3 and [float(seed["closeness"]) for seed in seeds] == pytest.approx(expected)
        assert (float(row["closeness"]), float(row["closeness_sd"])) == pytest.approx(
            (fmean(expected), stdev(expected))
        )


def test_only_a_single_seed_is_noted(study):
    _, first, _, result = study
    assert "covers only the choice of patients" in first["notes"][0] and not result["notes"]


def test_compare_pools_the_seeds_and_writes_the_same_files(study, tmp_path):
    root, *_, result = study
    runs = [root / "out" / entry["run"] for row in result["groups"][0]["runs"] for entry in row["by_seed"]]
    actual = nnattn.compare(runs, out=tmp_path, cache=root / "cache")
    assert [row["name"] for row in actual["runs"]] == ["linear", "linear_learning_rate-0.001"]
    (pair,), (expected,) = read_rows(tmp_path / COMPARISON_FILES.pairs), read_rows(root / "out" / BENCHMARK_FILES.pairs)
    assert {key for key in expected if pair[key] != expected[key]} <= {"second", "verdict", "better"}
    assert float(pair["p"]) == max(float(pair["p_seeds"]), float(pair["p_patients"]))
    assert all((tmp_path / name).exists() for name in COMPARISON_FILES)


def test_no_seed_is_called_better_than_another(study, tmp_path):
    runs = [shutil.copytree(study[0] / "out/samples" / name, tmp_path / name) for name in ("linear", "linear-seed0")]
    for path in runs[1].glob("fold_0/predictions/*"):
        write_json(path, 100)
    result = nnattn.compare(runs, out=tmp_path / "out")
    (pair,) = result["pairs"]
    assert pair["p_holm"] < 0.05 and pair["better"] is None and "differ only in their seed" in pair["verdict"]
    assert [row["seeds"] for row in result["runs"]] == [[1], [0], [1, 0]]


def test_a_copy_is_no_new_seed_and_changed_predictions_are_scored_again(study, tmp_path):
    run = study[0] / "out/samples/linear"
    copy = shutil.copytree(run, tmp_path / "copy")
    assert "score the same" in nnattn.compare([run, copy], out=tmp_path / "out")["pairs"][0]["verdict"]
    for path in copy.glob("fold_0/predictions/*"):
        write_json(path, 100)
    assert nnattn.compare([run, copy], out=tmp_path / "out")["pairs"][0]["better"] == "linear"


def test_one_seed_continues_its_run_and_names_the_others(study, tmp_path):
    out = shutil.copytree(study[0] / "out", tmp_path / "out")
    result = nnattn.benchmark(study[0] / "samples", models="linear", seed=2, out=out, **OPTIONS)
    assert result["groups"][0]["runs"][0]["run"] == "samples/linear-seed2" and "--seeds 0,1,2" in result["notes"][-1]
