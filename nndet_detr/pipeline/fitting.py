"""Building the step module of a detector, with its losses on one rank or several."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from nnattn_core.plugins import allows_cuda_graph
from nnattn_core.training import ranks
from nnattn_core.training.loop import StepModule, seed_initialisation
from nndet_detr.losses.targets import Targets, widen_targets
from nndet_detr.losses.total import DetectorLoss, compute_detector_losses, load_planned_loss
from nndet_detr.models.network import Network
from nndet_detr.pipeline.detector import Detector

WeightInitialiser = Callable[[Network], None]


class DistributedTargets(Targets):
    """Averages counts over the ranks, as DDP averages gradients, so that an object has the same weight on any rank."""

    @staticmethod
    def reduce_counts(counts: Tensor) -> Tensor:
        return ranks.all_reduce_mean(counts)

    @property
    def normaliser(self) -> Tensor:
        return ranks.all_reduce_mean(self.valid.sum()).clamp(min=1 / ranks.state.world_size)


def compute_distributed_losses(
    network: Network, patches: Tensor, targets: Targets, directions: Tensor, loss: DetectorLoss | None = None
) -> dict[str, Tensor]:
    # The size of DINO's denoising groups is the largest object count in the global batch.
    padded = widen_targets(targets, ranks.all_reduce_max(targets.valid.shape[1])[0])
    return compute_detector_losses(network, patches, DistributedTargets(*padded), directions, loss)


def pad_batch(batch: tuple[Tensor, Targets, Tensor]) -> tuple[Tensor, Targets, Tensor]:
    """Pad the object count to 1, 2, 3, 4, 6, 8, 12, ... More padding would leave DINO fewer denoising groups."""
    patches, targets, directions = batch
    object_count = targets.valid.shape[1]
    multiple = 2 ** max(object_count.bit_length() - 2, 0)
    padded_count = -(-object_count // multiple) * multiple
    return batch if padded_count == object_count else (patches, widen_targets(targets, padded_count), directions)


def build_step_module(
    detector: Detector, seed: Sequence[int], initialise: WeightInitialiser | None = None
) -> StepModule:
    """`initialise` loads pretrained weights into the new network."""
    with seed_initialisation(seed):
        network = detector.build_network()
        if initialise:
            initialise(network)
    compute_losses = compute_detector_losses if ranks.state.world_size == 1 else compute_distributed_losses
    plan = detector.plan
    loss_function = partial(compute_losses, loss=load_planned_loss(plan))
    return StepModule(network, loss_function, plan, pad_batch if allows_cuda_graph(plan.plugins) else None)
