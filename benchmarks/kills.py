"""Kill training and prediction at random times, or fill their disk, and check that repeating them loses nothing.

python benchmarks/kills.py MODEL DIRECTORY [--kills 30] [--full 10]

Each finished run must have the weights and predictions of an uninterrupted one, byte for byte. Checkpoints are saved
four times a second here, so that many kills fall inside one. For --full, DIRECTORY must be on a small separate disk,
such as a tmpfs of 64 MB: all of its free space is taken.
"""

import argparse
import errno
import multiprocessing
import random
import shutil
import sys
import time
from collections import Counter
from pathlib import Path

import lightning  # noqa: F401 (imported once, before the forks)
import nnunetv2.training.nnUNetTrainer.nnUNetTrainer
import nnunetv2.utilities.crossval_split  # noqa: F401
import torch

import nnattn.tasks.detection.prediction
import nnattn.tasks.detection.training
import nnattn.tasks.segmentation.training
from nnattn_core import progress
from nnattn_core.data.phantom import Phantom
from nnattn_core.training import loop

SETTINGS = {"patch_size": [16, 24, 24], "batch_size": 2}
DISK_FULL_STATUS = 28


def train_and_predict(model: str, data: Path, work: Path) -> None:
    torch.set_num_threads(1)
    loop.CHECKPOINT_INTERVAL_SECONDS, progress.console.quiet = 0.25, True
    try:
        nnattn.train(data, out=work / "run", model=model, folds=0, steps=40, settings=SETTINGS, cache=work / "cache")
        nnattn.predict(work / "run", data / "imagesTs", out=work / "out")
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        sys.exit(DISK_FULL_STATUS)


def run_attempt(model: str, data: Path, work: Path, seconds: float | None = None) -> int:
    """Forked, so that no time goes into imports. Returns the exit status."""
    process = multiprocessing.get_context("fork").Process(target=train_and_predict, args=(model, data, work))
    process.start()
    process.join(seconds)
    process.kill()
    process.join()
    return process.exitcode


def detect_phase(work: Path) -> str:
    phase_by_path = {
        "out": "predicting",
        "run/metrics.json": "predicting",
        "run/fold_0/history.json": "validating",
        "run/fold_0": "training",
    }
    return next((name for path, name in phase_by_path.items() if (work / path).exists()), "preparing")


def read_results(work: Path) -> dict[str, bytes]:
    patterns = (
        "out/[!.]*.*",
        "out/masks/[!.]*",
        "run/predictions/[!.]*.*",
        "run/predictions/masks/[!.]*",
        "run/metrics.json",
        "run/*/weights.*",
        "run/*/*/checkpoint_final.pth",
    )
    return {str(path.relative_to(work)): path.read_bytes() for pattern in patterns for path in work.glob(pattern)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("directory", type=Path)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--full", type=int, default=0)
    args = parser.parse_args()
    nnattn.configure_allocator()
    data, work, filler_path = args.directory / "data", args.directory / "work", args.directory / "filler"
    Phantom(shape=(16, 40, 40), sizes=(3, 8)).write(data, training=10, test=4)
    start = time.time()
    assert run_attempt(args.model, data, work) == 0
    total_seconds, expected = time.time() - start, read_results(work)
    preparing = max(path.stat().st_mtime for path in (work / "cache").rglob("*")) - start
    needed = sum(path.stat().st_size for path in work.rglob("*"))
    random.seed(0)

    def finish_and_verify() -> None:
        assert run_attempt(args.model, data, work) == 0
        actual = read_results(work)
        assert actual == expected, [name for name in actual | expected if actual.get(name) != expected.get(name)]
        shutil.rmtree(work)

    shutil.rmtree(work)
    kills: Counter[str] = Counter()
    while kills.total() < args.kills:
        # Preparation is too short for a uniformly random kill to hit it.
        early = detect_phase(work) == "preparing" and kills["preparing"] < args.kills / 4
        status = run_attempt(args.model, data, work, (preparing if early else total_seconds / 2) * random.random())
        assert status in (0, -9), status
        kills[detect_phase(work)] += status == -9
        if status == 0 or kills.total() == args.kills or (detect_phase(work) == "predicting" and random.random() < 0.5):
            finish_and_verify()
    full: Counter[str] = Counter()
    while full.total() < args.full:
        filler_path.write_bytes(bytes(max(shutil.disk_usage(args.directory).free - int(needed * random.random()), 0)))
        status = run_attempt(args.model, data, work)
        assert status in (0, DISK_FULL_STATUS), status
        full[detect_phase(work)] += status == DISK_FULL_STATUS
        filler_path.unlink()
        finish_and_verify()
    print(f"{args.model}: all runs equal the uninterrupted one. Killed: {dict(kills)}. Disk full: {dict(full)}")


if __name__ == "__main__":
    main()
