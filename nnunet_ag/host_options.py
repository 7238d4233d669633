"""The `attention_gates` entry of a configuration, under any of nnU-Net's trainers.

An nnU-Net trainer passes only `arch_kwargs` to the network and has no hook for plug-ins, so a gated network finds the
trainer that is building it on the call stack.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nnattn_core.errors import InputError, format_truncated_list
from nnattn_core.files import read_json
from nnunet_ag.architectures import add_gates, get_gate_options, read_architecture
from nnunet_ag.pipeline.nnunet_internals import find_calling_trainer


def _apply_gate_options(trainer: Any) -> dict[str, Any]:
    """Move `attention_gates` into the architecture of the plans that `trainer` saves for the predictor."""
    configuration = trainer.configuration_manager.configuration
    options = configuration.get("attention_gates", {})
    architecture = add_gates(configuration["architecture"], **options)
    _validate_stored_gates(trainer, get_gate_options(architecture))
    configuration["architecture"] = architecture
    trainer.plans_manager.plans["configurations"][trainer.configuration_name]["architecture"] = architecture
    return options


def _validate_stored_gates(trainer: Any, gate_options: dict[str, Any]) -> None:
    """nnU-Net rewrites the model directory's plans.json at each fold, and predicts with it for all folds."""
    if not trainer.output_folder_base or not (path := Path(trainer.output_folder_base, "plans.json")).exists():
        return
    folds = {checkpoint.parent.name for checkpoint in path.parent.glob("fold_*/checkpoint_*.pth")}
    if not find_calling_trainer("load_checkpoint"):  # without --c or --val, this fold is trained anew
        folds.discard(f"fold_{trainer.fold}")
    stored_options = get_gate_options(read_architecture(read_json(path), trainer.configuration_name))
    if folds and stored_options != gate_options:
        names = format_truncated_list(sorted(folds))
        cause = f"holds {names} with the gate options {stored_options}, but the plans have {gate_options}"
        remedy = "restore the options, copy the plans under another plans_name, or move this directory away"
        raise InputError(path.parent, cause, remedy)


def accept_trainer_gate_options(initialize: Callable[..., None]) -> Callable[..., None]:
    """Decorate a gated network's `__init__`, so that it takes `attention_gates` from the trainer that builds it."""

    @functools.wraps(initialize)
    def initialize_with_options(*args: Any, **options: Any) -> None:
        trainer = find_calling_trainer("initialize")
        # A trainer may also build a gated network from plans that name another architecture.
        if trainer and get_gate_options(trainer.configuration_manager.configuration["architecture"]):
            options |= _apply_gate_options(trainer)
        initialize(*args, **options)

    return initialize_with_options
