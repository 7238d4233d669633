"""The figure of a 3D result: axial slices with the outlines of its labels and the boxes of its detections."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from nnattn.report.plots import PREDICTION_COLOUR, draw_outline
from nnattn_core.geometry import Grid
from nnattn_core.outputs.summaries import get_finding_box

PANEL_INCHES = 2.4


def draw_slices(
    slices: Mapping[int, np.ndarray], grid: Grid, labels: np.ndarray | None, detections: Sequence[Mapping[str, Any]]
) -> Figure:
    """`slices` are keyed by their index along the standard axes. The patient's left is on the right."""
    figure = Figure((PANEL_INCHES * len(slices), PANEL_INCHES + 0.3), layout="constrained")
    boxes = [grid.to_standard_boxes(get_finding_box(detection)) for detection in detections]
    low, high = np.percentile(list(slices.values()), [0.5, 99.9])
    for axes, (index, image) in zip(figure.subplots(1, len(slices), squeeze=False)[0], slices.items()):
        extent, aspect = (0, image.shape[1], image.shape[0], 0), np.divide(*grid.standard_spacing[1:])
        axes.imshow(image, "gray", vmin=low, vmax=high, aspect=aspect, extent=extent)
        axes.set(autoscale_on=False)
        axes.set_axis_off()
        centre = grid.to_file_boxes(np.array([index, 0, 0, index + 1, *image.shape], float)).reshape(2, 3).mean(0)
        axes.set_title(f"z = {grid.to_world(centre)[2]:.1f} mm", fontsize=8)
        plane = np.zeros(0) if labels is None else grid.to_standard_array(labels[None])[0, index]
        for value in np.unique(plane[plane > 0]).tolist():
            draw_outline(axes, plane == value, colormaps["tab10"]((value - 1) % 10), (0, 0))
        for detection, (first, top, left, last, bottom, right) in zip(detections, boxes):
            if first < index + 1 and index < last:
                axes.add_patch(Rectangle((left, top), right - left, bottom - top, fill=False, color=PREDICTION_COLOUR))
                axes.text(left, top, detection["detection_id"], color=PREDICTION_COLOUR, fontsize=8, va="bottom")
    return figure
