"""AG-Sononet's boxes from image labels alone, by each method, on images with reference boxes and on displaced copies.

python benchmarks/attention/boxes.py PLANES BOXES.csv --out DIR [--steps 600] [--seeds 0,1,2]

It trains with `nnattn benchmark`. Every third image, from the first, served to choose the contour search's constants,
and is not scored. A displaced copy is shrunk to between 50% and 70%, and placed at random on black.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from seeded_runs import parse_arguments, train_seeds

from nnattn.tasks.classification.explanations import compute_box
from nnattn_classify.boxes import compute_paired_iou
from nnattn_classify.data.examples import Example
from nnattn_classify.data.layouts import read_collection
from nnattn_classify.pipeline.predictor import Predictor
from nnattn_classify.pipeline.system import System
from nnattn_core.errors import Problems
from nnattn_core.runs import Run

METHODS = ("contour", "attention")


def displace_cases(cases: list[Example], directory: Path) -> list[Example]:
    directory.mkdir(exist_ok=True)
    generator, displaced = np.random.default_rng(0), []
    for index, case in enumerate(cases):
        image, path = Image.open(case.image), directory / f"{index}.png"
        size = (generator.uniform(0.5, 0.7) * np.array(image.size)).round().astype(int)
        offset, canvas = generator.integers(image.size - size + 1), Image.new(image.mode, image.size)
        canvas.paste(image.resize(tuple(size), Image.Resampling.BILINEAR), tuple(offset))
        canvas.save(path)
        displaced.append(
            replace(case, image=path, box=tuple(case.box * np.tile(size / image.size, 2) + np.tile(offset, 2)))
        )
    return displaced


def predict_boxes(run: Run, cases: list[Example]) -> np.ndarray:
    """Return (methods, cases, 4)."""
    system = System.from_run(run)
    predictor = Predictor.from_folds(system, run.list_trained_folds(), torch.device("cpu"))
    plans = [replace(system.plan, boxes=method) for method in METHODS]
    return np.stack(list(predictor(cases, lambda result: [compute_box(result, plan) for plan in plans], Problems())), 1)


def print_scores(title: str, boxes_by_run: list[np.ndarray], cases: list[Example]) -> None:
    overlaps = np.array([compute_paired_iou(boxes, np.array([case.box for case in cases])) for boxes in boxes_by_run])
    means = np.random.default_rng(0).choice(overlaps.mean(0), (1000, len(cases))).mean(1)
    low, high = np.percentile(means, [2.5, 97.5])
    by_run = ", ".join(f"{mean:.3f}" for mean in overlaps.mean(1))
    print(f"| {title} | {overlaps.mean():.3f} ({low:.3f} to {high:.3f}) | {by_run} | {(overlaps > 0.5).mean():.0%} |")


def main() -> None:
    arguments = parse_arguments(__doc__, ["dataset", "boxes"], default_steps=600)
    runs, scores = train_seeds(arguments.dataset, "ag-sononet", arguments)
    cases = [case for index, case in enumerate(read_collection(arguments.boxes, Problems()).cases) if index % 3]
    print(f"Accuracy {scores['accuracy']:.3f}; {len(cases)} boxes\n\n| Boxes | Mean IoU | By seed | Over 0.5 |")
    for name, subset in (("Original", cases), ("Displaced", displace_cases(cases, arguments.out / "displaced"))):
        boxes = np.stack([predict_boxes(run, subset) for run in runs], 1)
        for method, boxes_by_run in zip(METHODS, boxes):
            print_scores(f"{name}, {method}", boxes_by_run, subset)
        central = np.array([np.tile(Image.open(case.image).size, 2) * [0.25, 0.25, 0.75, 0.75] for case in subset])
        print_scores(f"{name}, the central half of each axis", [central], subset)


if __name__ == "__main__":
    main()
