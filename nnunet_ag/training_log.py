"""The `training_log_*.txt` files of an nnU-Net fold, which are its only record of the split that it trained on."""

import re
from pathlib import Path
from typing import NamedTuple

OVERLAP_WARNING = "WARNING: Some validation cases are also in the training set"  # written by nnU-Net
PRETRAINING_WARNING = "WARNING: -pretrained_weights was trained on this fold's validation cases"


class TrainingLog(NamedTuple):
    """`predicted_cases` are those of the last validation. With DDP, it lists only those of rank 0."""

    training_count: int | None
    validation_count: int | None
    predicted_cases: set[str]
    is_validated: bool
    leakage_warning: str | None
    epoch_seconds: list[float]


def read_training_log(fold_directory: Path) -> TrainingLog:
    """Read the logs since the last start at epoch 0. Each `nnUNetv2_train` call writes one, also with --c or --val."""
    paths = sorted(fold_directory.glob("training_log_*.txt"), key=_parse_start_time)
    texts = [path.read_text("utf-8", "replace") for path in paths]
    first_index = max((index for index, text in enumerate(texts) if re.search(r": Epoch 0\s", text)), default=0)
    text = "\n".join(texts[first_index:])
    last_validation = next((text for text in reversed(texts[first_index:]) if ": predicting " in text), "")
    counts = re.findall(r"split has (\d+) training and (\d+) validation cases", text)
    # A continued training repeats the epochs since its last checkpoint.
    seconds_by_epoch, epoch = {}, ""
    for started_epoch, seconds in re.findall(r": Epoch (?:(\d+)\s|time: ([\d.]+) s)", text):
        epoch = started_epoch or epoch
        if seconds:
            seconds_by_epoch[epoch] = float(seconds)
    return TrainingLog(
        training_count=int(counts[-1][0]) if counts else None,
        validation_count=int(counts[-1][1]) if counts else None,
        predicted_cases={case.strip() for case in re.findall(r": predicting (.+)", last_validation)},
        is_validated=": Validation complete" in last_validation,
        leakage_warning=next((line for line in (OVERLAP_WARNING, PRETRAINING_WARNING) if line in text), None),
        epoch_seconds=list(seconds_by_epoch.values()),
    )


def _parse_start_time(path: Path) -> list[int]:
    """The month and the day in the name have no leading zero."""
    return [int(number) for number in re.findall(r"\d+", path.name)]
