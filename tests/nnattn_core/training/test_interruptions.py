"""After any interruption, the same command resumes the run."""

import os
import signal
import socket
import subprocess
import sys

import pytest
import torch

import nnattn
from nnattn_core import files
from nnattn_core.training import loading, loop
from nndet_detr.pipeline.sampling import BatchDataset
from tests.helpers import REPOSITORY_ROOT, TINY


def train_tiny_run(dataset, out, **options):
    return nnattn.train(dataset, out=out, **{"folds": 0, "steps": 6, "settings": TINY, "device": "cpu"} | options)


def patch_batch_at_step(monkeypatch, step, action):
    original = BatchDataset.__getitem__
    monkeypatch.setattr(
        BatchDataset, "__getitem__", lambda self, n: action(original(self, n)) if n == step else original(self, n)
    )


@pytest.mark.parametrize("model", ["nndetr", "attention-unet"])
def test_kills_at_random_times_lose_nothing(tmp_path, model):
    script = REPOSITORY_ROOT / "benchmarks/kills.py"
    result = subprocess.run(
        [sys.executable, script, model, tmp_path, "--kills", "4"], capture_output=True, encoding="utf-8"
    )
    assert "all runs equal the uninterrupted one" in result.stdout, result.stderr[-3000:]


def test_sigint_saves_the_current_step(dataset, tmp_path, monkeypatch):
    handler = signal.getsignal(signal.SIGINT)
    patch_batch_at_step(monkeypatch, 2, lambda batch: os.kill(os.getpid(), signal.SIGINT) or batch)
    with pytest.raises(KeyboardInterrupt):
        train_tiny_run(dataset, tmp_path / "run")
    assert torch.load(tmp_path / "run/fold_0/checkpoint.pt")["steps_done"] == 3
    assert signal.getsignal(signal.SIGINT) is handler
    assert train_tiny_run(dataset, tmp_path / "run")["cases"] == 1


def test_a_nan_keeps_the_last_good_weights(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_SECONDS", 0)
    patch_batch_at_step(monkeypatch, 3, lambda batch: (batch[0] * torch.nan, *batch[1:]))
    with pytest.raises(nnattn.InputError, match="the loss became nan by step 4"):
        train_tiny_run(dataset, tmp_path / "run")
    checkpoint = torch.load(tmp_path / "run/fold_0/checkpoint.pt")
    assert checkpoint["steps_done"] == 3
    assert all(weights.isfinite().all() for weights in checkpoint["network"].values())


@pytest.mark.skipif(loading.START_METHOD != "fork", reason="the loader must inherit the fault")
def test_a_dead_loader_stops_the_run_with_the_cause(dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("NNATTN_LOADERS", "1")
    patch_batch_at_step(monkeypatch, 4, lambda _: os.kill(os.getpid(), signal.SIGBUS))
    with pytest.raises(nnattn.InputError, match=r"A loader process: died.*shared memory"):
        train_tiny_run(dataset, tmp_path / "run")


def test_a_full_disk_is_named_and_leaves_the_old_file(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    files.write_text(tmp_path / "a.json", "old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"No space left.*a\.json"):
        files.write_text(tmp_path / "a.json", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_only_abandoned_partial_files_are_removed(tmp_path):
    old, new = f".partial-{'0' * 32}", f".partial-{'1' * 32}"
    for name in (old, new, ".partial-of-a-user", "kept"):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, None if name == new else (0, 0))
    files.remove_partials(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == [new, ".partial-of-a-user", "kept"]


@pytest.mark.parametrize("model", ["nndetr", "unet"])
def test_training_and_prediction_open_no_connection(dataset, tmp_path, monkeypatch, model):
    network_calls = []
    for name in ("connect", "connect_ex", "sendto"):
        monkeypatch.setattr(socket.socket, name, lambda *arguments: network_calls.append(arguments))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *arguments, **_: network_calls.append(arguments))
    train_tiny_run(dataset, tmp_path / "run", model=model, steps=1, settings={"patch_size": [16, 16, 16]})
    nnattn.predict(tmp_path / "run", dataset / "imagesTr/case_00.nii.gz", out=tmp_path / "out", tta=False)
    assert not network_calls
