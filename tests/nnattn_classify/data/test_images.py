"""Decoding of 2D images, and preprocessing that preserves the differences between classes."""

from dataclasses import replace
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps, PngImagePlugin

from nnattn import InputError
from nnattn_classify.data.decoding import DecodedImage, decode_image
from nnattn_classify.data.examples import Collection, Example
from nnattn_classify.data.intensity import map_intensity
from nnattn_classify.data.metadata import read_metadata
from nnattn_classify.data.partitioning import CollectionMetadata
from nnattn_classify.data.text import Vocabulary, join_tokens, tokenize_text
from nnattn_classify.pipeline.batches import augment_images, to_image_tensor
from nnattn_classify.pipeline.preprocessing import build_image_cache, crop_map, read_input, resample_image
from nnattn_classify.pipeline.system import System
from nnattn_classify.planning import PAPER, make_plan
from nnattn_core.errors import Problems
from nnattn_core.plans import Budget, Chooser

PIXELS = np.random.default_rng(0).integers(10, 200, (40, 56), np.uint8)
COLOUR = np.dstack([PIXELS, PIXELS[::-1], PIXELS // 2])
DEEP, DEEP_COLOUR = PIXELS.astype(np.uint16) * 16, COLOUR.astype(np.uint16) * 16 + 3


def build_plan(paths, model="sononet", preset=None, **overrides):
    problems = Problems()
    metadata = read_metadata(list(paths), None, problems)
    problems.raise_any()
    collection_metadata = CollectionMetadata(
        Collection(Path(), "table", [Example(path.name, path) for path in paths]), ["a", "b"], metadata
    )
    return make_plan(model, collection_metadata, Budget(False, steps=10), Chooser(preset or {}, overrides))


def read_values(path, plan):
    return to_image_tensor(read_input(path, plan).pixels).numpy()


def write_png(path, pixels):
    path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(pixels)))
    return path


def write_dicom(path, pixels, photometric="MONOCHROME2", bits=12, **tags):
    data = pydicom.Dataset()
    data.SOPClassUID, data.Modality = pydicom.uid.ComputedRadiographyImageStorage, "CR"
    data.set_pixel_data(pixels, photometric, bits)
    data.update(tags)
    data.save_as(path, enforce_file_format=True)
    return path


def write_oriented(path, pixels, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(pixels).save(path, exif=exif)


def write_rle_dicom(path):
    data = pydicom.dcmread(write_dicom(path, DEEP_COLOUR, "RGB", 16))
    data.compress(pydicom.uid.RLELossless, encoding_plugin="pydicom")
    data.save_as(path)


def write_with_thumbnail(path):
    with tifffile.TiffWriter(path) as file:
        file.write(DEEP)
        file.write(COLOUR[::4, ::4])


FORMS = {
    "colour.png": lambda path: Image.fromarray(PIXELS).convert("RGB").save(path),
    "alpha.png": lambda path: Image.fromarray(PIXELS).convert("RGBA").save(path),
    "palette.png": lambda path: Image.fromarray(PIXELS).convert("P").save(path),
    "palette.tif": lambda path: Image.fromarray(PIXELS).convert("P").save(path),
    "cmyk.tif": lambda path: Image.fromarray(PIXELS).convert("CMYK").save(path),
    "lossless.webp": lambda path: Image.fromarray(PIXELS).save(path, lossless=True),
    "plain.gif": lambda path: Image.fromarray(PIXELS).save(path),
    "deep.png": lambda path: Image.fromarray(DEEP).save(path),
    "full_range.png": lambda path: Image.fromarray(PIXELS * np.uint16(257)).save(path),
    "deep.tif": lambda path: tifffile.imwrite(path, DEEP, byteorder=">"),
    "float.tif": lambda path: tifffile.imwrite(path, PIXELS.astype(np.float32) / 255),
    "deep_colour.tif": lambda path: tifffile.imwrite(path, np.dstack([DEEP] * 3)),
    "white_is_zero.tif": lambda path: tifffile.imwrite(path, 65535 - DEEP, photometric="miniswhite"),
    "turned.png": lambda path: write_oriented(path, np.rot90(PIXELS), 6),
    "turned_deep.png": lambda path: write_oriented(path, np.rot90(DEEP).copy(), 6),
    "turned.tif": lambda path: write_oriented(path, np.rot90(DEEP, -1).copy(), 8),
    "plain.dcm": lambda path: write_dicom(path, DEEP),
    "inverted.dcm": lambda path: write_dicom(path, 4095 - DEEP, "MONOCHROME1"),
    "inverted_bytes": lambda path: write_dicom(path, 255 - PIXELS, "MONOCHROME1", 8),
    "inverted_signed.dcm": lambda path: write_dicom(
        path, 2047 - DEEP.astype(np.int16), "MONOCHROME1", 12, WindowCenter=0, WindowWidth=4096
    ),
    "inverted_rescaled.dcm": lambda path: write_dicom(
        path, 4095 - DEEP, "MONOCHROME1", RescaleSlope=0.5, RescaleIntercept=-100, WindowCenter=924, WindowWidth=2048
    ),
    "colour.dcm": lambda path: write_dicom(path, np.dstack([PIXELS] * 3), "RGB", 8),
}


@pytest.mark.parametrize("intensity", ["dataset", "per-image"])
@pytest.mark.parametrize("name", FORMS)
def test_every_encoding_of_an_image_gives_the_same_input_and_fingerprint(tmp_path, name, intensity):
    clean, other = write_png(tmp_path / "clean.png", PIXELS), tmp_path / name
    FORMS[name](other)
    for training_paths in ([clean], [other], [clean, other]):
        plan = build_plan(training_paths, intensity=intensity, size=[40, 56])
        assert read_input(other, plan).size == (56, 40)
        assert np.abs(read_values(other, plan) - read_values(clean, plan)).max() < 0.015
    assert len({item.fingerprint for item in read_metadata([clean, other], None, Problems())}) == 1


SIGNED_BYTES = (PIXELS.astype(int) - 128).astype(np.int8)
EXACT_FORMS = {
    "colour.png": (lambda path: write_png(path, DEEP_COLOUR), DEEP_COLOUR),
    "grey_alpha.png": (lambda path: write_png(path, np.dstack([DEEP + 1, DEEP * 0])), DEEP + 1),
    "transparent.png": (lambda path: write_png(path, np.dstack([COLOUR, PIXELS * 0])), COLOUR),
    "drawn_in_alpha.png": (lambda path: write_png(path, np.dstack([COLOUR * 0, PIXELS])), PIXELS),
    "alpha.tif": (lambda path: tifffile.imwrite(path, np.dstack([COLOUR, PIXELS])), COLOUR),
    "planar.tif": (
        lambda path: tifffile.imwrite(path, np.moveaxis(DEEP_COLOUR, -1, 0), photometric="rgb"),
        DEEP_COLOUR,
    ),
    "int8.tif": (lambda path: tifffile.imwrite(path, SIGNED_BYTES), SIGNED_BYTES),
    "float64.tif": (lambda path: tifffile.imwrite(path, PIXELS / 4), PIXELS / 4),
    "bits.tif": (lambda path: tifffile.imwrite(path, PIXELS > 99, photometric="minisblack"), 255 * (PIXELS > 99)),
    "thumbnail.tif": (write_with_thumbnail, DEEP),
    "deep.jp2": (lambda path: path.write_bytes(imagecodecs.jpeg2k_encode(DEEP_COLOUR, level=0)), DEEP_COLOUR),
    "rle.dcm": (write_rle_dicom, DEEP_COLOUR),
}


@pytest.mark.parametrize("name", EXACT_FORMS)
def test_decoded_values_equal_the_written_ones(tmp_path, name):
    write_file, expected = EXACT_FORMS[name]
    write_file(tmp_path / name)
    assert np.array_equal(decode_image(tmp_path / name).pixels, expected)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientations_equal_pillows(tmp_path, orientation):
    write_oriented(tmp_path / "a.png", COLOUR, orientation)
    with Image.open(tmp_path / "a.png") as file:
        assert np.array_equal(decode_image(tmp_path / "a.png").pixels, ImageOps.exif_transpose(file))


@pytest.mark.parametrize(("keyword", "is_rotated"), [("XML:com.adobe.xmp", True), ("Software", False)])
def test_a_16_bit_png_is_oriented_by_its_xmp_chunk(tmp_path, keyword, is_rotated):
    (chunks := PngImagePlugin.PngInfo()).add_itxt(keyword, 'tiff:Orientation="6"')
    Image.fromarray(DEEP).save(tmp_path / "a.png", pnginfo=chunks)
    assert np.array_equal(decode_image(tmp_path / "a.png").pixels, np.rot90(DEEP, -is_rotated))


def write_corrupt_png(path):
    content = bytearray(imagecodecs.png_encode(PIXELS))
    content[-14] ^= 1  # in the checksum of the pixel data
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("write_file", "cause"),
    [
        (lambda path: tifffile.imwrite(path, np.stack([DEEP] * 5), imagej=True, truncate=True), "5 frames"),
        (lambda path: Image.fromarray(PIXELS).save(path, "PNG", append_images=[Image.fromarray(~PIXELS)]), "2 frames"),
        (lambda path: tifffile.imwrite(path, np.dstack([COLOUR, PIXELS]), extrasamples=[0]), "not marked as alpha"),
        (lambda path: path.write_bytes(b"II*\0\xff\xff\xff\x7f"), "cannot be read"),
        (lambda path: path.write_bytes(b"II*\0\x08"), "cannot be read"),
        (write_corrupt_png, "cannot be read"),
    ],
)
def test_a_file_that_would_lose_data_is_refused(tmp_path, write_file, cause):
    write_file(tmp_path / "image")
    with pytest.raises(InputError, match=cause):
        decode_image(tmp_path / "image")


def test_a_large_rotated_jpeg_keeps_its_full_upright_size(tmp_path):
    upright = np.kron(COLOUR, np.ones((16, 16, 1), np.uint8))
    write_oriented(tmp_path / "a.jpg", np.rot90(upright), 6)
    plan = build_plan([clean := write_png(tmp_path / "a.png", upright)], size=[40, 56])
    assert read_input(tmp_path / "a.jpg", plan).size == (896, 640)
    assert np.abs(read_values(tmp_path / "a.jpg", plan) - read_values(clean, plan)).mean() < 4 / 255


def test_only_the_papers_preset_crops_mirrors_and_normalises_each_image(tmp_path):
    marked = PIXELS.copy()
    marked[:4], marked[:, -5:] = 255, 0
    paths = [write_png(tmp_path / f"{index}.png", item) for index, item in enumerate((PIXELS, marked, PIXELS + 40))]
    paper, default = build_plan(paths, preset=PAPER["sononet"]), build_plan(paths)
    assert paper.mirror and not any(build_plan(paths, model).mirror for model in PAPER)
    for other in paths[1:]:
        assert np.abs(read_values(paths[0], paper) - read_values(other, paper)).max() < 0.01
        assert np.abs(read_values(paths[0], default) - read_values(other, default)).max() > 0.1
    network = System(default, ["a", "b"], False).build_network(Vocabulary())
    features = network.stages(torch.stack([to_image_tensor(read_input(path, default).pixels) for path in paths[::2]]))[
        0
    ]
    assert (features[0] - features[1]).abs().max() > 0.1


def test_default_augmentation_leaves_some_samples_exact(tmp_path):
    torch.manual_seed(0)
    images = torch.from_numpy(PIXELS / np.float32(255)).expand(200, 1, -1, -1)
    augmented = augment_images(images, build_plan([write_png(tmp_path / "a.png", PIXELS)]))
    assert 30 < ((augmented - images).abs().amax((1, 2, 3)) < 1e-4).sum() < 70


@pytest.mark.parametrize(("shape", "spacing"), [((48, 96), [1, 1]), ((96, 48), [1, 1]), ((96, 48), [1, 2])])
def test_a_disc_stays_round_and_its_map_returns_to_the_image(tmp_path, shape, spacing):
    y, x = (np.indices(shape) - np.reshape(shape, (2, 1, 1)) / 2 + 0.5) * np.reshape(spacing, (2, 1, 1))
    disc = (np.hypot(y, x) < 20).astype(np.uint8) * 255
    path = write_dicom(tmp_path / "a.dcm", disc, bits=8, PixelSpacing=spacing)
    image = read_input(path, plan := build_plan([path], size=[64, 64]))
    mask = image.pixels[0] > 127
    assert abs(mask.any(0).sum() - mask.any(1).sum()) <= 1
    assert crop_map(mask.astype(float), image.content_box, plan).mean() == pytest.approx((disc > 0).mean(), abs=0.02)


def test_corrupt_cache_entries_are_computed_again(tmp_path):
    paths, cache = [write_png(tmp_path / f"{index}.png", PIXELS + index) for index in range(2)], tmp_path / "cache"
    collection = Collection(tmp_path, "table", [Example(path.name, path) for path in paths])

    def read_cached_inputs():
        metadata = CollectionMetadata(collection, ["a", "b"], read_metadata(paths, cache, Problems()))
        return build_image_cache(metadata, build_plan(paths), cache)[np.arange(2)]

    expected, entries = read_cached_inputs(), list(cache.glob("*/*"))
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:-10])
    assert len(entries) == 2 and np.array_equal(read_cached_inputs(), expected)


def test_one_colour_image_among_many_keeps_colour(tmp_path):
    spotted = np.dstack([np.tile(PIXELS, (4, 4))] * 3)
    spotted[1, 1, 0] = 255
    paths = [write_png(tmp_path / "grey.png", PIXELS)] * 30
    assert [build_plan(item).channels for item in (paths, [*paths, write_png(tmp_path / "a.png", spotted)])] == [1, 3]


@pytest.mark.parametrize("window", [{"WindowCenter": [40, 600], "WindowWidth": [80, 2800]}, {}])
def test_a_bleed_keeps_its_contrast_between_padding_and_bone(tmp_path, window):
    distance = np.hypot(*(np.indices((64, 64)) - 31.5))
    healthy = np.select([distance < 22, distance < 26, distance < 32], [30, 1500, -1000], -3024).astype(np.int16)
    healthy += np.random.default_rng(0).integers(-5, 6, healthy.shape, np.int16) * (distance < 32)
    bleeding, tags = healthy + np.int16(35) * (distance < 5), {"Modality": "CT", **window}
    paths = [write_dicom(tmp_path / f"{n}.dcm", item, bits=16, **tags) for n, item in enumerate((healthy, bleeding))]
    plan = build_plan(paths)
    assert (read_values(paths[1], plan) - read_values(paths[0], plan))[0, distance < 4].mean() > 0.08


def test_declared_padding_does_not_count(tmp_path):
    padded, unpadded = DEEP.copy(), DEEP.copy()
    padded[:5], unpadded[:5] = 4095, DEEP[5:].min()
    paths = [write_dicom(tmp_path / "a.dcm", unpadded), write_dicom(tmp_path / "b.dcm", padded)]
    data = pydicom.dcmread(paths[1])
    data.add_new("PixelPaddingValue", "US", 4095)
    data.save_as(paths[1])
    assert np.array_equal(*(read_values(path, build_plan(paths)) for path in paths))


@given(st.integers(1, 150), st.integers(1, 80), st.sampled_from([np.uint16, np.int16]), st.sampled_from([0.6, 1]))
def test_16_bit_pixels_are_resampled_like_their_float_values(height, resized_height, dtype, crop):
    limits = np.iinfo(dtype)
    pixels = np.random.default_rng(0).integers(limits.min, limits.max, (height, 21), dtype, endpoint=True)
    plan = replace(build_plan([]), value_ranges={"integer": [-500, 30000]}, intensity_levels=[0, 0.2, 1])
    actual, expected = (
        resample_image(DecodedImage(values, (21, height), "integer"), plan, (8, resized_height), crop, 1)
        for values in (pixels, pixels.astype(np.float32))
    )
    assert actual == pytest.approx(expected, abs=1e-5)


def test_a_hot_pixel_changes_only_itself(tmp_path):
    hot = PIXELS.astype(np.uint16)
    hot[3, 3] = 65535
    clean, noisy = write_png(tmp_path / "a.png", PIXELS.astype(np.uint16)), write_png(tmp_path / "b.png", hot)
    expected, actual = (read_values(path, build_plan([path], size=[40, 56])) for path in (clean, noisy))
    assert (np.abs(actual - expected) > 0.02).sum() == 1 and actual.max() <= 2 and len(np.unique(actual)) > 150


@given(st.lists(st.integers(-30000, 30000), min_size=2, unique=True))
def test_the_intensity_mapping_keeps_the_order_of_values(values):
    mapped = map_intensity(np.sort(values), (0, 80), [-12, 0, 0.5, 1, 20])
    assert (np.diff(mapped) > 0).all() and mapped[0] > -1 and mapped[-1] < 2


def test_symbols_are_tokens_and_a_vocabulary_extends_without_renumbering():
    reports = ["ER+ size < 5.5 mm", "ER- size < 5.5 mm", "ER+ size > 5.5 mm", "未见结节", "可见结节"]
    old = Vocabulary.from_reports(reports * 2, "words")
    new = Vocabulary.from_reports(reports * 2, initial_words=old.words)
    assert (
        len({tuple(new.encode_report(report)) for report in reports}) == 5 and new.words[: len(old.words)] == old.words
    )
    assert old.encode_report(reports[0]) == old.encode_report(reports[1])
    assert join_tokens(tokenize_text("ER+ (90%), HER2-.")) == "er+ (90%), her2-."
