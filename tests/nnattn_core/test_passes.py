import threading
from concurrent.futures import CancelledError
from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nnattn_core.data.mirroring import list_flip_combinations
from nnattn_core.passes import CHECKPOINTS, PassScheduler, list_passes
from nnattn_core.screening import AirFilter

CPU, AXES, SIZE = torch.device("cpu"), (-3, -2, -1), (2, 3, 4)
LUNG = {"percentile_00_5": -1020.0, "percentile_99_5": 300.0, "mean": -200.0, "std": 300.0}


class CountingTile:
    def __init__(self, patch, settles_after=None):
        self.patch, self.settles_after, self.outputs = patch, settles_after, {}

    def add_output(self, output, ensemble_pass):
        assert ensemble_pass not in self.outputs
        self.outputs[ensemble_pass] = output.flip(ensemble_pass.flip)

    def is_settled(self):
        return len(self.outputs) == self.settles_after


def run_tiles(tiles, exhaustive=False, network_count=5):
    """Each network adds its index. Return the number of patches that were computed."""
    batch_sizes = []

    def add_network_index(network_index, patches):
        batch_sizes.append(len(patches))
        return patches + network_index

    scheduler = PassScheduler(network_count, AXES, SIZE, 2, CPU)
    assert list(scheduler.run_passes(tiles, add_network_index, 1, AirFilter([]), exhaustive=exhaustive)) == tiles
    return sum(batch_sizes)


@given(st.integers(1, 10), st.integers(0, 3))
def test_every_pass_is_listed_once(network_count, axis_count):
    passes = list_passes(network_count, AXES[:axis_count])
    assert sorted(passes) == sorted(product(range(network_count), list_flip_combinations(AXES[:axis_count])))
    assert passes[0] == (0, ())


def test_the_first_passes_cover_the_folds_and_balance_the_flips():
    passes = list_passes(5, AXES)
    assert {item.network_index for item in passes[:5]} == set(range(5))
    assert all(sum(axis in item.flip for item in passes[:count]) == count / 2 for axis in AXES for count in (2, 4, 8))


@given(st.lists(st.sampled_from([*CHECKPOINTS, None]), max_size=4), st.booleans())
def test_a_tile_gets_its_own_outputs_until_it_is_settled(counts, is_screened):
    generator = torch.Generator().manual_seed(0)
    tiles = [CountingTile(torch.randn(1, *SIZE, generator=generator), count) for count in counts]
    expected = [count if count and is_screened else 40 for count in counts]
    assert run_tiles(tiles, exhaustive=not is_screened) == sum(expected)
    assert [len(tile.outputs) for tile in tiles] == expected
    for tile in tiles:
        assert all(torch.equal(output, tile.patch + item.network_index) for item, output in tile.outputs.items())


def test_uniform_tiles_share_their_first_pass_across_chunks():
    tiles = [CountingTile(torch.full((1, *SIZE), index % 2 - 2.0), 1) for index in range(150)]
    tiles.append(CountingTile(torch.full((1, *SIZE), -2.0)))  # such as the inside of a large object
    assert run_tiles(tiles, network_count=1) == 2 + 7
    assert all(torch.allclose(output, tile.patch) for tile in tiles for output in tile.outputs.values())


@pytest.mark.parametrize(
    ("brightest_hu", "foreground", "is_air"),
    [(-940, LUNG, True), (-850, LUNG, False), (-940, None, False), (-940, LUNG | {"mean": -900.0}, False)],
    ids=["noisy air", "a faint nodule", "not CT", "objects of air"],
)
def test_noise_counts_as_air_only_in_ct(brightest_hu, foreground, is_air):
    statistics, patch = foreground or LUNG, torch.full((1, *SIZE), -1010.0)
    patch[0, 1, 1, 1] = brightest_hu
    values = AirFilter([foreground]).find_uniform_values((patch - statistics["mean"]) / statistics["std"])
    assert values == ((round(-800 / 300 * 1000),) if is_air else None)


def test_contrast_in_any_channel_counts():
    patch = torch.zeros(2, *SIZE)
    patch[1, 0, 0, 0] = 0.01
    assert AirFilter([None]).find_uniform_values(patch) is None


def test_cancelling_ends_a_scan_within_a_batch():
    scheduler, calls = PassScheduler(5, AXES, SIZE, 2, CPU), []

    def cancel_at_once(network_index, patches):
        calls.append(threading.get_ident())
        scheduler.cancel_passes()
        return patches

    tiles = [CountingTile(torch.zeros(1, *SIZE)) for _ in range(9)]
    with pytest.raises((CancelledError, RuntimeError)):
        list(scheduler.run_passes(tiles, cancel_at_once, 1, AirFilter([]), exhaustive=True))
    assert len(calls) <= scheduler.worker_count and threading.get_ident() not in calls
