from functools import partial

import numpy as np
import pytest
import torch
from nnunetv2.utilities.label_handling.label_handling import LabelManager

from nnunet_ag.pipeline.resampling import is_background_slice, resample_slices

LABELS = LabelManager({"background": 0, "a": 1, "b": 2}, None)
REGIONS = LabelManager({"background": 0, "outer": (1, 2), "inner": 2}, (1, 2))


@pytest.mark.parametrize("label_manager", [LABELS, REGIONS])
def test_skipping_background_slices_keeps_the_labels(label_manager):
    old, new, head_count = (12, 7, 8), (20, 15, 11), label_manager.num_segmentation_heads
    logits = torch.randn(*old, head_count, generator=torch.Generator().manual_seed(0))
    logits[..., -2:] -= 8
    logits[3, 2, 5, -1] = logits[9, 6, 0, -2] = 20

    def decode_slices(is_uniform):
        planes = resample_slices(logits, old, new, np.ones(3), np.ones(3), order=1, is_uniform=is_uniform)
        return [label_manager.convert_logits_to_segmentation(plane.movedim(-1, 0)) for plane in planes]

    actual, expected = decode_slices(partial(is_background_slice, label_manager)), torch.stack(decode_slices(None))
    assert expected.unique().tolist() == [0, 1, 2]
    assert sum(plane.numel() == 1 for plane in actual) == int((expected.amax((1, 2)) == 0).sum()) > 10
    assert torch.equal(torch.stack([plane.expand(new[1:]) for plane in actual]), expected)


def test_a_slice_with_attention_maps_is_never_skipped():
    logits = torch.tensor([[[5.0, 0, 0, 0.5]]])
    assert is_background_slice(LABELS, logits[..., :3])
    assert not is_background_slice(LABELS, logits)
