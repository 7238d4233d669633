"""How nnDETR's step and default `predict` grow with the objects in a scan, and `evaluate` on 100 classes.

Each object count has a run of its own, with the default plan. It is trained first, since the scores decide how many
queries and masks a prediction has.
"""

from pathlib import Path

import numpy as np
from detectors import DetectionSetup
from timing import BenchmarkOptions, make_timer, run_command, run_interleaved

import nnattn
from nnattn_core import boxes as box
from nnattn_core.boxes import Detections
from nnattn_core.data.layouts import DataSettings
from nnattn_core.data.objects import ObjectRule
from nnattn_core.data.partitioning import partition_dataset
from nnattn_core.files import write_json
from nnattn_core.geometry import Grid
from nnattn_core.io.detections import write_prediction
from nnattn_core.io.images import write_image
from nnattn_core.masks import Mask, to_object_array
from nnattn_core.process_state import configure_malloc
from nnattn_core.runs import Run, get_cache_directory
from nnattn_core.thresholds import Thresholds
from nndet_detr.pipeline.detector import Detector
from nndet_detr.pipeline.fitting import build_step_module

GRID = Grid((56, 56, 48), np.eye(4))
OBJECT_COUNTS, TRAINING_STEPS = (20, 200, 2000), 80
LATTICE_SPACING = 4  # in voxels; objects are 2 or 3 wide, so they never touch
CASE_COUNT, CLASS_COUNT, OBJECTS_PER_CLASS, DETECTIONS_PER_OBJECT = 5, 100, 2, 5
EVALUATE_LIMIT_SECONDS = 2


def measure_row(setting: BenchmarkOptions) -> None:
    seconds = np.array([_measure_detector(setting, count) for count in OBJECT_COUNTS])
    for name, factors in zip(("Step", "`predict`"), (seconds[1:] / seconds[:-1]).T):
        growth = ", then ".join(f"{factor:.1f}x" for factor in factors)
        verdict = "at most 10x" + (", **missed**" if factors.max() > 10 else "")
        _print_row(f"{name}, for 10 times the objects", growth, verdict, "")
    _measure_evaluation(setting)


def _print_row(work: str, result: str, verdict: str, note: str) -> None:
    print("", work, "", result, "", "", verdict, note, "", sep=" | ", flush=True)


def _generate_boxes(random: np.random.Generator, count: int) -> np.ndarray:
    lattice_shape, sizes = np.array(GRID.shape) // LATTICE_SPACING, random.integers(2, LATTICE_SPACING, (count, 3))
    sites = np.transpose(np.unravel_index(random.choice(lattice_shape.prod(), count, replace=False), lattice_shape))
    starts = LATTICE_SPACING * sites + random.integers(0, LATTICE_SPACING - sizes)
    return box.from_corners(starts, starts + sizes)


def _write_case(directory: Path, split: str, name: str, boxes: np.ndarray, classes: np.ndarray, seed: int) -> None:
    labels = np.zeros(GRID.shape, np.uint8)
    for bounds, class_id in zip(boxes, classes):
        labels[tuple(map(slice, bounds[:3], bounds[3:]))] = class_id
    image = np.random.default_rng(seed).normal(100 * (labels > 0), 25).astype(np.int16)
    write_image(directory / f"images{split}" / f"{name}.nii.gz", image, GRID)
    write_image(directory / f"labels{split}" / f"{name}.nii.gz", labels, GRID)


def _write_description(directory: Path, classes: dict[int, str]) -> None:
    write_json(directory / "dataset.json", {"modality": {"0": "synthetic"}, "labels": {0: "background", **classes}})


def _measure_detector(setting: BenchmarkOptions, object_count: int) -> tuple[float, float]:
    """Print and return the seconds of a step and of the whole `predict` command."""
    data, run = setting.work / f"data_{object_count}", setting.work / f"run_{object_count}"
    random = np.random.default_rng(object_count)
    for index, split in enumerate(("Tr", "Tr", "Tr", "Ts")):
        _write_case(data, split, f"case{index}", _generate_boxes(random, object_count), np.ones(object_count), index)
    _write_description(data, {1: "lesion"})

    configure_malloc(of_any_size=True)  # as `nnattn train` does
    nnattn.train(data, out=run, folds="all", steps=TRAINING_STEPS, device="cpu")
    detector = Detector.from_run(Run(run))
    dataset = partition_dataset(data, DataSettings(), None, get_cache_directory(None), use_folds=False)
    batch = DetectionSetup(dataset.metadata, detector, list(dataset.patients)).build_batches()[0]
    module = build_step_module(detector, [0])
    module.advance_schedule()
    step_seconds = np.median(run_interleaved({"step": make_timer(lambda: module.run_step(batch))}, 5, 1)["step"])
    configure_malloc()
    plan = detector.plan
    note = f"{plan.batch_size} patches of {' x '.join(map(str, plan.patch_size))}, {plan.queries} queries"
    _print_row(f"Step, {object_count} objects in a scan", f"{step_seconds:.3g} s", "", note)

    outputs = [setting.work / f"predictions_{object_count}_{index}" for index in range(setting.repeats or 1)]
    results = [run_command("nnattn", "predict", run, data / "imagesTs", "--out", output) for output in outputs]
    predict_seconds = np.median([result.seconds for result in results])
    scores = nnattn.evaluate(outputs[0], data / "labelsTs")
    note = f"{results[0].peak_gb:.2f} GB; AP at IoU 0.1 {scores['ap_iou_0.1']:.3f}"
    _print_row(f"`predict`, {object_count} objects", f"{predict_seconds:.3g} s", "", note)
    return float(step_seconds), float(predict_seconds)


def _measure_evaluation(setting: BenchmarkOptions) -> None:
    data, predictions, random = setting.work / "classes", setting.work / "detections", np.random.default_rng(0)
    rule = ObjectRule({class_id: f"class {class_id}" for class_id in range(1, CLASS_COUNT + 1)})
    thresholds = Thresholds(dict.fromkeys(rule.classes, 0.5), "Fixed.")
    classes = np.repeat(list(rule.classes), OBJECTS_PER_CLASS)
    for index in range(CASE_COUNT):
        # An object's first detection is exact, and the others are false positives that tend to score lower.
        boxes = _generate_boxes(random, DETECTIONS_PER_OBJECT * len(classes))
        _write_case(data, "Tr", f"case{index}", boxes[: len(classes)], classes, index)
        scores = random.uniform(0.01, 0.6, len(boxes)) + 0.4 * (np.arange(len(boxes)) < len(classes))
        masks = to_object_array([Mask(bounds[:3], np.ones(box.get_sizes(bounds), bool)) for bounds in boxes])
        detections = Detections(boxes.astype(float), np.tile(classes, DETECTIONS_PER_OBJECT), scores, masks)
        write_prediction(predictions, f"case{index}", detections, GRID, rule, thresholds)
    _write_description(data, rule.classes)
    seconds = [run_command("nnattn", "evaluate", predictions, data).seconds for _ in range(setting.repeats or 3)]
    verdict = f"{EVALUATE_LIMIT_SECONDS} s" + (", **missed**" if np.median(seconds) > EVALUATE_LIMIT_SECONDS else "")
    note = f"{len(classes)} objects and {len(boxes)} detections with masks in each case"
    _print_row(f"`evaluate`, {CASE_COUNT} cases of {CLASS_COUNT} classes", f"{np.median(seconds):.3g} s", verdict, note)
