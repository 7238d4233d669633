"""Default `nnattn predict` with an export against its run, from file to file, and the scores of both.

The row briefly trains a detector and a U-Net on generated scans, and predicts the same scans, so its scores only
compare the runtimes. For a trained model and its held-out scans:

python benchmarks/speed/row_onnx.py RUN SCANS LABELS [--repeats 2]
"""

import argparse
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from ct_phantom import write_training_scans
from row_ensemble import UNET_SETTINGS
from row_scan import CHOICES
from timing import BenchmarkOptions, print_comparison, run_command, run_interleaved

import nnattn

SCAN_COUNT, STEP_COUNT, DEFAULT_REPEATS, TARGET = 5, 100, 2, 1.5
SETTINGS_BY_MODEL = {"nndetr": CHOICES, "unet": UNET_SETTINGS}
SCORE_KEYS = "ap_iou_0.1", "ap_iou_0.5", "dice"


def compare_runtimes(description: str, run: Path, scans: Path, labels: Path, repeats: int) -> None:
    with TemporaryDirectory() as directory:
        work = Path(directory)
        models = {"onnx": nnattn.export(run, out=work / "export"), "torch": run}
        commands = {
            name: partial(run_command, "nnattn", "predict", model, scans, "--out", work / name, "--device", "cpu")
            for name, model in models.items()
        }
        rounds = run_interleaved(commands, repeats)
        scores = {name: nnattn.evaluate(work / name, labels) for name in models}
    notes = [
        f"{key} {scores['onnx'][key]:.4f} against {scores['torch'][key]:.4f}"
        for key in SCORE_KEYS
        if key in scores["onnx"]
    ]
    onnx_seconds, torch_seconds = ([result.seconds for result in rounds[name]] for name in models)
    print_comparison(description, "Its run, on torch", onnx_seconds, torch_seconds, TARGET, "; ".join(notes))


def measure_row(setting: BenchmarkOptions) -> None:
    dataset, repeats = write_training_scans(setting.work, SCAN_COUNT), setting.repeats or DEFAULT_REPEATS
    for model, settings in SETTINGS_BY_MODEL.items():
        run = setting.work / model
        nnattn.train(dataset, out=run, model=model, folds=0, steps=STEP_COUNT, settings=settings)
        description = f"An export of `{model}`, {SCAN_COUNT} small scans"
        compare_runtimes(description, run, dataset / "imagesTr", dataset / "labelsTr", repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("run", "scans", "labels"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--repeats", type=int, default=DEFAULT_REPEATS)
    compare_runtimes("An export", **vars(parser.parse_args()))


if __name__ == "__main__":
    main()
