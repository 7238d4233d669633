import gc
import os
import shutil

import pytest
import torch
from filelock import FileLock
from hypothesis import settings

import nnattn
from tests.helpers import TINY, write_blobs

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
gc.set_threshold(200_000)  # as in the command: the collector would repeatedly scan the objects that imports create

# These start first, so that no worker idles at the end. Only one of the first two waits for the `trained` fixture.
SLOW_FILES = (
    "nnattn/test_training.py",
    "onnx/test_export.py",
    "test_nnunet_host.py",
    "test_scheduling.py",
    "test_docs.py",
    "test_interruptions.py",
    "test_distributed.py",
    "test_segmentation.py",
    "test_extending.py",
    "test_process_state.py",
    "test_network.py",
    "test_sharding.py",
    "test_stored_runs.py",
    "test_experiments.py",
    "test_loop.py",
)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [*map(item.path.match, SLOW_FILES), True].index(True))


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(tmp_path_factory):
    os.environ["NNATTN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def _disable_cpu_bfloat16():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
        yield


@pytest.fixture
def dataset(tmp_path):
    return write_blobs(tmp_path / "Task001_Blobs", cases=5)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A data set, and a run trained to convergence on it."""
    # pytest-xdist's workers share one training, and each gets a copy of the run.
    root = tmp_path_factory.getbasetemp()
    directory = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "trained"
    with FileLock(directory.with_suffix(".lock")):
        if not directory.exists():
            write_blobs(directory / "data", cases=30, names=("=bright", "<script>$\\dark$"))
            nnattn.train(directory / "data", out=directory / "run", folds=0, steps=400, settings=TINY, device="cpu")
    return directory / "data", shutil.copytree(directory / "run", tmp_path_factory.mktemp("trained") / "run")
