import pytest
import torch

from nnattn_core.errors import InputError
from nnattn_core.passes import CHECKPOINTS, Pass
from nnunet_ag.pipeline.model_directory import ModelDirectory
from nnunet_ag.pipeline.tile_logits import DEFAULT_MARGIN, MIN_MARGIN, MeasuredTileLogits, SettlingRule

SIZE = 24
ORGAN, LESION, CORNER = (slice(2, 14),) * 3, (slice(6, 8),) * 3, (slice(21, 23),) * 3


def draw_logits(*regions, background=9.0):
    """Three labels. Each region is a label, its slices and its logit."""
    logits = torch.zeros(3, SIZE, SIZE, SIZE)
    logits[0] = background
    for label, slices, logit in regions:
        logits[label][slices] = logit
    return logits


def build_tile(has_regions=False, weights=None):
    weights = torch.ones(SIZE) if weights is None else weights
    return MeasuredTileLogits(torch.empty(0), [weights] * 3, SettlingRule(3, has_regions, 8, 4.0))


def count_passes(outputs, **options):
    """The passes until the tile is settled, or 8. The outputs repeat."""
    tile = build_tile(**options)
    for index in range(8):
        tile.add_output(outputs[index % len(outputs)], Pass(0, ()))
        if index + 1 in CHECKPOINTS and tile.is_settled():
            break
    return tile.pass_count


def test_one_pass_settles_only_a_tile_with_one_clear_label():
    assert (
        count_passes([draw_logits()])
        == count_passes([draw_logits(background=-9) + torch.eye(3)[1].view(3, 1, 1, 1) * 9])
        == 1
    )
    assert count_passes([draw_logits((1, ORGAN, 30))]) == 2
    assert count_passes([draw_logits(background=0) - 9], has_regions=True) == 1


@pytest.mark.parametrize(("logit", "expected"), [(4, 1), (5.5, 2), (6.5, 4), (8, 8), (30, 8)])
def test_the_closer_a_small_object_is_to_a_label_the_more_passes_it_gets(logit, expected):
    assert count_passes([draw_logits((1, LESION, logit))]) == expected


def test_a_faint_lesion_inside_a_stable_organ_gets_every_pass():
    assert count_passes([draw_logits((1, ORGAN, 30), (2, LESION, 29))]) == 8
    regions = draw_logits((1, ORGAN, 30), (2, LESION, 8), background=0) - 9
    assert count_passes([regions], has_regions=True) == 8


def test_a_moving_boundary_gets_more_passes():
    shifted = (slice(3, 15), *ORGAN[1:])
    assert count_passes([draw_logits((1, ORGAN, 12)), draw_logits((1, shifted, 30))]) == 4


def test_an_object_that_other_tiles_decide_is_ignored():
    weights = torch.where(torch.arange(SIZE) < 18, 1, 0.01)
    assert count_passes([draw_logits((1, CORNER, 30))], weights=weights) == 1
    assert count_passes([draw_logits((1, CORNER, 30))]) == 8


def test_deficits_are_those_of_each_final_object_in_the_first_pass():
    tile, first = build_tile(), draw_logits((1, ORGAN, 30), (2, CORNER, 6.5))
    tile.add_output(first.flip(-1), Pass(0, (-1,)))
    tile.add_output(draw_logits((1, ORGAN, 30), (2, CORNER, 30)), Pass(0, ()))
    assert tile.measure_deficits(tile.first_deficits) == [0, 2.5]


@pytest.mark.parametrize(
    ("folds", "expected"),
    [([], DEFAULT_MARGIN), ([[0, 0, 7]], 8), ([[0] * 15] * 2, MIN_MARGIN), ([[0] * 300, [9, 4, 4, 4, 4]], 5)],
    ids=["no held-out case", "few objects", "stable objects", "a rare outlier"],
)
def test_the_margin_comes_from_the_held_out_objects_of_all_folds(folds, expected, tmp_path):
    for fold, deficits in enumerate(folds):
        ModelDirectory(tmp_path).write_deficits(str(fold), deficits)
    assert ModelDirectory(tmp_path).read_margin() == expected


def test_a_damaged_record_is_named(tmp_path):
    (tmp_path / "fold_0").mkdir()
    (tmp_path / "fold_0/screening.json").write_text('{"deficits": "none"}')
    with pytest.raises(InputError, match=r"screening\.json.* is damaged"):
        ModelDirectory(tmp_path).read_margin()
