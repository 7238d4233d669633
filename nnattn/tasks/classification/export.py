"""ONNX export of the 2D systems."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nnattn.engine.prediction import GraphWriter
from nnattn.onnx.capture import ExportableModule, Tensors
from nnattn.onnx.directory import Export, get_graph_name
from nnattn.onnx.runtime import OnnxGraph
from nnattn.tasks.classification.evaluation import get_scoring_properties
from nnattn_classify.data.text import END, PADDING, START, Tokenizer, Vocabulary
from nnattn_classify.models import ClassifierOutput
from nnattn_classify.pipeline.system import System
from nnattn_classify.plans import Plan, TieNetPlan
from nnattn_core.progress import show_progress
from nnattn_core.runs import Run

PATH_CHOICES = ("weights", "vectors")  # only training reads them
WORD_OUTPUTS = {"tokens": "words", "saliency": "saliency", "word_evidence": "word_evidence"}  # to `ClassifierOutput`


class ExportableClassifier(ExportableModule):
    min_norm = 0.01  # where a probability saturates, EGDCL's evidence is only rounding error

    def __init__(self, network: Any, plan: Plan, vocabulary: Vocabulary) -> None:
        super().__init__(network, plan.shape)
        self.plan, self.word_count = plan, len(vocabulary.words)
        self.tie_fraction = 0.01 * (plan.uses_reports and not plan.requires_reports)  # greedy decoding ranks words
        self.dynamic_axes = {"words": {1: "length"}, "tokens": {1: "length"}, "saliency": {1: "length"}}
        self.dynamic_axes |= {"word_evidence": {2: "length"}}

    def create_example(self, size: int, seed: int) -> Tensors:
        generator, inputs = torch.Generator().manual_seed(seed), {}
        if self.plan.uses_images:
            inputs["images"] = torch.rand(size, *self.input_shape, generator=generator)
        if self.plan.requires_reports:
            inputs["words"] = torch.randint(END, self.word_count, (size, 5 * size), generator=generator)
            inputs["words"][:, 0], inputs["words"][0, -size:] = START, PADDING
        return inputs

    def compute_outputs(self, *inputs: Tensor) -> Tensors:
        output = self.network(inputs[0], inputs[-1])  # it ignores an input that its mode does not read
        outputs = {"probabilities": output.probabilities} | {f"map{n}": item for n, item in enumerate(output.maps)}
        if self.plan.requires_reports:
            return outputs | {"saliency": output.saliency, "word_evidence": output.word_evidence}
        for name, field in WORD_OUTPUTS.items() if self.plan.uses_reports else ():  # a graph takes all steps
            values = getattr(output, field)
            outputs[name] = torch.nn.functional.pad(values, (0, self.network.plan.max_words + 1 - values.shape[-1]))
        return outputs


def export_classifier(source: Run, write_graph: GraphWriter) -> dict[str, Any]:
    system, folds = System.from_run(source), source.list_trained_folds()
    plan, vocabularies, previous = system.plan, {}, None
    with show_progress("Exporting", len(folds)) as advance:
        for fold in folds:
            network, vocabulary = system.load_network(fold)
            exportable = ExportableClassifier(network, plan, vocabulary)
            if previous and previous.word_count == exportable.word_count:
                exportable.captured_graph = previous.captured_graph
            write_graph(get_graph_name(fold.name), exportable.export_verified_graph(fold.weights))
            vocabularies[fold.name], previous = vocabulary.words, exportable
            advance()
    without_paths: dict[str, Any] = {name: "none" for name in PATH_CHOICES if hasattr(plan, name)}
    return replace(system, plan=replace(plan, reasons={}, **without_paths)).to_json() | {
        "folds": list(vocabularies),
        "vocabularies": vocabularies,
        "image_ranges": source.read().get("image_ranges"),
        "positive": get_scoring_properties(source)["positive"],
    }


class OnnxClassifier:
    """One fold of an export, called like its network."""

    def __init__(self, export: Export, fold: str, device: torch.device) -> None:
        self.graph = OnnxGraph(export.read_graph(get_graph_name(fold)), device)

    def __call__(self, images: Tensor, words: Tensor) -> ClassifierOutput:
        outputs = self.graph(images=images, words=words)
        maps = [values for name, values in outputs.items() if name.startswith("map")]
        tokens = outputs.get("tokens", words) if "saliency" in outputs else None
        return ClassifierOutput(
            outputs["probabilities"], maps, tokens, outputs.get("saliency"), outputs.get("word_evidence")
        )


def load_exported_networks(export: Export, plan: Plan, device: torch.device) -> dict[str, tuple[Any, Vocabulary]]:
    manifest = export.read()
    tokenizer: Tokenizer = plan.tokenizer if isinstance(plan, TieNetPlan) else "symbols"
    return {
        fold: (OnnxClassifier(export, fold, device), Vocabulary(manifest["vocabularies"][fold], tokenizer))
        for fold in manifest["folds"]
    }
