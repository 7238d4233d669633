"""How much of each gate's attention lies on the reference's foreground, in a fold's first held-out scans."""

from collections.abc import Iterable, Mapping

import numpy as np

from nnattn.engine.evaluation import AttentionStatistics
from nnattn_core.data.label_maps import read_label_map
from nnattn_core.data.metadata import CaseMetadata
from nnattn_core.data.objects import ObjectRule
from nnattn_core.files import read_json, write_json
from nnattn_core.io.images import ignore_message
from nnattn_core.runs import Fold

MEASURED_SCAN_COUNT = 5  # each gate's map is resampled to the scan's grid, which costs more than the labels do
SUBDIRECTORY = "gate_sums"


def compute_region_sums(gate_map: np.ndarray, labels: np.ndarray, ignore_value: int | None) -> list[list[float]]:
    """Return the sum of `gate_map` and the voxel count, for the background and for the foreground."""
    is_counted = (gate_map > 0) & (labels != ignore_value)  # the map is 0 where preprocessing cropped the scan
    masks = is_counted & (labels == 0), is_counted & (labels > 0)
    return [[float(gate_map.sum(where=mask, dtype=float)), np.count_nonzero(mask) * 1.0] for mask in masks]


def write_gate_sums(fold: Fold, case: CaseMetadata, rule: ObjectRule, maps: Mapping[str, np.ndarray]) -> None:
    labels = read_label_map(case.source.mask, rule, case.grid, ignore_message)[0]
    sums = {gate: compute_region_sums(gate_map, labels, rule.ignore) for gate, gate_map in maps.items()}
    write_json(fold.path / SUBDIRECTORY / f"{case.id}.json", sums)


def read_gate_statistics(folds: Iterable[Fold]) -> AttentionStatistics:
    """The voxels of all measured scans are pooled. A gate is left out if they lack foreground or background."""
    scans = [read_json(path) for fold in folds for path in sorted(fold.path.glob(f"{SUBDIRECTORY}/[!.]*.json"))]
    statistics = {}
    for gate in scans[0] if scans else ():
        sums, counts = np.sum([scan[gate] for scan in scans], 0).T
        if counts.all():
            statistics[gate] = {
                "attention_share": float(sums[1] / sums.sum()),
                "voxel_share": float(counts[1] / counts.sum()),
                "foreground_mean": float(sums[1] / counts[1]),
                "background_mean": float(sums[0] / counts[0]),
            }
    return statistics
