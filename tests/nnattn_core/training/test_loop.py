"""The loop that all models share: loader workers, signals, seeds, float16 and the choice of a GPU."""

import os
import signal
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

from nnattn_core.device import choose_device
from nnattn_core.errors import InputError
from nnattn_core.training import loading, loop, monitoring, ranks
from tests.helpers import REPOSITORY_ROOT, build_tiny_plan

CPU = torch.device("cpu")
# It has no __main__ guard. With `stop`, a worker sends SIGTERM to the process group, as torchrun and Slurm do.
SCRIPT = """
import os, pathlib, sys, torch
from nnattn_core.training import loading, loop
from tests.nnattn_core.training.test_loop import RandomBatches, make_module
print("started", flush=True)
loading.START_METHOD, directory = sys.argv[1], pathlib.Path(sys.argv[2])
batches = RandomBatches(signal_step=5 if "stop" in sys.argv else None)
loop.fit(make_module(steps=40), batches, torch.device("cpu"), directory / "checkpoint", "")
"""


class RandomBatches(torch.utils.data.Dataset):
    def __init__(self, seed=0, overflow_steps=(), signal_step=None):
        self.seed, self.overflow_steps, self.signal_step = [seed], overflow_steps, signal_step

    def __getitem__(self, step):
        if step == self.signal_step:
            os.killpg(0, signal.SIGTERM)
        loop.seed_batch([0], step)
        return (torch.randn(8, 4) * (1e6 if step in self.overflow_steps else 1),)


def make_module(steps=6):
    config = SimpleNamespace(optimizer="adamw", learning_rate=0.01, weight_decay=0, gradient_clip=1, steps=steps)
    with loop.seed_initialisation([0]):
        network = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 1))
    return loop.StepModule(network, lambda network, x: {"square": network(x).float().square().mean()}, config)


def train_weights(checkpoint, batches):
    module = make_module()
    loop.fit(module, batches, CPU, checkpoint, "")
    return torch.cat([value.flatten() for value in module.network.state_dict().values()])


def run_script(directory, *arguments):
    (directory / "script.py").write_text(SCRIPT)
    command = [sys.executable, directory / "script.py", arguments[0], directory, *arguments[1:]]
    search_path = os.pathsep.join([str(REPOSITORY_ROOT), *sys.path])
    environment = os.environ | {"NNATTN_LOADERS": "1", "PYTHONPATH": search_path}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, start_new_session=True)


def test_a_script_needs_no_main_guard_with_spawned_workers(tmp_path):
    result = run_script(tmp_path, "spawn")
    assert (result.returncode, result.stdout) == (0, "started\n"), result.stderr


def test_sigterm_to_the_process_group_saves_the_step(tmp_path):
    result = run_script(tmp_path, loading.START_METHOD, "stop")
    assert (result.returncode, result.stdout) == (143, "started\n") and "memory" not in result.stderr
    assert 1 <= torch.load(tmp_path / "checkpoint")["steps_done"] <= 6


def test_dropout_depends_only_on_the_seed(tmp_path, monkeypatch):
    expected = train_weights(tmp_path / "checkpoint", RandomBatches())
    assert not train_weights(tmp_path / "checkpoint", RandomBatches(seed=1)).equal(expected)
    monkeypatch.setenv("NNATTN_LOADERS", "1")
    caller_state = torch.manual_seed(123).get_state()
    assert train_weights(tmp_path / "checkpoint", RandomBatches()).equal(expected)
    assert torch.get_rng_state().equal(caller_state)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_fabric_autocasts_without_casting_the_batch_and_prints_nothing(precision, tmp_path, monkeypatch, capfd, caplog):
    # Lightning's detection of Slurm would reject this allocation.
    for name, value in {"NNATTN_PRECISION": precision, "SLURM_NTASKS": "8", "SLURM_JOB_NAME": "job"}.items():
        monkeypatch.setenv(name, value)
    module, dtypes = make_module(steps=1), []

    def compute_losses(network, inputs):
        outputs = network(inputs)
        dtypes.extend([inputs.dtype, outputs.dtype])
        return {"square": outputs.float().square().mean()}

    module.loss_function, environment = compute_losses, dict(os.environ)
    loop.fit(module, RandomBatches(), CPU, tmp_path / "checkpoint", "")
    assert dtypes == [torch.float32, getattr(torch, precision)]
    assert (capfd.readouterr(), caplog.records, dict(os.environ)) == (("", ""), [], environment)


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_fabric_keeps_the_selected_gpu_and_does_not_touch_it(precision, world_size, monkeypatch, capfd, caplog):
    from nnattn_core.training.fabric import create_fabric  # spawned workers import this module, and need no Lightning

    monkeypatch.setenv("NNATTN_PRECISION", precision)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", pytest.fail)
    monkeypatch.setattr(ranks, "state", ranks.DistributedState(world_size - 1, world_size))
    monkeypatch.setattr("lightning.fabric.utilities.rank_zero_only.rank", 0)  # restores the rank that Fabric records
    fabric = create_fabric(torch.device("cuda:1"))
    assert (str(fabric.device), fabric.global_rank, fabric.world_size) == ("cuda:1", world_size - 1, world_size)
    assert (getattr(fabric.strategy.precision, "scaler", None) is not None) == (precision == "float16")
    assert (fabric.strategy.launcher, capfd.readouterr(), caplog.records) == (None, ("", ""), [])


@pytest.mark.parametrize(("min_compile_steps", "expected_seconds"), [(1001, 4), (1000, 1)])
def test_calibration_times_the_compiled_step_only_if_the_run_will_compile(
    min_compile_steps, expected_seconds, monkeypatch
):
    module, clock = make_module(), SimpleNamespace(time=0, step_seconds=4)

    def compute_losses(network, inputs):
        clock.time += clock.step_seconds
        return {"square": network(inputs).square().mean()}

    module.loss_function, module.compilable = compute_losses, [module.network]
    monkeypatch.setattr(loop, "compile_modules", lambda _: mock.patch.object(clock, "step_seconds", 1))
    monkeypatch.setattr(loop, "_is_gpu", lambda _: True)
    monkeypatch.setattr(loop, "MIN_COMPILE_STEPS", min_compile_steps)
    for timed_module in (loop, monitoring):
        monkeypatch.setattr(timed_module, "perf_counter", lambda: clock.time)
    plan = loop.calibrate_step_count(build_tiny_plan(), module, RandomBatches(), CPU, 4000)
    assert plan.steps == 4000 / expected_seconds


def test_calibration_times_the_captured_step_after_its_warm_up(monkeypatch):
    clock = SimpleNamespace(time=0)

    def run_captured_step(batch):
        clock.time += 2 if module.steps_done > loop.WARM_UP_STEPS else 500
        return {}

    module = make_module()
    monkeypatch.setattr(loop, "can_capture", lambda *_: True)
    monkeypatch.setattr(loop, "CapturedStep", lambda _: run_captured_step)
    for timed_module in (loop, monitoring):
        monkeypatch.setattr(timed_module, "perf_counter", lambda: clock.time)
    assert loop.calibrate_step_count(build_tiny_plan(), module, RandomBatches(), CPU, 4000).steps == 2000


def test_an_overflow_in_float16_is_skipped_and_the_scale_is_saved(tmp_path, monkeypatch):
    monkeypatch.setenv("NNATTN_PRECISION", "float16")
    batches = RandomBatches(overflow_steps=[1])
    expected = train_weights(tmp_path / "uninterrupted", batches)
    assert expected.isfinite().all()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            loop.Monitor, "record_snapshot", lambda self: vars(self).update(interrupted=self.module.steps_done == 4)
        )
        train_weights(tmp_path / "interrupted", batches)
    assert torch.load(tmp_path / "interrupted")["scaler"]["scale"] < 2**16
    assert train_weights(tmp_path / "interrupted", batches).equal(expected)


def test_a_run_that_always_overflows_stops(tmp_path, monkeypatch):
    monkeypatch.setenv("NNATTN_PRECISION", "float16")
    with pytest.raises(InputError, match="the loss became"):
        train_weights(tmp_path / "checkpoint", RandomBatches(overflow_steps=range(6)))


@pytest.mark.parametrize(
    ("capability", "builds", "is_supported"),
    [
        ((7, 0), ["sm_75", "sm_80", "compute_120"], False),
        ((12, 0), ["sm_70", "sm_90"], False),
        ((8, 9), ["sm_75", "sm_86"], True),
        ((12, 1), ["sm_90a", "compute_90"], True),
        ((9, 4), ["gfx942"], True),
    ],
)
def test_a_gpu_without_kernels_is_refused(capability, builds, is_supported, monkeypatch):
    return_values = {
        "device_count": 1,
        "get_device_capability": capability,
        "get_arch_list": builds,
        "get_device_name": "X",
    }
    for name, value in return_values.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    if is_supported:
        assert choose_device("cuda") == torch.device("cuda:0")
    else:
        with pytest.raises(InputError, match=r"compute capability.*\n?.*--device cpu"):
            choose_device("cuda")
