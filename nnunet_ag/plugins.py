"""A user's U-Net class or nnU-Net trainer. Their records are in the plans, so a copied model directory has them."""

from collections.abc import Mapping
from typing import Any

from dynamic_network_architectures.architectures.unet import PlainConvUNet, ResidualEncoderUNet

from nnattn_core.errors import InputError
from nnattn_core.plugins import get_plugin, list_plugins
from nnunet_ag.architectures import NETWORK_RECORD_KEY, UNET_MODULE, Architecture, update_architecture
from nnunet_ag.networks import GatedSkipsMixin
from nnunet_ag.pipeline.nnunet_internals import TRAINER_HOOKS, import_trainer_class, list_trainer_overrides


def get_base_model(model: str) -> str:
    """Return the built-in U-Net whose rules plan the plug-in `model`."""
    network_type = (plugin := get_plugin("unet", model)).target
    if not isinstance(network_type, type) or not issubclass(network_type, PlainConvUNet | ResidualEncoderUNet):
        remedy = "derive it from AttentionUNet, AttentionResEncUNet, PlainConvUNet or ResidualEncoderUNet"
        raise InputError(plugin, "is not a subclass of nnU-Net's networks", remedy)
    return "attention-unet" if issubclass(network_type, GatedSkipsMixin) else "unet"


def use_network_plugin(architecture: Mapping[str, Any], model: str) -> Architecture:
    """Return `architecture` with the class of the plug-in `model`, which must take the same arguments."""
    plugin, is_residual = get_plugin("unet", model), "n_blocks_per_stage" in architecture["arch_kwargs"]
    if issubclass(plugin.target, ResidualEncoderUNet) != is_residual or ".paper." in architecture["network_class_name"]:
        remedy = f"set architecture to {'resenc-m' if issubclass(plugin.target, ResidualEncoderUNet) else 'plain'}"
        raise InputError(plugin, "is not a subclass of the planned architecture", remedy)
    name = f"{plugin.target.__module__}.{plugin.target.__qualname__}"  # for nnU-Net's own predictor
    return update_architecture(architecture, name) | {NETWORK_RECORD_KEY: plugin.record}


def identify_network_plugin(architecture: Architecture) -> Architecture:
    """For plans that nnU-Net trained: add a record if they name the class of a plug-in."""
    name = architecture["network_class_name"]
    if NETWORK_RECORD_KEY not in architecture and not name.startswith((f"{UNET_MODULE}.", "nnunet_ag.")):
        for plugin in list_plugins("unet"):
            if plugin.reference.replace(":", ".") == name:
                return architecture | {NETWORK_RECORD_KEY: plugin.record}
    return architecture


def validate_trainer(name: str, base_model: str) -> None:
    """Raise `InputError` if the trainer `name` changes what nnattn's training loop would ignore."""
    trainer_type = (plugin := get_plugin("unet_trainer", name)).target
    if not isinstance(trainer_type, type) or not issubclass(trainer_type, import_trainer_class()):
        raise InputError(plugin, "is not a subclass of nnUNetTrainer", "derive it from that")
    if ignored := sorted(list_trainer_overrides(trainer_type) - set(TRAINER_HOOKS)):
        remedy = f"override only {', '.join(TRAINER_HOOKS)} and use --set for the rest, or use nnUNetv2_train -tr"
        raise InputError(plugin, f"overrides {', '.join(ignored)}, which nnattn's training loop does not call", remedy)
    if base_model == "unet" and any(parent.__module__ == "nnunet_ag.trainer" for parent in trainer_type.__mro__):
        raise InputError(plugin, "is a gated trainer, and the model has no gates", "use --model attention-unet")
