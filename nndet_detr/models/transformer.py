"""The post-norm transformer layers of DETR, Conditional DETR and DINO, which differ in their attention."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from nndet_detr.planning.plan import Plan


class Attention(nn.Module):
    """Positions are added to queries and keys, never to values. Without a `memory`, the state attends to itself."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.heads = nn.MultiheadAttention(plan.width, plan.heads, plan.dropout, batch_first=True)

    def forward(
        self,
        state: Tensor,
        position: Tensor,
        memory: Tensor | None = None,
        memory_position: Tensor | None = None,
        attention_mask: Tensor | None = None,
    ) -> Tensor:
        queries = state + position
        keys, values = (
            (queries, state) if memory is None or memory_position is None else (memory + memory_position, memory)
        )
        return self.heads(queries, keys, values, attn_mask=attention_mask, need_weights=False)[0]


class AddAndNorm(nn.Module):
    def __init__(self, block: nn.Module, plan: Plan) -> None:
        super().__init__()
        self.block, self.dropout, self.norm = block, nn.Dropout(plan.dropout), nn.LayerNorm(plan.width)

    def forward(self, state: Tensor, *context: Any, **keywords: Any) -> Tensor:
        return self.norm(state + self.dropout(self.block(state, *context, **keywords)))


class EncoderLayer(nn.Module):
    """`attention(state, position, *context)`, then a feed-forward block."""

    def __init__(self, attention: nn.Module, plan: Plan) -> None:
        super().__init__()
        expansion, projection = nn.Linear(plan.width, plan.feed_forward), nn.Linear(plan.feed_forward, plan.width)
        self.attention = AddAndNorm(attention, plan)
        self.feed_forward = AddAndNorm(nn.Sequential(expansion, nn.ReLU(), nn.Dropout(plan.dropout), projection), plan)
        init_xavier(self)

    def forward(self, state: Tensor, position: Tensor, *context: Any) -> Tensor:
        return self.feed_forward(self.attention(state, position, *context))


class DecoderLayer(nn.Module):
    """Self-attention, except where `attention_mask` (Q, Q) is true, then cross-attention to the encoder's memory."""

    def __init__(self, cross_attention: nn.Module, plan: Plan) -> None:
        super().__init__()
        self.self_attention = AddAndNorm(Attention(plan), plan)
        self.read = EncoderLayer(cross_attention, plan)
        init_xavier(self.self_attention)

    def forward(self, state: Tensor, position: Tensor, *context: Any, attention_mask: Tensor | None = None) -> Tensor:
        return self.read(self.self_attention(state, position, attention_mask=attention_mask), position, *context)


def init_xavier(module: nn.Module) -> None:
    """Initialise the weight matrices, except those that `init_constant_output` zeroed."""
    for parameter in module.parameters():
        if parameter.dim() > 1 and parameter.any():
            nn.init.xavier_uniform_(parameter)
