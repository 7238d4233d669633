"""The fast layers equal torch's own layers in float64."""

import copy
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from nnattn_core import process_state
from nnattn_core.ops import layers
from nnattn_core.ops.cpu import winograd
from nnattn_core.progress import map_in_threads

LAYERS = {2: (nn.Conv2d, nn.InstanceNorm2d), 3: (nn.Conv3d, nn.InstanceNorm3d)}
axes = st.lists(st.tuples(st.integers(2, 13), st.integers(1, 4)), min_size=2, max_size=3)


def assert_equal_to_torch(layer, image, tolerance=2e-5):
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    exact, fast = copy.deepcopy(layer).double(), layers.replace_with_fast_layers(layer)
    assert type(fast) is not type(exact)
    results = []
    for module, input_image in ((fast, image.requires_grad_()), (exact, image.double())):
        output = module(input_image).mul_(2)  # as an activation in place would
        output_gradient = torch.arange(output.numel()).sin().view(output.shape)
        results.append(
            [output, *torch.autograd.grad((output * output_gradient).sum(), [input_image, *module.parameters()])]
        )
    for actual, expected in zip(*results):
        assert (actual - expected).abs().max() <= tolerance * expected.abs().max().clamp(min=1)


@given(axes, st.integers(1, 3), st.booleans(), st.booleans(), st.sampled_from([1, 10**4, 10**7]))
def test_convolutions_in_any_tiles_and_blocks(axes, batch, bias, is_channels_last, block):
    torch.manual_seed(0)
    shape, tile = zip(*axes)
    kernel = [1 if size == 1 else 3 for size in tile]
    layer = LAYERS[len(shape)][0](3, 5, kernel, padding=[size // 2 for size in kernel], bias=bias)
    with mock.patch.multiple(winograd, BLOCK_VALUES=block, choose_tile=lambda *_: (1, *tile)[-3:]):
        assert_equal_to_torch(
            layers.to_channels_last(layer) if is_channels_last else layer, torch.randn(batch, 3, *shape)
        )


@given(axes, st.sampled_from([None, 1, 2, 6]))
def test_norms(axes, groups):
    torch.manual_seed(0)
    layer = nn.GroupNorm(groups, 6) if groups else LAYERS[len(axes)][1](6, affine=True)
    assert_equal_to_torch(layer, 3 + torch.randn(2, 6, *(length for length, _ in axes)), 1e-4)


def test_a_large_patch_of_mostly_background_keeps_its_variance():
    torch.manual_seed(0)
    image = torch.full((1, 4, 96, 96, 96), 3.3)
    image[..., :4] += torch.randn(1, 4, 96, 96, 4)
    result = layers.replace_with_fast_layers(nn.GroupNorm(4, 4))(image.contiguous(memory_format=torch.channels_last_3d))
    assert result.detach().double().std() == pytest.approx(1, abs=1e-3)


def test_replacing_layers_does_not_load_the_c_library_to_call_mallopt():
    with mock.patch("ctypes.CDLL") as load_library, mock.patch.object(process_state, "_is_allocator_configured", True):
        layers.replace_with_fast_layers(nn.Conv3d(4, 4, 3, padding=1))
    load_library.assert_not_called()


def test_tiles_are_chosen_only_where_they_are_cheaper():
    assert winograd.choose_tile(2, (64, 64, 64), (3, 3, 3), 32, 32) == (4, 4, 4)
    assert winograd.choose_tile(2, (64, 64, 64), (3, 3, 3), 1, 32) is None
    assert winograd.choose_tile(2, (4, 4, 4), (3, 3, 3), 320, 320) is None


@pytest.mark.parametrize("options", [{"dilation": 2}, {"groups": 2}, {"padding": 0}, {"padding_mode": "reflect"}])
def test_other_convolutions_stay_as_they_are(options):
    assert type(layers.replace_with_fast_layers(nn.Conv3d(4, 4, 3, **{"padding": 1} | options))) is nn.Conv3d


@pytest.mark.parametrize(("axes", "kernel", "stride"), [(3, 3, 1), (3, 3, (1, 2, 2)), (3, 1, 2), (2, 3, 2)])
def test_a_single_patch_is_convolved_as_by_torch(axes, kernel, stride):
    layer, image = LAYERS[axes][0](3, 4, kernel, stride, kernel // 2), torch.randn(1, 3, *(7, 8, 9)[-axes:])
    with torch.no_grad():
        expected = layer(image)
        torch.testing.assert_close(layers.to_channels_last(layers.replace_with_fast_layers(layer))(image), expected)


def test_autocast_keeps_bfloat16_outputs():
    network = layers.replace_with_fast_layers(
        nn.Sequential(nn.Conv3d(32, 32, 3, padding=1), nn.InstanceNorm3d(32, affine=True))
    )
    image = torch.randn(1, 32, 16, 16, 16, generator=torch.Generator().manual_seed(0))
    with torch.autocast("cpu"):
        reduced = network(image)
    reduced.float().square().sum().backward()
    assert reduced.dtype == torch.bfloat16
    assert (reduced - network(image)).abs().max() < 0.1
    assert network[1].weight.grad.tolist() == pytest.approx([2 * 16**3] * 32, rel=0.02)


def test_map_in_threads_preserves_order_and_restores_the_thread_count():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        results = list(map_in_threads(lambda item: (item, torch.get_num_threads()), range(9), worker_count=2))
        assert (results, torch.get_num_threads()) == ([(item, 2) for item in range(9)], 4)
    finally:
        torch.set_num_threads(before)
