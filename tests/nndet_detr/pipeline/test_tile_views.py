import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nnattn_core.boxes import compute_volumes, intersect_boxes
from nnattn_core.disagreement import describe_disagreement
from nnattn_core.thresholds import FrocCurve
from nndet_detr.pipeline.detector import Detector
from nndet_detr.pipeline.predictor import Predictor
from nndet_detr.pipeline.tile_screening import HeldOutScores, TileScreening, find_tips
from nndet_detr.pipeline.tiling import compute_tile_boxes
from tests.helpers import OracleDetector, build_tiny_plan, draw_boxes, generate_boxes, generate_triples

SHAPE, PLAN = (40, 70, 90), build_tiny_plan(mirror_axes=[2])


class ScoredOracle(OracleDetector):
    """Scores every object at `score` and every patch at `background_score`, and counts its patches."""

    def __init__(self, score, background_score=0.02):
        super().__init__()
        self.score, self.background_score, self.batch_sizes = score, background_score, []

    def detect(self, patches, queries):
        self.batch_sizes.append(len(patches))
        scores, boxes = super().detect(patches, queries)
        return torch.where(scores > 0, self.score, self.background_score), boxes


def detect_objects(boxes, scores, relevant_score, noise=0.1):
    """Return the detections, and the passes for each tile."""
    image = draw_boxes(SHAPE, boxes, [1] * len(boxes)) + noise * np.random.default_rng(0).random(SHAPE, np.float32)
    networks = list(map(ScoredOracle, scores))
    detections, _ = Predictor(
        Detector(PLAN, [], None),
        networks,
        torch.device("cpu"),
        True,
        relevant_score and HeldOutScores(np.array([relevant_score])),
    ).predict_image(image[None])
    return detections, sum(sum(network.batch_sizes) for network in networks) / len(
        compute_tile_boxes(SHAPE, PLAN.patch_size)
    )


@settings(max_examples=5)
@given(generate_boxes(SHAPE))
def test_screening_finds_what_all_passes_find(box):
    (actual, _), (expected, pass_count) = (detect_objects([box], [0.3, 0.9], score) for score in (0.5, None))
    assert pass_count == 4 and len(actual) == len(expected) == 1
    assert np.allclose(actual.boxes, expected.boxes) and np.allclose(actual.scores, expected.scores, atol=0.03)


@given(generate_boxes(SHAPE), generate_triples(st.integers(8, 32)))
def test_no_object_is_a_tip_in_every_tile(box, size):
    tiles = compute_tile_boxes(SHAPE, size)
    screening, parts = TileScreening(HeldOutScores(np.array([0.5])), tiles), intersect_boxes(tiles, box)
    is_covered = np.zeros(SHAPE, bool)
    for tile, part in zip(tiles[compute_volumes(parts) > 0], parts[compute_volumes(parts) > 0]):
        if not find_tips(part[None] - np.tile(tile[:3], 2), size, screening.compute_tip_lengths(tile))[0]:
            is_covered[tuple(map(slice, part[:3], part[3:]))] = True
    assert is_covered.sum() == compute_volumes(box)


def test_an_object_that_the_first_fold_nearly_misses_gets_every_pass():
    detections, pass_count = detect_objects([np.array([3, 3, 3, 5, 5, 5])], [0.06, 0.9, 0.9, 0.9], 0.5)
    assert detections.scores == pytest.approx([0.69]) and 1 < pass_count < 1.3


def test_air_costs_one_pass_in_all():
    detections, pass_count = detect_objects([], [0.9], 0.5, noise=0)
    assert len(detections) == 0 and pass_count == 1 / len(compute_tile_boxes(SHAPE, PLAN.patch_size))


@pytest.mark.parametrize(
    ("confident_count", "noisy_count", "object_count", "threshold", "expected"),
    [
        (5, 0, 20, 0.5, 0.2),
        (5, 200, 20, 0.5, 0.5),
        (200, 200, 20, 0.5, 0.2),
        (5, 200, 20, 0.1, 0.1),
        (5, 200, 4, 0.5, 0.1),
    ],
    ids=["a clean scan", "buried in false positives", "many objects", "a low threshold", "too few held-out objects"],
)
def test_a_weak_object_is_relevant_where_it_would_rank_high(
    confident_count, noisy_count, object_count, threshold, expected
):
    counts = {"true_positives": [object_count - 1, object_count, object_count], "false_positives": [0, 9, 99]}
    curve = FrocCurve(case_count=10, object_count=object_count, scores=[0.7, 0.2, 0.01], **counts)
    held_out = HeldOutScores.from_curve(curve, [threshold, 0.6])
    tile_scores = np.repeat([0.02, 0.3, 0.9], [100, noisy_count, confident_count])
    assert held_out.find_relevant_scores(np.outer(tile_scores, [1, 0]), 1)[0] == expected


@pytest.mark.parametrize(
    ("scores", "object_count", "is_flagged"),
    [([0.9, 0.9], 4, False), ([0.6, 0.4], 4, False), ([0.9, 0.01], 4, True), ([0.9] + [0.01] * 4, 1, False)],
    ids=["agreement", "uncertain objects", "contradiction", "one fold's false positive"],
)
def test_folds_that_contradict_each_other_on_several_objects_flag_a_scan(scores, object_count, is_flagged):
    boxes = [[14, 20, 12 + 9 * index, 18, 24, 16 + 9 * index] for index in range(object_count)]
    image = draw_boxes(SHAPE, boxes, range(1, 5)).astype(np.float32)
    predictor = Predictor(Detector(PLAN, [], None), list(map(ScoredOracle, scores)), torch.device("cpu"), False)
    assert bool(describe_disagreement(predictor.predict_image(image[None]).disagreement)) == is_flagged
