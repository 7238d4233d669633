"""A training case's objects and ignored voxels, as a map on the preprocessed scan's grid."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count

import numpy as np

from nnattn_core.data.metadata import CaseMetadata
from nnattn_core.data.objects import ObjectRule, iterate_object_masks
from nnattn_core.io.images import ignore_message, read_mask
from nndet_detr.losses.targets import IGNORED


def assign_layers(rule: ObjectRule) -> dict[int, int]:
    """Return each class's layer: the first one in which no class shares a label value with it."""
    values_by_layer: dict[int, set[int]] = defaultdict(set)
    layers = {}
    for class_id in rule.classes:
        values = rule.get_mask_values(class_id)
        layers[class_id] = next(layer for layer in count() if values_by_layer[layer].isdisjoint(values))
        values_by_layer[layers[class_id]].update(values)
    return layers


def build_instance_map(case: CaseMetadata, rule: ObjectRule, shape: Sequence[int]) -> np.ndarray:
    """Return (layers, D, H, W), with n + 1 for object n."""
    path = case.source.mask
    mask = read_mask(path, case.grid, ignore_message)[0]
    layers = assign_layers(rule)
    instances = np.zeros((1 + max(layers.values()), *mask.shape), np.min_scalar_type(-2 - len(case.objects)))
    for instance, (class_id, object_mask) in enumerate(iterate_object_masks(mask, path, rule), 1):
        instances[layers[class_id]][object_mask.region][object_mask.values] = instance
    if case.objects.ignored:
        instances[:, case.objects.ignored.to_array()] = IGNORED
    instances = case.grid.to_standard_array(instances)
    for axis, (old, new) in enumerate(zip(instances.shape[1:], shape), 1):
        if old != new:
            instances = instances.take(((np.arange(new) + 0.5) * old / new).astype(int), axis)
    return instances
