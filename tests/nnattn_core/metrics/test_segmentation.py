import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nnattn
from nnattn_core.data.objects import ObjectRule
from nnattn_core.metrics.segmentation import score_case, score_overlaps
from tests.helpers import draw_boxes, write_image, write_json

CUBE, SHAPE = [2, 2, 2, 6, 6, 6], (12, 10, 9)


def score_label_maps(directory, cases, spacing=(1, 1, 1), **settings):
    for name, (predicted, reference) in cases.items():
        write_image(directory / f"out/{name}.nii.gz", predicted, spacing)
        write_image(directory / f"labelsTr/{name}.nii.gz", reference, spacing)
    return nnattn.evaluate(directory / "out", directory / "labelsTr", settings=settings)


@given(st.integers(0, 2**32), st.sampled_from([0, 0.05, 0.8]), st.sampled_from([None, 3]))
def test_overlaps_in_one_pass_equal_those_of_each_class(seed, density, ignore_value):
    random = np.random.default_rng(seed)
    predicted, reference = (random.integers(1, 4, (2, 5, 4, 3)) * (random.random((2, 5, 4, 3)) < density)).astype(
        np.uint8
    )
    expected = score_case(
        predicted, reference, np.ones(3), ObjectRule({1: "a", 2: "b"}, {1: [1, 2]}, ignore=ignore_value), 1
    )
    actual = score_overlaps(predicted, reference, {1: ([1, 2], [1, 2]), 2: ([2], [2])}, ignore_value)
    for key in ("dice", "precision", "recall", "predicted_voxels", "reference_voxels"):
        assert {n: row[key] for n, row in actual.items()} == {n: row[key] for n, row in expected.items()}


def test_overlap_scores(tmp_path):
    scores = score_label_maps(
        tmp_path, {"a": (draw_boxes(SHAPE, [[2, 2, 2, 4, 6, 6]], [1]), draw_boxes(SHAPE, [CUBE], [1]))}
    )
    assert (scores["dice"], scores["precision"], scores["recall"]) == pytest.approx((2 / 3, 1, 0.5))


@pytest.mark.parametrize(("axis", "millimetres"), [(0, 1.5), (2, 9)])
def test_surface_scores_are_in_millimetres_along_the_right_axis(tmp_path, axis, millimetres):
    dot = draw_boxes(SHAPE, [[2, 2, 2, 3, 3, 3]], [1])
    cases = {"a": (np.roll(dot, 3, axis), dot)}
    far = score_label_maps(tmp_path, cases, (0.5, 1, 3), tolerance_mm=0.9)
    # The near faces are two voxels apart and the far ones three.
    assert (far["surface_distance_mm"], far["surface_dice"]) == pytest.approx((millimetres * 2.5 / 3, 0))
    assert far["hausdorff_95_mm"] == pytest.approx(millimetres)
    assert score_label_maps(tmp_path, cases, (0.5, 1, 3), tolerance_mm=millimetres)["surface_dice"] == 1


def test_empty_references_and_predictions(tmp_path):
    cube, empty = draw_boxes(SHAPE, [CUBE], [1]), draw_boxes(SHAPE, [], [])
    write_json(tmp_path / "dataset.json", {"labels": {"background": 0, "a": 1, "never": 2}})
    cases = {"hit": (cube, cube), "missed": (empty, cube), "spurious": (cube, empty), "empty": (empty, empty)}
    scores = score_label_maps(tmp_path, cases | {"absent": (2 * cube, empty)})
    assert [scores["by_case"][case]["1"]["dice"] for case in cases] == [1, 0, 0, None]
    assert [scores["by_class"]["1"][key] for key in ("present", "missed", "spurious", "rightly_empty")] == [2, 1, 1, 2]
    assert [scores["by_class"]["2"][key] for key in ("present", "spurious", "dice")] == [0, 1, 0]
    assert (scores["dice"], scores["precision"], scores["recall"], scores["surface_distance_mm"]) == (
        1 / 3,
        0.5,
        0.5,
        0,
    )


def test_regions_and_the_ignore_label(tmp_path):
    labels = {"background": 0, "whole": [1, 2], "core": 2, "ignore": 3}
    write_json(tmp_path / "dataset.json", {"labels": labels, "regions_class_order": [1, 2]})
    corner, half = [8, 0, 0, 12, 4, 4], [2, 2, 2, 4, 6, 6]
    scores = score_label_maps(
        tmp_path, {"a": (draw_boxes(SHAPE, [CUBE, corner], [2, 1]), draw_boxes(SHAPE, [CUBE, half, corner], [1, 2, 3]))}
    )
    assert [row["dice"] for row in scores["by_class"].values()] == pytest.approx([1, 2 / 3])


def test_instances_are_scored_by_their_class(tmp_path):
    write_json(tmp_path / "labelsTr/a.json", {"instances": {"7": 0}})
    assert (
        score_label_maps(tmp_path, {"a": (draw_boxes(SHAPE, [CUBE], [1]), draw_boxes(SHAPE, [CUBE], [7]))})["dice"] == 1
    )


def test_what_cannot_be_scored_is_refused(tmp_path):
    cube = draw_boxes(SHAPE, [CUBE], [1])
    with pytest.raises(nnattn.InputError, match="0/255"):
        score_label_maps(tmp_path, {"a": (cube, 255 * cube)})
    with pytest.raises(nnattn.InputError, match="another grid"):
        score_label_maps(tmp_path, {"a": (cube[1:], cube)})
    write_image(tmp_path / "labelsTr/b.nii.gz", cube)
    with pytest.raises(nnattn.InputError, match="no prediction file: b"):
        score_label_maps(tmp_path, {"a": (cube, cube)})
