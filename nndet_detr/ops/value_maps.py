"""Large feature maps from which several operations gather a few rows each."""

from __future__ import annotations

from typing import Any, Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nnattn_core.ops.fast_paths import is_exporting


class ValueMaps:
    """Tensors (B, cells, channels) whose consumers accumulate their gradients in one buffer.

    Autograd would allocate a zero gradient of the full map for each consumer and sum them, which costs more than the
    sampling. So each consumer also returns the maps for the next one, and the buffer flows back along that chain.
    """

    def __init__(self, maps: Iterable[Tensor]) -> None:
        self._maps = [value_map.contiguous() for value_map in maps]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._maps)

    def __len__(self) -> int:
        return len(self._maps)

    def apply_function(self, function: type[torch.autograd.Function], *arguments: Any) -> Tensor:
        """Apply `function`, which takes `arguments` and then the maps, and returns its result and then the maps."""
        result, *outputs = function.apply(*arguments, *self)
        if result.requires_grad:
            self._maps = outputs
        return result

    def gather_rows(self, indices: Tensor, mask: Tensor) -> Tensor:
        """Return the rows `indices` (maps, B, n) of the maps, concatenated, with zeros where `mask` is false."""
        if is_exporting():
            return _gather_masked(self._maps, indices[..., None], mask[..., None])
        return self.apply_function(_GatherRows, indices[..., None], mask[..., None])


def _gather_masked(maps: Sequence[Tensor], indices: Tensor, mask: Tensor) -> Tensor:
    rows = [value_map.gather(1, indices[n].expand(-1, -1, value_map.shape[2])) for n, value_map in enumerate(maps)]
    return torch.cat([part * mask[n] for n, part in enumerate(rows)], -1)


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, indices: Tensor, mask: Tensor, *maps: Tensor) -> tuple[Tensor, ...]:
        context.save_for_backward(indices, mask)
        return (_gather_masked(maps, indices, mask), *maps)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor, *totals: Tensor) -> tuple[Tensor | None, ...]:
        parts = gradient.split([total.shape[2] for total in totals], -1)
        for total, part, index, mask in zip(totals, parts, *context.saved_tensors):
            total.scatter_add_(1, index.expand_as(part), part * mask)
        return (None, None, *totals)
