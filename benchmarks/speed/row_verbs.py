"""Every verb through the command, Python and the hosts, each as a new process, on small and large generated inputs.

Training takes a few steps and the large scans get a coarse spacing, so the times are those around the network.
The command and Python run at the same time, each with half the threads; a host then gets all of them.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import cc3d
import numpy as np
from nnunet_task import NAME, Labelled, build_ras_grid, get_nnunet_variables, plan_and_preprocess, write_task
from row_preprocessing import generate_chest_ct
from timing import BenchmarkOptions, run_command

import nnunet_ag
from nnattn_classify.phantom import write_pairs
from nnattn_core.data.phantom import Phantom
from nnattn_core.files import read_json, write_json
from nnattn_core.io.images import write_image

STEPS, SMALL_SCAN_COUNT, IMAGE_COUNT = 3, 10, 40
SMALL_PHANTOM = Phantom(shape=(20, 32, 32), sizes=(3, 10), lesions=4, vessels=2)
LARGE_SCANS = [((512, 512, 300), (0.7, 0.7, 1.0)), ((512, 512, 240), (0.8, 0.8, 1.25))]
LARGE_SETTINGS = {"spacing": [8, 8, 8]}
COMMAND, PYTHON, NNUNET, NNDETECTION = INTERFACES = "Command", "Python", "nnU-Net", "nnDetection"
PYTHON_CALL = (
    "import json, sys, nnattn; getattr(nnattn, sys.argv[1])(*json.loads(sys.argv[2]), **json.loads(sys.argv[3]))"
)
DETECTOR, UNET, CLASSIFIER = "nndetr", "attention-unet", "ag-sononet"
HostTime = tuple[str, float]


class Call(NamedTuple):
    verb: str
    model: str
    arguments: list[Any]
    options: dict[str, Any]


def time_call(call: Call, interface: str, **variables: object) -> float:
    if interface == PYTHON:
        arguments = ["-c", PYTHON_CALL, call.verb, *(json.dumps(part, default=str) for part in call[2:])]
        return run_command("python", *arguments, **variables).seconds
    arguments = [call.verb, *np.hstack([[], *call.arguments])]
    for name, value in call.options.items():
        if name == "settings":
            arguments += [f"--set={key}={json.dumps(item)}" for key, item in value.items()]
        else:
            arguments += [f"--{name}", value]
    return run_command("nnattn", *arguments, **variables).seconds


def iterate_model_calls(model: str, data: Path, directory: Path, **options: Any) -> Iterator[Call]:
    run, predictions = directory / model, directory / f"{model}-predictions"
    yield Call("train", model, [data], {"out": run, "model": model, "steps": STEPS, **options})
    yield Call("predict", model, [run, data / ("images" if model == CLASSIFIER else "imagesTr")], {"out": predictions})
    yield Call("evaluate", model, [predictions, data], {})


def iterate_small_calls(data: Path, directory: Path) -> Iterator[Call]:
    yield Call("check", "", [data], {})
    for model in (DETECTOR, UNET):
        yield from iterate_model_calls(model, data, directory, folds=0)
        yield Call("export", model, [directory / model], {"out": directory / f"{model}-export"})
    options = {"out": directory / "benchmark", "models": "detr", "folds": 0, "steps": STEPS}
    yield Call("benchmark", "detr", [data], options)
    runs = [directory / DETECTOR, directory / "benchmark" / data.name / "detr"]
    yield Call("compare", DETECTOR, [runs], {"out": directory / "comparison"})


def iterate_large_calls(data: Path, directory: Path) -> Iterator[Call]:
    write_json(splits := directory / "splits.json", [{"train": ["case001"], "val": ["case002"]}])  # too few for 5 folds
    yield Call("check", "", [data], {"splits": splits})
    for model in (DETECTOR, UNET):
        yield from iterate_model_calls(model, data, directory, folds="all", settings=LARGE_SETTINGS)


def iterate_image_calls(data: Path, directory: Path) -> Iterator[Call]:
    yield Call("check", "", [data], {})
    yield from iterate_model_calls(CLASSIFIER, data, directory, folds=0)


def iterate_demo_calls(_: Path, directory: Path) -> Iterator[Call]:
    yield Call("demo", DETECTOR, [], {"out": directory, "time": "1s"})


def time_nnunet(work: Path, threads: int) -> Iterator[HostTime]:
    """The gated trainer is loaded by `nnUNet_extTrainer`, since `nnattn register` would change the installation."""
    variables = get_nnunet_variables(work) | {"nnUNet_extTrainer": Path(nnunet_ag.__file__).with_name("external")}
    preprocessing_seconds = plan_and_preprocess(work, threads).seconds
    plans = read_json(path := work / "preprocessed" / NAME / "nnUNetPlans.json")
    schedule = {"num_epochs": 1, "num_iterations_per_epoch": STEPS, "num_val_iterations_per_epoch": 1}
    plans["configurations"]["3d_fullres"] |= schedule
    write_json(path, plans)
    options = "-tr", "nnUNetTrainerAttentionGated", "-device", "cpu"
    training = run_command(
        "nnUNetv2_train", 1, "3d_fullres", 0, *options, nnUNet_n_proc_DA=0, nnUNet_def_n_proc=threads, **variables
    )
    yield "train", preprocessing_seconds + training.seconds
    arguments = "-d", 1, "-c", "3d_fullres", "-f", 0, "-i", work / "raw" / NAME / "imagesTr", "-o", work / "nnunet"
    yield "predict", run_command("nnUNetv2_predict", *arguments, *options, "-npp", 1, "-nps", 1, **variables).seconds


def time_nndetection(python: Path, directory: Path, cases: list[Labelled], threads: int) -> Iterator[HostTime]:
    """nnattn must be installed in the environment of `python`, or be on `PYTHONPATH`."""
    task, model = directory / "data/Task001_Speed", "NnattnNnDETR_NnattnD3V001_3d"
    for index, (scan, labels, grid) in enumerate(cases):
        instances = cc3d.connected_components(labels)
        classes = dict(zip(instances[labels > 0].tolist(), (labels[labels > 0] - 1).tolist()))
        for split in ("Tr", "Ts"):
            write_image(task / f"raw_splitted/images{split}/case{index}_0000.nii.gz", scan[0], grid)
            write_image(task / f"raw_splitted/labels{split}/case{index}.nii.gz", instances.astype(np.uint8), grid)
            write_json(task / f"raw_splitted/labels{split}/case{index}.json", {"instances": classes})
    description = {"task": task.name, "dim": 3, "target_class": None, "test_labels": True}
    write_json(task / "dataset.json", description | {"labels": {0: "bright", 1: "dark"}, "modalities": {0: "MR"}})
    variables = {"det_data": task.parent, "det_models": directory / "models", "det_num_threads": threads}
    variables["OMP_NUM_THREADS"] = 1  # nnDetection requires it; its forked loaders hang otherwise

    def time_command(name: str, *arguments: object) -> float:
        return run_command(python.absolute().with_name(f"nndet_{name}"), *arguments, **variables).seconds

    schedule = {"max_num_epochs": 1, "num_train_batches_per_epoch": STEPS, "num_val_batches_per_epoch": 1}
    overrides = [f"trainer_cfg.{key}={value}" for key, value in schedule.items()]
    seconds = time_command("prep", 1, "-o", "train=nnattn_nndetr", "-np", threads, "-npp", threads)
    seconds += time_command("unpack", task / "preprocessed/NnattnD3V001_3d/imagesTr", threads)
    yield "train", seconds + time_command("train", 1, "-o", "train=nnattn_nndetr", *overrides, "--sweep")
    yield "predict", time_command("predict", 1, model, "-f", 0, "-npp", threads)
    yield "evaluate", time_command("eval", 1, model, 0, "--boxes", "--test")


def generate_small_cases() -> list[Labelled]:
    grid = build_ras_grid(SMALL_PHANTOM.shape[::-1], SMALL_PHANTOM.spacing[::-1])
    pairs = (SMALL_PHANTOM.generate_scan(np.random.default_rng([15, index])) for index in range(SMALL_SCAN_COUNT))
    return [(scan.T[None], labels.T, grid) for scan, labels in pairs]


def measure_row(setting: BenchmarkOptions) -> None:
    work, small_cases, small_name = setting.work, generate_small_cases(), f"{SMALL_SCAN_COUNT} small scans"
    large_data = write_task(work / "large", (generate_chest_ct(*scan) for scan in LARGE_SCANS), ["CT"])
    write_pairs(work / "pairs", IMAGE_COUNT)
    inputs = {
        small_name: (iterate_small_calls, write_task(work / "raw" / NAME, small_cases, ["MR"])),
        f"{len(LARGE_SCANS)} CT scans": (iterate_large_calls, large_data),
        f"{IMAGE_COUNT} 2D images": (iterate_image_calls, work / "pairs"),
        "Its phantom": (iterate_demo_calls, work),
    }
    times: dict[tuple[str, str, str], dict[str, float]] = defaultdict(dict)
    threads = max(setting.threads // 2, 1)

    def time_interface(interface: str) -> dict[tuple[str, str, str], float]:
        variables = {"NNATTN_CACHE": work / f"{interface}-cache", "OMP_NUM_THREADS": threads}
        return {
            (name, call.verb, call.model): time_call(call, interface, **variables)
            for index, (name, (iterate_calls, data)) in enumerate(inputs.items())
            for call in iterate_calls(data, work / f"{interface}{index}")
        }

    with ThreadPoolExecutor(min(setting.threads, 2)) as pool:
        for interface, seconds_by_call in zip((COMMAND, PYTHON), pool.map(time_interface, (COMMAND, PYTHON))):
            for key, seconds in seconds_by_call.items():
                times[key][interface] = seconds
    for verb, seconds in time_nnunet(work, setting.threads):
        times[small_name, verb, UNET][NNUNET] = seconds
    if setting.nndetection:
        for verb, seconds in time_nndetection(setting.nndetection, work / "nndetection", small_cases, setting.threads):
            times[small_name, verb, DETECTOR][NNDETECTION] = seconds
    print("\n | Input | Verb | Model", *INTERFACES, f"\n{' |---' * (3 + len(INTERFACES))}|", sep=" | ")
    for (name, verb, model), by_interface in times.items():
        cells = (f"{by_interface[key]:.1f} s" if key in by_interface else "" for key in INTERFACES)
        print("", name, f"`{verb}`", model, *cells, "", sep=" | ", flush=True)
