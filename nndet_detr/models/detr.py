"""DETR: a transformer whose learned object queries attend to the backbone's last feature map."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from nndet_detr.models.heads import SetPrediction, build_box_head, decode_boxes
from nndet_detr.models.network import Network, disable_autocast, flatten_to_tokens
from nndet_detr.models.position_encoding import encode_map_positions
from nndet_detr.models.transformer import Attention, DecoderLayer, EncoderLayer
from nndet_detr.planning.plan import Plan


class Detr(Network):
    """Returns every decoder layer's predictions. One softmax covers the classes; its last logit means no object."""

    base_model = "detr"

    def __init__(self, plan: Plan, channels: int, classes: int) -> None:
        super().__init__(plan, channels)
        self.project = nn.Linear(plan.channels[-1], plan.width)
        self.encoder = nn.ModuleList(EncoderLayer(Attention(plan), plan) for _ in range(plan.encoder_layers))
        self.query_positions = nn.Embedding(plan.queries, plan.width)
        self.decoder = nn.ModuleList(
            DecoderLayer(self.build_cross_attention(plan, n), plan) for n in range(plan.decoder_layers)
        )
        self.norm = nn.LayerNorm(plan.width)
        self.classify = nn.Linear(plan.width, classes + 1)
        self.regress = build_box_head(plan.width)

    def build_cross_attention(self, plan: Plan, layer: int) -> nn.Module:
        return Attention(plan)

    def forward(self, patches: Tensor) -> SetPrediction:
        feature_map = self.extract_feature_maps(patches)[-1].float()
        with disable_autocast(patches):
            memory = self.project(flatten_to_tokens(feature_map))  # (B, cells, d)
            memory_position = encode_map_positions(feature_map, memory.shape[-1])
            for layer in self.encoder:
                memory = layer(memory, memory_position)
            # Under no_grad, a view of a parameter requires a gradient but has no grad_fn, which breaks FlopCounterMode.
            position = self.query_positions.weight.repeat(1, 1, 1)
            states, box_logits = self.run_decoder(position, memory, memory_position)  # (layers, B, Q, ...)
            return SetPrediction(self.classify(states), decode_boxes(box_logits, patches))

    def run_decoder(self, position: Tensor, memory: Tensor, memory_position: Tensor) -> tuple[Tensor, Tensor]:
        states = [memory.new_zeros(memory.shape[0], *position.shape[1:])]
        for layer in self.decoder:
            states.append(layer(states[-1], position, memory, memory_position))
        normed = self.norm(torch.stack(states[1:]))
        return normed, self.regress(normed)

    def predict_sets(self, patches: Tensor, queries: int) -> SetPrediction:
        return self(patches)

    def compute_scores(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)[..., :-1]
