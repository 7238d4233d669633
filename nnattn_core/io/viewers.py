"""Detection files for 3D Slicer and ITK-SNAP. They are in subdirectories, which no command searches for results."""

import colorsys
import re
from pathlib import Path
from typing import Any

import numpy as np

from nnattn_core import boxes as box
from nnattn_core.boxes import Detections
from nnattn_core.data.objects import ObjectRule
from nnattn_core.files import write_json, write_text
from nnattn_core.geometry import Grid
from nnattn_core.io.images import write_image

# An identifier: Slicer keeps it although the branch was renamed.
SLICER_SCHEMA = (
    "https://raw.githubusercontent.com/slicer/slicer/master/Modules/Loadable/Markups/Resources/Schema/"
    "markups-schema-v1.0.3.json#"
)
MAX_LABELS = 2**16 - 1  # ITK-SNAP's labels have 16 bits
GOLDEN_RATIO = 0.618034  # as a hue increment, it gives consecutive detections distinct colours


def list_viewer_files(case: str) -> list[str]:
    return [f"slicer/{case}.mrk.json", f"itksnap/{case}.nii.gz", f"itksnap/{case}.txt"]


def write_viewer_files(
    directory: Path, case: str, detections: Detections, grid: Grid, rule: ObjectRule, min_score: float
) -> None:
    """Write the detections that reach `min_score`, numbered from 1 by descending score, for both viewers."""
    detections = detections[detections.scores >= min_score].sort_by_score()[:MAX_LABELS]
    numbers = range(1, len(detections) + 1)
    names = [
        f"{n} {rule.classes[c]} {score:.2f}"
        for n, c, score in zip(numbers, detections.classes.tolist(), detections.scores)
    ]
    colours = [colorsys.hsv_to_rgb((n - 1) * GOLDEN_RATIO % 1, 0.85, 1) for n in numbers]
    markups, image, descriptions = (directory / name for name in list_viewer_files(case))

    itk_grid = grid.get_itk_grid()  # Slicer positions a scan as ITK does
    regions = [
        _build_roi(bounds, itk_grid, name, colour) for bounds, name, colour in zip(detections.boxes, names, colours)
    ]
    write_json(markups, {"@schema": SLICER_SCHEMA, "markups": regions})
    write_image(image, boxes_to_label_map(detections.boxes, grid.shape), grid)
    lines = ["# ITK-SnAP Label Description File", '0 0 0 0 0 0 0 "Clear Label"']
    for number, name, colour in zip(numbers, names, colours):
        red, green, blue = (round(255 * channel) for channel in colour)
        sanitized_name = re.sub(r"\s+", " ", name).replace('"', "'")  # the format has no escapes
        lines.append(f'{number} {red} {green} {blue} 1 1 1 "{sanitized_name}"')
    write_text(descriptions, "\n".join(lines) + "\n")


def _build_roi(bounds: np.ndarray, grid: Grid, name: str, colour: tuple[float, float, float]) -> dict[str, Any]:
    """Return a box aligned with the scan's axes, which are the columns of the row-major `orientation`."""
    axes = grid.affine[:3, :3] / grid.spacing
    if np.linalg.det(axes) < 0:
        axes[:, 2] *= -1  # the same box, with the proper rotation that Slicer's handles require
    centre = grid.to_world(box.get_centres(bounds)).tolist()
    rgb = [round(channel, 3) for channel in colour]
    return {
        "type": "ROI",
        "name": name,
        "coordinateSystem": "LPS",
        "coordinateUnits": "mm",
        "locked": False,
        "roiType": "Box",
        "center": centre,
        "orientation": axes.ravel().tolist(),
        "size": (box.get_sizes(bounds) * grid.spacing).tolist(),
        "insideOut": False,
        "controlPoints": [{"id": "1", "label": name, "position": centre, "positionStatus": "defined"}],
        "display": {"color": rgb, "selectedColor": rgb, "propertiesLabelVisibility": True, "handlesInteractive": False},
    }


def boxes_to_label_map(boxes: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Fill box n with n + 1. Smaller boxes overwrite larger ones, and the faces of all boxes are drawn last."""
    labels = np.zeros(shape, np.min_scalar_type(len(boxes)), order="F")
    snapped = box.round_to_voxels(boxes).astype(int)
    low = snapped[:, :3].clip(0, np.array(shape) - 1)
    high = snapped[:, 3:].clip(low + 1, shape)
    views = [labels[tuple(map(slice, start, end))] for start, end in zip(low, high)]
    order = np.argsort((high - low).prod(1), kind="stable")[::-1].tolist()
    for index in order:
        views[index][:] = index + 1
    for index in order:
        views[index][[0, -1]] = views[index][:, [0, -1]] = views[index][:, :, [0, -1]] = index + 1
    for index, view in enumerate(views):
        if not (view == index + 1).any():  # for example, two classes with the same box
            reassigned_voxels = np.argwhere(view == np.bincount(view.ravel()).argmax())[1::2]
            view[tuple(reassigned_voxels.T)] = index + 1
    return labels
