"""The inputs of both planners: nnU-Net's dataset fingerprint and the object statistics."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nnattn_core import __version__
from nnattn_core.data.metadata import CaseMetadata, DatasetMetadata
from nnattn_core.data.objects import ObjectRule, is_instance_mask, read_label_values
from nnattn_core.data.preprocessing import compute_nonzero_bounds
from nnattn_core.files import compute_digest, read_json, write_json
from nnattn_core.io.caching import load_cached
from nnattn_core.io.images import ignore_message, read_mask
from nnattn_core.progress import map_cases
from nndet_detr.planning.statistics import ObjectStatistics

SAMPLE_COUNT = 2_000_000
CT_SAMPLE_COUNT, SEED = 100_000_000, 1234  # nnU-Net's, so that CT is normalised exactly as it is there


def load_fingerprint(metadata: DatasetMetadata, cache_directory: Path) -> dict[str, Any]:
    path = cache_directory / "fingerprints" / f"{compute_digest(__version__, metadata.digest, *metadata.outliers)}.json"
    if load_cached(path, read_json) is None:
        write_json(path, _extract_fingerprint(metadata))
    return read_json(path)


def compute_object_statistics(
    metadata: DatasetMetadata, spacing: np.ndarray, with_outliers: bool = False
) -> ObjectStatistics:
    cases = metadata.cases if with_outliers else metadata.inlier_cases
    sources = [case.source for case in metadata.cases]
    is_semantic = all(source.has_mask and not is_instance_mask(source.mask) for source in sources)
    semantic_kind = "classes" if metadata.dataset.rule.one_box_per_label else "components"
    return ObjectStatistics(
        spacing,
        np.array([case.grid.standard_shape * case.grid.standard_spacing for case in cases]),
        [case.grid.to_standard_boxes_mm(case.objects.boxes) for case in cases],
        [case.objects.classes for case in cases],
        metadata.sided_axes,
        has_masks=all(source.has_mask for source in sources),
        object_kind=semantic_kind if is_semantic else "instances",
        declared_class_count=len(metadata.dataset.rule.classes),
        undrawn_counts=_estimate_undrawn_counts(cases, metadata.dataset.rule),
    )


def _count_annotated_cases(cases: Sequence[CaseMetadata], rule: ObjectRule) -> dict[int, int]:
    """Return the number of cases in which each class is known, or nothing if no case has an unknown class."""
    counts = {n: sum(n not in case.source.unknown_classes for case in cases) for n in rule.classes}
    counts = {class_id: count for class_id, count in counts.items() if count}
    return counts if any(count < len(cases) for count in counts.values()) else {}


def _estimate_undrawn_counts(cases: Sequence[CaseMetadata], rule: ObjectRule) -> np.ndarray | None:
    """Return, for each case, the sum of its unknown classes' mean object counts in the cases where they are known."""
    if not (case_counts := _count_annotated_cases(cases, rule)):
        return None
    object_counts = Counter(class_id for case in cases for class_id in case.objects.classes.tolist())
    means = {class_id: object_counts[class_id] / count for class_id, count in case_counts.items()}
    return np.array([sum(means.get(class_id, 0.0) for class_id in case.source.unknown_classes) for case in cases])


def _draw_balancing_mask(
    labels: np.ndarray, values_by_class: Mapping[int, list[int]], case_counts: Mapping[int, int]
) -> np.ndarray:
    """Return which of the sampled `labels` to keep, so that no class weighs less for being drawn in fewer cases."""
    min_count, rates = min(case_counts.values()), np.zeros(len(labels))
    for class_id in sorted(case_counts, key=case_counts.__getitem__, reverse=True):  # in overlaps, the rarest wins
        rates[np.isin(labels, values_by_class[class_id])] = min_count / case_counts[class_id]
    return np.random.default_rng(SEED).random(len(labels)) < rates


def _build_foreground_mask(case: CaseMetadata, labels: np.ndarray | None) -> np.ndarray:
    """Return the mask (k, j, i) of the selected objects. `labels` (i, j, k) is None for a case with boxes."""
    foreground = np.zeros(case.grid.shape, bool, order="F")
    for bounds in case.objects.boxes:
        foreground[tuple(map(slice, np.floor(bounds[:3]).astype(int), np.ceil(bounds[3:]).astype(int)))] = True
    if labels is not None:
        foreground &= labels > 0
    return foreground.T


def _sample_values(values: np.ndarray, count: int, random: np.random.RandomState) -> np.ndarray:
    """Sample with replacement, so that all cases have equal weight, and in chunks, which bound the indices' memory."""
    sizes = np.diff([*range(0, count, 2**20), count] if len(values) else [0])
    return np.concatenate([values[:0], *(values[random.randint(len(values), size=size)] for size in sizes)])


def _extract_fingerprint(metadata: DatasetMetadata) -> dict[str, Any]:
    """Return nnU-Net's dataset_fingerprint.json. Only CT is normalised by the intensities, and gets all samples."""
    sample_count = CT_SAMPLE_COUNT if "ct" in map(str.casefold, metadata.dataset.channels) else SAMPLE_COUNT
    cases, rule = metadata.inlier_cases, metadata.dataset.rule
    case_counts = _count_annotated_cases(cases, rule)

    def analyse_case(case: CaseMetadata) -> tuple[Any, ...]:
        scan, grid = case.read_scan()
        bounds = compute_nonzero_bounds(stored := scan.transpose(0, 3, 2, 1))
        crop_slices, random = tuple(slice(*bound) for bound in bounds), np.random.RandomState(SEED)
        labels = read_mask(case.source.mask, grid, ignore_message)[0] if case.source.has_mask else None
        foreground, count = _build_foreground_mask(case, labels)[crop_slices], max(sample_count // len(cases), 100)
        shape = grid.to_standard_array(stored[(slice(None), *crop_slices)].transpose(0, 3, 2, 1)).shape[1:]
        if case_counts and labels is not None:
            indices = _sample_values(np.arange(np.count_nonzero(foreground)), count, random)
            sampled_labels = labels.T[crop_slices][foreground].take(indices)
            is_kept = _draw_balancing_mask(sampled_labels, read_label_values(case.source.mask, rule)[0], case_counts)
            intensities = [channel[crop_slices][foreground].take(indices[is_kept]) for channel in stored]
        else:
            intensities = [_sample_values(channel[crop_slices][foreground], count, random) for channel in stored]
        return shape, grid.standard_spacing.tolist(), intensities, foreground.size / stored[0].size

    shapes, spacings, intensities, cropped = zip(*map_cases("Fingerprinting", analyse_case, cases))
    return {
        "spacings": spacings,
        "shapes_after_crop": shapes,
        "median_relative_size_after_cropping": float(np.median(cropped)),
        "foreground_intensity_properties_per_channel": {
            str(channel_index): _compute_intensity_properties(np.concatenate(values))
            for channel_index, values in enumerate(zip(*intensities))
        },
    }


def _compute_intensity_properties(values: np.ndarray) -> dict[str, float]:
    values = values if len(values) else np.zeros(1)  # every object lies where the scans are 0
    mean, parts = values.mean(dtype=float), np.array_split(values, 1 + len(values) // 2**16)
    variance = sum(np.square(part.astype(float) - mean).sum() for part in parts) / len(values)
    # For 16 bits or fewer, radix sort is faster than selection.
    values.sort(kind="stable" if values.itemsize <= 2 else None)
    quantiles = {"min": 0, "percentile_00_5": 0.005, "median": 0.5, "percentile_99_5": 0.995, "max": 1}
    indices = {name: quantile * (len(values) - 1) for name, quantile in quantiles.items()}
    percentiles = {
        name: np.interp(index % 1, [0, 1], values[[int(index), math.ceil(index)]]) for name, index in indices.items()
    }
    return {name: float(value) for name, value in {"mean": mean, "std": variance**0.5, **percentiles}.items()}
