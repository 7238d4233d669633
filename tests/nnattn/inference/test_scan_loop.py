import threading

import numpy as np
import pytest
import SimpleITK as sitk
from typer.testing import CliRunner

import nnattn
from nnattn.cli import app
from nnattn.tasks import scan_prediction
from nnattn_core.passes import PassScheduler
from tests.helpers import TESTS_DIRECTORY, write_blobs

STORED = TESTS_DIRECTORY / "stored_runs/format_1"
TIMEOUT_SECONDS = 60


def patch_batches(monkeypatch, on_batch):
    run_batch = PassScheduler._run_batch
    monkeypatch.setattr(
        PassScheduler, "_run_batch", lambda self, function, jobs: on_batch(jobs) or run_batch(self, function, jobs)
    )


@pytest.mark.parametrize("model", ["nndetr", "attention-unet"])
def test_only_exhaustive_prediction_runs_the_network_on_all_air(model, tmp_path, monkeypatch):
    batches = []
    patch_batches(monkeypatch, batches.append)
    voxels = np.ones((36, 32, 96), np.int16)
    voxels[4:8, 4:12, 4:12] = 100
    sitk.WriteImage(sitk.GetImageFromArray(voxels), tmp_path / "scan.nii.gz")

    def count_passes(*options):
        batches.clear()
        arguments = [STORED / model, tmp_path / "scan.nii.gz", "--out", tmp_path / "out", "--no-tta", *options]
        assert CliRunner().invoke(app, ["predict", *map(str, arguments)]).exit_code == 0
        return sum(map(len, batches))

    assert 1 < count_passes() < count_passes("--exhaustive")


def test_the_next_scan_is_read_while_the_network_runs(tmp_path, monkeypatch):
    scans, read_scan = write_blobs(tmp_path / "data", cases=2) / "imagesTr", scan_prediction.read_scan
    is_first_read, is_running, is_read = threading.Lock(), threading.Event(), threading.Event()

    def read_second_scan_late(*arguments):
        if not is_first_read.acquire(blocking=False):
            assert is_running.wait(TIMEOUT_SECONDS)
            is_read.set()
        return read_scan(*arguments)

    def wait_for_second_scan(_):
        is_running.set()
        assert is_read.wait(TIMEOUT_SECONDS)

    monkeypatch.setattr(scan_prediction, "read_scan", read_second_scan_late)
    patch_batches(monkeypatch, wait_for_second_scan)
    assert len(nnattn.predict(STORED / "nndetr", scans, out=tmp_path / "out", tta=False)) == 2


def test_an_interruption_starts_no_further_scan_and_leaves_no_partial_file(tmp_path, monkeypatch):
    scans, calls = write_blobs(tmp_path / "data", cases=6) / "imagesTr", []

    def interrupt_first_batch(jobs):
        calls.append(jobs)
        if len(calls) == 1:
            raise KeyboardInterrupt

    patch_batches(monkeypatch, interrupt_first_batch)
    with pytest.raises(KeyboardInterrupt):
        nnattn.predict(STORED / "nndetr", scans, out=tmp_path / "out")
    assert len(list((tmp_path / "out").glob("*.json"))) <= 3
    assert not [path for path in (tmp_path / "out").rglob("*") if "partial" in path.name]
