from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nnattn_core import boxes as box
from nnattn_core.plans import Budget
from nndet_detr.models.nndetr import NnDetr
from nndet_detr.planning.plan import CHOICES, MAX_QUERIES, MODELS
from nndet_detr.planning.rules import make_plan
from nndet_detr.planning.statistics import ObjectStatistics
from tests.helpers import generate_triples

GPU, CPU = Budget(gpu=True), Budget(gpu=False, seconds=300, gflops=190)


def build_statistics(sizes=(4, 20), count=2, extent=(300, 350, 350), spacing=(1, 1, 1)):
    random, extent = np.random.default_rng(0), np.array(extent, float)
    edge_lengths = np.minimum(np.exp(random.uniform(*np.log(sizes), (30, count, 1))), extent)
    boxes = box.from_centres(edge_lengths / 2 + random.random((30, count, 3)) * (extent - edge_lengths), edge_lengths)
    return ObjectStatistics(np.array(spacing, float), np.tile(extent, (30, 1)), list(boxes), [np.zeros(count)] * 30)


@given(
    generate_triples(st.floats(0.3, 6)),
    generate_triples(st.integers(1, 700)),
    st.floats(1, 80),
    st.sampled_from([GPU, CPU, Budget(gpu=True, memory_gb=3), Budget(gpu=False, steps=5)]),
    st.sampled_from([*((model, None) for model in MODELS), ("dino", "paper"), ("detr", "paper")]),
    st.booleans(),
)
def test_any_data_gets_a_consistent_plan_within_memory(spacing, shape, size, budget, model_and_preset, has_masks):
    statistics = replace(build_statistics((size, 3 * size), 3, shape * spacing, spacing), has_masks=has_masks)
    plan = make_plan(statistics, budget, None, *model_and_preset)
    plan.require_consistent()
    assert plan.memory_gb <= budget.memory_gb
    assert (np.array(plan.spacing) >= spacing).all()
    assert all(plan.reasons[name] and "\n" not in plan.reasons[name] for name in CHOICES)


def test_only_large_objects_allow_a_coarser_spacing():
    assert make_plan(build_statistics((3, 60)), CPU).spacing == [1, 1, 1]
    assert min(make_plan(build_statistics((30, 60)), CPU).spacing) > 3


def test_strides_follow_the_smallest_and_the_largest_objects():
    small, large, both = (
        make_plan(build_statistics(s), GPU, {"spacing": [1, 1, 1]}) for s in [(2, 8), (30, 90), (2, 90)]
    )
    assert small.first_level == both.first_level == 0 < large.first_level
    assert len(small.strides) < len(both.strides) == len(large.strides)


def test_only_masks_of_tiny_objects_get_a_narrow_stage_at_full_resolution():
    tiny, larger = (replace(build_statistics(sizes), has_masks=True) for sizes in [(1, 8), (4, 20)])
    plan = make_plan(tiny, CPU)
    assert (plan.strides[0], plan.channels[:2], plan.first_level) == ([1, 1, 1], [8, 16], 1)
    for other in (
        make_plan(larger, CPU),
        make_plan(replace(tiny, has_masks=False), CPU),
        make_plan(tiny, CPU, None, "dino"),
    ):
        assert (other.strides[0], other.channels[0]) == ([2, 2, 2], 16)


def test_augmentation_is_stronger_where_training_with_masks_repeats_each_scan_often():
    statistics, short = replace(build_statistics(), has_masks=True), Budget(gpu=False, steps=100)
    assert make_plan(statistics, CPU).rotation_degrees == [180, 30, 30]
    assert make_plan(statistics, CPU, {"mirror_axes": [0, 1]}).rotation_degrees == [30, 30, 30]
    for plan in (make_plan(statistics, short), make_plan(build_statistics(), CPU)):
        assert (plan.rotation_degrees, plan.scaling, plan.warp_probability) == ([20, 20, 20], [0.8, 1.25], 0.5)


@pytest.mark.parametrize(
    ("kind", "class_count", "expected"),
    [
        ("instances", 2, (2, "none")),
        ("components", 8, (8, "components")),
        ("components", 9, (8, "none")),
        ("classes", 9, (8, "classes")),
    ],
)
def test_masks_are_joined_only_where_the_labels_define_objects_so(kind, class_count, expected):
    plan = make_plan(
        replace(build_statistics(), has_masks=True, object_kind=kind, declared_class_count=class_count), CPU
    )
    assert (plan.mask_channels, plan.mask_joining) == expected


def test_thick_slices_are_neither_pooled_first_nor_rotated():
    plan = make_plan(build_statistics(spacing=(5, 0.8, 0.8)), GPU)
    assert (plan.strides[0], plan.kernels[0], plan.rotation_degrees) == ([1, 2, 2], [1, 3, 3], [20, 0, 0])


def test_a_dense_patch_shrinks_until_prediction_can_double_its_queries():
    scans = build_statistics((2, 3), count=700, extent=(48, 56, 56))
    statistics = ObjectStatistics(scans.spacing, scans.extents[:1], scans.boxes[:1], scans.classes[:1])
    assert 1000 < make_plan(statistics, GPU).queries <= MAX_QUERIES // 2
    assert make_plan(statistics, GPU, {"patch_size": [48, 56, 56]}).queries > MAX_QUERIES // 2


def test_queries_follow_the_objects_in_a_patch():
    assert make_plan(build_statistics(count=1), GPU).queries <= 24
    assert make_plan(build_statistics(count=60, extent=(40, 40, 40)), GPU).queries >= 120


def test_a_longer_budget_gives_a_wider_network_and_more_steps():
    short, long = make_plan(build_statistics(), CPU), make_plan(build_statistics(), replace(CPU, seconds=36000))
    assert long.width > short.width
    assert long.steps > short.steps


def test_left_and_right_classes_are_not_mirrored_into_each_other():
    pair = np.array([[40, 40, 10, 60, 60, 30], [40, 40, 70, 60, 60, 90]], float)
    sided = ObjectStatistics(np.ones(3), np.full((9, 3), 100), [pair] * 9, [np.array([1, 2])] * 9)
    assert make_plan(sided, CPU).mirror_axes == [0, 1]


@pytest.mark.parametrize("spacing", [(1, 1, 1), (5, 0.7, 0.7)])
def test_the_memory_estimate_covers_the_activations_of_a_full_size_step(spacing):
    plan, storages = make_plan(build_statistics((3, 80), spacing=spacing), GPU), {}
    network = NnDetr(plan, 1, 2).to("meta")

    def record_storage(tensor):
        storages[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        network.pyramid(network.backbone(torch.empty(plan.batch_size, 1, *plan.patch_size, device="meta")))
    gigabytes = sum(storage.nbytes() for storage in storages.values()) / 2**30
    assert 1.5 * gigabytes < plan.memory_gb - 1 < 4 * gigabytes


def test_a_rare_class_of_small_objects_keeps_the_spacing_fine():
    large, small = build_statistics((30, 60), count=9), build_statistics((3, 4), count=1)
    boxes, classes = [*large.boxes, *small.boxes[:4]], [*large.classes, *[np.ones(1)] * 4]
    plan = make_plan(ObjectStatistics(np.ones(3), np.full((34, 3), 350), boxes, classes), CPU)
    assert (plan.spacing, plan.first_level) == ([1, 1, 1], 0)


def test_the_papers_preset():
    detr, dino = (make_plan(build_statistics(), GPU, None, model, "paper-ribfrac") for model in ("detr", "dino"))
    assert (detr.width, detr.queries, detr.steps, detr.dropout) == (120, 20, 125 * 2500, 0.1)
    assert (dino.width, dino.queries, dino.denoising_queries, dino.steps) == (128, 90, 20, 75 * 2500)
    for plan in (detr, dino):
        assert (plan.batch_size, plan.optimizer, plan.learning_rate) == (4, "adamw", 1e-4)
        assert (plan.strides[0], plan.channels[0], max(plan.channels)) == ([1, 1, 1], 32, 320)
        assert (plan.rotation_degrees, plan.scaling[0]) == ([20, 20, 20], 0.8)
        assert (np.array(plan.patch_size) / np.prod(plan.strides, 0) >= 4).all()
    assert (len(detr.strides) - detr.first_level, len(dino.strides) - dino.first_level) == (1, 3)


def test_time_steps_and_settings_override_the_preset():
    plan = make_plan(build_statistics(), Budget(gpu=False, steps=7), {"queries": 9}, "dino", "paper-lidc")
    assert (plan.steps, plan.queries, plan.denoising_queries) == (7, 9, 8)


def test_fixed_queries_outnumber_the_objects_in_any_patch():
    assert make_plan(build_statistics(count=60, extent=(40, 40, 40)), GPU, None, "detr").queries > 60
