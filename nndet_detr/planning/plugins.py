"""Planning for a user's detector, backbone or loss."""

from __future__ import annotations

from typing import Any, Mapping

from nnattn_core.errors import InputError
from nnattn_core.plugins import BUILT_IN_NAMES, PluginRecord, get_plugin
from nndet_detr.planning.plan import MODELS


def get_base_model(model: str) -> str:
    """Return the built-in detector whose rules plan `model`."""
    if model in MODELS:
        return model
    from nndet_detr.models import Network, NnDetr  # imports torch

    plugin = get_plugin("detector", model)
    network_type = plugin.target
    if not isinstance(network_type, type) or not issubclass(network_type, Network):
        raise InputError(
            plugin, "is not a subclass of nndet_detr.models.Network", "derive it from that, or from NnDetr"
        )
    if network_type.base_model not in MODELS:
        raise InputError(plugin, f"has base_model = {network_type.base_model!r}", f"choose from {', '.join(MODELS)}")
    if network_type.detect is NnDetr.detect and network_type.forward is not NnDetr.forward:
        remedy = "override `detect` too, or replace submodules in `__init__` instead"
        raise InputError(plugin, "overrides `forward`, which NnDetr's prediction does not call", remedy)
    return network_type.base_model


def record_plugins(model: str, overrides: Mapping[str, Any]) -> dict[str, PluginRecord]:
    """Return a record for each kind of plug-in that `model` and `overrides` select."""
    names = {"detector": model, "backbone": overrides.get("backbone"), "loss": overrides.get("loss")}
    return {
        kind: get_plugin(kind, name).record
        for kind, name in names.items()
        if name is not None and name not in BUILT_IN_NAMES.get(kind, ())
    }
