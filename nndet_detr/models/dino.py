"""DINO: multi-scale deformable attention, mixed query selection, contrastive denoising and look forward twice."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from nnattn_core.ops.constants import get_constant
from nndet_detr.models.deformable_attention import DeformableSampling
from nndet_detr.models.heads import (
    SetPrediction,
    build_box_head,
    build_mlp,
    build_sigmoid_classifier,
    decode_boxes,
    get_patch_size,
    init_constant_output,
    normalise_boxes,
)
from nndet_detr.models.network import Network, disable_autocast, flatten_to_tokens, get_spatial_shapes
from nndet_detr.models.position_encoding import compute_cell_coordinates, encode_map_positions, encode_positions
from nndet_detr.models.query_selection import gather_rows
from nndet_detr.models.transformer import DecoderLayer, EncoderLayer
from nndet_detr.ops.deformable_attention import Shapes
from nndet_detr.ops.value_maps import ValueMaps
from nndet_detr.planning.plan import Plan


class DenoisingQueries(NamedTuple):
    """Contrastive denoising (CDN) queries: `classes` (B, N), `boxes` (B, N, 6) in voxels, and `groups` (N,) from 0."""

    classes: Tensor
    boxes: Tensor
    groups: Tensor


class DinoPrediction(NamedTuple):
    """Predictions of the matching queries, the selected encoder tokens (as one layer) and the denoising queries."""

    sets: SetPrediction
    selected: SetPrediction
    denoised: SetPrediction


class FeatureLevels(NamedTuple):
    """Each map's shape in cells, and `extents` (levels, 3) as fractions of the patch: over 1 where it was padded."""

    shapes: Shapes
    extents: Tensor


class DeformableAttention(nn.Module):
    """Samples projected values at the reference points `centres` plus learned multiples of `steps`, both normalised."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.value, self.output = nn.Linear(plan.width, plan.width), nn.Linear(plan.width, plan.width)
        self.sample = DeformableSampling(plan.width, len(plan.channels) - plan.first_level, plan.heads)

    def forward(
        self, state: Tensor, position: Tensor, centres: Tensor, steps: Tensor, memory: Tensor, levels: FeatureLevels
    ) -> Tensor:
        return self.output(self.sample(state + position, centres, steps, ValueMaps([self.value(memory)]), *levels))


def generate_anchors(levels: FeatureLevels) -> Tensor:
    """Return an anchor box per cell, (cells, 6), as centre and size normalised by the patch size."""
    centres = [compute_cell_coordinates(shape, 0.5, extent.device) * extent for shape, extent in zip(*levels)]
    return torch.cat([torch.cat([c, torch.full_like(c, 0.05 * 2**level)], 1) for level, c in enumerate(centres)])


class Dino(Network):
    """Each class has its own sigmoid. `denoising` queries are for training, and do not affect the matching queries."""

    base_model = "dino"
    strides: Tensor

    def __init__(self, plan: Plan, channels: int, classes: int) -> None:
        super().__init__(plan, channels)
        width, level_channels = plan.width, plan.channels[plan.first_level :]
        self.denoising_queries, self.classes = plan.denoising_queries, classes
        self.register_buffer("strides", torch.tensor(np.cumprod(plan.strides, 0)[plan.first_level :]), persistent=False)
        self.project = nn.ModuleList(
            nn.Sequential(nn.Conv3d(inputs, width, 1), nn.GroupNorm(math.gcd(width // 4, width), width))
            for inputs in level_channels
        )
        self.level_codes = nn.Embedding(len(level_channels), width)
        self.encoder = nn.ModuleList(EncoderLayer(DeformableAttention(plan), plan) for _ in range(plan.encoder_layers))
        self.token_features = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width))
        self.token_classify, self.token_regress = build_sigmoid_classifier(width, classes), build_box_head(width)
        self.content, self.class_content = nn.Embedding(plan.queries, width), nn.Embedding(classes, width)
        self.query_position = build_mlp(3 * width, width, width)
        self.decoder = nn.ModuleList(DecoderLayer(DeformableAttention(plan), plan) for _ in range(plan.decoder_layers))
        self.norm = nn.LayerNorm(width)
        self.classify, self.regress = build_sigmoid_classifier(width, classes), build_box_head(width)
        for head in (self.token_regress, self.regress):
            init_constant_output(head[-1], 0)

    def forward(self, patches: Tensor, denoising: DenoisingQueries | None = None) -> DinoPrediction:
        maps = [project(level).float() for project, level in zip(self.project, self.extract_feature_maps(patches))]
        if denoising is None:
            empty = torch.zeros(patches.shape[0], 0, 6, device=patches.device)
            denoising = DenoisingQueries(empty[..., 0].long(), empty, empty[0, :, 0])
        with disable_autocast(patches):
            shapes, cells = get_spatial_shapes(maps), self.strides / get_patch_size(patches)
            levels = FeatureLevels(shapes, cells * get_constant(shapes, patches.device))
            anchors = generate_anchors(levels)
            memory = self._run_encoder(maps, anchors[None, :, :3], cells, levels)
            token_logits, references = self._select_queries(memory, anchors)

            query_count = references.shape[1]
            content = self.content.weight[:query_count].expand(patches.shape[0], -1, -1)
            state = torch.cat([content, self.class_content(denoising.classes)], 1)
            denoising_references = normalise_boxes(denoising.boxes, patches).logit(1e-3)
            initial_references = torch.cat([references.detach(), denoising_references], 1)
            attention_mask = build_attention_mask(query_count, denoising.groups)
            logits, box_logits = self._run_decoder(state, initial_references, attention_mask, memory, levels)
            boxes = decode_boxes(box_logits, patches)
            return DinoPrediction(
                SetPrediction(logits[:, :, :query_count], boxes[:, :, :query_count]),
                SetPrediction(token_logits[None], decode_boxes(references, patches)[None]),
                SetPrediction(logits[:, :, query_count:], boxes[:, :, query_count:]),
            )

    def _run_encoder(self, maps: list[Tensor], centres: Tensor, cells: Tensor, levels: FeatureLevels) -> Tensor:
        memory = torch.cat(list(map(flatten_to_tokens, maps)), 1)  # (B, cells, d)
        position = torch.cat(
            [encode_map_positions(m, len(level)) + level for m, level in zip(maps, self.level_codes.weight)], 1
        )
        for layer in self.encoder:
            memory = layer(memory, position, centres, cells[None, None], memory, levels)
        return memory

    def _select_queries(self, memory: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
        """Mixed query selection: return the top tokens' class logits and box logits. Content queries are learned."""
        features = self.token_features(memory)
        logits, valid = self.token_classify(features), ((anchors > 0.01) & (anchors < 0.99)).all(1)
        ranking = logits.detach().amax(-1).masked_fill(~valid, -math.inf)
        top_indices = ranking.topk(min(self.queries, len(anchors)), 1).indices
        deltas = self.token_regress(gather_rows(features, top_indices))
        return gather_rows(logits, top_indices), anchors.logit(1e-3)[top_indices] + deltas

    def _run_decoder(
        self, state: Tensor, reference: Tensor, attention_mask: Tensor, memory: Tensor, levels: FeatureLevels
    ) -> tuple[Tensor, Tensor]:
        logits, box_logits = [], []
        for layer in self.decoder:
            boxes = reference.detach().sigmoid()
            position = self.query_position(encode_positions(boxes, 3 * state.shape[-1]))
            centres, steps = boxes[..., :3], boxes[..., None, 3:] / 8
            state = layer(state, position, centres, steps, memory, levels, attention_mask=attention_mask)
            normed = self.norm(state)
            delta = self.regress(normed)
            # Look forward twice: this layer's loss also updates the previous layer's box offset, and no earlier one.
            box_logits.append(delta + reference)
            reference = delta + reference.detach()
            logits.append(self.classify(normed))
        return torch.stack(logits), torch.stack(box_logits)

    def predict_sets(self, patches: Tensor, queries: int) -> SetPrediction:
        return self(patches).sets


def build_attention_mask(query_count: int, groups: Tensor) -> Tensor:
    """Return the self-attention mask (N, N): a denoising query is masked for all queries outside its group."""
    group = torch.cat([groups.new_full((query_count,), -1), groups])
    return (group[:, None] != group) & (group >= 0)
