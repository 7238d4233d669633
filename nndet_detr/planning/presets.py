"""The settings of Ickler et al. (2023) for DETR, Conditional DETR and DINO."""

from __future__ import annotations

from typing import Any

from nnattn_core.errors import InputError
from nndet_detr.planning.plan import STEPS_PER_EPOCH

PAPER_MODELS = ("detr", "conditional-detr", "dino")
# The queries and the epochs of those three, and DINO's denoising queries.
DATASET_PRESETS = {
    "paper-cada": ((6, 12, 20), (50, 50, 25), 8),
    "paper-ribfrac": ((20, 50, 90), (125, 100, 75), 20),
    "paper-kits19": ((6, 12, 20), (100, 100, 35), 8),
    "paper-lidc": ((12, 24, 40), (200, 100, 75), 8),
}
PRESETS = ("paper", *DATASET_PRESETS)


def get_preset_choices(preset: str | None, model: str) -> dict[str, Any]:
    """The choices that a preset fixes. Plain `paper` leaves queries and steps to the rules."""
    if preset is None:
        return {}
    if preset not in PRESETS:
        raise InputError(f"The preset {preset}", "is not known", f"choose from {', '.join(PRESETS)}")
    if model not in PAPER_MODELS:
        raise InputError(f"The preset {preset}", f"does not cover {model}", f"use it with {', '.join(PAPER_MODELS)}")
    dino = model == "dino"
    choices = {
        "batch_size": 4,
        "backbone": "plain",
        "width": 128 if dino else 120,
        "heads": 8,
        "feed_forward": 1024,
        "encoder_layers": 6,
        "decoder_layers": 6,
        "dropout": 0.0 if dino else 0.1,
        "object_share": 0.5,
        "scaling": [0.8, 1.4],
        "optimizer": "adamw",
        "learning_rate": 1e-4,
        "weight_decay": 1e-4,
        "gradient_clip": 0.1,
    }
    if preset in DATASET_PRESETS:
        (queries, epochs, denoising), column = DATASET_PRESETS[preset], PAPER_MODELS.index(model)
        choices.update(
            queries=queries[column], steps=STEPS_PER_EPOCH * epochs[column], denoising_queries=denoising * dino
        )
    return choices
