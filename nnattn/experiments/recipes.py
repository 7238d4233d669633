"""The papers' experiments. `--help` imports this module, so it must not import a heavy library."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from textwrap import fill
from typing import Any

from nnattn.converters import CONVERTERS
from nnattn_core.errors import InputError


@dataclass(frozen=True)
class PublishedScores:
    """Each published model's `metric` under `convention`, over five folds of `case_count` unmodified cases."""

    case_count: int
    scores: Mapping[str, float]
    metric: str = "ap_iou_0.1"
    convention: str = "nndetection"
    scope: str = "with nnDetection's boxes"
    source: str = "docs/results/nnDetectionV001.md in MIC-DKFZ/nnDetection"


@dataclass(frozen=True)
class RecipeDataset:
    """One download, or with no `converter` any data set.

    `label_pattern` is a regular expression for the names of the labels that count.
    `published` holds the scores to show, or the reason why there are none.
    """

    converter: str = ""
    published: PublishedScores | str | None = None
    preset: str | None = None
    label_pattern: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class BenchmarkRecipe:
    """Takes a download for each of `datasets`, or any number if `is_repeatable`, and optionally one for `transfer`."""

    title: str
    models: tuple[str, ...]
    datasets: tuple[RecipeDataset, ...]
    is_repeatable: bool = False
    transfer: str | None = None

    @property
    def usage(self) -> str:
        words = [(dataset.converter or "dataset").upper() + "..." * self.is_repeatable for dataset in self.datasets]
        return " ".join([*words, f"[{self.transfer.upper()}]"] if self.transfer else words)


PUBLISHED_MODELS = ("nnDetection 0.1", "nnU-Net Plus", "nnU-Net Basic")
TUMOUR_PATTERN = "tumou?r|cancer"
DETECTORS = ("detr", "conditional-detr", "dino", "unet-components")
CORRECTED_LABELS_REASON = "nnDetection's figures are for labels that its authors corrected"
PAPER_DATASETS = {
    "CADA": RecipeDataset(
        "cada", PublishedScores(109, dict(zip(PUBLISHED_MODELS, (0.924, 0.955, 0.930)))), "paper-cada"
    ),
    "RibFrac": RecipeDataset(
        "ribfrac", PublishedScores(500, dict(zip(PUBLISHED_MODELS, (0.765, 0.700, 0.667)))), "paper-ribfrac"
    ),
    "KiTS19": RecipeDataset("kits19", CORRECTED_LABELS_REASON, "paper-kits19", TUMOUR_PATTERN),
    "LIDC": RecipeDataset("lidc", "nnDetection's figure is for its own merging of the readers' outlines", "paper-lidc"),
}
ABLATIONS = (
    "mask_channels=0",
    "mask_kernel=3",
    "mask_joining=none",
    "optimizer=adamw:learning_rate=0.003:weight_decay=0.01",
    "decoder_layers=1",
    "decoder_layers=3",
)
RECIPES = {
    **{
        dataset.converter: BenchmarkRecipe(
            f"The detection transformers of Ickler et al. (2023) on {name}", DETECTORS, (dataset,)
        )
        for name, dataset in PAPER_DATASETS.items()
    },
    "detectors": BenchmarkRecipe("All four of those in one table", DETECTORS, tuple(PAPER_DATASETS.values())),
    "decathlon": BenchmarkRecipe(
        "The tumours of the Decathlon's Liver, Pancreas, Hepatic Vessel and Colon, as detection",
        ("nndetr", *DETECTORS),
        (RecipeDataset("decathlon", CORRECTED_LABELS_REASON, label_pattern=TUMOUR_PATTERN),),
        is_repeatable=True,
    ),
    "gates": BenchmarkRecipe(
        "The attention gates of Schlemper, Oktay et al. (2019) and their controls, on pancreas, spleen and kidneys",
        ("unet", "attention-unet", "widened-unet", "unet-quarter", "attention-unet-quarter"),
        (
            RecipeDataset(
                "btcv",
                "the paper's figures are for its private CT-150, for which BTCV is a substitute",
                "paper",
                "pancreas|spleen|kidney",
                {"spacing": [2, 2, 2]},
            ),
        ),
        transfer="pancreas-ct",
    ),
    "ablation": BenchmarkRecipe(
        "nnDETR with one choice changed at a time, on any scans with masks",
        ("nndetr", *(f"nndetr:{change}" for change in ABLATIONS)),
        (RecipeDataset(),),
        is_repeatable=True,
    ),
}


def get_recipe(name: str) -> BenchmarkRecipe:
    if name.lower() not in RECIPES:
        raise InputError(f"--recipe {name}", "is not known", f"choose from {', '.join(RECIPES)}; see --list-recipes")
    return RECIPES[name.lower()]


def describe_recipes() -> str:
    recipes = (
        f"--recipe {name} {recipe.usage}\n  {recipe.title}\n  Models: {', '.join(recipe.models)}"
        for name, recipe in RECIPES.items()
    )
    downloads = (fill(f"{key.upper()}: {c.download}", 110, subsequent_indent="  ") for key, c in CONVERTERS.items())
    return "\n".join([*recipes, "", "The downloads, each as a directory or an archive:", *downloads])
