"""The rules that derive a plan from a collection and a budget."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nnattn_classify.data.intensity import fit_intensity_levels, fit_value_ranges
from nnattn_classify.data.partitioning import CollectionMetadata
from nnattn_classify.data.text import read_vectors, tokenize_text
from nnattn_classify.plans import PLANS, Plan
from nnattn_core.plans import Budget, Chooser
from nnattn_core.plugins import find_plugin

LARGE_SCALE = 8  # from this budget scale on, the papers' network sizes are used
BRIEF_SCALE = 0.6  # below it the images are as small as they get, so a narrower network gains the steps
MIN_STEPS = 2000
_PREPROCESSING = {"resize": "stretch", "intensity": "per-image", "augmented_fraction": 1.0}
_SONONET = (
    {"size": [208, 272], "channels": 1, "width": 32, "batch_size": 64, "shift": 0.02, "contrast": 0.0}
    # Our SGD has a momentum of 0.99, so a tenth of the paper's learning rate gives the same effective step size.
    | {"optimizer": "sgd", "learning_rate": 0.01, "weight_decay": 1e-6, "crop": 0.8, "mirror": True}
    | _PREPROCESSING
)
_ADAM = {"optimizer": "adam", "weight_decay": 1e-4, "batch_size": 32, "stride": 32, "contrast": 0.0} | _PREPROCESSING
PAPER: dict[str, dict[str, Any]] = {
    "sononet": _SONONET,
    "ag-sononet": _SONONET | {"boxes": "attention"},
    "egdcl": _ADAM
    | {"size": [224, 224], "backbone": "resnet34.a1_in1k", "learning_rate": 1e-4, "mirror": True}
    | {"curriculum": "both", "logit_adjustment": 0.0},
    "tienet": _ADAM
    | {"size": [512, 512], "backbone": "resnet50.a1_in1k", "backbone_rate": 0.0, "learning_rate": 1e-3, "dropout": 0.5}
    | {"features": 1024, "embedding": 200, "hidden": 256, "attention": 350, "summary": 2000}
    | {"penalty": 1.0, "word_dropout": 0.0, "own_reports": False, "highlights": "saliency"},
}


def make_plan(model: str, metadata: CollectionMetadata, budget: Budget, choose: Chooser) -> Plan:
    epochs = {"egdcl": _plan_egdcl, "tienet": _plan_tienet}.get(model, _plan_sononet)(metadata, budget, choose)
    colour_count = sum(item.coloured for item in metadata.image_metadata)
    choose("channels", 3 if colour_count else 1, f"{colour_count} of the images are in colour")
    choose("optimizer", "muon", "converges fastest in few steps")
    choose("weight_decay", 0.1, "the default")
    choose("gradient_clip", 5.0, "the default")
    steps = max(MIN_STEPS, math.ceil(epochs * len(metadata.dataset.cases) / choose.values["batch_size"]))
    choose("steps", steps, f"{epochs} epochs, and at least {MIN_STEPS} steps")
    names = PLANS[model].get_choice_names()
    plugin = find_plugin("timm_model", choose.values["backbone"]) if "backbone" in names else None
    plugins = {"timm_model": plugin.record} if plugin else {}
    return PLANS[model](
        model=model, reasons=choose.reasons, plugins=plugins, **{name: choose.values[name] for name in names}
    )


def get_default_mode(metadata: CollectionMetadata) -> str:
    channels = metadata.dataset.channels
    return "image" if "reports" not in channels else "image+generated" if "images" in channels else "report"


def _plan_preprocessing(
    metadata: CollectionMetadata, budget: Budget, choose: Chooser, base_size: float, max_size: int
) -> None:
    """`base_size` is the edge length of a square image at a budget scale of 1."""
    crop = choose("crop", 1.0, "a finding may lie at the edge")
    choose("resize", "pad", "keeps each image's aspect ratio")
    extents = [(item.size[0] * item.pixel_aspect, item.size[1]) for item in metadata.image_metadata]
    width, height = np.median(extents or [(32, 32)], 0) * crop
    target_size = min(max(base_size * math.sqrt(budget.scale), 64), max_size)
    edge_lengths = np.array([height, width]) * min(1, target_size / math.sqrt(width * height))
    size = (16 * (edge_lengths / 16).round().clip(2, 256)).astype(int)
    choose("size", size, f"the images' median shape, as large as suits {budget}")
    statistics = [item.intensity for item in metadata.image_metadata]
    choose("intensity", "dataset", "one mapping for all images keeps their brightness comparable")
    choose("value_ranges", fit_value_ranges(statistics), "black and white of each encoding deeper than 8 bits")
    levels = fit_intensity_levels(statistics, choose.values["value_ranges"])
    choose("intensity_levels", levels, "from the images' values and DICOM windows")


def _plan_augmentation(choose: Chooser, reason: str, **amounts: float) -> None:
    choose("mirror", False, "a class may depend on laterality")
    choose("augmented_fraction", 0.5, "the other samples keep their size, angle, edges and brightness")
    for name, amount in amounts.items():
        choose(name, amount, reason)


def _plan_sononet(metadata: CollectionMetadata, budget: Budget, choose: Chooser) -> int:
    _plan_preprocessing(metadata, budget, choose, base_size=88, max_size=240)
    _plan_augmentation(
        choose, "ultrasound probe angles vary", rotation_degrees=25.0, zoom=0.3, shift=0.08, contrast=0.3
    )
    is_brief = budget.seconds is not None and budget.scale < BRIEF_SCALE
    choose("width", 32 if budget.scale >= LARGE_SCALE else 8 if is_brief else 16, f"suits {budget}")
    choose("aggregation", "fine-tune", "the paper's most stable")
    choose("boxes", "contour", "attention covers only a part of an object")
    choose("sampling", "balanced", "each class is drawn equally often")
    choose("batch_size", 64 if budget.scale >= LARGE_SCALE else 16, f"suits {budget}")
    choose("learning_rate", 3e-3, "for a network trained from scratch")
    return 300


def _plan_backbone(budget: Budget, choose: Chooser, large_backbone: str, map_size: int) -> None:
    choose("backbone", large_backbone if budget.scale >= LARGE_SCALE else "resnet18.a1_in1k", f"suits {budget}")
    is_plugin = find_plugin("timm_model", choose.values["backbone"])
    choose("weights", *(("none", "a plug-in") if is_plugin else ("pretrained", "timm's, from ImageNet")))
    stride = 2 ** round(math.log2(math.sqrt(math.prod(choose.values["size"])) / map_size))
    choose("stride", min(max(stride, 128 // map_size), 32), f"maps of about {map_size} cells per axis")
    choose("sampling", "uniform", "the loss weights rare classes")


def _plan_egdcl(metadata: CollectionMetadata, budget: Budget, choose: Chooser) -> int:
    _plan_preprocessing(metadata, budget, choose, base_size=108, max_size=224)
    _plan_augmentation(choose, "small changes", rotation_degrees=15.0, zoom=0.1, shift=0.05, contrast=0.2)
    _plan_backbone(budget, choose, "resnet34.a1_in1k", map_size=8)
    choose("curriculum", "feature", "the sample curriculum lowers the sensitivity for a rare class")
    choose("confidence", "highest", "as the paper describes it")
    choose("logit_adjustment", 1.0, "the curricula alone leave a rare class undetected")
    choose("focal", 0.0, "plain cross-entropy")
    choose("residual", False, "attention only scales the features")
    choose("batch_size", 32 if budget.scale >= LARGE_SCALE else 16, f"suits {budget}")
    choose("learning_rate", 1e-3, "for a pretrained backbone")
    return 50


def _plan_tienet(metadata: CollectionMetadata, budget: Budget, choose: Chooser) -> int:
    mode = choose("mode", get_default_mode(metadata), f"the data set has {' and '.join(metadata.dataset.channels)}")
    _plan_preprocessing(metadata, budget, choose, base_size=128, max_size=512)
    _plan_augmentation(choose, "small changes", rotation_degrees=5.0, zoom=0.05, shift=0.03, contrast=0.2)
    _plan_backbone(budget, choose, "resnet50.a1_in1k", map_size=16)
    is_untrained = choose.values["weights"] == "none"
    choose(
        "backbone_rate",
        float(is_untrained),
        "it starts untrained" if is_untrained else "frozen, which keeps the maps sharp",
    )
    tokenizer: Any = str(choose("tokenizer", "symbols", "symbols such as + and < carry meaning"))
    reports = [tokenize_text(case.report, tokenizer) for case in metadata.dataset.cases]
    if (vectors := str(choose("vectors", "none", "words are learned from the reports"))) != "none":
        width = len(next(iter(read_vectors(Path(vectors), {word for words in reports for word in words}).values())))
        choose.fixed["embedding"], choose.reasons["embedding"] = width, "as in the vectors"
    widths: Mapping[str, Any] = {"features": 128, "embedding": 128, "hidden": 128, "attention": 64, "summary": 256}
    for name in widths:
        choose(name, (PAPER["tienet"] if budget.scale >= LARGE_SCALE else widths)[name], f"suits {budget}")
    choose("rows", 5, "the paper's")
    choose("penalty", 0.01, "separates the rows without dominating the classification loss")
    choose("class_weight", 0.85, "the report gets the rest of the loss, where one is generated")
    choose("dropout", 0.4 if mode == "report" else 0.3, "the default")
    choose("own_reports", True, "reference reports alone would leak the labels in training")
    choose("highlights", "evidence", "the saliency rarely peaks at the word that names a finding")
    choose("word_dropout", 0.05, "no single word is relied on")
    choose("max_words", max(1, math.ceil(np.percentile(list(map(len, reports)), 99))), "99% of the reports fit")
    choose("batch_size", 32 if budget.scale >= LARGE_SCALE or mode == "report" else 16, f"suits {budget}")
    choose("learning_rate", 1e-2, "the default")
    return 30
