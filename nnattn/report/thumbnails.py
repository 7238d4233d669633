"""Validation's examples as small images. Pillow draws one in milliseconds, and in any thread."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image, ImageColor, ImageDraw, PngImagePlugin

from nnattn.report.plots import PREDICTION_COLOUR, REFERENCE_COLOUR
from nnattn_core.training.examples import Example

LONG_SIDE = 200
COLOURS = (REFERENCE_COLOUR, PREDICTION_COLOUR)


def render_example(example: Example) -> dict[str, Any]:
    """Return the example as JSON, with its image as a data URI."""
    values = np.nan_to_num(example.image.astype(np.float32))
    low, high = np.percentile(values, [0.5, 99.9]).tolist()
    pixels = (255 * ((values - low) / (high - low or 1)).clip(0, 1)).astype(np.uint8)
    extent = np.array([values.shape[1], values.shape[0] * example.aspect])
    width, height = (LONG_SIDE * extent / extent.max()).round().clip(min=1).astype(int).tolist()
    image = Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR).convert("RGB")
    for labels, colour, thickness in zip(example.labels or (), COLOURS, (2, 1)):
        resized = np.asarray(Image.fromarray(labels.astype(np.int32)).resize(image.size, Image.Resampling.NEAREST))
        image.paste(ImageColor.getrgb(colour), mask=Image.fromarray(_find_edges(resized, thickness)))
    canvas, scale = ImageDraw.Draw(image), np.tile([height / values.shape[0], width / values.shape[1]], 2)
    for boxes, colour, thickness in zip(example.boxes or (), COLOURS, (2, 1)):
        for top, left, bottom, right in (boxes * scale).tolist():
            canvas.rectangle((left, top, max(left, right - 1), max(top, bottom - 1)), outline=colour, width=thickness)
    image.save(buffer := io.BytesIO(), PngImagePlugin.PngImageFile.format, compress_level=1)
    uri = f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return {
        "case": example.case,
        "note": example.note,
        "image": uri,
        "has_outlines": bool(example.labels or example.boxes),
    }


def _find_edges(labels: np.ndarray, thickness: int) -> np.ndarray:
    """Return the labelled pixels that are within `thickness` of another label along an axis."""
    padded, (height, width) = np.pad(labels, thickness, "edge"), labels.shape
    offsets = ((0, thickness), (2 * thickness, thickness), (thickness, 0), (thickness, 2 * thickness))
    differs = [padded[y : y + height, x : x + width] != labels for y, x in offsets]
    return np.logical_or.reduce(differs) & (labels > 0)
