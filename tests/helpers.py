import json
import re
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import torch
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.transform import Rotation

from nnattn_core.boxes import Detections
from nnattn_core.geometry import Grid
from nndet_detr.planning.plan import Plan

TESTS_DIRECTORY = Path(__file__).parent
REPOSITORY_ROOT = TESTS_DIRECTORY.parent
TINY = {"patch_size": [16, 24, 24], "batch_size": 4, "width": 32}


def build_tiny_plan(model="nndetr", **overrides):
    values = {
        "model": model,
        "backbone": "residual",
        "feed_forward": 64,
        "encoder_layers": 0,
        "dropout": 0.0,
        "denoising_queries": 0,
        "object_share": 2 / 3,
        "scaling": [0.8, 1.25],
        "optimizer": "muon",
        "weight_decay": 0.05,
        "gradient_clip": 1.0,
        "spacing": [1, 1, 1],
        "patch_size": [16, 24, 32],
        "batch_size": 2,
        "strides": [[1, 2, 2], [2, 2, 2], [2, 2, 2]],
        "kernels": [[3, 3, 3]] * 3,
        "channels": [16, 16, 32],
        "first_level": 0,
        "width": 32,
        "heads": 4,
        "decoder_layers": 2,
        "queries": 12,
        "mirror_axes": [0, 1, 2],
        "rotation_degrees": [20, 20, 20],
        "learning_rate": 4e-3,
        "steps": 100,
    }
    if model != "nndetr":
        values |= {"encoder_layers": 1, "first_level": 2, "learning_rate": 2e-3}
    if model == "dino":
        values |= {"first_level": 0, "denoising_queries": 8, "strides": [[2, 4, 4], [2, 2, 2], [2, 2, 2]]}
    return Plan(**values | overrides)


def write_image(path, array, spacing=(1, 1, 1), origin=(0, 0, 0), direction=None):
    """`array` is indexed (i, j, k)."""
    image = sitk.GetImageFromArray(np.ascontiguousarray(array.T))
    image.SetSpacing([float(x) for x in spacing])
    image.SetOrigin([float(x) for x in origin])
    image.SetDirection((np.eye(3) if direction is None else direction).ravel().tolist())
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(image, str(path))
    return path


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def strip_base64(page):
    """Remove embedded images, whose base64 text contains any short word by chance."""
    return re.sub(r";base64,[A-Za-z0-9+/=]+", "", page)


def draw_boxes(shape, boxes, values):
    mask = np.zeros(shape, np.int32)
    for bounds, value in zip(boxes, values):
        mask[tuple(map(slice, bounds[:3], bounds[3:]))] = value
    return mask


def write_blobs(directory, cases, names=("bright", "dark"), values=(1, 3)):
    """A Decathlon task. Each scan has a bright box of label 1 and a dark one of label 3."""
    random = np.random.default_rng(0)
    for index in range(cases):
        low = random.integers(1, [7, 18, 10], (2, 3)) + np.outer(random.permutation(2), [16, 0, 0])
        mask = draw_boxes((32, 28, 18), np.hstack([low, low + random.integers(4, 8, (2, 3))]), values)
        image = (100 + 60 * (mask == 1) - 60 * (mask == values[1]) + random.normal(0, 8, mask.shape)).astype(np.int16)
        for kind, array in (("imagesTr", image), ("labelsTr", mask)):
            write_image(directory / kind / f"case_{index:02d}.nii.gz", array, (1, 1, 1.25), (10, -20, 30))
    labels = {"0": "background", "1": names[0], str(values[1]): names[1]}
    write_json(directory / "dataset.json", {"modality": {"0": "MRI"}, "labels": labels})
    return directory


def build_detections(boxes, scores, classes=None):
    classes = [0] * len(scores) if classes is None else classes
    return Detections(np.array(boxes, float).reshape(-1, 6), np.array(classes, int), np.array(scores, float))


def write_plain_prediction(directory, case, boxes, scores, classes):
    """A prediction as another tool would write it: without `grid` and `objects`."""
    records = [
        {"class_id": label, "score": score, "voxel_min": bounds[:3], "voxel_max": bounds[3:]}
        for bounds, score, label in zip(boxes, scores, classes)
    ]
    write_json(directory / f"{case}.json", {"case": case, "frame": "LPS", "detections": records})


class OracleDetector(torch.nn.Module):
    """An oracle detector: predicts the bounding box of each value in a patch, up to the query count."""

    fixed_queries = False

    def __init__(self, jitter=0.0):
        super().__init__()
        self.jitter, self.random = jitter, np.random.default_rng(0)
        self.label_shift = torch.zeros(3)

    def detect(self, patches, queries):
        scores, boxes = torch.zeros(len(patches), queries, 1), torch.zeros(len(patches), queries, 6)
        for index, patch in enumerate(patches[:, 0].round().int().numpy()):
            for query, region in enumerate(list(filter(None, ndimage.find_objects(patch)))[:queries]):
                bounds = np.array([axis.start for axis in region] + [axis.stop for axis in region])
                scores[index, query] = 0.95
                boxes[index, query] = torch.tensor(bounds + self.random.uniform(-1, 1, 6) * self.jitter)
        return scores, boxes


def generate_triples(elements):
    return st.lists(elements, min_size=3, max_size=3).map(np.array)


@st.composite
def generate_boxes(draw, shape):
    low = [draw(st.integers(0, n - 1)) for n in shape]
    return np.array(low + [draw(st.integers(start + 1, n)) for start, n in zip(low, shape)])


@st.composite
def generate_grids(draw, tilt=0.35):
    """Any axis order and flips, oblique by up to `tilt` radians an axis, with anisotropic voxels."""
    axes = np.eye(3)[:, draw(st.permutations(range(3)))] * draw(generate_triples(st.sampled_from([-1, 1])))
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_rotvec(draw(generate_triples(st.floats(-tilt, tilt)))).as_matrix() @ axes
    affine[:3, :3] *= draw(generate_triples(st.floats(0.4, 5)))
    affine[:3, 3] = draw(generate_triples(st.floats(-200, 200)))
    return Grid(tuple(draw(generate_triples(st.integers(1, 12))).tolist()), affine)
