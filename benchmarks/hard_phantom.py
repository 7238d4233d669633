"""Write the hard phantom as an nnU-Net dataset, and print the scores of the best intensity threshold on fold 0.

python benchmarks/hard_phantom.py Dataset900_HardPhantom

Each of the three folds trains on 10 scans and holds out 10. Choose settings on folds 1 and 2, which never use the
held-out scans of fold 0.
"""

import argparse
import itertools
from pathlib import Path

import cc3d
import numpy as np
import SimpleITK as sitk

from nnattn_core.boxes import Detections
from nnattn_core.data.brain_phantom import write_brain_phantom
from nnattn_core.data.objects import Objects
from nnattn_core.files import write_json
from nnattn_core.metrics.detection import build_scorer
from nnattn_core.metrics.matching import match_detections

THRESHOLDS = (1.15, 1.2, 1.25, 1.3, 1.35, 1.4)  # multiples of the head's median intensity
MINIMUM_VOXEL_COUNTS = (1, 3, 8, 16)


def find_components(mask: np.ndarray, intensities: np.ndarray, minimum_voxel_count: int = 1) -> Detections:
    """Return the boxes of the 26-connected components, scored by their mean intensity."""
    components = cc3d.connected_components(mask, connectivity=26)
    statistics = cc3d.statistics(components)
    boxes = np.array(
        [[s.start for s in row] + [s.stop for s in row] for row in statistics["bounding_boxes"][1:]], float
    )
    voxel_counts = statistics["voxel_counts"][1:]
    scores = np.bincount(components[mask], intensities[mask])[1:] / voxel_counts
    return Detections(boxes.reshape(-1, 6), np.ones(len(scores), int), scores)[voxel_counts >= minimum_voxel_count]


def read_case(dataset: Path, case_id: str) -> tuple[np.ndarray, Objects]:
    names = f"imagesTr/{case_id}_0000.nii.gz", f"labelsTr/{case_id}.nii.gz"
    image, labels = (sitk.GetArrayFromImage(sitk.ReadImage(dataset / name)) for name in names)
    lesions = find_components(labels > 0, image)
    return image / np.median(image[image > 0]), Objects(lesions.boxes, lesions.classes)


def score_threshold(cases: list[tuple[np.ndarray, Objects]], threshold: float, voxel_count: int) -> dict[str, float]:
    detections = [find_components(image > threshold, image, voxel_count) for image, _ in cases]
    matches = match_detections(detections, [objects for _, objects in cases])
    return build_scorer(matches, [1], (0, np.inf), nndetection=False)(np.ones(len(cases)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset", type=Path, help="a new directory")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    args.dataset.mkdir(parents=True)
    case_ids = write_brain_phantom(args.dataset, 30, args.seed)
    first, second, third = case_ids[:10], case_ids[10:20], case_ids[20:]
    splits = [{"train": first, "val": third}, {"train": first, "val": second}, {"train": second, "val": first}]
    write_json(args.dataset / "splits_final.json", splits)
    training, held_out = ([read_case(args.dataset, case_id) for case_id in subset] for subset in (first, third))
    settings = itertools.product(THRESHOLDS, MINIMUM_VOXEL_COUNTS)
    best = max(settings, key=lambda setting: score_threshold(training, *setting)["ap_iou_0.1"])
    scores = score_threshold(held_out, *best)
    print(f"Above {best[0]} times the median, in components of at least {best[1]} voxels:", end=" ")
    print(f"AP {scores['ap_iou_0.1']:.3f} at IoU 0.1, {scores['ap_iou_0.5']:.3f} at IoU 0.5")
