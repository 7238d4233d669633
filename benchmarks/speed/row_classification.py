"""The 2D systems against timm and MONAI: training to their best accuracy, and predicting, as whole commands.

All use fold 0 of one table of labelled images, and the input size that nnattn plans. The radiographs are that table's
images, enlarged and given noise, as 16-bit PNG and as uncompressed DICOM.
"""

import json
import time
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np
import pydicom
from PIL import Image
from timing import BenchmarkOptions, Skipped, print_comparison, run_command, run_interleaved

from nnattn_classify.data.examples import CollectionSettings
from nnattn_classify.data.partitioning import partition_collection
from nnattn_core.files import read_json, write_json
from nnattn_core.io.tables import read_table

PEERS = {"timm": "timm's ResNet-18", "monai": "MONAI's DenseNet-121"}
MODELS = ("ag-sononet", "sononet")
PEER_SCRIPT = Path(__file__).with_name("classifier_peers.py")
FIRST_BUDGET_SECONDS, TARGET = 15, 2
IMAGE_COUNT, RADIOGRAPH_COUNT, DISTINCT_RADIOGRAPH_COUNT, RADIOGRAPH_SIZE = 10_000, 300, 30, (3000, 2500)


def write_radiograph(source: Path, path: Path) -> None:
    """The noise makes it as incompressible as a detector's output."""
    enlarged = np.asarray(Image.open(source).convert("F").resize(RADIOGRAPH_SIZE, Image.Resampling.BICUBIC))
    pixels = (257 * enlarged + np.random.default_rng(0).normal(0, 150, enlarged.shape)).clip(0, 65535).astype("uint16")
    if path.suffix == ".png":
        Image.fromarray(pixels).save(path)
        return
    dataset = pydicom.Dataset()
    dataset.SOPClassUID, dataset.Modality = pydicom.uid.DigitalXRayImageStorageForPresentation, "DX"
    dataset.set_pixel_data(pixels, "MONOCHROME2", 16)
    dataset.save_as(path, enforce_file_format=True)


def link_images(labels: dict[Path, str], count: int, directory: Path) -> dict[str, str]:
    """Repeat the images until there are `count`, and return the label of each link's name."""
    directory.mkdir()
    names = {}
    for index, (path, label) in zip(range(count), cycle(labels.items())):
        (directory / (name := f"{index}{path.suffix}")).symlink_to(path.resolve())
        names[name] = label
    return names


def train_models(setting: BenchmarkOptions, table: Path, splits: Path) -> list[int]:
    """Double each model's budget until it has every peer's best accuracy. Return the planned input size."""
    work, attempts = setting.work, {model: [] for model in MODELS}

    def train_model(model: str) -> None:
        budget = FIRST_BUDGET_SECONDS * 2 ** len(attempts[model])
        run, cache = work / f"{model}_{budget}", work / f"cache_{model}_{budget}"
        options = "--model", model, "--folds", 0, "--splits", splits, "--time", f"{budget}s", "--cache", cache
        seconds = run_command("nnattn", "train", table, "--out", run, *options).seconds
        attempts[model].append((seconds, read_json(run / "metrics.json")["accuracy"]))
        (work / model).unlink(missing_ok=True)
        (work / model).symlink_to(run)

    for model in MODELS:
        train_model(model)
    size, peer_results = read_json(work / MODELS[0] / "plan.json")["size"]["value"], {}
    for peer in PEERS:
        start_time, options = time.time(), ("--table", table, "--splits", splits, "--seconds", 60 * setting.minutes)
        output = run_command(
            "python", PEER_SCRIPT, "train", peer, work / f"{peer}.pt", *options, "--size", *size
        ).output
        epochs = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
        best = max(epochs, key=lambda epoch: epoch["accuracy"])
        peer_results[peer] = best["time"] - start_time, best["accuracy"]
    for model, results in attempts.items():
        target = max(accuracy for _, accuracy in peer_results.values()) - 1e-6
        while results[-1][1] < target and FIRST_BUDGET_SECONDS * 2 ** len(results) <= 60 * setting.minutes:
            train_model(model)
        history = ", ".join(f"{accuracy:.3f} in {seconds:.0f} s" for seconds, accuracy in results)
        for peer, (peer_seconds, peer_accuracy) in peer_results.items():
            seconds = next((seconds for seconds, accuracy in results if accuracy >= peer_accuracy - 1e-6), np.inf)
            note = f"Peer's accuracy {peer_accuracy:.3f}; ours {history}"
            print_comparison(f"Training `{model}`", PEERS[peer], [seconds], [peer_seconds], TARGET, note)
    return size


def compare_prediction(
    setting: BenchmarkOptions, title: str, images: Path, labels: dict[str, str], size: list[int]
) -> None:
    """A peer gets the faster of decoding in its main process and in a worker for each core."""
    work, out = setting.work, images.with_name(f"{images.name}_predictions")
    out.mkdir()
    commands = {m: partial(run_command, "nnattn", "predict", work / m, images, "--out", out / m) for m in MODELS}
    tables = {model: out / model / "predictions.csv" for model in MODELS} | {p: out / f"{p}.csv" for p in PEERS}
    worker_counts = (0, setting.threads)
    for peer in PEERS:
        options = "predict", peer, work / f"{peer}.pt", "--images", images, "--out", tables[peer], "--size", *size
        commands |= {
            (peer, n): partial(run_command, "python", PEER_SCRIPT, *options, "--workers", n) for n in worker_counts
        }
    rounds = run_interleaved(commands, setting.repeats or 2)
    seconds = {name: [result.seconds for result in results] for name, results in rounds.items()}
    accuracies = {
        name: np.mean([row.cells["label"] == labels[row.cells["image"]] for row in read_table(path, ("image",))[1]])
        for name, path in tables.items()
    }
    for model in MODELS:
        for peer, name in PEERS.items():
            peer_seconds = min((seconds[peer, count] for count in worker_counts), key=np.median)
            note = f"Accuracy {accuracies[model]:.3f} against {accuracies[peer]:.3f}"
            print_comparison(f"`{model}` on {title}", name, seconds[model], peer_seconds, TARGET, note)


def measure_row(setting: BenchmarkOptions) -> None:
    if not (table := setting.classification_data):
        raise Skipped("give --classification-data, a CSV file with the columns image and label")
    dataset, work = partition_collection(table, CollectionSettings(), None, None), setting.work
    write_json(splits := work / "splits.json", dataset.splits[:1])
    size = train_models(setting, table, splits)
    held_out = {
        case.image: case.labels[0] for case in dataset.metadata.dataset.cases if case.id in dataset.splits[0]["val"]
    }
    labels = link_images(held_out, IMAGE_COUNT, work / "images")
    compare_prediction(setting, f"{IMAGE_COUNT:,} images", work / "images", labels, size)
    for suffix, name in (("png", "PNG"), ("dcm", "DICOM")):
        radiographs = {}
        for index, (source, label) in zip(range(DISTINCT_RADIOGRAPH_COUNT), held_out.items()):
            write_radiograph(source, path := work / f"radiograph_{index}.{suffix}")
            radiographs[path] = label
        labels = link_images(radiographs, RADIOGRAPH_COUNT, work / suffix)
        compare_prediction(setting, f"{RADIOGRAPH_COUNT} radiographs, {name}", work / suffix, labels, size)
