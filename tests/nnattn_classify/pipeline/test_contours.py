import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from nnattn_classify.boxes import compute_paired_iou, extract_box
from nnattn_classify.pipeline.contours import find_contour_box

ROWS, COLUMNS = np.mgrid[:96, :128] + 0.5
SIZE = np.array([128, 96] * 2)


def draw_attention(x, y, sigma):
    return [np.exp(-((COLUMNS - x) ** 2 + (ROWS - y) ** 2) / (2 * sigma**2))]


def add_noise(values):
    return (values + np.random.default_rng(0).normal(0, 8, ROWS.shape)).clip(0, 255).astype(np.uint8)[None]


@given(
    st.floats(45, 83),
    st.floats(40, 56),
    st.floats(14, 28),
    st.floats(0.85, 1.18),
    st.floats(0, 2 * math.pi),
    st.sampled_from(["bright", "dark", "ring"]),
)
def test_attention_on_a_part_gives_the_box_of_the_whole_object(x, y, radius, stretch, angle, kind):
    half_width, half_height = radius * stretch, radius / stretch
    distances = np.hypot((COLUMNS - x) / half_width, (ROWS - y) / half_height)
    contrast = {"bright": 60, "dark": -60, "ring": 120 * (distances > 0.85)}[kind]
    maps = draw_attention(x + 0.6 * radius * math.cos(angle), y + 0.6 * radius * math.sin(angle), radius / 4)
    boxes = [
        SIZE * find_contour_box(add_noise(100 + contrast * (distances < 1)), maps),
        extract_box(maps, (128, 96), 1, 0.15),
    ]
    expected = [x - half_width, y - half_height, x + half_width, y + half_height]
    contour_iou, attention_iou = compute_paired_iou(np.array(boxes), np.array([expected] * 2))
    assert contour_iou > 0.6 and attention_iou < 0.4


def test_an_object_outside_the_attention_is_ignored():
    attended, other = (np.hypot(COLUMNS - x, ROWS - 48) < 16 for x in (30, 98))
    box = SIZE * find_contour_box(add_noise(100 + 40 * attended + 120 * other), draw_attention(30, 48, 5))
    assert np.abs(box - [14, 32, 46, 64]).max() < 3


def test_an_image_without_edges_has_no_contour():
    for pixels in (add_noise(100), np.zeros((3, 96, 128), np.float16)):
        assert find_contour_box(pixels, draw_attention(64, 48, 8)) is None
        assert find_contour_box(pixels, [np.zeros((4, 4))]) is None
