"""The 2D networks, each with its loss, and the interface that the training loop and the predictor use."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn import functional as F


class Batch(NamedTuple):
    """`images` (B, C, H, W) are in [0, 1]; `words` (B, T) begin with the start token. An unused input is empty.

    `targets` (B, classes) are 0 or 1. `progress` is the completed fraction of the training steps.
    """

    images: Tensor
    words: Tensor
    targets: Tensor
    progress: float


class ClassifierOutput(NamedTuple):
    """`probabilities` are (B, classes), and each of the `maps` is (B, h, w) over the entire input.

    `words` (B, T) are the input or generated tokens, and `saliency` is the attention weight of each.
    `word_evidence` (B, classes, T) is how much each token raises each class's score.
    """

    probabilities: Tensor
    maps: Sequence[Tensor] = ()
    words: Tensor | None = None
    saliency: Tensor | None = None
    word_evidence: Tensor | None = None


def select_channels(maps: Tensor, indices: Tensor) -> Tensor:
    """Return (B, h, w): from each item of `maps` (B, C, h, w), the channel at its index."""
    return maps.gather(1, indices[:, None, None, None].expand(-1, 1, *maps.shape[2:]))[:, 0]


class Classifier(nn.Module):
    """`network(images, words)` returns a `ClassifierOutput`, and `network.compute_losses(batch)` the loss terms."""

    multi_label = False

    def _compute_probabilities(self, logits: Tensor) -> Tensor:
        return logits.float().sigmoid() if self.multi_label else logits.float().softmax(1)

    def _compute_cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        loss = F.binary_cross_entropy_with_logits if self.multi_label else F.cross_entropy
        return loss(logits.float(), targets)
