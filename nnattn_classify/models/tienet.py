"""TieNet (Wang et al. 2018): classification from an image, its report, or a generated report."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nnattn_classify.data.text import END, PADDING, START, UNKNOWN
from nnattn_classify.models import Batch, Classifier, ClassifierOutput, select_channels
from nnattn_classify.models.backbone import Backbone
from nnattn_classify.models.recurrence import Tensors, run_steps
from nnattn_classify.plans import TieNetPlan
from nnattn_core.ops.fast_paths import is_exporting

EMBEDDING_STD = 0.1  # with torch's default of 1, a rare word's embedding would remain mostly noise
GPU_WORDS_PER_CHECK = 16  # each check for the end of the reports waits for the device


class LstmOutput(NamedTuple):
    """The `states` (B, T, hidden) for `words` (B, T), and the `attention_weights` (B, T, locations) over the image."""

    words: Tensor
    states: Tensor
    attention_weights: Tensor | None


class AttentiveLstm(nn.Module):
    """An LSTM that attends to the image features (B, locations, features) before each word, with its state as query."""

    def __init__(self, features: int, embedding: int, hidden: int, attention: int) -> None:
        super().__init__()
        self.first = nn.Linear(features, 2 * hidden)
        self.key, self.query = nn.Linear(features, attention), nn.Linear(hidden, attention, bias=False)
        self.score = nn.Linear(attention, 1, bias=False)
        self.cell = nn.LSTMCell(embedding + features, hidden)

    def init_state(self, locations: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        return self.key(locations), self.first(locations.mean(1)).chunk(2, 1)

    def forward(
        self, word: Tensor, locations: Tensor, keys: Tensor, state: tuple[Tensor, ...]
    ) -> tuple[tuple[Tensor, ...], Tensor]:
        attention_weights = self.score((keys + self.query(state[0])[:, None]).tanh())[..., 0].softmax(1)
        return self.cell(torch.cat([word, (attention_weights[:, None] @ locations)[:, 0]], 1), state), attention_weights


class TextEmbedding(nn.Module):
    """The attention-encoded text embedding (B, hidden), and G (B, rows, T), whose rows each sum to 1."""

    def __init__(self, hidden: int, summary: int, rows: int) -> None:
        super().__init__()
        self.score = nn.Sequential(
            nn.Linear(hidden, summary, bias=False), nn.Tanh(), nn.Linear(summary, rows, bias=False)
        )

    def forward(self, states: Tensor, words: Tensor) -> tuple[Tensor, Tensor]:
        scores = self.score(states).float().masked_fill((words == PADDING)[..., None], -torch.inf)
        weights = scores.softmax(1).transpose(1, 2)
        return (weights @ states).amax(1), weights


def compute_overlap_penalty(weights: Tensor) -> Tensor:
    """Penalise overlap between the rows of G, so that they attend to different words."""
    identity = torch.eye(weights.shape[1], device=weights.device)
    return (weights @ weights.transpose(1, 2) - identity).square().sum((1, 2)).mean()


def apply_saliency_pooling(weights: Tensor, attention_weights: Tensor, locations: Tensor) -> tuple[Tensor, Tensor]:
    """Return the image embedding (B, features) and its map (B, locations): attention weighted by word saliency."""
    saliency_map = weights.amax(1, keepdim=True) @ attention_weights
    return (saliency_map @ locations)[:, 0], saliency_map[:, 0]


def compute_class_weights(targets: Tensor, normal_index: int | None) -> Tensor:
    """Return (2, classes): the loss weights of a positive and a negative label, given `targets` (cases, classes)."""
    normal_fraction = 0.5 if normal_index is None else float(targets[:, normal_index].mean())
    normal_fraction = normal_fraction if 0 < normal_fraction < 1 else 0.5  # otherwise one of the weights would be 0
    return torch.outer(torch.tensor([normal_fraction, 1 - normal_fraction]), 1 - targets.mean(0))


def compute_balanced_loss(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Sum the weighted binary cross-entropy over the labels, and average it over the batch."""
    element_losses = F.binary_cross_entropy_with_logits(logits.float(), targets, reduction="none")
    return (element_losses * torch.where(targets > 0, weights[0], weights[1])).sum(1).mean()


def count_words_per_check(device: torch.device) -> int:
    return 1 if device.type == "cpu" else GPU_WORDS_PER_CHECK


class TieNet(Classifier):
    multi_label = True
    balance: Tensor

    def __init__(self, plan: TieNetPlan, class_count: int, vocabulary_size: int, load_pretrained: bool) -> None:
        super().__init__()
        self.plan, self.generates_reports = plan, plan.mode == "image+generated"
        if plan.uses_images:
            self.backbone = Backbone(plan, load_pretrained, frozen=not plan.backbone_rate)
            projection = nn.Conv2d(self.backbone.channels, plan.features - 2, 1, bias=False)
            self.transition = nn.Sequential(projection, nn.BatchNorm2d(plan.features - 2), nn.ReLU())
        if plan.uses_reports:
            self.embedding = nn.Embedding(vocabulary_size, plan.embedding, PADDING)
            self.embedding.weight.data *= EMBEDDING_STD
            self.text = TextEmbedding(plan.hidden, plan.summary, plan.rows)
            if plan.uses_images:
                self.attentive = AttentiveLstm(plan.features, plan.embedding, plan.hidden, plan.attention)
            else:
                self.lstm = nn.LSTM(plan.embedding, plan.hidden, batch_first=True)
        if self.generates_reports:
            self.next_word = nn.Linear(plan.hidden, vocabulary_size)
        self.dropout = nn.Dropout(plan.dropout)
        self.head = nn.Linear(plan.uses_images * plan.features + plan.uses_reports * plan.hidden, class_count)
        # A frozen backbone's features hardly depend on brightness, so each cell's mean value bypasses it.
        has_bypass = plan.uses_images and plan.intensity == "dataset"
        self.intensity_bypass = nn.Conv2d(plan.channels, plan.features - 2, 1, bias=False) if has_bypass else None
        self.register_buffer("balance", torch.ones(2, class_count))

    @torch.no_grad()
    def set_class_weights(self, targets: Tensor, normal_index: int | None) -> None:
        """Set the loss weights for a training set, and initialise each class's bias to its weighted log-odds."""
        self.balance = compute_class_weights(targets, normal_index)
        odds = self.balance * torch.stack([targets.sum(0), (1 - targets).sum(0)]) + 1
        self.head.bias.copy_((odds[0] / odds[1]).log())

    def encode_images(self, images: Tensor) -> Tensor:
        """Return (B, h, w, features). The last two are coordinates, so that attention can encode laterality."""
        features = self.transition[0](self.backbone(images))
        if self.intensity_bypass is not None:
            features = features + self.intensity_bypass(4 * F.adaptive_avg_pool2d(images, features.shape[2:]) - 2)
        grid = self.transition[2](self.transition[1](features)).movedim(1, -1)
        axes = (torch.linspace(-1, 1, length, device=grid.device) for length in grid.shape[1:3])
        coordinates = torch.stack(torch.meshgrid(*axes, indexing="ij"), -1)
        return torch.cat([grid, coordinates.expand(grid.shape[0], -1, -1, -1)], -1)

    def encode_report(self, grid: Tensor | None, words: Tensor) -> LstmOutput:
        inputs = words
        if self.training:
            inputs = words.masked_fill(torch.rand(words.shape, device=words.device) < self.plan.word_dropout, UNKNOWN)
        vectors = self.dropout(self.embedding(inputs))
        if grid is None:
            return LstmOutput(words, self._run_lstm(vectors), None)
        locations = grid.flatten(1, 2)
        keys, initial_state = self.attentive.init_state(locations)

        def read_word(state: Tensors, vector: Tensor) -> tuple[Tensors, Tensors]:
            state, attention_weights = self.attentive(vector, locations, keys, state)
            return state, (state[0], attention_weights)

        return LstmOutput(words, *run_steps(read_word, initial_state, vectors))

    def _run_lstm(self, vectors: Tensor) -> Tensor:
        if is_exporting():  # `nn.LSTM` would fix the length

            def read_word(state: Tensors, vector: Tensor) -> tuple[Tensors, Tensors]:
                state = torch.lstm_cell(vector, state, *weights)
                return state, state[:1]

            weights, zeros = list(self.lstm.parameters()), vectors.new_zeros(vectors.shape[0], self.plan.hidden)
            return run_steps(read_word, (zeros, zeros), vectors)[0]
        # oneDNN has a 16-bit LSTM for some processors only, and autocast runs cuDNN's in float16 with no scaler.
        with torch.autocast(vectors.device.type, enabled=False):
            return self.lstm(vectors.float())[0]

    def generate_report(self, grid: Tensor) -> LstmOutput:
        """Decode greedily, until the end token or `plan.max_words`."""
        locations, words_per_check = grid.flatten(1, 2), count_words_per_check(grid.device)
        keys, initial_state = self.attentive.init_state(locations)

        def write_word(state: Tensors, _position: Tensor) -> tuple[Tensors, Tensors]:
            word = state[0]
            state, attention_weights = self.attentive(self.embedding(word), locations, keys, state[1:])
            next_token = END + self.next_word(state[0])[:, END:].argmax(1)  # the other special tokens come before END
            next_token = next_token.masked_fill((next_token == END) | (word == PADDING), PADDING)
            return (next_token, *state), (word, state[0], attention_weights)

        def is_finished(index: int, state: Tensors) -> bool:
            return not (index % words_per_check or state[0].any())

        start, positions = (
            torch.full(grid.shape[:1], START, device=grid.device),
            torch.zeros(1, self.plan.max_words + 1),
        )
        outputs = run_steps(write_word, (start, *initial_state), positions, is_finished)
        length = None if is_exporting() else int(outputs[0].any(0).sum())
        return LstmOutput(*(part[:, :length] for part in outputs))

    def compute_logits(self, grid: Tensor | None, output: LstmOutput) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Return the logits, G, and the map (B, h, w) if there is an image."""
        (embedding, weights), maps = self.text(output.states, output.words), []
        if grid is not None and output.attention_weights is not None:
            pooled, saliency_map = apply_saliency_pooling(weights, output.attention_weights, grid.flatten(1, 2))
            embedding, maps = torch.cat([embedding, pooled], 1), [saliency_map.view(grid.shape[:3])]
        return self.head(self.dropout(embedding)), weights, maps

    def forward(self, images: Tensor, words: Tensor) -> ClassifierOutput:
        if not self.plan.uses_reports:  # there is no attention, so return the class activation map of the top class
            scores = self.head(self.encode_images(images)).movedim(-1, 1)
            logits = scores.mean((2, 3))
            saliency_map = select_channels(scores, logits.argmax(1)).relu()
            return ClassifierOutput(self._compute_probabilities(logits), [saliency_map])
        grid = self.encode_images(images) if self.plan.uses_images else None
        output = (
            self.generate_report(grid)
            if self.generates_reports and grid is not None
            else self.encode_report(grid, words)
        )
        logits, weights, maps = self.compute_logits(grid, output)
        probabilities, evidence = self._compute_probabilities(logits), self.compute_word_evidence(output)
        return ClassifierOutput(probabilities, maps, output.words, weights.amax(1), evidence)

    def compute_word_evidence(self, output: LstmOutput) -> Tensor:
        """Return (B, classes, T): the change, at each token, of the logits that the head reads from the LSTM's state.

        The saliency is the same for all classes, and may peak at any later token, whose state includes the finding.
        """
        scores = F.linear(output.states, self.head.weight[:, : self.plan.hidden]).float().transpose(1, 2)
        return F.pad(scores[..., 1:] - scores[..., :-1], (1, 0)) * (output.words != PADDING)[:, None]

    def compute_losses(self, batch: Batch) -> dict[str, Tensor]:
        if not self.plan.uses_reports:
            logits = self.head(self.dropout(self.encode_images(batch.images).mean((1, 2))))
            return {"class": compute_balanced_loss(logits, batch.targets, self.balance)}
        grid = self.encode_images(batch.images) if self.plan.uses_images else None
        output = self.encode_report(grid, batch.words)
        outputs = (
            [output, self.generate_report(grid)]
            if self.generates_reports and self.plan.own_reports and grid is not None
            else [output]
        )
        logits, weights, _ = zip(*(self.compute_logits(grid, item) for item in outputs))
        terms = {"class": compute_balanced_loss(torch.cat(logits), batch.targets.repeat(len(outputs), 1), self.balance)}
        if self.generates_reports:
            class_weight, is_token = self.plan.class_weight, batch.words != PADDING
            next_tokens = F.pad(batch.words[:, 1:], (0, 1), value=PADDING)[is_token]
            scores = self.next_word(self.dropout(output.states[is_token])).float()
            report_loss = F.cross_entropy(scores, next_tokens.masked_fill(next_tokens == PADDING, END))
            terms = {
                "class": class_weight * terms["class"] / batch.targets.shape[1],
                "report": (1 - class_weight) * report_loss,
            }
        return terms | {"penalty": self.plan.penalty * compute_overlap_penalty(weights[0])}
