"""The table of goals on a GPU, which the rows fill in."""

from collections.abc import Sequence

import numpy as np

# Each key's description and goal: a percentage for `busy`, and otherwise the peer's seconds over ours.
GOALS = {
    "nndetr busy": ("`nnattn train` of nnDETR: the device is busy", 90),
    "attention-unet busy": ("`nnattn train` of a gated U-Net: the device is busy", 90),
    "step": ("A detector's step, against MONAI's RetinaNet of the same widths", 3),
    "epoch": ("A gated epoch, against `nnUNetTrainer` with its own compiling", 2),
    "detection": ("Default detection, against MONAI's RetinaNet with the same ensemble", 10),
    "exhaustive detection": ("Default detection, against `--exhaustive`", 10),
    "segmentation": ("Default segmentation, against `nnUNetv2_predict`", 10),
    "exhaustive segmentation": ("Default segmentation, against `--exhaustive`", None),
}


class GoalTable:
    def __init__(self) -> None:
        self.lines = {key: self._format_line(key, None, "") for key in GOALS}

    @staticmethod
    def _format_line(key: str, value: float | None, note: str) -> str:
        (description, goal), unit = GOALS[key], "%" if key.endswith("busy") else "x"
        result = "not measured" if value is None else f"{value:.1f}{unit}"
        if value is not None and goal and value < goal:
            result += ", **missed**"
        return f"| {description} | {f'{goal}{unit}' if goal else 'none'} | {result} | {note} |"

    def record_value(self, key: str, value: float | None, note: str) -> None:
        self.lines[key] = self._format_line(key, value, note)
        print(self.lines[key], flush=True)

    def record_speedup(self, key: str, seconds: Sequence[float], peer_seconds: Sequence[float], note: str) -> None:
        median, peer_median = float(np.median(seconds)), float(np.median(peer_seconds))
        self.record_value(key, peer_median / median, f"{median:.3g} s against {peer_median:.3g} s; {note}")

    def format_markdown(self) -> str:
        return "\n".join(["| Side by side | Goal | Measured | Details |", "|---|---|---|---|", *self.lines.values()])
