"""The share of a training's time that validation, logging and the live report take, for each of the three tasks.

python benchmarks/watching.py DIRECTORY [--time 1m] [--classes 30] [--models nndetr,attention-unet,ag-sononet]

The data are phantoms. Validation and logging are wall time of the training thread, from history.csv. The report is
CPU time of its own thread, whose waits for the disk delay no step. The last line is the CPU time of one update of the
page for five folds of a day, with 30 classes.
"""

import argparse
import shutil
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import SimpleITK as sitk
from PIL import Image

import nnattn
from nnattn.report.live import LiveReport
from nnattn.tasks import get_task
from nnattn_core.files import read_json, write_json
from nnattn_core.runs import Run
from nnattn_core.training.history import read_rows, write_rows

DAY_ROW_COUNT = 2000  # one for each checkpoint, and one for every 500 of 250,000 steps


def draw_cubes(generator: np.random.Generator, shape: tuple[int, ...], labels: list[int], class_count: int) -> tuple:
    """Return a noisy image and its label map. A cube's brightness gives its class."""
    mask = np.zeros(shape, np.uint8)
    for label in labels:
        size = generator.integers(5, 12, len(shape))
        start = generator.integers(0, shape - size)
        mask[tuple(map(slice, start, start + size))] = label
    return 40 + (mask > 0) * (40 + 160 * (mask / class_count)) + generator.normal(0, 4, shape), mask


def write_datasets(directory: Path, class_count: int) -> tuple[Path, Path]:
    """Return a directory of scans, and one of 2D images in a subdirectory for each class."""
    generator, scans, images = np.random.default_rng(0), directory / "scans", directory / "images"
    names = {label: f"structure {label}" for label in range(1, class_count + 1)}
    for index in range(40):
        arrays = draw_cubes(generator, (32, 48, 48), generator.choice(list(names), 6).tolist(), class_count)
        for kind, array in zip(("imagesTr", "labelsTr"), arrays):
            (scans / kind).mkdir(parents=True, exist_ok=True)
            sitk.WriteImage(sitk.GetImageFromArray(array.astype(np.uint8)), scans / kind / f"case_{index:02}.nii.gz")
    write_json(scans / "dataset.json", {"modality": {"0": "MRI"}, "labels": {"0": "background", **names}})
    for index in range(600):
        label = index % max(class_count, 2) + (class_count > 1)
        (path := images / names.get(label, "normal") / f"{index}.png").parent.mkdir(parents=True, exist_ok=True)
        pixels = draw_cubes(generator, (48, 48), [label] * 3, class_count)[0]
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)
    return scans, images


def measure_training(dataset: Path, run: Run, model: str, duration: str) -> str:
    update_seconds, update_page = [], LiveReport.update_page

    def time_update(report: LiveReport) -> None:
        start_time = time.thread_time()
        update_page(report)
        update_seconds.append(time.thread_time() - start_time)

    shutil.rmtree(run.path, ignore_errors=True)
    start_time = time.perf_counter()
    with patch.object(LiveReport, "update_page", time_update):
        nnattn.train(dataset, out=run.path, model=model, folds=0, time=duration)
    report_fraction = sum(update_seconds) / (time.perf_counter() - start_time)
    rows = read_rows(run.get_fold("0").history_table)
    last, column = rows[-1], f"val_{next(iter(get_task(model).get_evaluator().metric_titles))}"
    final_score = read_json(run.path / "metrics.json")[column.removeprefix("val_")]
    fractions = [
        last["validation_seconds"] / last["seconds"],
        last["logging_seconds"] / last["seconds"],
        report_fraction,
    ]
    cells = [model, f"{last['seconds']:.0f} s", sum(column in row for row in rows), *(f"{x:.1%}" for x in fractions)]
    return f"| {' | '.join(map(str, cells))} | {last[column]:.2f} | {final_score:.2f} |"


def measure_long_run(source: Run, run: Run, model: str) -> float:
    """Return the CPU seconds of one update, on a copy of `source` whose five folds have the rows of a day."""
    shutil.rmtree(run.path, ignore_errors=True)
    shutil.copytree(source.path, run.path)
    last = read_rows(source.get_fold("0").history_table)[-1] | {f"val_dice/{n}": 0.1234567 for n in range(30)}
    for name in "01234":
        write_rows(run.get_fold(name).history_table, [last | {"step": 125 * n} for n in range(1, DAY_ROW_COUNT + 1)])
    report, start_time = LiveReport(run, get_task(model).get_evaluator(), "", model), time.thread_time()
    report.update_page()
    return time.thread_time() - start_time


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--time", default="1m")
    parser.add_argument("--classes", type=int, default=30)
    parser.add_argument("--models", default="nndetr,attention-unet,ag-sononet")
    args = parser.parse_args()
    nnattn.configure_allocator()
    directory = args.directory / f"{args.classes}_classes"
    datasets = write_datasets(directory, args.classes)
    print("| Model | Training | Validations | Validation | Logging | Report | Last `val_` score | Fold's score |")
    print("|---" * 8 + "|")
    for name in args.models.split(","):
        is_2d = get_task(name).name == "classification"
        print(measure_training(datasets[is_2d], Run(directory / name), name, args.time), flush=True)
    seconds = measure_long_run(Run(directory / name), Run(directory / "long"), name)
    print(f"One update of the page for five folds of a day: {seconds:.2f} s")
