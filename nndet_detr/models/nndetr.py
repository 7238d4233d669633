"""nnDETR: dense query selection, then a deformable decoder that refines boxes and suppresses duplicates."""

from __future__ import annotations

from typing import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from nnattn_core import boxes as box
from nndet_detr.models.backbone import FeaturePyramid
from nndet_detr.models.deformable_attention import DeformableSampling
from nndet_detr.models.heads import SetPrediction, build_mlp, get_spatial_shape, init_constant_output, refine_boxes
from nndet_detr.models.mask_head import MaskHead, MaskPrediction, to_voxels
from nndet_detr.models.neighbourhoods import Neighbourhoods, find_neighbourhoods
from nndet_detr.models.network import Network, disable_autocast
from nndet_detr.models.query_selection import Proposals, QuerySelection
from nndet_detr.ops.deformable_attention import POINTS
from nndet_detr.planning.plan import Plan


def compute_iou_with_higher_scored(boxes: Tensor, logits: Tensor, neighbourhoods: Neighbourhoods) -> Tensor:
    """Return (B, Q, 2): each query's maximum IoU with a neighbour of higher `logits` (B, Q, 1), and of IoU x score."""
    member_boxes, member_logits = map(neighbourhoods.gather_members, (boxes, logits))
    other_boxes, other_logits = map(neighbourhoods.gather_neighbours, (boxes, logits))
    other_logits = other_logits.transpose(1, 2)
    ious = box.compute_iou(member_boxes[:, :, None], other_boxes[:, None]) * (other_logits > member_logits)
    return neighbourhoods.restore_order(torch.stack([ious.amax(-1), (ious * other_logits.sigmoid()).amax(-1)], -1))


class DecoderLayer(nn.Module):
    def __init__(self, plan: Plan, level_channels: Sequence[int], classes: int) -> None:
        super().__init__()
        width, heads = plan.width, plan.heads
        self.position = build_mlp(9, width, width)
        self.self_attention = nn.MultiheadAttention(width, heads, batch_first=True)
        self.sample = DeformableSampling(width, len(level_channels), heads)
        # Values are projected after sampling instead of before, so the cost does not grow with the maps.
        self.project = nn.Linear(sum(level_channels), width)
        self.feed_forward = build_mlp(width, plan.feed_forward, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(4))
        self.classify = nn.Linear(width, classes)
        self.regress = build_mlp(width, width, 6)
        init_constant_output(self.classify, 0)
        init_constant_output(self.regress[-1], 0)

    def forward(
        self, state: Tensor, logits: Tensor, boxes: Tensor, proposals: Proposals, neighbourhoods: Neighbourhoods
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Update the queries' `state` (B, Q, d), `logits` (B, Q, classes) and `boxes` (B, Q, 6)."""
        max_logits, centres, sizes = logits.amax(-1, keepdim=True), box.get_centres(boxes), box.get_sizes(boxes)
        # Given its maximum IoU with a higher-scoring query, a query learns duplicate suppression in few steps.
        overlaps = compute_iou_with_higher_scored(boxes, max_logits, neighbourhoods)
        extents = proposals.sizes * proposals.strides
        state = state + self.position(
            torch.cat([4 * centres / extents[0] - 2, sizes.log() - 2, max_logits / 2, 4 * overlaps], -1)
        )

        steps = sizes[:, :, None] / (2 * POINTS)
        sampled = self.sample(self.norms[0](state), centres, steps, proposals.tokens, proposals.shapes, extents)
        state = state + self.project(sampled)
        normed = self.norms[1](state)
        members, keys = neighbourhoods.gather_members(normed), neighbourhoods.gather_neighbours(normed)
        state = state + neighbourhoods.restore_order(self.self_attention(members, keys, keys, need_weights=False)[0])
        state = state + self.feed_forward(self.norms[2](state))
        normed = self.norms[3](state)
        return state, logits + self.classify(normed), refine_boxes(boxes, self.regress(normed))


class NnDetr(Network):
    """Returns the decoder's predictions, the dense proposals and the masks. Each class has its own sigmoid.

    No parameter is specific to a query, so `queries` may exceed `plan.queries`.
    """

    fixed_queries = False
    base_model = "nndetr"

    def __init__(self, plan: Plan, channels: int, classes: int) -> None:
        super().__init__(plan, channels)
        first = plan.first_level
        level_channels, level_strides = plan.channels[first:], np.cumprod(plan.strides, 0)[first:].tolist()
        self.pyramid = FeaturePyramid(level_channels, plan.kernels[first:], plan.strides[first:])
        self.selection = QuerySelection(level_channels, level_strides, classes, plan.width)
        self.decoder = nn.ModuleList(DecoderLayer(plan, level_channels, classes) for _ in range(plan.decoder_layers))
        self.mask_head = MaskHead(plan) if plan.mask_channels else None

    @property
    def compilable(self) -> list[nn.Module]:
        return [self.backbone, self.pyramid, *([self.mask_head.pyramid] if self.mask_head else [])]

    def forward(
        self, patches: Tensor, queries: int | None = None
    ) -> tuple[SetPrediction, Proposals, MaskPrediction | None]:
        maps, class_maps = self._run_convolutions(patches)
        with disable_autocast(patches):
            prediction, proposals, state = self._run_decoder(maps, queries or self.queries)
            if self.mask_head is None or class_maps is None:
                return prediction, proposals, None
            return prediction, proposals, MaskPrediction(self.mask_head.predict_shapes(state), class_maps)

    def predict_sets(self, patches: Tensor, queries: int) -> SetPrediction:
        return self(patches, queries)[0]

    def detect(self, patches: Tensor, queries: int | None = None) -> tuple[Tensor, ...]:
        maps, class_maps = self.encode_patches(patches)
        outputs = self.decode_queries(maps, queries or self.queries)
        return outputs if class_maps is None else (*outputs, class_maps)

    def encode_patches(self, patches: Tensor) -> tuple[list[Tensor], Tensor | None]:
        """Return the part of `detect` that no query count changes: the pyramid's maps and the class maps."""
        maps, class_maps = self._run_convolutions(patches)
        return maps, None if class_maps is None else to_voxels(class_maps, get_spatial_shape(patches))

    def decode_queries(self, maps: list[Tensor], queries: int) -> tuple[Tensor, ...]:
        """Return the rest of `detect`: scores, boxes and, with masks, shapes."""
        with disable_autocast(maps[0]):
            (logits, boxes), _, state = self._run_decoder(maps, queries)
            shapes = () if self.mask_head is None else (self.mask_head.predict_shapes(state),)
        return (self.compute_scores(logits[-1]), boxes[-1], *shapes)

    def _run_convolutions(self, patches: Tensor) -> tuple[list[Tensor], Tensor | None]:
        stages = self.run_backbone(patches)
        maps = self.pyramid(stages[self.first_level :])
        fine_maps = [*stages[: self.first_level], maps[0]]
        class_maps = None if self.mask_head is None else self.mask_head.predict_class_maps(fine_maps)
        return [level.float() for level in maps], class_maps

    def _run_decoder(self, maps: list[Tensor], queries: int) -> tuple[SetPrediction, Proposals, Tensor]:
        proposals, state, logits, boxes = self.selection(maps, queries)
        neighbourhoods = find_neighbourhoods(boxes)
        all_logits, all_boxes = [], []
        for layer in self.decoder:
            state, logits, boxes = layer(state, logits.detach(), boxes.detach(), proposals, neighbourhoods)
            all_logits.append(logits)
            all_boxes.append(boxes)
        return SetPrediction(torch.stack(all_logits), torch.stack(all_boxes)), proposals, state
