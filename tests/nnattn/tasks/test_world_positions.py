"""Boxes and masks keep their world coordinates on any grid. The networks here copy their input."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nnattn.tasks.segmentation.prediction import write_labels
from nnattn_core import boxes as box
from nnattn_core.data.layouts import DataSettings
from nnattn_core.data.metadata import inspect_dataset
from nnattn_core.data.regions import read_regions
from nnattn_core.io.arrays import open_array
from nnattn_core.io.detections import write_prediction
from nnattn_core.io.images import read_scan
from nnattn_core.plans import Budget
from nnattn_planners.segmentation import plan_unet
from nndet_detr.pipeline.augmentation import Augmentation
from nndet_detr.pipeline.detector import Detector
from nndet_detr.pipeline.device_augmentation import IntensityParameters, apply_augmentation
from nndet_detr.pipeline.predictor import Predictor
from nndet_detr.pipeline.preprocessing import Channel, prepare_cases
from nnunet_ag.pipeline import preprocessing
from nnunet_ag.pipeline.predictor import Segmenter
from nnunet_ag.pipeline.trainer_adapter import BatchDataset, TrainerAdapter
from tests.helpers import (
    OracleDetector,
    build_tiny_plan,
    draw_boxes,
    generate_grids,
    generate_triples,
    write_image,
    write_json,
)

SHAPE, CPU = (22, 26, 30), torch.device("cpu")
limit_examples = settings(max_examples=12)


def write_single_object(factory, grid, low, background=0):
    """Return the directory and metadata of a one-scan dataset, and the object's centroid according to SimpleITK."""
    directory, spacing = factory.mktemp("world"), np.sqrt(grid.spacing)
    mask = draw_boxes(SHAPE, [[*low, *(low + np.array([7, 8, 9]))]], [1]).astype(np.uint8)
    for kind, array in (("imagesTr", mask + background), ("labelsTr", mask)):
        write_image(
            directory / kind / "a.nii.gz", array, spacing, grid.affine[:3, 3], grid.affine[:3, :3] / grid.spacing
        )
    write_json(directory / "dataset.json", {"modality": {"0": "noNorm"}, "labels": {"1": "a"}})
    return directory, inspect_dataset(directory, DataSettings()), measure_centroid(directory / "labelsTr/a.nii.gz")


def measure_centroid(path):
    shapes = sitk.LabelShapeStatisticsImageFilter()
    shapes.Execute(sitk.ReadImage(path))
    return shapes.GetCentroid(1)


def compute_centre_of_mass(values):
    return np.array([np.average(index + 0.5, weights=values) for index in np.indices(values.shape)])


@limit_examples
@given(generate_grids(), generate_triples(st.integers(2, 12)))
def test_boxes(tmp_path_factory, grid, low):
    directory, metadata, centre = write_single_object(tmp_path_factory, grid, low)
    plan, channels = build_tiny_plan(spacing=[0.9, 1.0, 0.8]), [Channel("noNorm", False, {})]
    (case,), detector = (
        prepare_cases(metadata, channels, plan.spacing, directory / "cache"),
        Detector(plan, channels, metadata.dataset.rule),
    )
    detections = Predictor(detector, [OracleDetector()], CPU).predict_on_grid(
        case.open_image()[:], metadata.cases[0].grid
    )
    write_prediction(directory, "a", detections, metadata.cases[0].grid, detector.rule)
    (detection,) = json.loads((directory / "a.json").read_text())["detections"]
    assert detection["center_mm"] == pytest.approx(centre, abs=0.6)

    augment = Augmentation(build_tiny_plan(patch_size=[40, 40, 40]), 1)
    augment.warp_probability, augment.intensity = 1, lambda channels: IntensityParameters()
    np.random.seed(low)
    crop, boxes, *_ = augment(case, box.get_centres(case.boxes[0]).astype(int) - 19)
    assert box.get_centres(boxes[0]) == pytest.approx(
        compute_centre_of_mass(apply_augmentation(read_regions(crop, open_array), (40, 40, 40))[0][0].numpy()), abs=0.3
    )


class Threshold(torch.nn.Module):
    def forward(self, images):
        return torch.cat([1.5 - images, images - 1.5], 1)


@limit_examples
@given(generate_grids(), generate_triples(st.integers(2, 12)), st.sampled_from(["2d", "3d_fullres"]))
def test_masks(tmp_path_factory, grid, low, configuration):
    directory, metadata, centre = write_single_object(tmp_path_factory, grid, low, background=1)
    overrides = {"configuration": configuration, "spacing": [0.9, 1.0, 0.8], "patch_size": [16] * int(configuration[0])}
    _, model = plan_unet(metadata, Budget(gpu=False, steps=1), overrides, "unet", None, directory / "cache")
    segmenter = Segmenter(SimpleNamespace(load_into=lambda *_: Threshold()), model, ["0"], CPU)
    scan, scan_grid = read_scan([directory / "imagesTr/a.nii.gz"])
    assert measure_centroid(
        write_labels(directory, "a", segmenter.segment_scan(scan, scan_grid).labels, scan_grid, model)
    ) == pytest.approx(centre, abs=0.6)

    case_directories = preprocessing.preprocess_cases(metadata.cases, metadata.dataset.rule, model, directory / "cache")
    loader = TrainerAdapter(model).build_loader(preprocessing.PreparedCases(case_directories))
    loader.transforms.transforms = [step for step in loader.transforms.transforms if not hasattr(step, "transform")]
    images, targets = BatchDataset(loader, low.tolist())[0]
    inside, labelled = images > 1.5, targets[0] == 1
    assert (inside & labelled).sum() > 0.8 * (inside | labelled).sum()
