"""The connected components of a predicted label map, as findings."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import cc3d
import numpy as np

from nnattn_core.data.objects import ObjectRule, select_values
from nnattn_core.data.preprocessing import compute_nonzero_bounds
from nnattn_core.geometry import Grid
from nnattn_core.masks import Mask
from nnattn_core.measurements import measure_mask

MAX_CACHED_VOXELS = 27  # a noisy label map has many small components, which share a few shapes


class Component(NamedTuple):
    """`centroid` is in box coordinates, where voxel n has its centre at n + 0.5."""

    class_id: int
    mask: Mask
    centroid: np.ndarray


def _iterate_value_components(labels: np.ndarray) -> Iterator[Component]:
    """Yield the 26-connected components of all values, in one pass over the non-zero region."""
    # Files store i fastest, so the transpose is usually contiguous.
    bounds = np.array(compute_nonzero_bounds(labels.T[None])[::-1])
    crop = np.asfortranarray(labels[tuple(map(slice, *bounds.T))])
    components = cc3d.connected_components(crop, connectivity=26)
    statistics = cc3d.statistics(components)
    for number, region in enumerate(statistics["bounding_boxes"][1:], 1):
        values = components[region] == number
        start = bounds[:, 0] + [axis.start for axis in region]
        value = np.extract(values[..., 0], crop[region][..., 0])[0]  # a component reaches the first slice of its box
        yield Component(int(value), Mask(start, values), bounds[:, 0] + statistics["centroids"][number] + 0.5)


def iterate_components(labels: np.ndarray, rule: ObjectRule) -> Iterator[Component]:
    """Yield the components of each class of `labels` (i, j, k). A class that is a region includes its inner ones."""
    regions = {
        class_id: values for class_id in rule.classes if (values := rule.get_mask_values(class_id)) != [class_id]
    }
    for component in _iterate_value_components(labels):
        if component.class_id in rule.classes and component.class_id not in regions:
            yield component
    for class_id, values in regions.items():
        for component in _iterate_value_components(select_values(labels, values).view(np.uint8)):
            yield component._replace(class_id=class_id)


def describe_components(
    labels: np.ndarray, grid: Grid, rule: ObjectRule, with_masks: bool = False
) -> list[dict[str, Any]]:
    """Return a finding for each component, by class and then by descending volume. `with_masks` adds the key `mask`."""
    findings: list[dict[str, Any]] = []
    spacing, cached_sizes = grid.spacing, dict[tuple[Any, bytes], dict[str, float]]()
    for class_id, mask, centroid in iterate_components(labels, rule):
        if mask.values.size > MAX_CACHED_VOXELS:
            sizes = measure_mask(mask.values, grid)
        elif not (sizes := cached_sizes.get(key := (mask.values.shape, mask.values.tobytes()), {})):
            sizes = cached_sizes[key] = measure_mask(mask.values, grid)
        finding: dict[str, Any] = {
            "class_id": class_id,
            "label": rule.classes[class_id],
            "voxel_min": mask.start.tolist(),
            "voxel_max": mask.stop.tolist(),
            "center_mm": grid.to_world(centroid).round(4).tolist(),
            "size_mm": (spacing * mask.values.shape).round(4).tolist(),
        }
        finding |= sizes
        findings.append({**finding, "mask": mask} if with_masks else finding)
    findings.sort(key=lambda finding: (finding["class_id"], -finding["volume_ml"]))
    return [{"component_id": number} | finding for number, finding in enumerate(findings, 1)]
