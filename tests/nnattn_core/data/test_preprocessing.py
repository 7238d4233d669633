"""The fast cropping, resampling and blending for U-Nets equal nnU-Net's implementations."""

import itertools
from unittest import mock

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.inference.sliding_window_prediction import compute_gaussian, compute_steps_for_sliding_window
from nnunetv2.preprocessing.cropping.cropping import crop_to_nonzero
from nnunetv2.preprocessing.resampling.default_resampling import resample_data_or_seg_to_shape as resample_with_nnunet
from scipy import ndimage

from nnattn_core.data.preprocessing import compute_nonzero_bounds, compute_outside_mask
from nnunet_ag.pipeline import blending, resampling
from tests.helpers import generate_triples

shapes = generate_triples(st.sampled_from([1, 5, 8, 13, 16, 23]))
spacings = st.sampled_from([(1, 1, 1), (5, 1, 1), (1, 1, 4), (4, 4, 1)])
DEFAULT_OPTIONS = {"order_z": 0, "force_separate_z": None}


def generate_noise(shape, channels=2):
    return np.random.default_rng(0).normal(size=(channels, *shape)).astype(np.float32)


@given(shapes, shapes, spacings, spacings, st.sampled_from([1, 3]))
def test_images(old, new, before, after, order):
    actual, expected = (
        f(generate_noise(old), new, before, after, order=order, **DEFAULT_OPTIONS)
        for f in (resampling.resample_image, resample_with_nnunet)
    )
    assert np.abs(actual - expected).max() < 1e-4


@given(shapes, shapes, spacings, spacings)
def test_labels(old, new, before, after):
    mask = np.array([-1, 0, 0, 1, 7], np.int16)[
        ndimage.gaussian_filter(generate_noise(old, 5), (0, 2, 2, 2)).argmax(0)
    ][None]
    actual, expected = (
        f(mask, new, before, after, is_seg=True, order=1, **DEFAULT_OPTIONS)
        for f in (resampling.resample_labels, resample_with_nnunet)
    )
    assert np.mean(actual == expected) > 0.995  # they round ties differently


@given(shapes, shapes, spacings, spacings)
def test_logits_slice_by_slice(old, new, before, after):
    slices = torch.from_numpy(generate_noise(old)).movedim(0, -1)
    actual = torch.stack(list(resampling.resample_slices(slices, old, new, before, after, order=1, **DEFAULT_OPTIONS)))
    assert (
        np.abs(
            actual.movedim(-1, 0).numpy()
            - resample_with_nnunet(generate_noise(old), new, before, after, order=1, **DEFAULT_OPTIONS)
        ).max()
        < 1e-4
    )


@given(shapes, st.floats(-0.3, 0.3))
def test_the_nonzero_region(shape, level):
    image = np.pad(
        ndimage.gaussian_filter(generate_noise(shape), (0, 1, 1, 1)) > level, [(0, 0), (1, 0), (0, 2), (0, 0)]
    )
    _, mask, bounds = crop_to_nonzero(image)
    assert compute_nonzero_bounds(image) == bounds
    assert np.array_equal(compute_outside_mask(image[(slice(None), *(slice(*bound) for bound in bounds))]), mask[0] < 0)


@given(shapes, generate_triples(st.sampled_from([4, 6, 8])), st.booleans())
def test_tiles_blend_as_in_nnunet_in_memory_and_on_disk(shape, patch, on_disk):
    shape = np.maximum(shape, patch).tolist()
    tiling, gaussian = blending.Tiling(shape, patch), compute_gaussian(tuple(patch), dtype=torch.float32, device="cpu")
    assert tiling.starts == list(itertools.product(*compute_steps_for_sliding_window(shape, patch, 0.5)))
    outputs = torch.from_numpy(generate_noise((*patch, 3), len(tiling.starts)))
    total, weights = torch.zeros(*shape, 3), torch.zeros(*shape, 1)
    for start, output in zip(tiling.starts, outputs):
        region = tuple(map(slice, start, np.add(start, patch)))
        total[region] += output * gaussian[..., None]
        weights[region] += gaussian[..., None]
    with mock.patch.object(blending, "IN_MEMORY_BYTES", 0 if on_disk else 2**30):
        assert (torch.stack(list(tiling.blend_tiles(outputs))) - total / weights).abs().max() < 1e-4
