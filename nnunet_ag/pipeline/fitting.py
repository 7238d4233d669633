"""Building the step module and batches for one stage of one fold of a U-Net."""

from collections.abc import Sequence
from pathlib import Path

from torch import nn

from nnattn_core.data.metadata import CaseMetadata
from nnattn_core.io.arrays import write_array
from nnattn_core.plugins import allows_cuda_graph
from nnattn_core.progress import print_status, show_progress
from nnattn_core.training import ranks
from nnattn_core.training.loop import StepModule, seed_initialisation
from nnattn_core.training.transfer import NameMapping, adapt_weights, describe_transfer
from nnunet_ag.architectures import build_meta_network
from nnunet_ag.pipeline.model import ModelSpec
from nnunet_ag.pipeline.model_directory import ModelDirectory
from nnunet_ag.pipeline.plan import UNetPlan
from nnunet_ag.pipeline.predictor import Segmenter
from nnunet_ag.pipeline.preprocessing import PreparedCases
from nnunet_ag.pipeline.trainer_adapter import BatchDataset, TrainerAdapter


def build_training_components(
    plan: UNetPlan,
    model: ModelSpec,
    cases: PreparedCases,
    seed: Sequence[int],
    pretrained: tuple[ModelDirectory, str] | None = None,
) -> tuple[StepModule, BatchDataset]:
    """`pretrained` is the model directory and the fold whose weights initialise the network."""
    adapter = TrainerAdapter(model)
    with seed_initialisation(seed):
        network = model.build_network(adapter.enable_deep_supervision)
    if pretrained:
        _load_pretrained_weights(*pretrained, model, network)
    pad_batch = (lambda batch: batch) if allows_cuda_graph(plan.plugins) else None  # the shape is constant
    module = StepModule(network, adapter.compute_losses, plan, pad_batch)
    module.compilable = [network]
    return module, BatchDataset(adapter.build_loader(cases), ranks.derive_rank_seed(seed))


def get_output_names(model: ModelSpec) -> list[str]:
    values = {name: value for name, value in model.label_manager.label_dict.items() if name != "ignore"}
    if model.label_manager.has_regions:
        return [name for name in values if name != "background"]
    return sorted(values, key=values.__getitem__)


def get_input_names(model: ModelSpec) -> list[str]:
    """A cascade's later stage also receives the labels of the previous stage."""
    channel_names = model.dataset.get("channel_names") or model.dataset["modality"]
    names = {str(value): name for name, value in model.label_manager.label_dict.items()}
    coarse = model.label_manager.foreground_labels if model.configuration.previous_stage_name else []
    return [
        *(channel_names[key] for key in sorted(channel_names, key=int)),
        *(f"coarse {names.get(str(n), n)}" for n in coarse),
    ]


def _load_pretrained_weights(model_directory: ModelDirectory, fold: str, model: ModelSpec, network: nn.Module) -> None:
    source = model_directory.read()
    channels = NameMapping(get_input_names(source), get_input_names(model))
    classes = NameMapping(get_output_names(source), get_output_names(model))
    if source.label_manager.has_regions != model.label_manager.has_regions:  # a sigmoid head against a softmax head
        classes = NameMapping([], classes.new)
    extended_network = build_meta_network(model.architecture, len(channels.new), len(classes.new) + 1)
    weights = adapt_weights(model_directory.read_weights(fold), network, extended_network, channels, classes)
    model_directory.load_into(network, fold, "gates.", weights)
    print_status(
        describe_transfer(model_directory.get_checkpoint_path(fold).parent, network, weights, channels, classes)
    )


def predict_coarse_labels(
    previous_stage: Segmenter, model: ModelSpec, cases: Sequence[CaseMetadata], output_directory: Path
) -> dict[str, Path]:
    """Predict each case with a cascade's previous stage, on the grid of the later stage's `model`."""
    files = {case.id: output_directory / f"{case.id}.b2nd" for case in cases}
    with show_progress("Predicting for the next stage", len(cases)) as advance:
        for case in cases:
            if not files[case.id].exists():
                scan, grid = case.read_scan()
                labels = model.preprocess_scan(scan, previous_stage.segment_scan(scan, grid).labels, grid)[1]
                assert labels is not None
                write_array(files[case.id], labels.clip(min=0))
            advance()
    return files
