"""Folds as submitit jobs: on local devices, and on mocks of Slurm's commands."""

import json
import os
import shlex
import sys
from types import SimpleNamespace

import pytest

import nnattn
from nnattn import fanout
from nnattn.cli.training import parse_slurm_options
from nnattn.launch import clusters
from nnattn.launch.clusters import build_sbatch_environment, build_squeue_environment
from nnattn.launch.scheduling import group_by_dependency, resolve_training_config
from nnattn.launch.worker import FoldJob
from tests import toy_task
from tests.helpers import REPOSITORY_ROOT, TINY, write_json

TRAIN_OPTIONS = {"steps": 2, "settings": TINY, "device": "cpu"}
# Runs at the start of each job. It sends the requeue signal in the third step of the first attempt.
PREEMPTION_SCRIPT = """
import os, signal, sys
if "submitit.core._submit" in sys.orig_argv:
    import torch
    from nndet_detr.pipeline.sampling import BatchDataset
    torch.cpu._is_avx512_bf16_supported = lambda: False
    load_batch = BatchDataset._draw_batch
    def record_and_load(self, step):
        with open(os.environ["STEPS"], "a") as file:
            print(step, file=file)
        if step == 2:
            os.kill(os.getpid(), signal.SIGUSR2)
        return load_batch(self, step)
    BatchDataset._draw_batch = record_and_load
"""
SBATCH = """
import json, os, pathlib, re, sys
directory, script = pathlib.Path(__file__).parent, pathlib.Path(sys.argv[1]).read_text()
if "--partition=closed" in script:
    sys.exit("invalid partition")
number = 101 + len(list(directory.glob("*.sh")))
(directory / f"{number}.sh").write_text(script)
variables = {name: value for name, value in os.environ.items() if name[0] == "S"}
(directory / f"{number}.json").write_text(json.dumps(variables))
with open(directory / "queue", "a") as queue:
    print(number, re.search("--job-name=(.*)", script)[1], file=queue)
print("Submitted batch job", number)
"""

pytestmark = pytest.mark.skipif(os.name != "posix", reason="submitit needs POSIX signals")


def read_json(path):
    return json.loads(path.read_text())


def build_config(out, **arguments):
    return resolve_training_config({"dataset": "data", "out": out} | arguments)


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """Mock commands that record the scripts and a queue, and run nothing."""
    bin_directory = tmp_path / "bin"
    bin_directory.mkdir()
    (bin_directory / "queue").touch()
    (bin_directory / "sbatch.py").write_text(SBATCH)
    commands = {
        "sbatch": [sys.executable, bin_directory / "sbatch.py"],
        "squeue": ["cat", bin_directory / "queue"],
        "srun": ["false"],
    }
    for name, command in commands.items():
        (bin_directory / name).write_text(
            f"#!/bin/sh\n{shlex.join(map(str, command))} {'$1' * (name == 'sbatch')}\n".replace("$1", '"$1"')
        )
        (bin_directory / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{bin_directory}{os.pathsep}{os.environ['PATH']}")
    return bin_directory


def test_a_preempted_job_is_requeued_and_equals_an_uninterrupted_run(dataset, tmp_path, monkeypatch):
    options = TRAIN_OPTIONS | {"steps": 5, "folds": 0}
    nnattn.train(dataset, out=tmp_path / "unbroken", **options)
    (tmp_path / "sitecustomize.py").write_text(PREEMPTION_SCRIPT)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *filter(None, sys.path)]))
    monkeypatch.setenv("STEPS", str(tmp_path / "steps"))
    scores = nnattn.train(dataset, out=tmp_path / "run", slurm={"cluster": "local"}, **options)

    (log,) = (tmp_path / "run/jobs").glob("*.out")
    assert "Requeued job" in log.read_text()
    assert (tmp_path / "steps").read_text().split() == list("01234")
    assert scores["cases"] == 1
    actual, expected = (read_json(tmp_path / name / "fold_0/history.json")["losses"] for name in ("run", "unbroken"))
    assert [row["loss"] for row in actual] == pytest.approx([row["loss"] for row in expected], rel=1e-3)
    assert not list((tmp_path / "run").glob("**/*.pkl"))


def test_folds_run_on_several_devices_and_fail_independently(tmp_path, monkeypatch):
    toy_task.register_task(monkeypatch)  # its jobs start without importing nnU-Net
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY_ROOT), prepend=os.pathsep)
    run = tmp_path / "run"
    arguments = {"dataset": toy_task.write_samples(tmp_path / "samples"), "out": run, "model": "linear", "steps": 2}
    nnattn.train(**arguments, folds=0, device="cpu")
    (run / "fold_2").mkdir()
    (run / "fold_2/checkpoint.pt").write_text("damaged")
    logged = []
    logger = SimpleNamespace(log_metrics=lambda row, step: logged.append((min(row)[:6], step)))  # cannot be pickled
    logger.log_hyperparams = logger.save = logger.finalize = lambda *_: None
    with pytest.raises(nnattn.InputError, match=r"(?s)checkpoint.pt: is damaged.*the log is .*_log.out"):
        fanout.train_all([arguments | {"folds": "0,1,2", "device": "cpu,cpu", "logger": logger}])
    assert logged == [("fold_1", 1), ("fold_1", 2)]
    assert "<b>Stopped</b> before the end of fold 2" in (run / "report.html").read_text("utf-8")
    assert list(read_json(run / "metrics.json")["by_fold"]) == ["0", "1"]
    assert len(list(run.glob("jobs/*.out"))) == 2  # none for the finished fold


def test_one_device_trains_sequentially_and_each_call_writes_source_json(dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainings = [{"dataset": dataset.name, "out": name, "folds": 0} | TRAIN_OPTIONS | {"steps": 1} for name in "ab"]
    fanout.train_all(trainings)
    assert not list(tmp_path.glob("*/jobs"))
    (tmp_path / "b/source.json").unlink()
    nnattn.train(**trainings[1])
    patients = {f"case_0{number}": f"case_0{number}" for number in range(5)}
    for name in "ab":
        expected = {"dataset": str(dataset.resolve()), "patients": patients, "patient_sources": []}
        assert read_json(tmp_path / name / "source.json") == expected


def test_a_training_waits_for_the_run_that_it_starts_from():
    first, other, tuned = (
        build_config("a"),
        build_config("b"),
        build_config("c", init="a/nnunet_3d_fullres"),
    )
    assert group_by_dependency([first, tuned, other]) == [[first, other], [tuned]]


def test_queued_jobs_are_not_submitted_twice_and_a_lost_one_shows_its_log(dataset, tmp_path, slurm, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    run, text = tmp_path / "a run; $(x)", "gpu; touch 'x' $(y)"
    options = {"folds": "0,1", "slurm": {"partition": text, "time": "2h", "gpus": "4", "nodes": 2}, "steps": 2}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(clusters.SlurmCluster, "is_running", raise_interrupt)
        nnattn.train(dataset, out=run, **options)
    assert not (run / "run.json").exists()  # a job plans, on its GPU
    lines = [shlex.split(line) for line in (slurm / "101.sh").read_text().splitlines()]
    flags = {line[1] for line in lines if line[:1] == ["#SBATCH"]}
    assert {f"--partition={text}", "--time=120", "--gpus-per-node=4", "--ntasks-per-node=4", "--nodes=2"} <= flags
    assert lines[-1][0] == "srun"
    assert lines[-1][-1] == str(run / "jobs")

    def clear_queue_and_poll(self, job_id, is_running=clusters.SlurmCluster.is_running):
        (slurm / "queue").write_text("")
        return is_running(self, job_id)

    write_json(run / "jobs/101_outcome.json", [])
    (run / "jobs/102_0_log.out").write_text("slurmstepd: out of memory\n")
    monkeypatch.setattr(clusters, "QUEUE_POLL_SECONDS", -1)
    monkeypatch.setattr(clusters.SlurmCluster, "is_running", clear_queue_and_poll)
    with pytest.raises(nnattn.InputError, match=r"(?s)^Fold 1 of .*job 102.*out of memory"):
        nnattn.train(dataset, out=run, **options)
    assert len(list(slurm.glob("*.sh"))) == 2


@pytest.mark.parametrize("job_variables", [{}, {"SLURM_JOB_ID": "7", "SLURM_MEM_PER_CPU": "10", "SRUN_DEBUG": "3"}])
def test_sbatch_gets_the_sites_variables_but_not_an_enclosing_jobs(tmp_path, slurm, monkeypatch, job_variables):
    inherited = {"SLURM_CONF": "/site/slurm.conf", "SBATCH_ACCOUNT": "lab", "SBATCH_GRES": "gpu:a100:1"}
    overridden = {"SBATCH_PARTITION": "short", "SBATCH_JOB_NAME": "mine", "SBATCH_OUTPUT": "/dev/null"}
    for name, value in (inherited | overridden | job_variables).items():
        monkeypatch.setenv(name, value)
    before = dict(os.environ)
    clusters.create_cluster({"partition": "long"}).submit_job(
        FoldJob(build_config("run"), "0"), "name", tmp_path / "jobs"
    )
    actual = read_json(slurm / "101.json")
    assert inherited.items() <= actual.items() and not actual.keys() & (overridden | job_variables)
    assert "--gpus-per-node" not in (slurm / "101.sh").read_text()  # sbatch refuses it beside --gres=gpu
    assert dict(os.environ) == before


def test_explicit_gpus_replace_the_environments_and_squeue_is_not_filtered():
    environment = {"SBATCH_GRES": "gpu:1", "SQUEUE_STATES": "R", "SBATCH_CLUSTERS": "other", "SLURM_HINT": "x"}
    assert build_sbatch_environment(environment, ["gpus"]).keys() == environment.keys() - {"SBATCH_GRES"}
    for_squeue = build_squeue_environment(environment)
    assert "SQUEUE_STATES" not in for_squeue and for_squeue["SLURM_CLUSTERS"] == "other"


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        ("partition=a\ntouch x", "partition: cannot be"),
        ("partition=closed", "invalid partition"),
        ("queue=a", "is not a setting"),
        ("time=60", "--slurm time=60: is not a duration"),
        ("time=2m", "no time to train"),
        ("gpus", "has no '='"),
    ],
)
def test_bad_slurm_options_are_refused(dataset, tmp_path, slurm, pair, message):
    with pytest.raises(nnattn.InputError, match=message):
        nnattn.train(dataset, out=tmp_path / "run", slurm=parse_slurm_options([pair]))
    assert not list(slurm.glob("*.sh"))
