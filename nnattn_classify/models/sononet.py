"""Sononet (Baumgartner et al. 2017), and its attention-gated form (Schlemper, Oktay et al. 2019)."""

import torch
from torch import Tensor, nn

from nnattn_classify.models import Batch, Classifier, ClassifierOutput
from nnunet_ag.gates import GridGate

STAGES = ((1, 3), (2, 3), (4, 3), (8, 2), (8, 2))  # (width multiplier, layer count)
FINE_TUNE_START = 0.75
SUPERVISION_WEIGHT = 0.1


def _build_conv_block(in_channels: int, out_channels: int, kernel_size: int) -> list[nn.Module]:
    return [
        nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    ]


class Stages(nn.ModuleList):
    """Standardises the images, and returns the features of the last three stages."""

    standardises_each_image = False

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        for factor, layer_count in STAGES:
            stage: list[nn.Module] = [nn.MaxPool2d(2)] if len(self) else []
            for _ in range(layer_count):
                stage, channels = stage + _build_conv_block(channels, factor * width, 3), factor * width
            self.append(nn.Sequential(*stage))

    def forward(self, images: Tensor) -> list[Tensor]:
        if self.standardises_each_image:
            std, mean = torch.std_mean(images, (1, 2, 3), keepdim=True)
            features = [(images - mean) / (std + 1e-5)]
        else:
            features = [4 * images - 2]
        for stage in self:
            features = [*features[-2:], stage(features[-1])]
        return features


class Sononet(Classifier):
    def __init__(self, channels: int, class_count: int, width: int, multi_label: bool = False) -> None:
        super().__init__()
        self.stages, self.multi_label = Stages(channels, width), multi_label
        self.head = nn.Sequential(
            *_build_conv_block(8 * width, 4 * width, 1), *_build_conv_block(4 * width, class_count, 1)[:2]
        )

    def compute_logits(self, images: Tensor) -> Tensor:
        return self.head(self.stages(images)[-1]).mean((2, 3))

    def forward(self, images: Tensor, words: Tensor | None = None) -> ClassifierOutput:
        return ClassifierOutput(self._compute_probabilities(self.compute_logits(images)))

    def compute_losses(self, batch: Batch) -> dict[str, Tensor]:
        return {"class": self._compute_cross_entropy(self.compute_logits(batch.images), batch.targets)}


class GatedSononet(Classifier):
    """The last stage gates the two before it. `aggregation` selects how the three scales' outputs are combined."""

    def __init__(
        self, channels: int, class_count: int, width: int, aggregation: str, multi_label: bool = False
    ) -> None:
        super().__init__()
        self.stages, self.aggregation, self.multi_label = Stages(channels, width), aggregation, multi_label
        widths, gate_channels = [4 * width, 8 * width, 8 * width], 8 * width
        self.gates = nn.ModuleList(
            GridGate(
                stage_width,
                gate_channels,
                gate_channels,
                (1, 1),
                normalisation="min-shifted",
                neutral=False,
                gating_bias=False,
            )
            for stage_width in widths[:2]
        )
        self.heads = nn.ModuleList(
            nn.Linear(stage_width, class_count) for stage_width in widths if aggregation != "concat"
        )
        if aggregation == "fine-tune":
            self.joint = nn.Linear(3 * class_count, class_count)
            with torch.no_grad():  # initialised to the mean of the scales
                self.joint.weight.copy_(torch.eye(class_count).repeat(1, 3) / 3)
                self.joint.bias.zero_()
        elif aggregation != "mean":
            self.joint = nn.Linear(sum(widths), class_count)

    def compute_pooled_features(self, images: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Return a vector (B, C) for each of the three scales, and the two maps (B, h, w), each of which sums to 1."""
        *finer, coarsest = self.stages(images)
        maps = [gate(features, coarsest) for gate, features in zip(self.gates, finer)]
        vectors = [(weights * features).sum((2, 3)) for weights, features in zip(maps, finer)]
        return [*vectors, coarsest.mean((2, 3))], [weights[:, 0] for weights in maps]

    def _compute_logits(self, vectors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Return the logits of each scale, and the logits whose probabilities are averaged for the prediction."""
        scale_logits = [head(vector) for head, vector in zip(self.heads, vectors)]
        if self.aggregation == "mean":
            return scale_logits, scale_logits
        return scale_logits, [self.joint(torch.cat(scale_logits if self.aggregation == "fine-tune" else vectors, 1))]

    def forward(self, images: Tensor, words: Tensor | None = None) -> ClassifierOutput:
        vectors, maps = self.compute_pooled_features(images)
        return ClassifierOutput(
            torch.stack([self._compute_probabilities(logits) for logits in self._compute_logits(vectors)[1]]).mean(0),
            maps,
        )

    def compute_losses(self, batch: Batch) -> dict[str, Tensor]:
        scale_logits, output_logits = self._compute_logits(self.compute_pooled_features(batch.images)[0])
        if self.aggregation == "fine-tune" and batch.progress < FINE_TUNE_START:
            output_logits = scale_logits
        weighted = [(1.0, logits) for logits in output_logits]
        if self.aggregation == "deep-supervision":
            weighted += [(SUPERVISION_WEIGHT, logits) for logits in scale_logits]
        terms = [weight * self._compute_cross_entropy(logits, batch.targets) for weight, logits in weighted]
        return {"class": torch.stack(terms).sum()}
