"""What validation shows of a held-out sample. It needs no torch, so that the report can import it."""

from typing import NamedTuple

import numpy as np


class Example(NamedTuple):
    """`image` is (H, W) or (H, W, 3), and `aspect` is a pixel's height over its width.

    `labels` are the reference and the predicted label map (H, W). `boxes` are the reference and the predicted boxes
    (N, 4), as top, left, bottom and right in pixels.
    """

    case: str
    image: np.ndarray
    aspect: float = 1.0
    note: str = ""
    labels: tuple[np.ndarray, np.ndarray] | None = None
    boxes: tuple[np.ndarray, np.ndarray] | None = None
