"""Putting a user's U-Net class and trainer into a plan that was made for the built-in model."""

from dataclasses import replace

from nnattn_core.errors import InputError
from nnattn_core.plugins import PluginRecord, get_plugin
from nnunet_ag.architectures import NETWORK_RECORD_KEY
from nnunet_ag.gates import GridGate
from nnunet_ag.pipeline.model import TRAINER_RECORD_KEY, ModelSpec
from nnunet_ag.pipeline.model_directory import ModelDirectory
from nnunet_ag.pipeline.nnunet_internals import NETWORK_HOOK, list_trainer_overrides
from nnunet_ag.pipeline.plan import UNetPlan
from nnunet_ag.plugins import use_network_plugin


def apply_plugins(plan: UNetPlan, spec: ModelSpec, model: str, trainer: str | None) -> tuple[UNetPlan, ModelSpec]:
    plans = {key: value for key, value in spec.plans.items() if key != TRAINER_RECORD_KEY}  # that of --init
    plugins: dict[str, PluginRecord] = {}
    trainer_name = spec.trainer
    if model != plan.model:
        plugins["unet"] = get_plugin("unet", model).record
        plans["configurations"] = {
            name: entry | {"architecture": use_network_plugin(entry["architecture"], model)}
            for name, entry in plans["configurations"].items()
        }
    if trainer:
        plugin = get_plugin("unet_trainer", trainer)
        plugins["unet_trainer"] = plans[TRAINER_RECORD_KEY] = plugin.record
        if NETWORK_HOOK in list_trainer_overrides(plugin.target):  # or else prediction does not need the trainer
            trainer_name = plugin.target.__name__
    spec = replace(spec, plans=plans, trainer=trainer_name)
    if plugins and plan.gates and not any(isinstance(module, GridGate) for module in spec.build_network().modules()):
        raise InputError(f"--model {model}", "has gates, but the plug-in builds a network without", "use --model unet")
    return replace(plan, trainer=trainer, plugins=plugins), spec


def require_same_plugins(pretrained: ModelDirectory, model: str, trainer: str | None) -> None:
    """A network that a plug-in built can initialise only a network of the same plug-in."""
    spec = pretrained.read()
    if (record := spec.architecture.get(NETWORK_RECORD_KEY)) and record.get("name") != model:
        raise InputError(pretrained.path, f"is a model of {record.get('name')}", "give that name to --model")
    if (record := spec.plans.get(TRAINER_RECORD_KEY)) and spec.trainer != "nnUNetTrainer":
        spec.load_trainer_type()
        if record.get("name") != trainer:
            raise InputError(pretrained.path, f"was built by the trainer {record['name']}", "set trainer to that name")
