"""Evidence-guided dual-curriculum learning (Zhao et al. 2020). The formulas are reconstructed from its description."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nnattn_classify.models import Batch, Classifier, ClassifierOutput, select_channels
from nnattn_classify.models.backbone import Backbone
from nnattn_classify.plans import EgdclPlan
from nnunet_ag.gates import resize_maps

BANK_SIZE = 8
STUDENT_ONLY_FRACTION = 0.1  # fraction of the steps in which the teacher is not trained
TEACHER_WEIGHT = 0.5


class Attention(nn.Module):
    """Channel attention times spatial attention: a weight in (0, 1) for each feature."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden_channels = max(channels // 16, 1)
        self.by_channel = nn.Sequential(
            nn.Linear(channels, hidden_channels), nn.ReLU(), nn.Linear(hidden_channels, channels)
        )
        self.by_place = nn.Sequential(nn.Conv2d(2, 1, 7, padding=3, bias=False), nn.BatchNorm2d(1))

    def forward(self, features: Tensor) -> Tensor:
        channel_logits = self.by_channel(features.mean((2, 3))) + self.by_channel(features.amax((2, 3)))
        spatial_logits = self.by_place(torch.stack([features.mean(1), features.amax(1)], 1))
        return channel_logits.sigmoid()[:, :, None, None] * spatial_logits.sigmoid()


class Student(nn.Module):
    """`bank` is a queue of training features, which replace a location to marginalise it out."""

    bank: Tensor

    def __init__(self, backbone: Backbone, class_count: int, residual: bool) -> None:
        super().__init__()
        self.backbone, self.attention, self.residual = backbone, Attention(backbone.channels), residual
        self.head = nn.Linear(backbone.channels, class_count)
        self.register_buffer("bank", torch.zeros(BANK_SIZE, backbone.channels))

    def extract_features(self, images: Tensor) -> Tensor:
        features = self.backbone(images)
        return features * (self.attention(features) + self.residual)

    @torch.no_grad()
    def update_bank(self, features: Tensor) -> None:
        """Enqueue the features at one random location of up to `len(bank)` images, and drop the oldest."""
        vectors = features[:BANK_SIZE].flatten(2)
        samples = vectors[torch.arange(len(vectors)), :, torch.randint(vectors.shape[2], (len(vectors),))]
        self.bank.copy_(torch.cat([samples, self.bank])[:BANK_SIZE])

    @torch.no_grad()
    def compute_evidence(self, features: Tensor) -> Tensor:
        """Return (B, classes, h, w): the drop in each class's probability when one location is marginalised out.

        The head is linear, so replacing a location only changes its term of the logits. No further pass is needed.
        """
        with torch.autocast(features.device.type, enabled=False):  # the differences are too small for 16 bits
            weight = self.head.weight / features[0, 0].numel()
            contributions = F.linear(features.float().movedim(1, -1), weight)  # (B, h, w, K)
            logits = contributions.sum((1, 2), keepdim=True) + self.head.bias
            replaced = (logits - contributions)[..., None, :] + F.linear(self.bank, weight)
            return (logits.softmax(-1) - replaced.softmax(-1).mean(-2)).movedim(-1, 1)


class RunningRmsNorm(nn.Module):
    """Divides by a running root mean square, since evidence values are small."""

    spread: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("spread", torch.zeros(()))

    def forward(self, evidence: Tensor) -> Tensor:
        if self.training:
            self.spread.lerp_(evidence.square().mean().sqrt(), torch.where(self.spread > 0, 0.1, 1.0))
        return evidence / (self.spread + 1e-8)


def _build_evidence_classifier(map_count: int, class_count: int) -> nn.Sequential:
    layers = (
        (nn.Conv2d(in_channels, out_channels, 3, 2, 1, bias=False), nn.BatchNorm2d(out_channels), nn.ReLU())
        for in_channels, out_channels in ((map_count, 16), (16, 32), (32, 64))
    )
    return nn.Sequential(*sum(layers, ()), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, class_count))


class FeatureCurriculum(nn.Module):
    """Beta: a weight in (0, 2) for each location of the teacher's features, initialised to 1."""

    def __init__(self, map_count: int, channels: int) -> None:
        super().__init__()
        self.of_evidence, self.of_features = (
            nn.Sequential(nn.Conv2d(in_channels, 32, 1), nn.ReLU(), nn.Conv2d(32, 32, 1))
            for in_channels in (map_count, channels)
        )
        self.last = nn.Conv2d(32, 1, 1)
        for parameter in self.last.parameters():
            nn.init.zeros_(parameter)

    def forward(self, evidence: Tensor, features: Tensor) -> Tensor:
        return 2 * self.last(self.of_evidence(evidence) * self.of_features(features)).sigmoid()


@torch.no_grad()
def compute_sample_weights(
    teacher_probabilities: Tensor, evidence_probabilities: Tensor, labels: Tensor, confidence: str = "highest"
) -> Tensor:
    """Return alpha, from the probabilities (B, classes) of the teacher and of the evidence classifier."""

    def compute_confidence(probabilities: Tensor) -> Tensor:
        if confidence == "true-class":
            return probabilities.gather(1, labels[:, None])[:, 0].clamp(min=0.1)
        return probabilities.amax(1).clamp(min=0.5)  # the clamp is active only with more than two classes

    is_misclassified = evidence_probabilities.argmax(1) != labels
    teacher_term = TEACHER_WEIGHT / compute_confidence(teacher_probabilities)
    return teacher_term + (1 - TEACHER_WEIGHT) * is_misclassified / compute_confidence(evidence_probabilities)


class Egdcl(Classifier):
    """The teacher makes the prediction. With `curriculum=none` there is no student, and it is a plain classifier."""

    logit_offsets: Tensor

    def __init__(self, plan: EgdclPlan, class_count: int, load_pretrained: bool) -> None:
        super().__init__()
        self.plan, self.teacher = plan, Backbone(plan, load_pretrained)
        self.head = nn.Linear(self.teacher.channels, class_count)
        # With two classes, the evidence maps differ only in sign. Selecting one by the label would leak the label.
        self.map_count, curriculum = 1 if class_count == 2 else class_count, plan.curriculum
        self.student = (
            None if curriculum == "none" else Student(Backbone(plan, load_pretrained), class_count, plan.residual)
        )
        self.scale = RunningRmsNorm()
        self.reader = (
            _build_evidence_classifier(self.map_count, class_count) if curriculum in ("both", "sample") else None
        )
        self.beta = (
            FeatureCurriculum(self.map_count, self.teacher.channels) if curriculum in ("both", "feature") else None
        )

        self.register_buffer("logit_offsets", torch.zeros(class_count), persistent=False)

    def set_class_frequencies(self, frequencies: Tensor) -> None:
        """Training adds their logarithm to the logits, so that no network learns it (Menon et al. 2021)."""
        self.logit_offsets = self.plan.logit_adjustment * (frequencies / frequencies.max()).log()

    def _compute_logits(self, images: Tensor, scaled_evidence: Tensor | None) -> Tensor:
        features = self.teacher(images)
        return self.head((features * self.beta(scaled_evidence, features) if self.beta else features).mean((2, 3)))

    def forward(self, images: Tensor, words: Tensor | None = None) -> ClassifierOutput:
        """The map is the evidence for the second of two classes, or else for the predicted class."""
        if self.student is None:
            return ClassifierOutput(self._compute_probabilities(self._compute_logits(images, None)))
        evidence = self.student.compute_evidence(self.student.extract_features(images))[:, -self.map_count :]
        probabilities = self._compute_probabilities(self._compute_logits(images, self.scale(evidence)))
        map_indices = probabilities.argmax(1).clamp(max=self.map_count - 1)
        return ClassifierOutput(probabilities, [select_channels(evidence, map_indices)])

    def compute_losses(self, batch: Batch) -> dict[str, Tensor]:
        """No gradient passes between the student, the evidence classifier and the teacher."""
        labels, scaled_evidence, terms = batch.targets.argmax(1), None, {}
        if self.student:
            features = self.student.extract_features(batch.images)
            student_logits = self.student.head(features.mean((2, 3))).float()
            terms["student"] = F.cross_entropy(student_logits + self.logit_offsets, labels)
            self.student.update_bank(features)
            scaled_evidence = self.scale(self.student.compute_evidence(features)[:, -self.map_count :])
            if self.reader:
                evidence_logits = self.reader(resize_maps(scaled_evidence, batch.images.shape[2:])).float()
                terms["evidence"] = F.cross_entropy(evidence_logits + self.logit_offsets, labels)
            if batch.progress < STUDENT_ONLY_FRACTION:
                return terms | {"class": batch.images.new_zeros(())}
        logits = self._compute_logits(batch.images, scaled_evidence).float()
        sample_losses = F.cross_entropy(logits + self.logit_offsets, labels, reduction="none")
        if self.plan.focal:
            sample_losses = sample_losses * (1 - (-sample_losses).exp()).clamp(min=1e-6) ** self.plan.focal
        if self.reader:
            sample_losses = sample_losses * compute_sample_weights(
                logits.softmax(1), evidence_logits.softmax(1), labels, self.plan.confidence
            )
        return terms | {"class": sample_losses.mean()}
