"""Building the network, step module and batches for one fold of a 2D system."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnattn_classify.data.partitioning import CollectionMetadata
from nnattn_classify.data.text import PADDING, Vocabulary, read_vectors
from nnattn_classify.models import Batch
from nnattn_classify.pipeline.batches import BatchDataset, compute_sampling_weights
from nnattn_classify.pipeline.preprocessing import build_image_cache
from nnattn_classify.pipeline.system import System
from nnattn_classify.plans import EgdclPlan, TieNetPlan
from nnattn_core.progress import print_status
from nnattn_core.training import ranks
from nnattn_core.training.loop import StepModule, seed_initialisation

PretrainedWeights = tuple[dict[str, Tensor], Vocabulary]


def _compute_losses(network: Any, *batch: Any) -> dict[str, Tensor]:
    return network.compute_losses(Batch(*batch))


def _compute_sharded_losses(network: Any, *batch_fields: Any) -> dict[str, Tensor]:
    """Return the losses of this rank's rows of the global batch, which every rank samples identically.

    Each term is a mean over cases, except `report`, which is a mean over tokens.
    """
    batch = Batch(*batch_fields)
    rows = ranks.get_local_shard(range(batch_size := len(batch.targets)))
    local_batch = Batch._make(
        field[rows[0] : rows[-1] + 1] if isinstance(field, Tensor) and field.dim() else field for field in batch
    )
    terms = network.compute_losses(local_batch)
    weights: dict[str, Any] = dict.fromkeys(terms, ranks.get_shard_weight(batch_size))
    if "report" in terms:
        local_token_count, token_count = (local_batch.words != PADDING).sum(), (batch.words != PADDING).sum()
        weights["report"] = ranks.state.world_size * local_token_count / token_count
    return {name: weights[name] * term for name, term in terms.items()}


class ScaledBackboneUpdateModule(StepModule):
    """Scale the backbone's update by `plan.backbone_rate`. The LSTM's learning rate would erase the pretraining."""

    def optimizer_step(self) -> None:
        network: Any = self.network
        weights = [weight.data for weight in network.backbone.parameters()]
        previous_weights = [weight.clone() for weight in weights]
        super().optimizer_step()
        torch._foreach_lerp_(weights, previous_weights, 1 - network.plan.backbone_rate)


def build_training_components(
    system: System,
    metadata: CollectionMetadata,
    case_indices: list[int],
    cache_directory: Path,
    seed: Sequence[int],
    pretrained: PretrainedWeights | None = None,
) -> tuple[StepModule, BatchDataset, Vocabulary]:
    """For the cases at `case_indices`. `pretrained` supplies its vocabulary, and the weights whose shapes match."""
    plan, targets = system.plan, metadata.targets[case_indices]
    reports = [metadata.dataset.cases[index].report for index in case_indices if plan.uses_reports]
    tokenizer = plan.tokenizer if isinstance(plan, TieNetPlan) else "symbols"
    vocabulary = Vocabulary.from_reports(reports, tokenizer, pretrained[1].words if pretrained else ())
    with seed_initialisation(seed):
        network: Any = system.build_network(vocabulary, load_pretrained=not pretrained)
    if pretrained:
        _load_matching_weights(network, pretrained[0])
    if isinstance(plan, EgdclPlan):
        weights = compute_sampling_weights(targets, system.classes) if plan.sampling == "balanced" else None
        frequencies = np.average(targets, 0, weights).clip(min=1 / len(targets))  # a fold may lack a class
        network.set_class_frequencies(torch.from_numpy(frequencies).float())
    if isinstance(plan, TieNetPlan):
        network.set_class_weights(torch.from_numpy(targets).float(), system.normal_index)
        if plan.uses_reports and plan.vectors != "none" and not pretrained:
            _load_word_vectors(network.embedding.weight.data, vocabulary, Path(plan.vectors))
    images = build_image_cache(metadata, plan, cache_directory) if plan.uses_images else None
    encoded_reports = list(map(vocabulary.encode_report, reports))
    batches = BatchDataset(plan, system.classes, images, case_indices, targets, encoded_reports, seed)
    scales_backbone = isinstance(plan, TieNetPlan) and plan.uses_images and 0 < plan.backbone_rate < 1
    module_type = ScaledBackboneUpdateModule if scales_backbone else StepModule
    loss_function = _compute_losses if ranks.state.world_size == 1 else _compute_sharded_losses
    return module_type(network.train(), loss_function, plan), batches, vocabulary


def _load_matching_weights(network: torch.nn.Module, source: dict[str, Tensor]) -> None:
    """Also adapts a one-channel input layer to three channels, and a vocabulary to a longer one."""
    for name, target in network.state_dict().items():
        if (weight := source.get(name)) is None:
            continue
        if weight.shape == target.shape:
            target.copy_(weight)
        elif name.startswith(("embedding.", "next_word.")) and weight.shape[1:] == target.shape[1:]:
            target[: len(weight)] = weight
        elif weight.dim() == 4 and weight.shape[1] == 1 and weight.repeat(1, 3, 1, 1).shape == target.shape:
            target.copy_(weight / 3)


def _load_word_vectors(embedding: Tensor, vocabulary: Vocabulary, path: Path) -> None:
    """The vectors are scaled to the standard deviation of the other words' initial embeddings."""
    vectors_by_word = read_vectors(path, vocabulary.words)
    print_status(f"{len(vectors_by_word)} of {len(vocabulary.words)} words start from {path}")
    vectors = torch.from_numpy(np.stack(list(vectors_by_word.values())))
    embedding[[vocabulary.index_by_word[word] for word in vectors_by_word]] = (
        embedding.std() * vectors / vectors.square().mean().sqrt().clamp(min=1e-12)
    )
    embedding[PADDING] = 0
