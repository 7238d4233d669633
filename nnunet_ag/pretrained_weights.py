"""`nnUNetv2_train -pretrained_weights` for gated networks, under any trainer.

nnU-Net's loader has no hook for plug-ins. It calls `state_dict()`, asserts that the checkpoint has each key but those
of the output heads, and loads the merged result. So a `state_dict` hook completes the checkpoint during that call.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from nnattn_core.errors import InputError, format_truncated_list
from nnunet_ag.architectures import get_gate_options, read_architecture
from nnunet_ag.pipeline.nnunet_internals import find_pretrained_checkpoint
from nnunet_ag.training_log import PRETRAINING_WARNING

HEAD_PREFIX = "decoder.seg_layers."
REMEDY = "use the plans and the gate options that it was trained with"


def complete_pretrained_weights(network: Any, state: dict[str, Tensor], prefix: str, _: object) -> None:
    """A `state_dict` post-hook. Gates that the checkpoint lacks keep their initial weights, which are the identity."""
    if prefix or not (found := find_pretrained_checkpoint()):
        return
    checkpoint, trainer = found
    weights = checkpoint["network_weights"]
    _validate_weights(state, weights)
    for level in network.gates:
        gate_state = {key: value for key, value in state.items() if key.startswith(f"gates.{level}.")}
        if gate_state.keys().isdisjoint(weights):
            weights.update(gate_state)
    if not (arguments := checkpoint.get("init_args", {})).keys() >= {"plans", "configuration", "fold", "dataset_json"}:
        return  # another tool wrote the checkpoint
    _validate_normalisation(network.gates, arguments)
    if trainer:
        # nnU-Net discards the heads, since it expects other classes. The order of regions is that of the channels.
        if list(arguments["dataset_json"]["labels"].items()) == list(trainer.dataset_json["labels"].items()):
            state.update({key: weights[key] for key in state.keys() & weights.keys() if key.startswith(HEAD_PREFIX)})
        _log_leakage(arguments, trainer)


def _validate_weights(state: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> None:
    """Raise `InputError` if the networks differ in more than their heads and the gates that are being added."""
    trained_levels = {key.split(".")[1] for key in weights if key.startswith("gates.")}
    prefixes = ("encoder.", "decoder.", *(f"gates.{level}." for level in trained_levels))
    expected, actual = (
        {(key, value.shape) for key, value in part.items() if key.startswith(prefixes) and HEAD_PREFIX not in key}
        for part in (state, weights)
    )
    if keys := sorted({key for key, _ in expected ^ actual}):
        cause = f"is another network: it differs in the presence or the shape of {format_truncated_list(keys, 3)}"
        raise InputError("-pretrained_weights", cause, REMEDY)


def _validate_normalisation(gates: nn.ModuleDict, arguments: Mapping[str, Any]) -> None:
    """The weights' shapes do not depend on it."""
    trained = get_gate_options(read_architecture(arguments["plans"], arguments["configuration"])).get(
        "gate_normalisation"
    )
    if trained and (others := {gate.normalisation for gate in gates.values()} - {trained}):
        cause = f"has gate_normalisation {trained!r}, but the plans have {others.pop()!r}"
        raise InputError("-pretrained_weights", cause, REMEDY)


def _log_leakage(arguments: Mapping[str, Any], trainer: Any) -> None:
    """Another fold of the same data set has trained on this fold's validation cases. `compare` reads this warning."""
    is_same_dataset = arguments["plans"]["dataset_name"] == trainer.plans_manager.dataset_name
    if is_same_dataset and str(trainer.fold) not in ("all", str(arguments["fold"])):
        remedy = f"For valid scores, start from the checkpoint of fold {trainer.fold}."
        trainer.print_to_log_file(f"{PRETRAINING_WARNING}: it is fold {arguments['fold']} of this data set. {remedy}")
