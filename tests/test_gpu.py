"""Tests that need a GPU. A fast path that falls back prints NNATTN_DISABLE on standard error."""

import json
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import torch

import nnattn
from nnattn_core.data.device_preprocessing import can_preprocess_on
from nnattn_core.training import cuda_graphs, device_data, loop
from nnattn_core.training.monitoring import Monitor
from nndet_detr.losses.targets import pad_targets
from nndet_detr.losses.total import compute_detector_losses
from nndet_detr.models import build_network
from nndet_detr.pipeline.fitting import pad_batch
from nndet_detr.planning.plan import MODELS
from tests.helpers import TINY, build_tiny_plan, write_blobs

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = torch.device("cuda:0")


@pytest.fixture(autouse=True)
def _limit_loaders(monkeypatch):
    monkeypatch.setenv("NNATTN_LOADERS", "2")


def make_batches(count):
    generator, box = torch.Generator().manual_seed(0), torch.tensor([[2.0, 3, 4, 8, 9, 12]])
    counts = [(1 + step % 3, step % 2) for step in range(count)]
    return [
        (
            torch.randn(2, 1, 16, 24, 32, generator=generator),
            pad_targets([box + 2 * torch.arange(n)[:, None] for n in pair], [torch.arange(n) % 2 for n in pair]),
            torch.ones(2, 3),
        )
        for pair in counts
    ]


def train_detector(plan, checkpoint, losses=compute_detector_losses):
    with loop.seed_initialisation([0]):
        module = loop.StepModule(build_network(plan, 1, 2), losses, plan, pad_batch)
    history = loop.fit(module, make_batches(plan.steps), GPU, checkpoint, "")
    return [row["loss"] for row in history["losses"]]


@pytest.mark.parametrize(("model", "optimizer"), [*((model, "muon") for model in MODELS), ("dino", "adamw")])
def test_captured_steps_follow_the_eager_ones(model, optimizer, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("NNATTN_PRECISION", "float32")
    plan = build_tiny_plan(model, steps=10, optimizer=optimizer, dropout=0.1 * (model != "nndetr"), learning_rate=5e-4)
    captures, capture = [], cuda_graphs.CapturedStep._capture_graph
    monkeypatch.setattr(
        cuda_graphs.CapturedStep, "_capture_graph", lambda *arguments: captures.append(1) or capture(*arguments)
    )
    actual = train_detector(plan, tmp_path / "checkpoint")
    monkeypatch.setenv("NNATTN_DISABLE", "graph")
    assert actual == pytest.approx(train_detector(plan, tmp_path / "checkpoint"), rel=0.02)
    assert len(captures) == 3 and "NNATTN_DISABLE" not in capsys.readouterr().err


def test_a_step_that_cannot_be_captured_runs_eagerly(tmp_path, capsys):
    def read_losses(*arguments):
        losses = compute_detector_losses(*arguments)
        losses["box"].item()
        return losses

    losses = train_detector(build_tiny_plan("dino", steps=6), tmp_path / "checkpoint", read_losses)
    assert len(losses) == 6 and "CUDA graph failed" in capsys.readouterr().err
    assert losses == pytest.approx(train_detector(build_tiny_plan("dino", steps=6), tmp_path / "checkpoint"), rel=0.05)
    assert "NNATTN_DISABLE" not in capsys.readouterr().err


@pytest.mark.parametrize("model", ["nndetr", "attention-unet"])
def test_a_run_moves_between_the_gpu_and_the_cpu(model, dataset, tmp_path, monkeypatch, capsys):
    options = {"out": tmp_path / "run", "model": model, "folds": 0, "steps": 18}
    options["settings"] = TINY if model == "nndetr" else {"patch_size": [16, 16, 16], "channels": [8, 8, 16]}
    record_step = Monitor.record_step

    def stop_after_six_steps(monitor, *arguments):
        monitor.interrupted = monitor.module.steps_done in (6, 12)
        return record_step(monitor, *arguments)

    monkeypatch.setattr(Monitor, "record_step", stop_after_six_steps)
    for device in ("cuda", "cpu"):
        with pytest.raises(KeyboardInterrupt):
            nnattn.train(dataset, device=device, **options)
    assert nnattn.train(dataset, device="cuda", **options)["cases"] == 1
    assert len(json.loads((tmp_path / "run/fold_0/history.json").read_text())["losses"]) == 18
    assert "NNATTN_DISABLE" not in capsys.readouterr().err


def test_a_small_data_set_and_its_preprocessing_are_on_the_gpu(dataset, tmp_path, monkeypatch):
    copy_to_device, devices = device_data._copy_to_device, set()

    def record_devices(*arguments):
        arrays = copy_to_device(*arguments)
        devices.update(array.device for array in arrays.values())
        return arrays

    monkeypatch.setattr(device_data, "_copy_to_device", record_devices)
    nnattn.train(dataset, out=tmp_path / "run", folds=0, steps=8, settings=TINY, device="cuda:0")
    assert devices == {GPU} and can_preprocess_on(GPU, (1, 64, 64, 64), (32, 32, 32))


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_a_detector_learns(precision, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("NNATTN_PRECISION", precision)
    data = write_blobs(tmp_path / "data", cases=30)
    scores = nnattn.train(data, out=tmp_path / "run", folds=0, steps=400, settings=TINY, device="cuda")
    assert scores["ap_iou_0.1"] > 0.9 and "NNATTN_DISABLE" not in capsys.readouterr().err


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_a_unet_learns_and_labels_as_on_the_cpu(precision, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("NNATTN_PRECISION", precision)
    data, run = write_blobs(tmp_path / "data", cases=10), tmp_path / "run"
    settings = {"patch_size": [16, 24, 24], "channels": [16, 16, 32], "batch_size": 2}
    nnattn.train(data, out=run, model="attention-unet", folds=0, steps=300, settings=settings, device="cuda")
    scan = Path("imagesTr/case_00.nii.gz")
    [on_gpu] = nnattn.predict(run, data / scan, out=tmp_path / "gpu", device="cuda")
    monkeypatch.setenv("NNATTN_PRECISION", "float32")
    [on_cpu] = nnattn.predict(run, data / scan, out=tmp_path / "cpu", device="cpu")
    paths = (on_gpu, on_cpu, data / "labelsTr" / scan.name)
    actual, expected, reference = (sitk.GetArrayFromImage(sitk.ReadImage(path)) for path in paths)
    assert np.mean(actual == expected) > 0.999 and np.mean((actual == reference)[actual + reference > 0]) > 0.8
    assert "NNATTN_DISABLE" not in capsys.readouterr().err
