"""Plots and images as data URIs."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

MAX_LEGEND_ENTRIES = 10
REFERENCE_COLOUR, PREDICTION_COLOUR = "#22d3ee", "#fb923c"


def to_data_uri(figure: Figure, image_format: str = "png") -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=image_format, dpi=130)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def render_plot(figure: Figure) -> str:
    """Add grids and legends to `figure`, and return its data URI."""
    for axes in figure.axes:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        if 0 < len(axes.get_legend_handles_labels()[0]) <= MAX_LEGEND_ENTRIES:
            for text in axes.legend(frameon=False).get_texts():
                text.set_parse_math(False)  # class names are user input
    return to_data_uri(figure)


def draw_image(
    image: np.ndarray, aspect: float = 1, inches: float = 2.4, window: tuple[slice, ...] = (), **options: Any
) -> tuple[Figure, Axes]:
    """Return a borderless figure of `image`, with the contrast of `image[window]`. Pixel n spans [n, n+1)."""
    figure = Figure((inches, inches), facecolor="black")
    axes, (height, width) = figure.add_axes((0, 0, 1, 1)), image.shape[:2]
    low, high = np.percentile(image[window], [0.5, 99.9])
    axes.imshow(image, "gray", vmin=low, vmax=high, aspect=aspect, extent=(0, width, height, 0), **options)
    axes.set(autoscale_on=False)
    axes.set_axis_off()
    return figure, axes


def draw_outline(axes: Axes, mask: np.ndarray, colour: Any, start: Sequence[float]) -> None:
    """Outline a 2D `mask` that is not empty. `start` is the (y, x) of its first pixel's corner."""
    y, x = (np.arange(-1, length + 1) + 0.5 + first for length, first in zip(mask.shape, start))
    axes.contour(x, y, np.pad(mask, 1), [0.5], colors=[colour], linestyles="solid", linewidths=1)
