"""The base class of the four detectors: a backbone, and scored boxes as output."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Sequence

import torch
from torch import Tensor, nn

from nnattn_core.ops.fast_paths import is_exporting
from nndet_detr.models.backbone import build_backbone
from nndet_detr.models.heads import SetPrediction, get_spatial_shape
from nndet_detr.ops.deformable_attention import Shapes
from nndet_detr.planning.plan import Plan


class Network(nn.Module, ABC):
    """Takes patches (B, C, D, H, W) of any size. Boxes are in the patch's voxels, minima then maxima."""

    fixed_queries = True
    base_model = "conditional-detr"  # the detector whose rules plan a subclass

    def __init__(self, plan: Plan, channels: int) -> None:
        super().__init__()
        self.first_level, self.heads, self.queries = plan.first_level, plan.heads, plan.queries
        self.backbone = build_backbone(plan, channels)
        # Labels are often offset from their scans by a fraction of a voxel, as after nearest-neighbour resampling.
        # Mirroring hides that offset from the layers, so it is a separate parameter, added to the unmirrored boxes.
        self.label_shift = nn.Parameter(torch.zeros(3))

    @property
    def compilable(self) -> list[nn.Module]:
        """The submodules that do most of the computation, and whose shapes do not depend on a batch's objects."""
        return [self.backbone]

    def run_backbone(self, patches: Tensor) -> list[Tensor]:
        if not is_exporting():  # an exported graph has no memory layouts
            patches = patches.contiguous(memory_format=torch.channels_last_3d)
        return self.backbone(patches)

    def extract_feature_maps(self, patches: Tensor) -> list[Tensor]:
        """Return the backbone's feature maps that the transformer uses, finest first."""
        return self.run_backbone(patches)[self.first_level :]

    @abstractmethod
    def predict_sets(self, patches: Tensor, queries: int) -> SetPrediction:
        """Return each decoder layer's logits and boxes."""

    def compute_scores(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def detect(self, patches: Tensor, queries: int | None = None) -> tuple[Tensor, ...]:
        """The last layer's scores (B, Q, classes) and boxes (B, Q, 6). `queries` is ignored if they are fixed.

        A network with masks also returns its queries' shapes and its class maps (B, mask_channels, D, H, W).
        """
        logits, boxes = self.predict_sets(patches, queries or self.queries)
        return self.compute_scores(logits[-1]), boxes[-1]


def disable_autocast(patches: Tensor) -> torch.autocast:
    """16-bit floats lack the precision for sub-voxel boxes, and most of the computation is in the convolutions."""
    return torch.autocast(patches.device.type, enabled=False)


def get_spatial_shapes(maps: Sequence[Tensor]) -> Shapes:
    return tuple(map(get_spatial_shape, maps))


def flatten_to_tokens(feature_map: Tensor) -> Tensor:
    """(B, c, D, H, W) as (B, cells, c), without a copy if it is stored channels last."""
    return feature_map.permute(0, 2, 3, 4, 1).flatten(1, 3)
