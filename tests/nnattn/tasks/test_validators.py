"""The scores of the validators, on networks whose output is known."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch.nn import functional as F

from nnattn.tasks.detection.validation import DetectionValidator
from nnattn.tasks.segmentation.validation import Patch, SegmentationValidator
from nnattn_core.io.arrays import write_array
from nndet_detr.pipeline.preprocessing import PreparedCase
from tests.helpers import OracleDetector, build_tiny_plan, draw_boxes

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("labels", "order", "expected"),
    [({"a": 1, "b": 2}, None, {"a": 4 / 6, "b": 2 / 4}), ({"a": [1, 2], "b": 2}, [1, 2], {"a": 10 / 11, "b": 2 / 4})],
)
def test_dice_pools_the_patches_without_ignored_voxels_and_unknown_classes(labels, order, expected):
    manager = LabelManager({"background": 0, **labels, "ignore": 3}, order)
    configuration = SimpleNamespace(patch_size=[1, 1, 6], batch_size=2, spacing=[1, 1, 1])
    spec = SimpleNamespace(label_manager=manager, configuration=configuration, network_input_count=1)
    cases = SimpleNamespace(unknown_outputs={"full": (), "partial": (manager.num_segmentation_heads - 1,)})

    def build_patch(case, reference, prediction):
        one_hot = F.one_hot(torch.tensor(prediction), 3).T.float()
        logits = torch.stack([1 - one_hot[0], one_hot[2]]) - 0.5 if order else one_hot
        return Patch(case, logits[:, None, None], torch.tensor([[reference]]))

    validator = SegmentationValidator(spec, cases, 1)
    validator.patches = [
        build_patch("full", [1, 1, 2, 2, 3, 0], [1, 2, 2, 1, 2, 0]),
        build_patch("partial", [1, 0, 0, 0, 3, 3], [1, 2, 0, 0, 1, 1]),
    ]
    result = validator.score_network(lambda images: images, CPU)
    assert result.by_class == pytest.approx(expected)
    assert result.scores["dice"] == pytest.approx(np.mean(list(expected.values())))


class TwoClassOracle(OracleDetector):
    """It also gives each object the second class, with a higher score."""

    def detect(self, patches):
        scores, boxes = super().detect(patches, 4)
        return torch.cat([0.9 * scores, scores], -1), boxes


@pytest.mark.parametrize(("unknown_classes", "expected"), [((1,), 1.0), ((), 0.5)])
def test_ap_is_perfect_for_exact_boxes_and_omits_unknown_classes(unknown_classes, expected, tmp_path):
    boxes, shape = np.array([[20, 30, 8, 24, 35, 14]]), np.array([40, 50, 30])
    write_array(tmp_path / "image.b2nd", (mask := draw_boxes(shape, boxes, [1]))[None].astype(np.float32))
    geometry = tmp_path / "image.b2nd", shape, boxes.astype(float)
    cases = [
        PreparedCase(str(label), *geometry, np.array([label]), [np.argwhere(mask) + 0.5], unknown_classes=unknown)
        for label, unknown in ((0, unknown_classes), (1, (0,)))
    ]
    rule = SimpleNamespace(classes={1: "a", 3: "b"})
    validator = DetectionValidator(SimpleNamespace(plan=build_tiny_plan(), rule=rule, channels=[None]), cases)
    result = validator.score_network(TwoClassOracle(), CPU)
    assert result.by_class == {"a": 1, "b": expected} and result.scores["ap_iou_0.5"] == (1 + expected) / 2
