"""The axial slices that the reports of detectors and U-Nets show."""

from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nnattn.report.plots import draw_image, draw_outline
from nnattn_core import boxes as box
from nnattn_core.errors import InputError
from nnattn_core.geometry import Grid
from nnattn_core.io.images import align_channels, ignore_message, read_scan
from nnattn_core.io.sources import Scan
from nnattn_core.progress import print_status


class AxialView(NamedTuple):
    """A figure of the axial slice `slice_index`. `region` indexes the pixels in view, with a margin."""

    figure: Figure
    axes: Axes
    slice_index: int
    region: tuple[slice, ...]

    def draw_mask(self, mask: np.ndarray, colour: str) -> None:
        """Outline a boolean crop of `region`."""
        if mask.any():
            draw_outline(self.axes, mask, colour, [axis.start for axis in self.region])


def read_standard_image(scan: Scan | None, grid: Grid) -> np.ndarray | None:
    """Return the first channel on `grid`, along the standard axes. The scores do not need it, so it may be None."""
    if scan is None:
        return None
    try:
        array, scan_grid = read_scan([scan], notify=ignore_message)
        return grid.to_standard_array(align_channels(scan, array[:1], scan_grid, grid, ignore_message))[0]
    except InputError as error:
        print_status(f"The report has no picture of {error.problems[0].where}: {error.problems[0].cause}")
        return None


def draw_axial_view(image: np.ndarray, spacing: np.ndarray, focus: np.ndarray, zoom: float = 3) -> AxialView:
    """Draw the square of `zoom` times the size of the box `focus`. All arguments are along the standard axes."""
    slice_index = int(np.clip(box.get_centres(focus)[0], 0, len(image) - 1))
    centre, extent = (box.get_centres(focus) * spacing)[1:], (spacing * image.shape)[1:]
    edge_length = min(max(zoom * (box.get_sizes(focus) * spacing)[1:].max(), 40 * spacing[1:].min()), extent.max())
    corner = np.clip(
        centre - edge_length / 2,
        np.minimum(0, (extent - edge_length) / 2),
        np.maximum(extent - edge_length, (extent - edge_length) / 2),
    )
    low, high = corner / spacing[1:], (corner + edge_length) / spacing[1:]
    window = tuple(slice(max(int(start), 0), int(stop) + 1) for start, stop in zip(low, high))
    figure, axes = draw_image(image[slice_index], spacing[1] / spacing[2], 1.7, window, interpolation="nearest")
    axes.set(xlim=(low[1], high[1]), ylim=(high[0], low[0]))
    # The margin keeps the border of the crop, which closes every outline, out of view.
    return AxialView(figure, axes, slice_index, tuple(slice(max(axis.start - 1, 0), axis.stop + 1) for axis in window))
