"""The implementations of deformable attention's sampling step."""

import os
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nndet_detr.ops import deformable_attention
from nndet_detr.ops.deformable_attention import (
    compute_check_outputs,
    generate_check_inputs,
    sample_with_gather,
    sample_with_grid_sample,
)
from nndet_detr.ops.value_maps import ValueMaps

CPU = torch.device("cpu")
SHAPES = ((3, 5, 7), (2, 3, 4))


def generate_centres(count):
    return torch.rand(count, 3, generator=torch.Generator().manual_seed(count))


def assert_equal_to_reference(sampler, shapes, inputs):
    actual, expected = (
        compute_check_outputs(implementation, shapes, inputs) for implementation in (sampler, sample_with_grid_sample)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("sampler", [sample_with_grid_sample, sample_with_gather])
def test_sampling_at_a_voxel_centre_returns_that_voxel(sampler):
    value_map = torch.arange(2 * 105 * 6.0).view(2, 105, 6)
    location = (torch.tensor([2, 1, 4]) + 0.5) / torch.tensor(SHAPES[0])
    actual = sampler(ValueMaps([value_map]), SHAPES[:1], location.expand(2, 1, 2, 1, 1, 3), torch.ones(2, 1, 2, 1, 1))
    assert torch.allclose(actual[:, 0], value_map.view(2, 3, 5, 7, 6)[:, 2, 1, 4])


@given(
    st.lists(st.integers(1, 5), min_size=1, max_size=3),
    st.integers(1, 2),
    st.integers(1, 3),
    st.integers(1, 40),
    st.data(),
)
def test_gather_gives_the_values_and_gradients_of_grid_sample(widths, levels_per_map, heads, queries, data):
    shapes = tuple(data.draw(st.tuples(*[st.integers(1, 6)] * 3)) for _ in range(levels_per_map * len(widths)))
    batch, points = (data.draw(st.integers(1, maximum)) for maximum in (3, 4))
    inputs = generate_check_inputs(shapes, widths, batch, heads, generate_centres(queries), points)
    assert_equal_to_reference(sample_with_gather, shapes, inputs)


def assert_gradients_accumulate(sampler):
    def sample_repeatedly(implementation, value_maps, *arguments):
        index = torch.tensor([[[3, 3, 0]] * 2, [[5, 1, 5]] * 2])
        with torch.no_grad():
            implementation(value_maps, *arguments)
        return (
            implementation(value_maps, *arguments) * value_maps.gather_rows(index, index != 1)
            + implementation(value_maps, *arguments).square()
        )

    def sample_with_autograd(value_maps, *arguments):
        fine, coarse = value_maps
        rows = torch.cat([fine[:, [3, 3, 0]], coarse[:, [5, 1, 5]] * torch.tensor([1, 0, 1])[:, None]], -1)
        return (
            sample_with_grid_sample(value_maps, *arguments) * rows
            + sample_with_grid_sample(value_maps, *arguments).square()
        )

    inputs = generate_check_inputs(SHAPES, [2, 4], 2, 2, generate_centres(3), points=1)
    torch.testing.assert_close(
        *(
            compute_check_outputs(implementation, SHAPES, inputs)
            for implementation in (partial(sample_repeatedly, sampler), sample_with_autograd)
        )
    )


def test_consumers_of_value_maps_accumulate_their_gradients():
    assert_gradients_accumulate(sample_with_grid_sample)


@pytest.mark.parametrize("shapes", [SHAPES, ((32, 32, 32),)])
def test_two_threads_are_deterministic(shapes):
    inputs, threads = generate_check_inputs(shapes, [16], 1, 4, generate_centres(1500) / 4), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        first, second = (compute_check_outputs(sample_with_grid_sample, shapes, inputs) for _ in range(2))
    finally:
        torch.set_num_threads(threads)
    assert all(map(torch.equal, first, second))


def sample_with_wrong_location_gradient(value_maps, shapes, locations, weights):
    return sample_with_gather(value_maps, shapes, locations + 0.001 * (locations - locations.detach()), weights)


@pytest.mark.parametrize(
    ("kernel", "notice"), [(sample_with_gather, ""), (sample_with_wrong_location_gradient, "differs"), (None, "failed")]
)
def test_a_kernel_is_used_only_if_it_passes_its_check(monkeypatch, capsys, kernel, notice):
    monkeypatch.setattr(deformable_attention, "_sample_with_triton", kernel)
    with torch.inference_mode():
        chosen = deformable_attention.select_gpu_sampler.__wrapped__(CPU, 2, 2, (4, 8))
    printed = capsys.readouterr().err
    assert chosen is (sample_with_grid_sample if notice else kernel)
    assert notice in printed and bool(printed) == bool(notice)


@pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
def test_the_triton_kernel_in_its_interpreter():
    """In a subprocess, because Triton reads `TRITON_INTERPRET` when it is imported."""
    environment = os.environ | {"TRITON_INTERPRET": "1", "NNATTN_DISABLE": ""}
    subprocess.run([sys.executable, Path(__file__)], env=environment, check=True)


if __name__ == "__main__":
    from nndet_detr.ops.deformable_attention_triton import sample_with_triton

    assert deformable_attention.select_gpu_sampler(CPU, 2, 2, (16,)) is not sample_with_grid_sample
    assert_gradients_accumulate(sample_with_triton)
    # Two value maps of two levels, widths that leave lanes unused, and more queries than one program processes.
    levels = (*SHAPES, (1, 4, 2), (1, 1, 1))
    assert_equal_to_reference(
        sample_with_triton, levels, generate_check_inputs(levels, [3, 24], 2, 3, generate_centres(3), points=2)
    )
