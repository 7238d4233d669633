"""Label files as semantic maps, for segmentation."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from nnattn_core.data.names import normalize_name
from nnattn_core.data.objects import (
    ObjectRule,
    is_instance_mask,
    list_mask_values,
    read_validated_instances,
    require_declared,
)
from nnattn_core.errors import InputError
from nnattn_core.geometry import Grid
from nnattn_core.io.images import read_mask
from nnattn_core.io.itk_formats import read_segment_names
from nnattn_core.io.sources import LabelMap, Notify
from nnattn_core.progress import print_status

MAX_LABEL = 2**20


def to_label_map_rule(rule: ObjectRule) -> ObjectRule:
    """Return `rule` in label map values. nnDetection's class ids start at 0, which is a label map's background."""
    if max(rule.declared, default=0) > MAX_LABEL:
        raise InputError(
            f"The label {max(rule.declared)}", f"is over the limit of {MAX_LABEL:,}", "renumber the labels"
        )
    if 0 not in rule.declared:
        return rule
    classes, skipped = (
        {class_id + 1: name for class_id, name in part.items()} for part in (rule.classes, rule.skipped)
    )
    return replace(rule, classes=classes, skipped=skipped)


def remap_labels(mask: np.ndarray, value_map: dict[int, int]) -> np.ndarray:
    if mask.max() > MAX_LABEL:  # instance ids can be too large for a lookup table
        present, indices = np.unique(mask, return_inverse=True)
        mask, value_map = (
            indices.reshape(mask.shape),
            {n: value_map.get(old, 0) for n, old in enumerate(present.tolist())},
        )
    table = np.zeros(int(mask.max()) + 1, np.min_scalar_type(max(value_map.values(), default=0)))
    for old, new in value_map.items():
        if old < len(table):
            table[old] = new
    is_identity = np.array_equal(table, np.arange(len(table)))
    return mask.astype(table.dtype) if is_identity else table[mask]


def require_consistent_segment_names(path: LabelMap, rule: ObjectRule) -> None:
    """Raise if a 3D Slicer segmentation stores a declared class under another value."""
    if not isinstance(path, Path) or is_instance_mask(path) or not (segment_names := read_segment_names(path)):
        return
    label_rule = to_label_map_rule(rule)
    class_ids = {normalize_name(name): class_id for class_id, name in label_rule.declared.items()}
    for value, name in segment_names.items():
        class_id = class_ids.get(normalize_name(name))
        if class_id is not None and value not in (class_id, *label_rule.get_mask_values(class_id)):
            cause = f"stores the segment {name!r} as value {value}, but the data set declares it as {class_id}"
            remedy = "export it from 3D Slicer with a colour table that has the declared values, or rename the segment"
            raise InputError(path, cause, remedy)


def read_label_map(
    path: LabelMap, rule: ObjectRule, scan_grid: Grid | None = None, notify: Notify = print_status
) -> tuple[np.ndarray, Grid]:
    """Read (i, j, k) in the values of `to_label_map_rule(rule)`, on `scan_grid`. Instances map to their classes."""
    mask, grid = read_mask(path, scan_grid, notify)
    if not is_instance_mask(path):
        require_consistent_segment_names(path, rule)
        require_declared(path, list_mask_values(mask), to_label_map_rule(rule))
        return mask, grid
    class_by_instance = read_validated_instances(path, list_mask_values(mask), list(rule.declared))
    offset = int(0 in rule.declared)
    return remap_labels(mask, {instance: label + offset for instance, label in class_by_instance.items()}), grid
