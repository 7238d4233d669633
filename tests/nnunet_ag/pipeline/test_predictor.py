"""A Segmenter's results besides the labels, with networks whose output is known."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nnattn_core.disagreement import describe_disagreement
from nnattn_core.geometry import Grid
from nnunet_ag.pipeline import probabilities
from nnunet_ag.pipeline.model_directory import ModelDirectory
from nnunet_ag.pipeline.postprocessing import RemovalStep
from nnunet_ag.pipeline.predictor import Segmenter
from nnunet_ag.pipeline.probabilities import LEVEL_COUNT, quantise_probabilities
from tests.helpers import TESTS_DIRECTORY, draw_boxes, generate_grids

DIRECTORY = ModelDirectory(TESTS_DIRECTORY / "stored_runs/format_1/attention-unet/nnunet_3d_fullres")
CPU, GRID = torch.device("cpu"), Grid((32, 28, 18), np.diag([1, 1, 1.25, 1]))
LARGE_BOX, SMALL_BOX = [2, 2, 2, 12, 12, 12], [24, 20, 12, 27, 23, 15]


@cache
def read_model():
    """Its network labels 1 and 2 are the data set's 1 and 3. Intensities reach the network unchanged."""
    model = DIRECTORY.read()
    configuration = model.configuration.configuration | {"normalization_schemes": ["NoNormalization"]}
    return replace(model, plans=model.plans | {"configurations": {model.configuration_name: configuration}})


class Threshold(torch.nn.Module):
    """Gives `label` to the voxels above 1.5."""

    def __init__(self, label):
        super().__init__()
        self.label = label

    def forward(self, images):
        logits = torch.cat([torch.zeros_like(images), *[torch.full_like(images, -20)] * 2], 1)
        logits[:, self.label] = 20 * (images[:, 0] - 1.5)
        return logits


def build_segmenter(labels, **options):
    directory = SimpleNamespace(load_into=lambda _, fold: Threshold(int(fold)))
    return Segmenter(directory, read_model(), list(map(str, labels)), CPU, **options)


def draw_scan(*boxes):
    return 1 + draw_boxes(GRID.shape, boxes, [1] * len(boxes))[None].astype(np.float32)


def decode_probabilities(maps):
    return np.array(list(maps))[np.argmax(list(maps.values()), 0)]


@pytest.mark.parametrize("margin", [None, 5])
def test_only_folds_that_contradict_each_other_on_a_sizeable_object_flag_a_scan(margin):
    def measure(labels, *boxes):
        return build_segmenter(labels, margin=margin).segment_scan(draw_scan(*boxes), GRID).disagreement

    assert measure([1], LARGE_BOX) is None
    assert measure([1, 1, 1], LARGE_BOX) < 0.05 and measure([1, 2]) < 0.05
    assert describe_disagreement(measure([1, 2], LARGE_BOX))


@settings(max_examples=10)
@given(generate_grids())
def test_probabilities_lie_on_the_scans_grid_and_give_its_labels(grid):
    grid = Grid(tuple(np.add(grid.shape, 3).tolist()), grid.affine @ np.diag([*(1.2 / grid.spacing), 1]))
    scan = np.random.default_rng(0).uniform(1, 2, (1, *grid.shape)).astype(np.float32)
    scan[:, 0], scan[:, :, -1] = 0, 0  # a border that preprocessing crops
    segmenter = build_segmenter([2], mirror=False)
    result = segmenter.segment_scan(scan, grid, probabilities=True)
    assert list(result.probabilities) == [0, 1, 3] and result.labels.any()
    assert np.array_equal(result.labels, segmenter.segment_scan(scan, grid).labels)
    assert np.array_equal(decode_probabilities(result.probabilities), np.array([0, 1, 3])[result.labels])
    assert np.allclose(sum(result.probabilities.values()), 1, atol=1e-6)


def test_removed_components_are_background_in_maps_that_spill_to_disk(monkeypatch):
    monkeypatch.setattr(probabilities, "IN_MEMORY_BYTES", 100)
    segmenter = build_segmenter([2], mirror=False, postprocessing=[RemovalStep(labels=(3,))])
    result = segmenter.segment_scan(draw_scan(LARGE_BOX, SMALL_BOX), GRID, probabilities=True)
    assert np.array_equal(result.labels, draw_boxes(GRID.shape, [LARGE_BOX], [2]))
    assert np.array_equal(decode_probabilities(result.probabilities), draw_boxes(GRID.shape, [LARGE_BOX], [3]))


@given(st.sampled_from([2, 100]), st.sampled_from([1e-5, 1.0, 30.0]))
def test_quantised_probabilities_keep_the_labels_in_near_ties(class_count, scale):
    logits = scale * torch.randn(9, 9, class_count, generator=torch.Generator().manual_seed(0))
    levels = quantise_probabilities(logits, has_regions=False)
    assert torch.equal(levels.argmax(-1), logits.argmax(-1)) and (levels.sum(-1) == LEVEL_COUNT).all()
    assert (levels - LEVEL_COUNT * logits.softmax(-1)).abs().max() <= class_count
    levels = quantise_probabilities(logits, has_regions=True)
    assert torch.equal(levels / LEVEL_COUNT > 0.5, logits.sigmoid() > 0.5)
    assert (levels - LEVEL_COUNT * logits.sigmoid()).abs().max() <= 1


def test_threads_that_share_a_segmenter_get_their_own_results():
    segmenter = Segmenter(DIRECTORY, read_model(), ["0", "0"], CPU, mirror=False, margin=5)
    scans = np.random.default_rng(0).normal(size=(4, 1, *GRID.shape)).astype(np.float32)

    def segment(index):
        result = segmenter.segment_scan(scans[index], GRID, attention=index < 2, deficits=index % 2 == 0)
        return result.labels, result.attention_maps, result.disagreement, result.deficits

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_equal(list(pool.map(segment, range(4))), expected := list(map(segment, range(4))))
    assert [bool(row[1]) for row in expected] == [True, True, False, False]
    assert [bool(row[3]) for row in expected] == [True, False, True, False]
