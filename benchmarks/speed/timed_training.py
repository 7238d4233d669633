"""Training a peer for a given time. nnDetection's Python 3.8 imports this too."""

from __future__ import annotations

from time import perf_counter
from typing import Any, Callable

import torch

WARM_UP_FRACTION = 0.03  # nnDetection's 4,000 of 125,000 steps
MIN_SCORE = 0.02  # as in MONAI's tutorial
CANDIDATES = 1000  # boxes that enter NMS, as in MONAI. nnDetection's own 10,000 take seconds a patch on a CPU


def take_step(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train_for(seconds: float, optimizer: torch.optim.Optimizer, loss_at: Callable[[int], Any]) -> int:
    """nnDetection's warm-up and polynomial decay, driven by the clock so that they end on time. Returns the steps."""
    start, steps, rate = perf_counter(), 0, optimizer.defaults["lr"]
    while (spent := (perf_counter() - start) / seconds) < 1:
        for group in optimizer.param_groups:
            group["lr"] = rate * min(spent / WARM_UP_FRACTION, 1) * (1 - spent) ** 0.9
        take_step(optimizer, loss_at(steps))
        steps += 1
    return steps
