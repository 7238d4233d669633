"""Batched prediction with the fold ensemble of a 2D system."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnattn_classify.data.decoding import BYTE_ENCODING, DecodedImage, Size, decode_image
from nnattn_classify.data.examples import Example
from nnattn_classify.data.ranges import ImageRanges
from nnattn_classify.data.text import PADDING, Vocabulary, require_report, tokenize_text
from nnattn_classify.models import ClassifierOutput
from nnattn_classify.pipeline.batches import to_image_tensor, to_word_tensor
from nnattn_classify.pipeline.preprocessing import NetworkInput, compute_decoding_size, crop_map, preprocess_image
from nnattn_classify.pipeline.system import System
from nnattn_core.device import create_autocast
from nnattn_core.disagreement import compute_class_disagreement
from nnattn_core.errors import InputError, Problems
from nnattn_core.progress import get_cpu_count, map_in_threads
from nnattn_core.runs import Fold

BATCH_PIXELS = {"cpu": 2**17, "cuda": 2**22}
MAX_BATCH_SIZE, MAX_THREAD_COUNT = 64, 8


class ScoredReport(NamedTuple):
    """The tokens of the input or generated report, with their `saliency` (T) and `evidence` (classes, T)."""

    words: list[str]
    saliency: np.ndarray
    evidence: np.ndarray


@dataclass(frozen=True)
class Result:
    """`maps` cover the centre crop of an image of `size`."""

    case: Example
    probabilities: np.ndarray
    size: Size
    maps: list[np.ndarray]
    report: ScoredReport | None
    network_input: NetworkInput
    warnings: list[str]
    fold_disagreement: float | None


@dataclass(frozen=True, kw_only=True)
class MemoryExample(Example):
    """A case whose image has no file. `digest` is of its pixels and report."""

    decoded: DecodedImage
    digest: str


def load_image(case: Example, min_size: int) -> DecodedImage:
    if isinstance(case, MemoryExample):
        return case.decoded
    if case.image is None:
        raise InputError(case.id, "has no image", "give images, or a table with an 'image' column")
    return decode_image(case.image, min_size)


class Predictor:
    """Probabilities and maps are means over the folds and flips. A generated report is that of the first fold."""

    def __init__(
        self,
        system: System,
        networks: Sequence[tuple[Any, Vocabulary]],
        device: torch.device,
        tta: bool = True,
        ranges: ImageRanges | None = None,
    ) -> None:
        self.system, self.plan, self.device, self.ranges = system, system.plan, device, ranges
        self.networks = networks
        self.flips = [False, True] if tta and self.plan.mirror and not self.plan.uses_reports else [False]
        image_count = int(np.clip(BATCH_PIXELS[device.type] // math.prod(self.plan.size), 1, MAX_BATCH_SIZE))
        # Each word has a fixed overhead, which a larger batch amortises.
        self.batch_size = image_count * (2 if self.plan.uses_reports else 1)
        self.thread_count = min(torch.get_num_threads() if device.type == "cpu" else get_cpu_count(), MAX_THREAD_COUNT)

    @staticmethod
    def from_folds(system: System, folds: Sequence[Fold], device: torch.device, **options: Any) -> "Predictor":
        networks = [(network.to(device).eval(), vocabulary) for network, vocabulary in map(system.load_network, folds)]
        return Predictor(system, networks, device, **options)

    def __call__[Converted](
        self, cases: Sequence[Example], convert: Callable[[Result], Converted], problems: Problems
    ) -> Iterator[Converted]:
        """Yield `convert(result)` for each case, in order. Cases that cannot be read are added to `problems`."""
        batches = [cases[start : start + self.batch_size] for start in range(0, len(cases), self.batch_size)]
        for results in map_in_threads(
            lambda batch: list(map(convert, self.predict_batch(batch, problems))),
            batches,
            min(self.thread_count, len(batches)),
        ):
            yield from results

    def _read_case(self, case: Example) -> tuple[NetworkInput, list[str]]:
        """Return the input, and how the image is unlike the training images."""
        if self.plan.requires_reports:
            require_report(case.image or case.id, case.report)
        if not self.plan.uses_images:
            return NetworkInput(np.zeros(0, np.uint8), (0, 0), (0, 0, 0, 0), BYTE_ENCODING), []
        image = load_image(case, compute_decoding_size(self.plan))
        if self.ranges:
            warnings = self.ranges.describe_deviations(image)
        else:  # an earlier version stored only the encodings
            is_known = self.plan.intensity != "dataset" or image.encoding in (BYTE_ENCODING, *self.plan.value_ranges)
            warnings = [] if is_known else [f"it has the encoding '{image.encoding}', which no training image had"]
        return preprocess_image(image, self.plan), warnings

    def predict_batch(self, batch: Sequence[Example], problems: Problems) -> list[Result]:
        """Return a result for each readable case, and add one problem for each other. Thread-safe."""
        readable = []
        for case in batch:
            with problems.collect_errors():
                readable.append((case, *self._read_case(case)))
        if not readable:
            return []
        cases, inputs, _ = zip(*readable)
        images = to_image_tensor(np.stack([item.pixels for item in inputs])).to(self.device)
        outputs = list(self._iterate_outputs(images, cases))
        probabilities = torch.stack([output.probabilities for output in outputs]).double()
        by_fold = probabilities.unflatten(0, (len(self.networks), -1)).mean(1).cpu().numpy()
        means = probabilities.mean(0).cpu().numpy()
        maps = [_average_tensors(scale) for scale in zip(*(output.maps for output in outputs))]
        return [
            Result(
                case,
                means[n],
                item.size,
                [crop_map(scale[n], item.content_box, self.plan) for scale in maps],
                self._score_report(outputs, n, case) if self.plan.uses_reports else None,
                item,
                warnings,
                compute_class_disagreement(by_fold[:, n], self.system.multi_label),
            )
            for n, (case, item, warnings) in enumerate(readable)
        ]

    def _iterate_outputs(self, images: Tensor, cases: Sequence[Example]) -> Iterator[ClassifierOutput]:
        for network, vocabulary in self.networks:
            reports = [vocabulary.encode_report(case.report if self.plan.requires_reports else "") for case in cases]
            words = to_word_tensor(reports).to(images.device)
            for mirrored in self.flips:
                with torch.inference_mode(), create_autocast(images.device):
                    output = network(images.flip(-1) if mirrored else images, words)
                yield output._replace(maps=[item.flip(-1) for item in output.maps]) if mirrored else output

    def _score_report(self, outputs: Sequence[Any], index: int, case: Example) -> ScoredReport:
        first, vocabulary = outputs[0], self.networks[0][1]
        if self.plan.requires_reports:
            words = tokenize_text(case.report, vocabulary.tokenizer)
        else:
            words = [vocabulary.words[word] for word in first.words[index, 1:].tolist() if word != PADDING]
            outputs = [first]
        tokens = slice(1, len(words) + 1)
        evidence = _average_tensors([output.word_evidence[index, :, tokens] for output in outputs])
        return ScoredReport(words, first.saliency[index, tokens].cpu().numpy(), evidence)


def _average_tensors(tensors: Sequence[Tensor]) -> np.ndarray:
    return torch.stack(list(tensors)).double().mean(0).cpu().numpy()
