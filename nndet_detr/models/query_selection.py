"""Query selection: every cell of the feature pyramid proposes a box, and the top-scoring cells become queries."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nnattn_core import boxes as box
from nnattn_core.ops.constants import get_constant
from nndet_detr.models.heads import PRIOR_LOGIT, refine_boxes
from nndet_detr.models.network import disable_autocast, flatten_to_tokens, get_spatial_shapes
from nndet_detr.ops.deformable_attention import Shapes
from nndet_detr.ops.value_maps import ValueMaps

CELLS_ACROSS = 3  # a level is assigned objects that are about this many cells wide


class Proposals(NamedTuple):
    """The flattened cells of all levels, with their `logits` (B, N, classes).

    Each level has its `tokens`, its shape in `shapes`, and its stride in voxels in `level_strides`. Few boxes
    are needed, so they are decoded on demand, by applying the matrix `regress` to the cells' features.
    """

    logits: Tensor
    tokens: ValueMaps
    regress: Tensor
    shapes: Shapes
    level_strides: tuple[tuple[int, ...], ...]

    @property
    def strides(self) -> Tensor:
        return get_constant(self.level_strides, self.logits.device)

    def _to_long_tensor(self, values: tuple[object, ...]) -> Tensor:
        return get_constant(values, self.logits.device, torch.long)

    @property
    def sizes(self) -> Tensor:
        return self._to_long_tensor(self.shapes)

    @property
    def index_strides(self) -> Tensor:
        """(levels, 3): the increment of the flat cell index along each axis."""
        return self._to_long_tensor(tuple((height * width, width, 1) for _, height, width in self.shapes))

    @property
    def level_starts(self) -> Tensor:
        return self._to_long_tensor((0, *itertools.accumulate(map(math.prod, self.shapes[:-1]))))

    def find_levels(self, cells: Tensor) -> Tensor:
        return torch.bucketize(cells, self.level_starts, right=True) - 1

    def gather_features(self, cells: Tensor) -> Tensor:
        """Return (B, n, ...): each cell's token in its level's channels, zeros elsewhere, then the level, one-hot."""
        is_on_level = self.find_levels(cells) == self._to_long_tensor(tuple(range(len(self.shapes))))[:, None, None]
        tokens = self.tokens.gather_rows((cells - self.level_starts[:, None, None]) * is_on_level, is_on_level)
        return torch.cat([tokens, is_on_level.permute(1, 2, 0).to(tokens.dtype)], -1)

    def decode_boxes(self, cells: Tensor, features: Tensor | None = None) -> Tensor:
        """The boxes (B, n, 6) that the cells (B, n) propose."""
        level = self.find_levels(cells)
        index, stride = (cells - self.level_starts[level])[..., None], self.strides[level]
        position = torch.div(index, self.index_strides[level], rounding_mode="floor") % self.sizes[level]
        with disable_autocast(cells):
            deltas = F.linear(self.gather_features(cells) if features is None else features, self.regress)
        return refine_boxes(box.from_centres((position + 0.5) * stride, CELLS_ACROSS * stride), deltas)


def concatenate_level_weights(layers: nn.ModuleList) -> Tensor:
    """Return one matrix that applies, to the output of `gather_features`, the linear layer of each cell's level."""
    weights, biases = zip(*(layer.parameters() for layer in layers))
    return torch.cat([*weights, torch.stack(biases, 1)], 1)


def gather_rows(rows: Tensor, index: Tensor) -> Tensor:
    """Entries `index` (B, n) of `rows` (B, N, c)."""
    return rows.gather(1, index[..., None].expand(-1, -1, rows.shape[-1]))


class QuerySelection(nn.Module):
    """Takes the pyramid's maps; returns all proposals, and the top cells' states (B, Q, width), logits and boxes."""

    def __init__(
        self, level_channels: Sequence[int], strides: Sequence[Sequence[int]], classes: int, width: int
    ) -> None:
        super().__init__()
        self.classes = classes
        self.heads = nn.ModuleList(nn.Linear(channels, classes + 6) for channels in level_channels)
        self.embeddings = nn.ModuleList(nn.Linear(channels, width) for channels in level_channels)
        self.strides = tuple(map(tuple, strides))
        for name, parameter in self.heads.named_parameters():
            nn.init.normal_(parameter, std=0.01)
            if name.endswith("bias"):
                nn.init.constant_(parameter[:classes], PRIOR_LOGIT - 2)

    def forward(self, maps: Sequence[Tensor], queries: int) -> tuple[Proposals, Tensor, Tensor, Tensor]:
        tokens, classes = ValueMaps(map(flatten_to_tokens, maps)), self.classes
        classify = [[part[:classes] for part in head.parameters()] for head in self.heads]
        logits = torch.cat([F.linear(level, *layer) for level, layer in zip(tokens, classify)], 1)
        proposals = Proposals(
            logits, tokens, concatenate_level_weights(self.heads)[classes:], get_spatial_shapes(maps), self.strides
        )
        cells = logits.detach().amax(-1).topk(min(queries, logits.shape[1]), 1).indices
        features = proposals.gather_features(cells)
        with torch.no_grad():
            initial_predictions = gather_rows(logits, cells), proposals.decode_boxes(cells, features)
        return (proposals, F.linear(features, concatenate_level_weights(self.embeddings)), *initial_predictions)
