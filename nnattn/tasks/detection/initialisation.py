"""Initialising a detector from another detector, or its backbone from the encoder of a U-Net."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from nnattn.engine.leakage import PretrainedSource
from nnattn.tasks.nnunet_source import NnunetSource, open_model_directory
from nnattn_core.data.metadata import DatasetMetadata
from nnattn_core.errors import InputError, format_truncated_list
from nnattn_core.progress import print_status
from nnattn_core.runs import Run
from nnattn_core.training.transfer import NameMapping, adapt_weights, describe_transfer
from nnattn_planners.initialisation import (
    DetectorPlanFunction,
    plan_from_detector,
    plan_from_encoder,
    require_standard_encoder,
)
from nndet_detr.models.network import Network
from nndet_detr.pipeline.detector import Detector
from nnunet_ag.pipeline.fitting import get_input_names
from nnunet_ag.pipeline.plan import MODELS as UNET_MODELS

MASK_HEAD = "mask_head."


class DetectorInitialiser:
    def __init__(self, run: Run) -> None:
        self.source, self.pretrained = PretrainedSource.from_run(run), Detector.from_run(run)
        if self.pretrained.plan.plugins:
            self.pretrained.build_network()  # raises before planning if they are not available

    def plan_detector(
        self, plan: DetectorPlanFunction, metadata: DatasetMetadata, overrides: Mapping[str, Any]
    ) -> Detector:
        return plan_from_detector(plan, self.pretrained, overrides)

    def load_weights(self, detector: Detector, fold_name: str, network: Network) -> None:
        fold, pretrained = self.source.open_fold(fold_name), self.pretrained
        channels = NameMapping(pretrained.channel_names, detector.channel_names)
        classes = NameMapping(list(pretrained.rule.classes.values()), list(detector.rule.classes.values()))
        weights = pretrained.load_network(fold.weights).state_dict()
        weights = adapt_weights(weights, network, detector.build_network(1), channels, classes)
        state, mask_channel_counts = network.state_dict(), (pretrained.plan.mask_channels, detector.plan.mask_channels)
        if all(mask_channel_counts):
            for key in (f"{MASK_HEAD}classify.weight", f"{MASK_HEAD}classify.bias"):
                weights[key] = _adapt_mask_channels(weights[key], state[key], *mask_channel_counts, classes)
        weights = {key: value for key, value in weights.items() if key in state}  # drops an unused mask head
        new_head = {key: state[key] for key in state if key.startswith(MASK_HEAD)}
        _load_prefix(network, new_head | weights, "", fold.weights)
        print_status(describe_transfer(fold.path, network, weights, channels, classes))


class EncoderInitialiser:
    """Takes the first stage of a cascade, since only that has the scan as its sole input."""

    def __init__(self, path: Path) -> None:
        directory = open_model_directory(path)
        model = directory.read()
        self.source, self.pretrained = NnunetSource.from_directory(directory), model.stages[0]
        self.directory = directory.get_stage_directory(model, self.pretrained)
        require_standard_encoder(self.pretrained, directory.path)
        self.directory.require_planned_weights("encoder.")

    def plan_detector(
        self, plan: DetectorPlanFunction, metadata: DatasetMetadata, overrides: Mapping[str, Any]
    ) -> Detector:
        return plan_from_encoder(plan, self.pretrained, metadata, overrides)

    def load_weights(self, detector: Detector, fold_name: str, network: Network) -> None:
        fold, expected = self.source.match_fold(fold_name), network.state_dict()
        weights = {f"backbone.{key}": value for key, value in self.directory.read_weights(fold).items()}
        weights = {key: value for key, value in weights.items() if key in expected}
        channels = NameMapping(get_input_names(self.pretrained), detector.channel_names)
        weights = adapt_weights(weights, network, network, channels, NameMapping([], []))
        _load_prefix(network, weights, "backbone.", path := self.directory.get_checkpoint_path(fold))
        print_status(describe_transfer(f"the encoder of {path.parent}", network, weights, channels))


def _adapt_mask_channels(old: Tensor, initial: Tensor, old_count: int, new_count: int, classes: NameMapping) -> Tensor:
    """Each mask channel has consecutive rows. Class n uses channel n modulo the count, and takes its old channel."""
    old_rows, rows = old.unflatten(0, (old_count, -1)), initial.clone().unflatten(0, (new_count, -1))
    for index, source_index in enumerate(classes.source_indices):
        if source_index is not None:
            rows[index % new_count] = old_rows[source_index % old_count]
    return rows.flatten(0, 1)


def _load_prefix(network: Network, weights: dict[str, Tensor], prefix: str, path: Path) -> None:
    """Load `weights`, which must have every entry of the network's state under `prefix`."""
    state = network.state_dict()
    required = [key for key in state if key.startswith(prefix)]
    if invalid := [key for key in required if key not in weights or weights[key].shape != state[key].shape]:
        cause = f"does not fit the planned network, at {format_truncated_list(invalid, 2)}"
        raise InputError(path, cause, "give --init the model unedited")
    network.load_state_dict(state | weights)


def create_initialiser(path: Path, model: str) -> DetectorInitialiser | EncoderInitialiser:
    run = Run(path)
    content = run.read() if run.exists else {"model": "unet"}
    if content.get("base_model", source_model := content.get("model")) in UNET_MODELS:
        return EncoderInitialiser(path)
    if source_model != model:
        remedy = f"give --init a run of {model} or of a U-Net, or change --model"
        raise InputError(path, f"is a run of {source_model}", remedy)
    return DetectorInitialiser(run)
