"""Batches that a GPU augments, and the rule for keeping their data set on that GPU."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import Dataset

from nnattn_core.data.regions import ArrayOpener, Region, read_regions
from nnattn_core.ops.fast_paths import verify_fast_path
from nnattn_core.training.loading import load_batches

# The first steps verify fast paths, tune convolutions and capture graphs.
WARM_UP_STEPS = 4
MAX_FREE_MEMORY_FRACTION = 0.5  # the rest is for later graphs, the augmentation and other processes


@dataclass
class DeferredAugmentationDataset(Dataset):
    """Workers call `draw_batch`, and the GPU runs `augment_batch`. See a data set's `defer_augmentation(device)`.

    `draw_batch(step)` names its voxels by `Region`s of the arrays `array_keys`. Workers read them if
    `reads_regions` is set.
    """

    draw_batch: Callable[[int], Any]
    augment_batch: Callable[[Any], Any]
    open_array: ArrayOpener
    array_keys: Sequence[Hashable]
    reads_regions: bool = True

    def __getitem__(self, step: int) -> Any:
        batch = self.draw_batch(step)
        return read_regions(batch, self.open_array) if self.reads_regions else batch


def _get_unreserved_bytes(device: torch.device) -> int:
    """torch's cached blocks do not count as free, since each step uses them again."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0


def _copy_to_device(dataset: DeferredAugmentationDataset, step: int, device: torch.device) -> dict[Hashable, Tensor]:
    """Return all arrays on `device`, or none unless they fit and give the loader's voxels for `step`."""
    free_bytes = MAX_FREE_MEMORY_FRACTION * _get_unreserved_bytes(device)
    for key in dataset.array_keys:
        if (free_bytes := free_bytes - dataset.open_array(key).nbytes) < 0:
            return {}
    regions = [leaf for leaf in tree_leaves(dataset.draw_batch(step)) if isinstance(leaf, Region)]
    arrays: dict[Hashable, Tensor] = {}

    def read_on_device() -> list[Tensor]:
        for key in dataset.array_keys:
            arrays[key] = torch.as_tensor(dataset.open_array(key)[:], device=device)
        return read_regions(regions, arrays.__getitem__)

    is_verified = verify_fast_path("dataset", read_on_device, lambda: read_regions(regions, dataset.open_array), 0)
    return arrays if is_verified else {}


@contextmanager
def load_deferred_batches(
    dataset: DeferredAugmentationDataset, steps: Sequence[int], device: torch.device
) -> Iterator[Iterator[Any]]:
    """As `load_batches`. After the warm-up, when the step has reserved its memory, the arrays may move to `device`."""

    def iterate_batches() -> Iterator[Any]:
        with load_batches(dataset, steps[:WARM_UP_STEPS], device, use_workers=False) as batches:
            yield from batches
        if later_steps := steps[WARM_UP_STEPS:]:
            arrays = _copy_to_device(dataset, later_steps[0], device)
            stack.callback(arrays.clear)
            # On the outer stack, which receives the error that a worker's death raises in the training step.
            for batch in stack.enter_context(
                load_batches(replace(dataset, reads_regions=not arrays), later_steps, device)
            ):
                yield read_regions(batch, arrays.__getitem__) if arrays else batch

    with ExitStack() as stack:
        yield iterate_batches()
