import numpy as np
import pytest
from hypothesis import given

from nnattn_core.data.ranges import Ranges, build_training_ranges, find_outliers
from nnattn_core.geometry import Grid
from nnattn_core.runs import Run
from nnunet_ag.pipeline.model_directory import ModelDirectory
from tests.helpers import TESTS_DIRECTORY, generate_grids

SPANS = [[0, 100]]


def list_deviating_kinds(ranges, grid):
    return [kind for kind, texts in ranges.describe_by_kind(grid, SPANS).items() if texts]


@pytest.mark.parametrize(("length", "expected"), [(39, True), (41, False), (149, False), (151, True)])
def test_a_field_of_view_is_flagged_beyond_its_factor(length, expected):
    ranges = Ranges.from_scans([Grid((10, 20, n), np.eye(4)) for n in (60, 100)], [SPANS] * 2)
    grid = Grid((10, 20, length), np.eye(4))
    assert list_deviating_kinds(ranges, grid) == ["field of view"] * expected
    assert not list_deviating_kinds(ranges.model_copy(update={"extents": None}), grid)


@given(generate_grids())
def test_a_training_scan_is_not_flagged_in_another_orientation(grid):
    reoriented = Grid(tuple(grid.standard_shape), np.diag([*grid.standard_spacing, 1]))
    assert not list_deviating_kinds(Ranges.from_scans([grid], [SPANS]), reoriented)


def test_a_released_unet_takes_its_field_of_view_from_the_plans():
    run = Run(TESTS_DIRECTORY / "stored_runs/format_1/unet")
    model, stored = ModelDirectory(run.path / "nnunet_3d_fullres").read(), run.read_ranges()
    assert stored.extents is None and model.complete_ranges(stored).highs == stored.highs
    for ranges in (model.complete_ranges(stored), model.complete_ranges(None)):
        flagged = [list_deviating_kinds(ranges, Grid((32, 28, n), np.diag([1, 1, 1.25, 1]))) for n in (2, 18, 180)]
        assert ["field of view" in kinds for kinds in flagged] == [True, False, True]


@pytest.mark.parametrize(("outlier_count", "is_flagged"), [(2, True), (3, False)])
def test_a_scan_like_a_group_of_outliers_is_not_flagged(outlier_count, is_flagged):
    spans = [SPANS] * 9 + [[[0, 1000 + n]] for n in range(outlier_count)] + [[[0, 10**6]]]
    grids = [Grid((9, 9, 9), np.eye(4))] * len(spans)
    ranges = build_training_ranges(grids, spans, [], find_outliers(grids, spans, []))
    assert bool(ranges.describe_intensities([[0, 1000]])) == is_flagged and ranges.describe_intensities(spans[-1])
