"""Time implementations in interleaved rounds, and print the comparison."""

import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryFile
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch


class Skipped(Exception):
    """A row, or one peer of it, lacks something. The message says what to give."""


@dataclass(frozen=True)
class BenchmarkOptions:
    """The command-line options. `work` is the row's empty directory; `repeats=None` selects the row's default."""

    work: Path
    threads: int
    repeats: int | None
    detection_data: list[Path]
    segmentation_data: Path | None
    nndetection: Path | None
    minutes: float
    classification_data: Path | None = None


class CommandResult(NamedTuple):
    seconds: float
    peak_gb: float
    output: str


def run_command(program: str | Path, *arguments: object, **variables: object) -> CommandResult:
    """Run a program of this environment, or one given by its path. The peak is that of its largest process."""
    command_line = [str(Path(sys.executable).parent / program), *map(str, arguments)]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    environment.pop("THP_MEM_ALLOC_ENABLE", None)  # set by configure_allocator; peers must not inherit it
    with TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
        start = perf_counter()
        # A forked child would inherit this process's peak, so a small intermediate process runs the program.
        meter = [sys.executable, "-S", str(Path(__file__).with_name("meter.py"))]
        status = subprocess.run([*meter, *command_line], env=environment, stdout=log, stderr=log).returncode
        seconds = perf_counter() - start
        log.seek(0)
        output, _, peak = log.read().rstrip().rpartition("\n")
    if status:
        raise RuntimeError(f"{' '.join(command_line)} failed:\n{output[-4000:]}")
    return CommandResult(seconds, int(peak) / 2**20, output)


def make_timer(function: Callable[[], Any]) -> Callable[[], float]:
    def time_call() -> float:
        start = perf_counter()
        function()
        return perf_counter() - start

    return time_call


def run_interleaved(functions: Mapping[str, Callable[[], Any]], repeats: int, warm_up: int = 0) -> dict[str, list[Any]]:
    """Return each function's result in each round. Interleaving spreads the machine's drift over all of them."""
    rounds = [{name: run() for name, run in functions.items()} for _ in range(warm_up + repeats)]
    return {name: [results[name] for results in rounds[warm_up:]] for name in functions}


def print_comparison(
    work: str, peer: str, nnattn_seconds: Sequence[float], peer_seconds: Sequence[float], target: float, note: str
) -> None:
    """One line of a Markdown table. The spread is the least and the greatest ratio of a round."""
    ratios = np.divide(peer_seconds, nnattn_seconds)
    spread = f"{ratios.min():.1f} to {ratios.max():.1f}" if len(ratios) > 1 else "one round"
    verdict = f"{target:g}x" + ("" if np.median(ratios) >= target else ", **missed**")
    times = (f"{np.median(seconds):.3g} s" for seconds in (nnattn_seconds, peer_seconds))
    print("", work, peer, *times, f"{np.median(ratios):.1f}x ({spread})", verdict, note, "", sep=" | ", flush=True)


@cache
def measure_matmul_gflops() -> float:
    """The machine's best float32 rate on a large matrix product, by torch or by numpy."""
    matrix = torch.randn(2048, 2048)
    products = {
        "torch": make_timer(lambda: matrix @ matrix),
        "numpy": make_timer(lambda: matrix.numpy() @ matrix.numpy()),
    }
    return 2 * 2048**3 / min(map(min, run_interleaved(products, 5).values())) / 1e9


def format_utilisation(flop: float, seconds: Sequence[float]) -> str:
    """`flop` counts the work as plain convolutions and matrix products would do it."""
    return f"{flop / np.median(seconds) / 1e9 / measure_matmul_gflops():.0%} of the matrix rate"
