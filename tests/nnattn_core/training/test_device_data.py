"""Keeping a data set on the device, with the CPU as that device."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nnattn_core.data.regions import crop_array
from nnattn_core.device import CPU
from nnattn_core.training import device_data
from nndet_detr.pipeline.sampling import BatchDataset
from tests.helpers import build_tiny_plan, draw_boxes, generate_triples
from tests.nndet_detr.pipeline.test_sampling import prepare_mask_case
from tests.nnunet_ag.pipeline.test_fast_paths import build_batches

STEPS = range(5, 8 + device_data.WARM_UP_STEPS)  # a resumed run


@given(generate_triples(st.integers(-8, 8)), generate_triples(st.integers(1, 8)))
def test_a_crop_is_a_slice_of_the_padded_array(start, size):
    array = np.arange(2 * 3 * 4 * 5, dtype=np.int8).reshape(2, 3, 4, 5)
    expected = np.pad(array, [(0, 0), *[(16, 16)] * 3], constant_values=-1)[
        :, *map(slice, start + 16, start + size + 16)
    ]
    for source in (array, torch.from_numpy(array)):
        torch.testing.assert_close(crop_array(source, start, size, -1), torch.from_numpy(expected))


@pytest.fixture(scope="module", params=["detector", "unet"])
def deferred(request, tmp_path_factory):
    if request.param == "unet":
        return build_batches("by slice", "regions").defer_augmentation(CPU)
    case = prepare_mask_case(tmp_path_factory.mktemp("case"), draw_boxes((40, 30, 20), [[5, 6, 9, 15, 12, 14]], [1]))
    batches = BatchDataset([case], build_tiny_plan(mask_channels=2), [0])
    batches.fits_in_memory = False
    return batches.defer_augmentation(CPU)


@pytest.mark.parametrize("outcome", ["fits", "fits with workers", "too large", "disabled", "copy fails"])
def test_batches_are_the_same_wherever_the_arrays_are(deferred, outcome, monkeypatch, capsys):
    dataset_bytes = sum(deferred.open_array(key).nbytes for key in deferred.array_keys)
    expected = [deferred.augment_batch(deferred[step]) for step in STEPS]
    monkeypatch.setattr(device_data, "_get_unreserved_bytes", lambda _: 2 * dataset_bytes - (outcome == "too large"))
    monkeypatch.setenv("NNATTN_DISABLE", "dataset" * (outcome == "disabled"))
    monkeypatch.setenv("NNATTN_LOADERS", str(int(outcome == "fits with workers")))
    read_regions, device_reads = device_data.read_regions, []

    def record_read(batch, open_array):
        if open_array != deferred.open_array:
            if outcome == "copy fails":
                raise torch.OutOfMemoryError
            device_reads.append(open_array.__self__)
        return read_regions(batch, open_array)

    monkeypatch.setattr(device_data, "read_regions", record_read)
    with device_data.load_deferred_batches(deferred, STEPS, CPU) as batches:
        actual = list(map(deferred.augment_batch, batches))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    # The verification and three steps read from the device, whose arrays are freed on exit.
    assert device_reads == [{}] * 4 * outcome.startswith("fits")
    assert ("NNATTN_DISABLE=dataset" in capsys.readouterr().err) == (outcome == "copy fails")
