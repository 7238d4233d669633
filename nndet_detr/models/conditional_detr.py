"""Conditional DETR: conditional cross-attention around a reference point, with separate content and spatial queries."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nndet_detr.models.detr import Detr
from nndet_detr.models.heads import build_mlp, build_sigmoid_classifier, init_constant_output
from nndet_detr.models.position_encoding import encode_positions
from nndet_detr.planning.plan import Plan


def compute_attention(queries: Tensor, keys: Tensor, values: Tensor, dropout: float) -> Tensor:
    if hasattr(F, "scaled_dot_product_attention"):  # not in torch 1.11
        return F.scaled_dot_product_attention(queries, keys, values, dropout_p=dropout)
    return F.dropout((queries / queries.shape[-1] ** 0.5 @ keys.transpose(2, 3)).softmax(-1), dropout) @ values


class ConditionalAttention(nn.Module):
    """An attention logit is a content product plus a spatial product. The first layer also adds position to content."""

    def __init__(self, plan: Plan, is_first_layer: bool) -> None:
        super().__init__()
        self.heads, self.dropout = plan.heads, plan.dropout
        self.content_query, self.spatial_query, self.content_key, self.spatial_key, self.value, self.output = (
            nn.Linear(plan.width, plan.width) for _ in range(6)
        )
        self.position_query = nn.Linear(plan.width, plan.width) if is_first_layer else None

    def _split_heads(self, *parts: Tensor) -> Tensor:
        """Split each part (B, n, d) into heads and concatenate the parts per head, as (B, heads, n, c)."""
        return torch.cat(
            [part.unflatten(-1, (self.heads, -1)) for part in torch.broadcast_tensors(*parts)], -1
        ).transpose(1, 2)

    def project_queries_and_keys(
        self, state: Tensor, position: Tensor, spatial: Tensor, memory: Tensor, memory_position: Tensor
    ) -> tuple[Tensor, Tensor]:
        """(B, heads, Q, 2c) and (B, heads, cells, 2c)."""
        content_query, content_key, spatial_key = (
            self.content_query(state),
            self.content_key(memory),
            self.spatial_key(memory_position),
        )
        if self.position_query is not None:
            content_query, content_key = content_query + self.position_query(position), content_key + spatial_key
        queries = self._split_heads(content_query, self.spatial_query(spatial))
        return queries, self._split_heads(content_key, spatial_key)

    def forward(
        self, state: Tensor, position: Tensor, spatial: Tensor, memory: Tensor, memory_position: Tensor
    ) -> Tensor:
        queries, keys = self.project_queries_and_keys(state, position, spatial, memory, memory_position)
        attended = compute_attention(
            queries, keys, self._split_heads(self.value(memory)), self.dropout if self.training else 0.0
        )
        return self.output(attended.transpose(1, 2).flatten(2))


class ConditionalDetr(Detr):
    """Each class has its own sigmoid, and box centres are offsets from the reference points."""

    base_model = "conditional-detr"

    def __init__(self, plan: Plan, channels: int, classes: int) -> None:
        super().__init__(plan, channels, classes)
        self.reference = build_mlp(plan.width, plan.width, 3)
        self.transform = build_mlp(plan.width, plan.width, plan.width) if plan.decoder_layers > 1 else nn.Identity()
        self.classify = build_sigmoid_classifier(plan.width, classes)
        init_constant_output(self.regress[-1], 0)

    def build_cross_attention(self, plan: Plan, layer: int) -> nn.Module:
        return ConditionalAttention(plan, is_first_layer=layer == 0)

    def run_decoder(self, position: Tensor, memory: Tensor, memory_position: Tensor) -> tuple[Tensor, Tensor]:
        reference = self.reference(position)  # logits (1, Q, 3), the same in every layer
        sine = encode_positions(reference.sigmoid(), position.shape[-1])
        states = [memory.new_zeros(memory.shape[0], *position.shape[1:])]
        for layer_index, layer in enumerate(self.decoder):
            spatial = sine * self.transform(states[-1]) if layer_index else sine
            states.append(layer(states[-1], position, spatial, memory, memory_position))
        normed = self.norm(torch.stack(states[1:]))
        return normed, self.regress(normed) + F.pad(reference, (0, 3))

    def compute_scores(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()
