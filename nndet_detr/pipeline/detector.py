"""The detector that a run describes: its plan, input channels and classes, and optionally nnU-Net's encoder."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter
from torch import Tensor, nn
from torch.nn import functional as F

from nnattn_core.data.objects import ObjectRule
from nnattn_core.errors import InputError
from nnattn_core.io.checkpoints import load_weights
from nnattn_core.ops.layers import replace_with_fast_layers, to_channels_last
from nnattn_core.plans import describe_plugins
from nnattn_core.plugins import BUILT_IN_NAMES
from nnattn_core.runs import Run
from nndet_detr.models import build_network
from nndet_detr.models.network import Network
from nndet_detr.pipeline.preprocessing import Channel
from nndet_detr.planning.plan import MODELS, Plan


@dataclass(frozen=True)
class Encoder:
    """The architecture of nnU-Net's encoder. `depths` is each stage's convolution count, or block count if `residual`.

    It was trained on the standard axes with the `flipped` ones reversed, in the order `axes`.
    """

    residual: bool
    depths: list[int]
    axes: list[int]
    flipped: list[int]


class EncoderBackbone(nn.Module):
    """Reorients patches to the encoder's training axes, and its feature maps back. Returns all maps, finest first."""

    def __init__(self, architecture: Encoder, plan: Plan, input_channels: int) -> None:
        from dynamic_network_architectures.building_blocks.plain_conv_encoder import PlainConvEncoder
        from dynamic_network_architectures.building_blocks.residual_encoders import ResidualEncoder

        super().__init__()
        kernels, strides = (np.array(values)[:, architecture.axes].tolist() for values in (plan.kernels, plan.strides))
        encoder_type: Any = ResidualEncoder if architecture.residual else PlainConvEncoder
        self.encoder = encoder_type(
            *(input_channels, len(strides), plan.channels, nn.Conv3d, kernels, strides, architecture.depths),
            conv_bias=True,
            norm_op=nn.InstanceNorm3d,
            norm_op_kwargs={"eps": 1e-5, "affine": True},
            nonlin=nn.LeakyReLU,
            nonlin_kwargs={"inplace": True},
            return_skips=True,
        )
        for block in list(self.encoder.modules()):
            # These layers are registered twice, and safetensors refuses shared tensors.
            if hasattr(block, "all_modules"):
                del block.conv, block.norm
        replace_with_fast_layers(self)
        self.total_strides = np.cumprod(plan.strides, 0).tolist()
        self.flipped = [axis + 2 for axis in architecture.flipped]
        self.permutation = [0, 1, *(axis + 2 for axis in architecture.axes)]
        self.inverse_permutation = np.argsort(self.permutation).tolist()

    def forward(self, image: Tensor) -> list[Tensor]:
        # Pad to a multiple of the stride, so that the cells of a flipped axis still begin at the patch's first voxel.
        shape = [int(size) for size in image.shape[2:]]
        padding = [amount for size, total in zip(shape, self.total_strides[-1]) for amount in (-size % total, 0)]
        reoriented = self._flip_axes(F.pad(image, padding[::-1])).permute(self.permutation)
        maps = []
        for level, totals in zip(self.encoder(reoriented), self.total_strides):
            depth, height, width = (-(-size // total) for size, total in zip(shape, totals))
            maps.append(self._flip_axes(level.permute(self.inverse_permutation))[..., :depth, :height, :width])
        return maps

    def _flip_axes(self, image: Tensor) -> Tensor:
        return image.flip(self.flipped) if self.flipped else image


def _require_records(plan: Plan, model: str) -> None:
    """Without its record, a built-in network would be built in place of a plug-in."""
    for kind, name in (("detector", model), ("backbone", plan.backbone)):
        if name not in BUILT_IN_NAMES[kind] and kind not in plan.plugins:
            raise ValueError(f"'plugins' has no record of the {kind} {name}")


@dataclass(frozen=True)
class Detector:
    """With `whole_voxels`, all training boxes had integer coordinates, so predicted boxes are rounded.

    With `numbered_ids`, the suffix of a name like `case_0001` was part of the case id, not a channel index.
    With an `encoder`, the backbone is that of the U-Net from which the run was initialised.
    """

    plan: Plan
    channels: list[Channel]
    rule: ObjectRule
    whole_voxels: bool = False
    numbered_ids: bool = False
    encoder: Encoder | None = None

    @property
    def channel_names(self) -> list[str]:
        return [channel.name for channel in self.channels]

    def build_network(self, extra_class_count: int = 0) -> Network:
        network = build_network(self.plan, len(self.channels), len(self.rule.classes) + extra_class_count)
        if self.encoder:
            network.add_module("backbone", EncoderBackbone(self.encoder, self.plan, len(self.channels)))
        return to_channels_last(network)

    def load_network(self, weights: Path) -> Network:
        return load_weights(self.build_network(), weights)

    def to_json(self) -> dict[str, Any]:
        return {
            "plan": self.plan.to_json(),
            **describe_plugins(self.plan),
            "channels": list(map(asdict, self.channels)),
            "objects": asdict(self.rule),
            "whole_voxels": self.whole_voxels,
            "numbered_ids": self.numbered_ids,
            **({"encoder": asdict(self.encoder)} if self.encoder else {}),
        }

    @staticmethod
    def from_run(run: Run) -> "Detector":
        stored = run.read()
        try:
            plan = Plan.from_json(MODELS[MODELS.index(stored.get("base_model", stored["model"]))], stored["plan"])
            plan = replace(plan, plugins=stored.get("plugins", {}))
            _require_records(plan, stored["model"])
            return Detector(
                TypeAdapter(Plan).validate_python(asdict(plan)),
                TypeAdapter(list[Channel]).validate_python(stored["channels"]),
                ObjectRule.from_json(stored["objects"]),
                bool(stored["whole_voxels"]),
                bool(stored["numbered_ids"]),
                TypeAdapter(Encoder).validate_python(stored["encoder"]) if "encoder" in stored else None,
            )
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(run.path / "run.json", f"is damaged ({error})", "copy the run again, unedited") from error
