"""Time `nnattn compare` on generated runs of U-Nets and of detectors, with an empty and with a filled cache.

python benchmarks/pooling.py --out DIR [--models 5 --seeds 5 --cases 500 --classes 20]

The scans are tiny, and each has one object of every class. A U-Net's run holds its cases' scores in metrics.json, as
after training. A detector's holds two boxes for each object, and no masks.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import time
from itertools import product
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from nnattn.tasks import get_task
from nnattn_core.data.layouts import DataSettings
from nnattn_core.data.metadata import DatasetMetadata, inspect_dataset
from nnattn_core.metrics.outcomes import OUTCOME_KEYS
from nnattn_core.metrics.segmentation import SCORES, VOXEL_KEYS
from nnattn_core.runs import FORMAT_VERSION

FOLD_COUNT, EDGE = 5, 4


def write_json(path: Path, content: object) -> None:
    """Without the package's fsync, which would dominate for this many files."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1))


def write_dataset(root: Path, case_count: int, class_count: int, generator) -> None:
    side = int(np.ceil(np.sqrt(class_count)))
    for case in range(case_count):
        cells = np.pad(generator.permutation(class_count) + 1, (0, side**2 - class_count)).reshape(1, side, side)
        labels = np.kron(cells, np.pad(np.ones([EDGE] * 3), 1)).astype(np.uint8)
        image = (10 * labels + generator.normal(0, 3, labels.shape)).astype(np.int16)
        for kind, array in (("imagesTr", image), ("labelsTr", labels)):
            (root / kind).mkdir(parents=True, exist_ok=True)
            sitk.WriteImage(sitk.GetImageFromArray(array), root / kind / f"case_{case:03}.nii.gz")
    names = {"0": "background"} | {str(label): f"organ {label}" for label in range(1, class_count + 1)}
    write_json(root / "dataset.json", {"modality": {"0": "MRI"}, "labels": names})


def draw_case_scores(class_ids, quality: float, generator) -> dict:
    rows = generator.normal(quality, 0.05, (len(class_ids), len(SCORES))).clip(0, 1).tolist()
    counts = dict.fromkeys((*VOXEL_KEYS, *OUTCOME_KEYS), 1)
    return {str(class_id): dict(zip(SCORES, row)) | counts for class_id, row in zip(class_ids, rows)}


def draw_detections(objects, quality: float, generator) -> dict:
    boxes = np.tile(objects.boxes, (2, 1)) + np.tile(generator.normal(0, 0.7, (2 * len(objects), 3)), 2)
    scores = generator.normal(np.repeat([quality, 0.5], len(objects)), 0.15).clip(0.01, 1)
    entries = zip(np.tile(objects.classes, 2).tolist(), scores.round(4).tolist(), boxes.round(3).tolist())
    return {"detections": [{"class_id": n, "score": s, "voxel_min": b[:3], "voxel_max": b[3:]} for n, s, b in entries]}


def write_run(path: Path, metadata: DatasetMetadata, model: str, variant: int, seed: int, generator) -> None:
    case_ids, quality = [case.id for case in metadata.cases], generator.normal(0.7 + 0.03 * variant, 0.005)
    request = {"seed": seed, "steps": 100 * (variant + 1), "tolerance_mm": 1}
    content = {"format_version": FORMAT_VERSION, "model": model, "request": request, "parameters": 1_000_000}
    write_json(
        path / "run.json", content | {"data_digest": metadata.digest, "plan": {"steps": {"value": request["steps"]}}}
    )
    write_json(path / "source.json", {"dataset": str(metadata.dataset.root)})
    held_out = [case_ids[fold::FOLD_COUNT] for fold in range(FOLD_COUNT)]
    write_json(path / "splits_final.json", [{"train": sorted({*case_ids} - {*ids}), "val": ids} for ids in held_out])
    for fold in range(FOLD_COUNT):
        write_json(path / f"fold_{fold}/history.json", {"seconds": 60})
    for index, case in enumerate(metadata.cases):
        name = get_task(model).prediction_name.format(case=case.id)
        fold_file, pooled_file = path / f"fold_{index % FOLD_COUNT}/predictions" / name, path / "predictions" / name
        if model == "nndetr":
            write_json(fold_file, draw_detections(case.objects, quality, generator))
        else:
            link_file(case.source.mask, fold_file)
        link_file(fold_file, pooled_file)
    if model == "unet":
        by_case = {case: draw_case_scores(metadata.dataset.rule.classes, quality, generator) for case in case_ids}
        write_json(path / "metrics.json", dict.fromkeys(SCORES) | {"tolerance_mm": 1, "by_case": by_case})


def link_file(source: Path, destination: Path) -> None:
    destination.parent.mkdir(exist_ok=True)
    os.link(source, destination)


def time_command(*arguments: object) -> str:
    start, before = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([sys.executable, "-m", "nnattn", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    return f"{time.perf_counter() - start:.1f} s ({cpu_seconds:.1f} s of CPU)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="a new directory")
    parser.add_argument("--only", choices=["unet", "nndetr"])
    for name, default in {"models": 5, "seeds": 5, "cases": 500, "classes": 20}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args, generator = parser.parse_args(), np.random.default_rng(0)
    (out := args.out.resolve()).mkdir(parents=True)
    write_dataset(out / "data", args.cases, args.classes, generator)
    (cache := out / "cache").mkdir()
    metadata = inspect_dataset(out / "data", DataSettings(), cache)
    for model in [args.only] if args.only else ["unet", "nndetr"]:
        runs = []
        for variant, seed in product(range(args.models), range(args.seeds)):
            runs.append(out / f"{model}{variant}-seed{seed}")
            write_run(runs[-1], metadata, model, variant, seed, generator)
        for title in ("first call", "cached scores"):
            duration = time_command("compare", *runs, "--out", out / f"{model}_comparison", "--cache", cache)
            print(f"{model}, {title}: {duration}", flush=True)


if __name__ == "__main__":
    main()
