"""Python calls leave the process as they found it. Only commands and `configure_allocator` tune the allocator."""

import json
import logging
import os
import random
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch

from nnattn_core import process_state
from tests.helpers import REPOSITORY_ROOT, TINY

# It prints what each call changed. A library's state is compared from the first call before which it is imported.
SCRIPT = """
import ctypes, gc, json, logging, os, pathlib, random, signal, sys, warnings

mallopt_lookups, directory, settings = [], pathlib.Path(sys.argv[1]), json.loads(sys.argv[2])
sys.addaudithook(lambda event, args: event == "ctypes.dlsym" and args[1] == "mallopt" and mallopt_lookups.append(1))

def take_snapshot():
    loggers = {"root": logging.root, **logging.root.manager.loggerDict}
    state = {f"logger {name}": logger.level for name, logger in loggers.items() if hasattr(logger, "level")}
    state |= {f"signal {number}": signal.getsignal(number) for number in signal.valid_signals()}
    state |= {"environ": set(os.environ.items()), "filters": set(warnings.filters), "mallopt": len(mallopt_lookups)}
    state |= {"random": random.getstate(), "gc": gc.get_threshold(), "cwd": os.getcwd()}
    state |= {"root handlers": list(logging.root.handlers), "excepthook": sys.excepthook}
    if "torch" in sys.modules:
        cudnn, backends = torch.backends.cudnn, torch.backends
        state["cudnn"] = cudnn.benchmark, cudnn.deterministic, backends.cuda.matmul.fp32_precision
        state["torch threads"] = torch.get_num_threads()
        state["torch modes"] = torch.is_grad_enabled(), torch.get_default_dtype()
        state["torch rng"] = torch.get_rng_state().tolist()
        state["numpy rng"] = numpy.random.get_state()[1].tolist(), numpy.random.get_state()[2]
        state["itk threads"] = SimpleITK.ProcessObject.GetGlobalDefaultNumberOfThreads()
        state["itk warnings"] = SimpleITK.ProcessObject.GetGlobalWarningDisplay()
        state["blosc2 threads"] = blosc2.nthreads
        state["matplotlib"] = {(key, repr(value)) for key, value in dict.items(matplotlib.rcParams)}
    return state

def record_changes(name, function):
    before = take_snapshot()
    function()
    after = take_snapshot()
    for key, value in before.items():
        if after[key] != value:
            print(name, key, value ^ after[key] if isinstance(value, set) else "")

record_changes("import", lambda: __import__("nnattn"))
import blosc2, matplotlib, nnattn, numpy, SimpleITK, torch
from nnattn_classify.phantom import write_pairs

torch.set_num_threads(2)
pairs, blobs = write_pairs(directory / "pairs", 60, 32), directory / "Task001_Blobs"
record_changes("check", lambda: nnattn.check(blobs))
for model, data in (("nndetr", blobs), ("attention-unet", blobs), ("tienet", pairs)):
    run, output = directory / model, directory / f"{model}-predictions"
    options = {"model": model, "folds": 0, "steps": 1, "settings": settings[model], "device": "cpu"}
    record_changes(f"train {model}", lambda: nnattn.train(data, out=run, **options))
    scans, reference = (blobs / "imagesTr", blobs / "labelsTr") if data == blobs else (pairs, pairs)
    record_changes(f"predict {model}", lambda: nnattn.predict(run, scans, out=output, device="cpu", tta=False))
    image = next((data if data == blobs else pairs.parent).glob("images*/*"))
    record_changes(f"call {model}", lambda: nnattn.load_model(run, device="cpu", tta=False)(image).save_outputs(output))
    record_changes(f"evaluate {model}", lambda: nnattn.evaluate(output, reference))
record_changes("export", lambda: nnattn.export(directory / "attention-unet", out=directory / "export"))
record_changes("configure_allocator", nnattn.configure_allocator)
"""
SETTINGS = {
    "nndetr": TINY,
    "attention-unet": {"patch_size": [16, 16, 16], "batch_size": 2, "channels": [4, 8, 8]},
    "tienet": {"backbone": "test_resnet", "weights": "none", "size": 32, "batch_size": 4},
}


@pytest.mark.skipif(sys.platform != "linux", reason="mallopt is glibc's")
def test_only_configure_allocator_changes_a_fresh_process(dataset):
    # A variable that this process has already set would hide a leak.
    inherited = ("PATH", "HOME", "PYTHONPATH", "LD_LIBRARY_PATH", "NNATTN_CACHE")
    environment = {name: os.environ[name] for name in inherited if name in os.environ} | {"OMP_WAIT_POLICY": "PASSIVE"}
    command = [sys.executable, "-c", SCRIPT, dataset.parent, json.dumps(SETTINGS)]
    result = subprocess.run(command, env=environment, cwd=REPOSITORY_ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert [line.strip() for line in result.stdout.splitlines()] == [
        "configure_allocator environ {('THP_MEM_ALLOC_ENABLE', '1')}",
        "configure_allocator mallopt",
    ]


def test_the_state_is_restored_after_an_exception(monkeypatch):
    monkeypatch.setenv("NNATTN_CHANGED", "old")
    monkeypatch.setenv("NNATTN_DELETED", "old")
    logger = logging.getLogger("nnattn_test")

    def take_snapshot():
        flags = logger.level, torch.get_num_threads(), torch.backends.cudnn.benchmark, list(warnings.filters)
        return dict(os.environ), flags, random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist()

    expected = take_snapshot()
    with pytest.raises(KeyboardInterrupt), process_state.preserve_process_state():
        os.environ.update(NNATTN_CHANGED="new", NNATTN_ADDED="new")
        del os.environ["NNATTN_DELETED"]
        logger.setLevel(logging.ERROR)
        torch.set_num_threads(torch.get_num_threads() + 1)
        torch.backends.cudnn.benchmark = not torch.backends.cudnn.benchmark
        warnings.filterwarnings("ignore", "test")
        random.random(), np.random.random(), torch.rand(1)
        raise KeyboardInterrupt
    assert take_snapshot() == expected


@pytest.mark.parametrize(
    ("program", "expected_count"),
    [("bin/nnUNetv2_train", 1), ("nnUNetv2_predict_from_modelfolder", 1), ("nndet_train", 1), ("nndet_x/script.py", 0)],
)
def test_the_allocator_is_configured_only_in_a_host_command(program, expected_count, monkeypatch):
    calls = []
    monkeypatch.setattr(sys, "argv", [program])
    monkeypatch.setattr(process_state, "configure_allocator", lambda: calls.append(program))
    process_state.configure_allocator_in_host_command()
    assert len(calls) == expected_count
