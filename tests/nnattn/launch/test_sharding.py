import json
import os
import socket
import subprocess
import sys
import threading
from collections import defaultdict
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

import nnattn
from nnattn.cli import app
from nnattn.launch.sharding import map_sharded
from nnattn_classify.pipeline import predictor
from nnattn_core.device import choose_devices
from nnattn_core.files import write_json
from nnattn_core.outputs import OutputDirectory
from tests.helpers import TESTS_DIRECTORY, write_blobs

STORED = TESTS_DIRECTORY / "stored_runs/format_1"
CPU = torch.device("cpu")
IMAGE_COUNT = 7
# Each rank runs two commands, since its imports take longer than its predictions.
RANK_SCRIPT = """
import runpy, sys
import nnattn
from nnattn_classify.pipeline import predictor

predictor.MAX_BATCH_SIZE, predict_batch = 2, predictor.Predictor.predict_batch
predictor.Predictor.predict_batch = lambda *arguments: print("2D batch", file=sys.stderr) or predict_batch(*arguments)
run, images, out = (sys.argv.pop(1) for _ in range(3))
try:
    nnattn.predict(run, images, out=out, tta=False, attention=True, device="cpu")
except nnattn.InputError as error:
    print(error, file=sys.stderr)
runpy.run_module("nnattn", run_name="__main__")
"""


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    """Three valid scans and a corrupt one."""
    directory = write_blobs(tmp_path_factory.mktemp("data"), cases=3) / "imagesTr"
    (directory / "case_01_bad.nii.gz").write_text("damaged")
    return directory


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """`IMAGE_COUNT` valid images and a corrupt one."""
    directory = tmp_path_factory.mktemp("images")
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(IMAGE_COUNT, 32, 32), dtype=np.uint8)):
        Image.fromarray(pixels).save(directory / f"image_{index}.png")
    (directory / "case_01_bad.png").write_text("damaged")
    return directory


@pytest.fixture
def one_thread():
    """The summation order depends on the thread count."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


def read_results(out):
    return {str(path.relative_to(out)): path.read_bytes() for path in out.rglob("[!.]*") if path.is_file()}


def predict_with_corrupt_scan(run, scans, out, device, **options):
    with pytest.raises(nnattn.InputError, match="case_01_bad") as caught:
        nnattn.predict(run, scans, out=out, tta=False, device=device, **options)
    assert len(caught.value.problems) == 1
    return read_results(out)


@pytest.mark.parametrize(
    ("model", "exported"), [("nndetr", False), ("attention-unet", False), ("attention-unet", True)]
)
def test_two_devices_write_the_same_files_as_one_despite_a_corrupt_scan(scans, tmp_path, one_thread, model, exported):
    run = TESTS_DIRECTORY / "stored_exports/format_1" / model if exported else STORED / model
    expected = predict_with_corrupt_scan(run, scans, tmp_path / "one", "cpu")
    assert len(expected) == 6 and predict_with_corrupt_scan(run, scans, tmp_path / "two", "cpu, cpu") == expected


@pytest.mark.parametrize("model", ["ag-sononet", "tienet"])
def test_two_devices_write_the_same_tables_and_maps_as_one(images, tmp_path, one_thread, monkeypatch, model):
    monkeypatch.setattr(predictor, "MAX_BATCH_SIZE", 2)
    expected = predict_with_corrupt_scan(STORED / model, images, tmp_path / "one", "cpu", attention=True)
    batch_sizes_by_predictor, predict_batch = defaultdict(list), predictor.Predictor.predict_batch

    def record_batch(self, batch, problems):
        batch_sizes_by_predictor[self].append(len(batch))
        return predict_batch(self, batch, problems)

    monkeypatch.setattr(predictor.Predictor, "predict_batch", record_batch)
    assert predict_with_corrupt_scan(STORED / model, images, tmp_path / "two", "cpu,cpu", attention=True) == expected
    assert sum(name.startswith("attention/") for name in expected) == 2 * IMAGE_COUNT
    assert len(batch_sizes_by_predictor) == 2
    assert all(max(sizes) == ensemble.batch_size > 1 for ensemble, sizes in batch_sizes_by_predictor.items())


def test_devices_run_concurrently_and_results_keep_the_case_order():
    barrier, batches = threading.Barrier(2, timeout=60), ["a", "bb", "ccc", "dddd"]

    def predict_batch(worker_name, batch):
        barrier.wait()
        return worker_name, batch

    workers = [(partial(predict_batch, name), CPU) for name in ("first", "second")]
    worker_names, results = zip(*map_sharded("Predicting", workers, batches, len))
    assert list(results) == batches and sorted(worker_names) == ["first", "first", "second", "second"]


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")])
def test_a_failed_allocation_reports_each_case_of_its_batch_and_stops_no_other(images, tmp_path, monkeypatch, error):
    predict_batch = predictor.Predictor.predict_batch

    def fail_last_batch(self, batch, problems):
        if batch[-1].id == f"image_{IMAGE_COUNT - 1}.png":
            raise error
        return predict_batch(self, batch, problems)

    monkeypatch.setattr(predictor, "MAX_BATCH_SIZE", 2)
    monkeypatch.setattr(predictor.Predictor, "predict_batch", fail_last_batch)
    with pytest.raises(nnattn.InputError) as caught:
        nnattn.predict(STORED / "sononet", images, out=tmp_path, device="cpu")
    assert ["more memory" in problem.cause for problem in caught.value.problems] == [False, True, True]
    assert len((tmp_path / "predictions.csv").read_text().splitlines()) == 1 + IMAGE_COUNT - 2


def test_all_gpus_are_the_default_and_an_unknown_one_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_90"])
    assert list(map(str, choose_devices(None))) == ["cuda:0", "cuda:1", "cuda:2"]
    assert list(map(str, choose_devices("cuda:2,cpu"))) == ["cuda:2", "cpu"]
    with pytest.raises(nnattn.InputError, match="cuda:3"):
        choose_devices("cuda:0,cuda:3")


def test_srun_tasks_shard_the_cases_and_write_one_table(scans, images, tmp_path, one_thread, monkeypatch):
    monkeypatch.setattr(predictor, "MAX_BATCH_SIZE", 2)
    expected_2d = predict_with_corrupt_scan(STORED / "ag-sononet", images, tmp_path / "single", "cpu", attention=True)
    out = tmp_path / "out"
    expected = predict_with_corrupt_scan(STORED / "nndetr", scans, out, "cpu")
    with OutputDirectory(out).guard_writes():
        for path in list(out.glob("case_*.json")):  # stale results, which must all be replaced
            write_json(path, {"detections": []})
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_JOB_ID": "1", "SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "127.0.0.1"}
    environment = os.environ | step | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", RANK_SCRIPT, STORED / "ag-sononet", images, tmp_path / "sharded"]
    command += ["predict", STORED / "nndetr", scans, "--no-tta", "--device", "cpu"]
    tasks = [
        subprocess.Popen(
            [*command, "--out", out],
            env=environment | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        logs = [task.communicate(timeout=600)[1] for task in tasks]
    finally:
        for task in tasks:
            task.kill()
    assert [task.returncode for task in tasks] == [2, 2], logs
    assert all("case_01_bad.nii.gz" in log and "case_01_bad.png" in log and "Traceback" not in log for log in logs)
    assert [log.count("2D batch") for log in logs] == [2, 2]
    assert read_results(tmp_path / "sharded") == expected_2d
    assert ["Predicted 3 of 4" in log for log in logs] == [True, False]
    assert read_results(out) == expected


def test_viewer_files_respect_min_score_and_stale_ones_are_removed(scans, tmp_path):
    def run(model, *options):
        arguments = [STORED / model, scans / "case_00.nii.gz", "--out", tmp_path, "--no-tta", *options]
        return CliRunner().invoke(app, ["predict", *map(str, arguments)])

    assert run("nndetr", "--viewers", "--min-score", 0.2).exit_code == 0
    scores = [detection["score"] for detection in json.loads((tmp_path / "case_00.json").read_text())["detections"]]
    markups = json.loads((tmp_path / "slicer/case_00.mrk.json").read_text())["markups"]
    assert 0 < len(markups) == sum(score >= 0.2 for score in scores) < len(scores)
    assert run("nndetr").exit_code == 0
    assert sorted(read_results(tmp_path)) == ["case_00.json", "detections.csv", "findings.csv", "scans.csv"]
    assert "not supported by segmentation" in run("unet", "--viewers").output
    assert "add --viewers" in run("nndetr", "--min-score", 0.2).output
    assert "out of range" in run("nndetr", "--viewers", "--min-score", 20).output
