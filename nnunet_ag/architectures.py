"""Read and edit the `architecture` entry of nnU-Net's plans."""

import pydoc
import sys
import warnings
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnattn_core.errors import InputError
from nnattn_core.plugins import load_recorded_plugin

Architecture = dict[str, Any]
UNET_MODULE = "dynamic_network_architectures.architectures.unet"
GATED_CLASS_NAMES = {
    f"{UNET_MODULE}.PlainConvUNet": "nnunet_ag.networks.AttentionUNet",
    f"{UNET_MODULE}.ResidualEncoderUNet": "nnunet_ag.networks.AttentionResEncUNet",
}
PAPER_CLASS_NAME = "nnunet_ag.paper.PaperUNet"
GATE_OPTIONS = ("gates", "gate_normalisation", "gate_finest")
NETWORK_RECORD_KEY = "nnattn_plugin"  # the record of a user's class, which nnattn builds instead of importing the name


def require_supported_nnunet() -> None:
    if (installed := version("nnunetv2")).split(".")[:2] != ["2", "8"]:
        raise InputError(f"nnunetv2 {installed}", "is not supported by nnattn", "pip install 'nnunetv2>=2.8.1,<2.9'")


def update_architecture(architecture: Mapping[str, Any], name: str | None = None, **options: Any) -> Architecture:
    name = name or architecture["network_class_name"]
    return {**architecture, "network_class_name": name, "arch_kwargs": {**architecture["arch_kwargs"], **options}}


def read_configuration(plans: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Return the configuration with what it inherits, converted by nnU-Net if `plans` have its old format."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected old nnU-Net plans format")
        return PlansManager(dict(plans)).get_configuration(name).configuration


def read_architecture(plans: Mapping[str, Any], name: str) -> Architecture:
    """Return the architecture. As in nnU-Net, a network class that has moved to another module is resolved by name."""
    architecture = read_configuration(plans, name)["architecture"]
    module, _, class_name = architecture["network_class_name"].rpartition(".")
    has_moved = (
        module.startswith("dynamic_network_architectures.") and f"{UNET_MODULE}.{class_name}" in GATED_CLASS_NAMES
    )
    return update_architecture(architecture, f"{UNET_MODULE}.{class_name}" if has_moved else None)


def _is_gated(architecture: Mapping[str, Any]) -> bool:
    """A user's subclass is recognised by its options, or if its module is imported. Plans may be untrusted."""
    name = architecture["network_class_name"]
    if name in (*GATED_CLASS_NAMES.values(), PAPER_CLASS_NAME):
        return True
    if NETWORK_RECORD_KEY in architecture:
        return "gates" in architecture["arch_kwargs"]
    module, _, class_name = name.rpartition(".")
    network_type = getattr(sys.modules.get(module), "__dict__", {}).get(class_name)
    return any(parent.__name__ == "GatedSkipsMixin" for parent in getattr(network_type, "__mro__", ()))


def get_gate_options(architecture: Mapping[str, Any]) -> dict[str, Any]:
    """Return all `GATE_OPTIONS`, with the network's defaults, or nothing if the network class has no gates."""
    name = architecture["network_class_name"]
    if not _is_gated(architecture):
        return {}
    defaults = {"gates": int(name != PAPER_CLASS_NAME), "gate_normalisation": "sigmoid", "gate_finest": False}
    return {key: architecture["arch_kwargs"].get(key, default) for key, default in defaults.items()}


def add_gates(architecture: Mapping[str, Any], **options: Any) -> Architecture:
    name = architecture["network_class_name"]
    if name not in GATED_CLASS_NAMES and not _is_gated(architecture):
        remedy = "use plans with PlainConvUNet or ResidualEncoderUNet, or with a subclass of AttentionUNet"
        raise InputError(f"The architecture {name}", "cannot be given attention gates", remedy)
    if unknown := options.keys() - set(GATE_OPTIONS):
        raise InputError(f"The gate option {min(unknown)}", "is not known", f"choose from {', '.join(GATE_OPTIONS)}")
    return update_architecture(architecture, GATED_CLASS_NAMES.get(name, name), **options)


def build_network(
    architecture: Mapping[str, Any], channel_count: int, class_count: int, allow_init: bool = True, **options: Any
) -> Any:
    """As nnU-Net builds it, but a plug-in's class comes from the registry. `options` are further arguments of it."""
    options, imports = architecture["arch_kwargs"] | options, architecture["_kw_requires_import"]
    if NETWORK_RECORD_KEY not in architecture:
        name = architecture["network_class_name"]
        return get_network_from_plans(name, options, imports, channel_count, class_count, allow_init=allow_init)
    layers = {key: pydoc.locate(options[key]) for key in imports if options[key] is not None}
    network_type = load_recorded_plugin("unet", architecture[NETWORK_RECORD_KEY])
    network = network_type(input_channels=channel_count, num_classes=class_count, **options | layers)
    return network.apply(network.initialize) if allow_init else network


def require_recorded_class_name(architecture: Mapping[str, Any]) -> None:
    """Raise `InputError` unless `network_class_name`, which nnU-Net would import, names the recorded plug-in."""
    network_type = load_recorded_plugin("unet", architecture[NETWORK_RECORD_KEY])
    if (name := architecture["network_class_name"]) != f"{network_type.__module__}.{network_type.__qualname__}":
        raise InputError(f"The architecture {name}", "is not the model's plug-in", "copy the model again, unedited")


def build_meta_network(architecture: Mapping[str, Any], channel_count: int, class_count: int) -> Any:
    """Build the network on the meta device, which allocates no weights."""
    with torch.device("meta"):
        return build_network(architecture, channel_count, class_count, allow_init=False)


def count_parameters(architecture: Mapping[str, Any], channel_count: int, class_count: int) -> int:
    return sum(
        parameter.numel() for parameter in build_meta_network(architecture, channel_count, class_count).parameters()
    )


def widen_architecture(
    architecture: Mapping[str, Any], target_count: int, channel_count: int, class_count: int
) -> Architecture:
    """Scale all stages' channels by one factor to approach `target_count` parameters: the paper's control model."""
    channels = np.array(architecture["arch_kwargs"]["features_per_stage"])
    factor = (target_count / count_parameters(architecture, channel_count, class_count)) ** 0.5
    widths = {
        tuple((channels * factor * offset).round().astype(int).tolist()) for offset in np.linspace(0.98, 1.02, 17)
    }
    candidates = [update_architecture(architecture, features_per_stage=list(width)) for width in sorted(widths)]
    return min(
        candidates, key=lambda candidate: abs(count_parameters(candidate, channel_count, class_count) - target_count)
    )
