"""Scoring a fixed sample of held-out data between training steps. It only informs: nothing is selected by it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice, zip_longest
from time import perf_counter
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import nn

from nnattn_core.process_state import preserve_rng_state
from nnattn_core.progress import print_status
from nnattn_core.training.examples import Example
from nnattn_core.training.history import VALIDATION_PREFIX

TIME_FRACTION = 0.03  # the target; it leaves a margin to 5% for the first validation, whose cost is only estimated
STEPS_PER_BATCH = 150  # a sample of this size can be scored about ten times within `TIME_FRACTION`
BATCH_COST_IN_STEPS = 0.5
MAX_BATCHES, MAX_SAMPLE_VALUES = 32, 2**26
EXAMPLE_COUNT = 6


class ValidationResult(NamedTuple):
    """`scores` has keys of metrics.json, the primary one first. `by_class` holds that one by class name.

    An undefined score is NaN.
    """

    scores: Mapping[str, float]
    by_class: Mapping[str, float] = {}
    examples: Sequence[Example] = ()

    def to_columns(self) -> dict[str, float]:
        by_class = {f"{next(iter(self.scores))}/{name}": value for name, value in self.by_class.items()}
        values = {**self.scores, **(by_class if len(by_class) > 1 else {})}
        return {VALIDATION_PREFIX + key: float(value) for key, value in values.items() if math.isfinite(value)}


class Validator(Protocol):
    """Its sample is the same in every call, and in every process that continues the fold."""

    batch_count: int

    def score_network(self, network: nn.Module, device: torch.device) -> ValidationResult:
        """Only rank 0 calls this, in evaluation mode and without gradients."""


def count_validation_batches(step_count: int, values_per_batch: int) -> int:
    return max(1, min(step_count // STEPS_PER_BATCH, MAX_BATCHES, MAX_SAMPLE_VALUES // max(values_per_batch, 1)))


def draw_stratified[Item](groups: Sequence[Sequence[Item]], count: int) -> list[Item]:
    """Draw up to `count` distinct items, from each of `groups` in turn, so that a small sample has the rare classes."""
    generator = np.random.default_rng(0)
    shuffled = [[group[index] for index in generator.permutation(len(group))[:count].tolist()] for group in groups]
    items = dict.fromkeys(item for item in chain.from_iterable(zip_longest(*shuffled)) if item is not None)
    return list(islice(items, count))


def draw_patch_start(
    generator: np.random.Generator, shape: np.ndarray, size: np.ndarray, point: np.ndarray | None
) -> np.ndarray:
    """Return the corner of a patch of `size` in an image of `shape`: with `point` near its centre, or else anywhere."""
    excess = shape - size
    start = generator.random(3) * excess if point is None else point - generator.uniform(0.25, 0.75, 3) * size
    return np.where(excess > 0, start.clip(0, np.abs(excess)), excess // 2).round().astype(int)


@contextmanager
def isolate_from_training(network: nn.Module, device: torch.device) -> Iterator[None]:
    """Leave the generators, the norm statistics and each module's mode as they were.

    Not `inference_mode`: a tensor that a layer caches in that mode cannot be used by a later training step.
    """
    modes = [(module, module.training) for module in network.modules()]
    try:
        with preserve_rng_state(), torch.random.fork_rng([device] if device.type == "cuda" else []), torch.no_grad():
            network.eval()
            yield
    finally:
        for module, is_training in modes:
            module.training = is_training


class ValidationSchedule:
    """Validates as often as `TIME_FRACTION` allows, and after the last step. `seconds` is the time spent so far."""

    def __init__(self, validator: Validator | None, step_count: int) -> None:
        self.validator, self.step_count = validator, step_count
        self.seconds, self.last_cost, self.last_time = 0.0, 0.0, -math.inf
        self.examples: Sequence[Example] = ()

    def is_due(self, step: int, elapsed_seconds: float) -> bool:
        if self.validator is None or step == self.step_count:
            return self.validator is not None
        step_seconds = elapsed_seconds / step
        cost = self.last_cost or BATCH_COST_IN_STEPS * self.validator.batch_count * step_seconds
        leaves_final = self.seconds + 2 * cost <= TIME_FRACTION * step_seconds * self.step_count
        is_spaced = perf_counter() - self.last_time >= cost / TIME_FRACTION / 2  # saved time is not spent in a burst
        return leaves_final and is_spaced and self.seconds + cost <= TIME_FRACTION * elapsed_seconds

    def validate_network(self, network: nn.Module, device: torch.device) -> dict[str, float]:
        """Return the `val_` columns."""
        assert self.validator
        start_time, columns = perf_counter(), {}
        try:
            with isolate_from_training(network, device):
                result = self.validator.score_network(network, device)
            columns, self.examples = result.to_columns(), result.examples
        except torch.OutOfMemoryError:  # it cannot use the memory that the step's CUDA graphs reserve
            self.validator = None
            print_status(f"Warning: {device} has no memory for validation, so training continues without it.")
        self.last_time = perf_counter()
        self.last_cost = self.last_time - start_time
        self.seconds += self.last_cost
        return columns
