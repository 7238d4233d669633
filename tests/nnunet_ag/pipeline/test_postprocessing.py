import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.postprocessing.remove_connected_components import remove_all_but_largest_component_from_segmentation

from nnattn_core.data.objects import ObjectRule
from nnattn_core.errors import InputError
from nnattn_core.geometry import Grid
from nnattn_core.metrics.segmentation import score_overlaps
from nnunet_ag.pipeline.component_tables import ComponentTable
from nnunet_ag.pipeline.model_directory import POSTPROCESSING_FILE, ModelDirectory
from nnunet_ag.pipeline.postprocessing import NNUNET_FUNCTION, RemovalStep, apply_postprocessing
from nnunet_ag.pipeline.postprocessing_selection import PostprocessingSelector
from tests.helpers import TESTS_DIRECTORY, draw_boxes, write_json

GRID = Grid((20, 8, 8), np.diag([10.0, 10, 10, 1]))  # a voxel has 1 ml
ORGAN, TWIN, LESION = [0, 0, 0, 4, 4, 4], [6, 0, 0, 10, 4, 3], [12, 0, 0, 14, 2, 2]
SPECK, FALSE_LESION = [19, 7, 7, 20, 8, 8], [16, 0, 0, 18, 2, 2]
RULE = ObjectRule({1: "a", 2: "b"})


def draw_noise(seed, probabilities=(0.85, 0.05, 0.05, 0.05)):
    return np.asfortranarray(np.random.default_rng(seed).choice(np.uint8([0, 1, 2, 3]), GRID.shape, p=probabilities))


def draw_labels(boxes, values=None):
    return draw_boxes(GRID.shape, boxes, values or [1] * len(boxes)).astype(np.uint8)


def choose_steps(pairs, unknown_classes=()):
    """Each pair is a reference and a prediction, or None."""
    selector = PostprocessingSelector(RULE)
    return selector.choose_steps(
        [
            selector.measure_case(str(index), reference, GRID, predicted, unknown_classes * (index >= 20))
            for index, (reference, predicted) in enumerate(pairs)
        ]
    )


@given(st.integers(0, 99), st.lists(st.sampled_from([(1, 2, 3), (1, 2), (1,), (3,), (7,)]), max_size=3))
def test_steps_without_a_volume_equal_nnunets(seed, groups):
    expected = labels = draw_noise(seed)
    for group in groups:
        expected = remove_all_but_largest_component_from_segmentation(expected, list(group))
    assert np.array_equal(apply_postprocessing(labels, GRID, [RemovalStep(labels=n) for n in groups]), expected)
    assert np.array_equal(labels, draw_noise(seed))


@given(st.integers(0, 99), st.sampled_from([None, 2.5]))
def test_a_table_gives_the_dice_of_the_processed_labels(seed, volume):
    predicted, reference, groups = draw_noise(seed), draw_noise(seed + 1, [0.25] * 4), [(1, 2, 3), (1,), (2,)]
    table = ComponentTable.from_label_maps(predicted, reference, GRID, groups)
    is_kept = np.ones(len(table.labels), bool)
    for step in (RemovalStep(labels=group, min_volume_ml=volume) for group in groups):
        is_kept, predicted = table.apply_step(step, is_kept), apply_postprocessing(predicted, GRID, [step])
        expected = score_overlaps(predicted, reference, {0: ([1, 2], [1, 2])}, 3)["0"]
        assert table.compute_dice((1, 2), expected["reference_voxels"], is_kept, 3) == pytest.approx(expected["dice"])


def test_a_step_needs_enough_patients_and_a_gain():
    reference, predicted = draw_labels([ORGAN]), draw_labels([ORGAN, SPECK])
    assert choose_steps([(reference, predicted)] * 5 + [(reference, None)] * 15) == [
        RemovalStep(labels=(1, 2), min_volume_ml=32)
    ]
    assert not choose_steps([(reference, predicted)] * 4 + [(reference, None)] * 16)
    assert not choose_steps([(reference, predicted)] * 19)
    assert not choose_steps([(reference, reference)] * 20)


@pytest.mark.parametrize(("second_object", "count"), [(TWIN, 30), (LESION, 1)], ids=["a pair", "a rare second lesion"])
def test_a_true_second_object_is_kept_though_its_removal_would_raise_dice(second_object, count):
    """The cases with the second object are not even held out."""
    both = draw_labels([ORGAN, second_object])
    single = draw_labels([ORGAN]), draw_labels([ORGAN, SPECK, FALSE_LESION])
    steps = choose_steps([single] * 20 + [(both, None)] * count)
    assert np.array_equal(apply_postprocessing(draw_labels([ORGAN, second_object, SPECK]), GRID, steps), both)


def test_a_class_gets_its_own_step_and_undrawn_classes_do_not_count():
    reference, predicted = draw_labels([ORGAN, LESION], [1, 2]), draw_labels([ORGAN, LESION, FALSE_LESION], [1, 2, 1])
    assert choose_steps([(reference, predicted)] * 20) == [RemovalStep(labels=(1,), min_volume_ml=32)]
    cases = [(reference, reference)] * 20 + [(draw_labels([LESION], [2]), predicted)] * 5
    cases += [(draw_labels([LESION], [2]), draw_labels([LESION, SPECK], [2, 1]))] * 5
    assert choose_steps(cases) and not choose_steps(cases, unknown_classes=(1,))


@pytest.fixture
def directory(tmp_path):
    source = TESTS_DIRECTORY / "stored_runs/format_1/unet/nnunet_3d_fullres"
    return ModelDirectory(shutil.copytree(source, tmp_path / "model"))


def test_nnunets_own_choice_is_used_or_named(directory, capsys):
    assert directory.read_postprocessing() == [] and not capsys.readouterr().err
    path = directory.path / "crossval_results_folds_0/postprocessing.json"
    arguments = [{"labels_or_regions": [1, 2]}, {"labels_or_regions": 2}]
    write_json(path, {"postprocessing_fns": [NNUNET_FUNCTION] * 2, "postprocessing_kwargs": arguments})
    assert directory.read_postprocessing() == [RemovalStep(labels=(1, 2)), RemovalStep(labels=(2,))]
    assert str(path) in capsys.readouterr().err
    write_json(path, {"postprocessing_fns": ["fill_holes"] * 2, "postprocessing_kwargs": arguments})
    assert directory.read_postprocessing() == [] and "is not applied" in capsys.readouterr().err
    path.rename(path.with_suffix(".pkl"))
    assert directory.read_postprocessing() == [] and "postprocessing.pkl is not applied" in capsys.readouterr().err


def test_a_damaged_record_is_named(directory):
    write_json(directory.path / POSTPROCESSING_FILE, {"steps": [{"labels": []}]})
    with pytest.raises(InputError, match="is damaged"):
        directory.read_postprocessing()


def test_a_class_within_one_row_of_voxels_is_processed():
    labels = np.uint8([1, 1, 0, 1]).reshape(1, 4, 1)
    assert apply_postprocessing(labels, GRID, [RemovalStep(labels=(1,))]).ravel().tolist() == [1, 1, 0, 0]
