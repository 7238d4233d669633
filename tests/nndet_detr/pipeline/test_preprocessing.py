from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nnattn_core.data import device_preprocessing
from nnattn_core.data.preprocessing import compute_resampled_shape, resample_image
from nnattn_core.geometry import Grid
from nndet_detr.pipeline.preprocessing import Channel, preprocess_scan
from tests.helpers import generate_grids

CT = Channel("CT", False, {"percentile_00_5": -100, "percentile_99_5": 300, "mean": 50, "std": 80})


@pytest.mark.parametrize("spacing", [(3, 1.7, 1.3), (0.9, 0.6, 2), (2, 1, 1)])
def test_ct_in_slabs_equals_ct_at_once(spacing):
    scan = np.random.default_rng(0).integers(-500, 500, (2, 21, 30, 19), np.int16)
    grid = Grid(scan.shape[1:], np.diag([-1.0, 1, -2, 1]))
    normalised = (grid.to_standard_array(scan).clip(-100, 300).astype(np.float32) - 50) / 80
    expected = resample_image(
        normalised, compute_resampled_shape(grid.standard_shape, grid.standard_spacing, spacing).tolist()
    )
    assert preprocess_scan(scan, grid, [CT, CT], spacing) == pytest.approx(expected, abs=1e-5)


def preprocess_as_on_a_gpu(function, *arguments, free_bytes=2**30):
    """Return the result, and whether the tensor code computed it."""
    with (
        mock.patch.object(device_preprocessing, "get_free_bytes", lambda device: free_bytes),
        mock.patch.object(device_preprocessing, "_send_array", wraps=device_preprocessing._send_array) as send_array,
    ):
        device_preprocessing.verify_device_preprocessing(torch.device("cpu"))
        send_array.reset_mock()
        return function(*arguments), send_array.called


@given(generate_grids(), st.sampled_from(["<i2", ">i2", "<u2", "<f8"]), st.sampled_from([CT, Channel("T1", True, {})]))
def test_preprocessing_on_a_device_equals_the_cpus(grid, dtype, other_channel):
    scan = np.random.default_rng(0).integers(1, 500, (2, *grid.shape)).astype(dtype)
    scan[:, : grid.shape[0] // 3] = 0
    scan.flags.writeable = False
    arguments = scan, grid, [CT, other_channel], (2, 1, 3)
    actual, is_on_device = preprocess_as_on_a_gpu(preprocess_scan, *arguments)
    assert is_on_device and actual.flags.c_contiguous
    np.testing.assert_allclose(actual, preprocess_scan(*arguments), atol=1e-5)


@pytest.mark.parametrize("cause", ["memory", "mismatch"])
def test_preprocessing_falls_back_to_the_cpu(cause, monkeypatch, capsys, request):
    device_preprocessing.verify_device_preprocessing.cache_clear()
    request.addfinalizer(device_preprocessing.verify_device_preprocessing.cache_clear)
    if cause == "mismatch":
        monkeypatch.setattr(device_preprocessing, "_send_array", lambda array, device: torch.zeros(array.shape))
    arguments = np.full((1, 8, 8, 8), 130), Grid((8, 8, 8), np.eye(4)), [CT], (2, 2, 2)
    image, is_on_device = preprocess_as_on_a_gpu(
        preprocess_scan, *arguments, free_bytes=10**4 if cause == "memory" else 10**9
    )
    assert not is_on_device and image == pytest.approx(1)
    assert ("NNATTN_DISABLE=preprocessing" in capsys.readouterr().err) == (cause == "mismatch")
