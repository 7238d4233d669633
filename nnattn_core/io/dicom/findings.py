"""The findings of one scan, and the segments that show them on the slices of its series."""

import colorsys
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnattn_core import boxes as box
from nnattn_core.geometry import Grid
from nnattn_core.io.dicom.slice_stacks import SliceStack, merge_masks, resample_mask
from nnattn_core.io.viewers import GOLDEN_RATIO
from nnattn_core.masks import Mask

MAX_NAME_BYTES = 64  # of the value representation LO


@dataclass(frozen=True)
class DicomFinding:
    """`box` (6,) and the boolean `mask` are along the file axes of the scan's grid. `label` is a class name."""

    finding_id: int
    label: str
    box: np.ndarray
    mask: Mask | None = None
    score: float | None = None
    volume_ml: float | None = None
    diameter_mm: float | None = None

    @property
    def name(self) -> str:
        return format_name(self.label, f" {self.finding_id}")


@dataclass(frozen=True)
class Segment:
    """One segment of the SEG and one ROI of the RTSTRUCT. `mask` is on the series' slices, or None if it is empty."""

    number: int
    name: str
    class_name: str
    findings: Sequence[DicomFinding]
    mask: Mask | None

    @property
    def tracking_id(self) -> str:
        """The SR refers to a segment that shows one finding by that finding's name."""
        return self.findings[0].name if len(self.findings) == 1 else self.name

    def list_slices(self) -> list[int]:
        """Return the indices of the slices that contain a voxel."""
        return (np.flatnonzero(self.mask.values.any((0, 1))) + self.mask.start[2]).tolist() if self.mask else []

    @property
    def colour(self) -> list[int]:
        return [round(255 * value) for value in colorsys.hsv_to_rgb((self.number - 1) * GOLDEN_RATIO % 1, 0.85, 1)]


def format_name(name: str, suffix: str = "") -> str:
    """Return `name` and `suffix` as a valid LO value, which has no backslash or control character."""
    encoded = re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", name.replace("\\", "/")).encode(errors="replace")
    return encoded[: MAX_NAME_BYTES - len(suffix)].decode(errors="ignore").strip() + suffix


def build_segments(
    findings: Sequence[DicomFinding], class_names: Sequence[str], merge_classes: bool, grid: Grid, stack: SliceStack
) -> list[Segment]:
    """Return a segment for each finding or for each class. With no finding it is each class, as a SEG needs one."""
    if merge_classes or not findings:
        names = dict.fromkeys([*class_names, *(finding.label for finding in findings)])
        groups = [
            (format_name(name), name, [finding for finding in findings if finding.label == name]) for name in names
        ]
    else:
        groups = [(finding.name, finding.label, [finding]) for finding in findings]
    segments, source = [], SliceStack.from_grid(grid)
    for number, (name, class_name, members) in enumerate(groups, 1):
        union = merge_masks([finding.mask or _fill_box(finding.box, grid) for finding in members])
        segments.append(Segment(number, name, class_name, members, union and resample_mask(union, source, stack)))
    return segments


def _fill_box(bounds: np.ndarray, grid: Grid) -> Mask:
    snapped = box.round_to_voxels(bounds).astype(int)
    start = snapped[:3].clip(0, np.array(grid.shape) - 1)
    return Mask(start, np.ones(snapped[3:].clip(start + 1, grid.shape) - start, bool))
