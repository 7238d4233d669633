"""Unknown classes on the way from a data set to a plan and to the prepared cases."""

from dataclasses import replace

import numpy as np
import pytest

from nnattn_core.data.layouts import DataSettings
from nnattn_core.data.metadata import inspect_dataset
from nnattn_core.plans import Budget
from nnattn_planners import fingerprint
from nnattn_planners.detection import DetectionPlanner
from nnattn_planners.segmentation import plan_unet
from nndet_detr.pipeline.preprocessing import prepare_cases
from nnunet_ag.pipeline.preprocessing import preprocess_cases
from tests.helpers import draw_boxes, write_image, write_json

BOXES = [[2, 2, 2, 18, 18, 12], *([x, 20, 2, x + 2, 22, 6] for x in (2, 8, 14))]
LABELS = {"labels": {"background": 0, "organ": 2, "lesion": 5}}
REGIONS = {"labels": {"background": 0, "organ": [2, 5], "lesion": 5}, "regions_class_order": [2, 5]}


def inspect_partial_dataset(directory, drawn_count, labels=LABELS):
    """Five scans with an organ and three bright lesions, which are drawn in the first `drawn_count`."""
    mask = draw_boxes((24, 24, 16), BOXES, [2, 5, 5, 5]).astype(np.uint8)
    for index in range(5):
        write_image(directory / f"imagesTr/c{index}_0000.nii.gz", 100 * mask.astype(np.int16) + index + 1)
        write_image(directory / f"labelsTr/c{index}.nii.gz", mask * ((mask != 5) | (index < drawn_count)))
    write_json(directory / "dataset.json", {"channel_names": {"0": "MRI"}, "file_ending": ".nii.gz"} | labels)
    metadata = inspect_dataset(directory, DataSettings())
    undrawn = [replace(c, source=replace(c.source, unknown_classes=(5,))) for c in metadata.cases[drawn_count:]]
    return replace(metadata, cases=metadata.cases[:drawn_count] + undrawn)


def test_planning_statistics_equal_those_of_fully_drawn_data(tmp_path):
    counts, intensities = [], []
    for drawn_count in (1, 5):
        metadata = inspect_partial_dataset(tmp_path / str(drawn_count), drawn_count)
        statistics = fingerprint.compute_object_statistics(metadata, np.ones(3))
        counts.append(statistics.count_objects_per_patch(np.full(3, 64)).tolist())
        stored = fingerprint.load_fingerprint(metadata, tmp_path)
        intensities.append(stored["foreground_intensity_properties_per_channel"]["0"])
    assert counts == [[4] * 5] * 2
    # Lesions are 1.8% of the foreground. At a fifth of that, CT normalisation would clip them.
    assert intensities[0]["percentile_99_5"] > 500
    assert intensities[0]["mean"] == pytest.approx(intensities[1]["mean"], abs=0.5)


@pytest.mark.parametrize(("labels", "expected"), [(LABELS, 2), (REGIONS, 1)], ids=["labels", "regions"])
def test_class_ids_map_to_the_networks_outputs(tmp_path, labels, expected):
    metadata = inspect_partial_dataset(tmp_path / "data", 4, labels)
    model = plan_unet(metadata, Budget(False, steps=2), {}, "unet", None, tmp_path)[1]
    channels = DetectionPlanner(metadata, tmp_path).plan_channels()
    metadata = replace(metadata, cases=metadata.cases[3:])
    cases = preprocess_cases(metadata.cases, metadata.dataset.rule, model, tmp_path)
    assert [case.unknown_outputs for case in cases.values()] == [(), (expected,)]
    assert [case.unknown_classes for case in prepare_cases(metadata, channels, [1, 1, 1], tmp_path)] == [(), (1,)]
