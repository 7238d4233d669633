import json

import numpy as np
import pytest
from PIL import Image

from nnattn_classify.data.decoding import decode_image
from nnattn_classify.data.metadata import read_metadata
from nnattn_classify.data.ranges import ImageRanges, read_image_ranges
from nnattn_core.errors import InputError, Problems
from nnattn_core.runs import Run
from tests.helpers import write_json


def write_png(path, pixels):
    Image.fromarray(pixels).save(path)
    return path


def draw_noise(seed, shape=(40, 60)):
    return np.random.default_rng(seed).integers(40, 140, shape).astype(np.uint8)


@pytest.mark.parametrize(
    ("pixels", "expected"),
    [
        (draw_noise(9), []),
        (draw_noise(9).T, []),
        (draw_noise(9, (40, 100)), ["size"]),
        (draw_noise(9) + 60, ["brightness"]),
        (draw_noise(9)[..., None] + np.uint8([40, 20, 0]) - 20, ["chroma"]),
        (np.full((40, 60), 90, np.uint8), ["contrast"]),
        (draw_noise(9).astype(np.uint16) * 200, ["encoding"]),
    ],
)
def test_each_kind_of_deviation_is_named(tmp_path, pixels, expected):
    images = read_metadata([write_png(tmp_path / f"{n}.png", draw_noise(n)) for n in range(5)], None, Problems())
    stored = json.loads(ImageRanges.from_images(images).model_dump_json())
    write_json(tmp_path / "run.json", {"format_version": 1, "image_ranges": stored})
    image = decode_image(write_png(tmp_path / "new.png", pixels))
    descriptions = read_image_ranges(Run(tmp_path)).describe_deviations(image)
    assert [text.split()[1].rstrip(",") for text in descriptions] == expected


def test_missing_ranges_are_accepted_and_damaged_ones_are_named(tmp_path):
    write_json(tmp_path / "run.json", {"format_version": 1})
    assert read_image_ranges(Run(tmp_path)) is None
    write_json(tmp_path / "run.json", {"format_version": 1, "image_ranges": {"sizes": []}})
    with pytest.raises(InputError, match="damaged 'image_ranges'"):
        read_image_ranges(Run(tmp_path))
