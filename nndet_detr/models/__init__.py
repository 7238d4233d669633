"""The four detectors, by name. They need only torch, and run on Python 3.8 with torch 1.11."""

from __future__ import annotations

from typing import Callable

from nnattn_core.plugins import load_recorded_plugin
from nndet_detr.models.conditional_detr import ConditionalDetr
from nndet_detr.models.detr import Detr
from nndet_detr.models.dino import Dino
from nndet_detr.models.network import Network
from nndet_detr.models.nndetr import NnDetr
from nndet_detr.planning.plan import Plan

NETWORKS: dict[str, Callable[[Plan, int, int], Network]] = {
    "nndetr": NnDetr,
    "dino": Dino,
    "conditional-detr": ConditionalDetr,
    "detr": Detr,
}


def build_network(plan: Plan, channels: int, classes: int) -> Network:
    """Return `plan`'s detector with random weights, for `channels` input channels and `classes` object classes."""
    record = plan.plugins.get("detector")
    return (NETWORKS[plan.model] if record is None else load_recorded_plugin("detector", record))(
        plan, channels, classes
    )
