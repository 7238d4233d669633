"""MONAI's RetinaNet, set up as in its detection tutorial: python monai_peer.py DIRECTORY SCAN predicts one CT scan.

DIRECTORY holds `design.json` and `weights.pt`. Nothing of nnattn is imported, so the time and memory are MONAI's alone.
"""

import itertools
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai import transforms
from monai.apps.detection.networks.retinanet_detector import RetinaNetDetector
from monai.apps.detection.networks.retinanet_network import RetinaNet
from monai.apps.detection.utils.anchor_utils import AnchorGeneratorWithAnchorShape
from monai.data.box_utils import batched_nms
from monai.losses import BoxGIoULoss
from monai.networks.blocks.backbone_fpn_utils import BackboneWithFPN
from monai.networks.blocks.feature_pyramid_network import ExtraFPNBlock
from monai.networks.nets import ResNet
from timed_training import CANDIDATES, MIN_SCORE

LEARNING_RATE = 2e-3
NMS_IOU = 0.22


class NoExtraLevel(ExtraFPNBlock):
    def forward(self, results: list[torch.Tensor], x: list[torch.Tensor], names: list[str]) -> tuple[Any, list[str]]:
        return results, names


def _build_features(design: dict[str, Any]) -> tuple[BackboneWithFPN, int, np.ndarray]:
    """The backbone and pyramid, their levels and their last stride.

    They have our channels at each of our strides, as far as a ResNet's four layers go. A `light` one keeps the ResNet's
    pooling in place of its widest layer, where no head reads the finest map. That learns more in a given time.
    """
    pooled = int(design.get("light", False) and design["first_level"] > 0)
    channels, stride = design["channels"][: min(len(design["channels"]) - pooled, 4)], design["strides"][0]
    first, widths = min(design["first_level"] - pooled, 2), (channels + 3 * channels[-1:])[:4]
    resnet = ResNet("basic", [1] * 4, widths, 3, len(design["scans"]), conv1_t_size=3, conv1_t_stride=stride)
    if not pooled:
        resnet.maxpool = torch.nn.Identity()  # what `no_max_pool` means, which the pyramid's wrapper does not heed
    layers = {f"layer{level + 1}": str(level) for level in range(first, len(channels))}
    features = BackboneWithFPN(resnet, layers, channels[first:], 2 * channels[0], 3, NoExtraLevel())
    return features, len(layers), np.array(stride) * 2 ** (len(channels) - 1 + pooled)


def build_detector(design: dict[str, Any]) -> RetinaNetDetector:
    features, levels, divisor = _build_features(design)
    anchors = AnchorGeneratorWithAnchorShape([2**level for level in range(levels)], design["object_sizes"])
    network = RetinaNet(3, design["classes"], len(design["object_sizes"]), features, divisor.tolist())
    detector = RetinaNetDetector(network.to(memory_format=torch.channels_last_3d), anchors)
    # On a fold that is not reported, this placed boxes better than the tutorial's smooth L1.
    detector.set_box_regression_loss(BoxGIoULoss(reduction="mean"), encode_gt=False, decode_pred=True)
    detector.set_atss_matcher(num_candidates=4, center_in_gt=False)
    detector.set_hard_negative_sampler(batch_size_per_image=64, positive_fraction=0.3, pool_size=20, min_neg=16)
    detector.set_box_selector_parameters(MIN_SCORE, CANDIDATES, nms_thresh=NMS_IOU, detections_per_img=100)
    window = -(-np.array(design["patch_size"]) // divisor) * divisor
    detector.set_sliding_window_inferer(window.tolist(), sw_batch_size=2 * design["batch_size"], overlap=0.25)
    return detector


def build_optimizer(detector: RetinaNetDetector) -> torch.optim.Optimizer:
    """AdamW, which learns far more than the tutorial's SGD in minutes."""
    return torch.optim.AdamW(detector.parameters(), LEARNING_RATE, foreach=True)


def compute_loss(detector: RetinaNetDetector, patches: torch.Tensor, targets: Any, *_: Any) -> torch.Tensor:
    """For one of our batches."""
    objects = [{"boxes": boxes[valid], "labels": classes[valid]} for boxes, classes, valid in zip(*targets[:3])]
    return sum(detector(patches, objects).values())


@torch.no_grad()
def detect_boxes(detector: RetinaNetDetector, image: torch.Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Boxes, classes and scores in a preprocessed (C, D, H, W) image."""
    result = detector.eval()([image], use_inferer=True)[0]
    return result["boxes"].double().numpy(), result["labels"].numpy(), result["labels_scores"].double().numpy()


@torch.no_grad()
def detect_with_ensemble(
    detector: RetinaNetDetector, image: torch.Tensor, design: dict[str, Any]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As `detect_boxes`, for each of the design's `folds` and mirrorings, on its `device` in mixed precision."""
    device, axes = torch.device(design["device"]), design["mirror_axes"]
    torch.backends.cudnn.benchmark = True
    detector, image, views = detector.to(device).eval(), image.to(device), []
    flips = [flip for count in range(len(axes) + 1) for flip in itertools.combinations(axes, count)]
    for flip in flips * design["folds"]:
        with torch.autocast(device.type, enabled=device.type == "cuda"):
            view = detector([image.flip([axis + 1 for axis in flip])], use_inferer=True)[0]
        boxes = view["boxes"].float()
        for axis in flip:
            boxes[:, [axis, axis + 3]] = image.shape[axis + 1] - boxes[:, [axis + 3, axis]]
        views.append((boxes, view["labels"], view["labels_scores"].float()))
    boxes, classes, scores = (torch.cat(parts).cpu() for parts in zip(*views))
    keep_indices = batched_nms(boxes, scores, classes, NMS_IOU)
    return boxes[keep_indices].double().numpy(), classes[keep_indices].numpy(), scores[keep_indices].double().numpy()


def predict_scan(directory: Path, scan: Path) -> None:
    """Writes `found.json`, with boxes as fractions of the scan along the standard axes."""
    design = json.loads((directory / "design.json").read_text())
    detector, foreground = build_detector(design), design["scans"][0]["foreground"]
    detector.load_state_dict(torch.load(directory / "weights.pt"))
    window = np.array([foreground["percentile_00_5"], foreground["percentile_99_5"]])
    steps = [
        transforms.LoadImage(reader="NibabelReader", ensure_channel_first=True),
        transforms.Orientation("SPL"),
        transforms.Spacing(design["spacing"], scale_extent=True, dtype=np.float32),
        transforms.ScaleIntensityRange(*window, *(window - foreground["mean"]) / foreground["std"], clip=True),
    ]
    image = transforms.Compose(steps)(scan).as_tensor()
    boxes, classes, scores = (
        detect_with_ensemble(detector, image, design) if "folds" in design else detect_boxes(detector, image)
    )
    result = boxes / np.tile(image.shape[1:], 2), classes, scores
    (directory / "found.json").write_text(json.dumps([part.tolist() for part in result]))


if __name__ == "__main__":
    predict_scan(*map(Path, sys.argv[1:]))
