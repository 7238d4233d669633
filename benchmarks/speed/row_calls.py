"""Calls of a loaded model: their overhead, their memory over 1,000 calls, threads, and the findings of a label map."""

import gc
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import nibabel
import numpy as np
from ct_phantom import write_large_scan, write_training_scans
from row_ensemble import CHOICES, UNET_SETTINGS
from timing import BenchmarkOptions, make_timer, print_comparison, run_interleaved

import nnattn
from nnattn.tasks.detection import prediction as detection
from nnattn_classify.phantom import write_pairs
from nnattn_classify.pipeline import predictor as classification
from nnattn_core.components import describe_components
from nnattn_core.data.objects import ObjectRule
from nnattn_core.geometry import Grid
from nnattn_core.passes import PassScheduler
from nnattn_core.progress import map_in_order
from nnunet_ag.pipeline.model import ModelSpec

STEP_COUNT, CALL_COUNT, THREAD_COUNT, MAX_OVERHEAD = 200, 1000, 8, 1.2
# For each model: where its preprocessing is, and where its forward passes are.
STAGES = {
    "nndetr": ((detection, "preprocess_scan"), (PassScheduler, "_run_batch")),
    "unet": ((ModelSpec, "preprocess_scan"), (PassScheduler, "_run_batch")),
    "ag-sononet": ((classification, "preprocess_image"), (classification.Predictor, "_iterate_outputs")),
}


def record_stages(name: str, call_model: Callable[[], Any]) -> Callable[[], None]:
    """Return a function that repeats only the preprocessing and the forward passes of one call."""
    preprocessing, passes = (patch.object(*stage, autospec=True, side_effect=getattr(*stage)) for stage in STAGES[name])
    with preprocessing as preprocess, passes as run_batch:
        call_model()
    batches, owner = [call.args for call in run_batch.call_args_list], run_batch.call_args.args[0]

    def repeat_stages() -> None:
        preprocess.side_effect(*preprocess.call_args.args)
        if not isinstance(owner, PassScheduler):
            list(run_batch.side_effect(*batches[0]))
            return
        for _ in map_in_order(lambda batch: run_batch.side_effect(*batch), batches, owner.pool, owner.worker_count):
            pass

    return repeat_stages


def measure_overhead(name: str, work: str, call_model: Callable[[], Any], repeats: int) -> None:
    timers = {"stages": make_timer(record_stages(name, call_model)), "call": make_timer(call_model)}
    seconds = run_interleaved(timers, repeats)
    note = f"{np.median(np.divide(seconds['call'], seconds['stages'])):.2f} times as long"
    peer, target = "its preprocessing and passes", round(1 / MAX_OVERHEAD, 2)
    print_comparison(f"A second call of {name}, {work}", peer, seconds["call"], seconds["stages"], target, note)


def read_resident_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def measure_repeated_calls(name: str, model: nnattn.Model, create_input: Callable[[int], Any]) -> None:
    """Each call gets other voxels, so that a cache keyed by the input would grow."""
    resident_mb = []
    for index in range(CALL_COUNT):
        model(create_input(index))
        resident_mb.append(read_resident_mb())
    first, last = max(resident_mb[: CALL_COUNT // 10]), max(resident_mb[-CALL_COUNT // 10 :])

    def predict_values(index: int) -> Any:
        result = model(create_input(index))
        return result.detections, np.asarray(result.labels).tobytes(), result.probabilities

    indices = range(8 * THREAD_COUNT)
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        concurrent = list(pool.map(predict_values, indices))
    equal_count = sum(values == predict_values(index) for index, values in zip(indices, concurrent))
    print_note(
        f"{CALL_COUNT:,} calls of {name}",
        f"at most {first:.0f} MB resident in the first tenth, and {last:.0f} MB in the last; "
        f"{equal_count} of {len(indices)} calls from {THREAD_COUNT} threads equal the sequential ones",
    )


def print_note(work: str, note: str) -> None:
    print("", work, *[""] * 5, note, "", sep=" | ", flush=True)


def measure_findings(repeats: int) -> None:
    """100 classes fill the scan, and each has 20 stray voxels anywhere in it."""
    generator, classes = np.random.default_rng(0), np.arange(1, 101, dtype=np.uint8)
    labels = np.asfortranarray(classes.reshape(5, 5, 4).repeat(103, 0).repeat(103, 1).repeat(75, 2)[:512, :512])
    labels[tuple(generator.integers(labels.shape, size=(2000, 3)).T)] = classes.repeat(20)
    rule = ObjectRule({int(value): str(value) for value in classes})
    describe = partial(describe_components, labels, Grid(labels.shape, np.eye(4)), rule)
    seconds = np.median(run_interleaved({"findings": make_timer(describe)}, repeats)["findings"])
    print_note("Findings of 100 classes on 512 x 512 x 300", f"{len(describe()):,} components in {seconds:.2f} s")


def add_noise(array: np.ndarray, seed: int) -> np.ndarray:
    return array + np.random.default_rng(seed).integers(8, size=array.shape, dtype=array.dtype)


def measure_row(setting: BenchmarkOptions) -> None:
    work, repeats = setting.work, setting.repeats or 3
    dataset = write_training_scans(work, has_organs=True)
    large = nibabel.load(next((write_large_scan(work / "large", has_organs=True) / "imagesTr").iterdir()))
    voxels, affine = np.asarray(large.dataobj), large.affine
    small = voxels[160:208, 160:208, 30:62].copy()
    for name, settings in (("nndetr", CHOICES), ("unet", UNET_SETTINGS)):
        nnattn.train(dataset, out=work / name, model=name, folds=0, steps=STEP_COUNT, settings=settings)
        measure_overhead(name, "512 x 512 x 300", partial(nnattn.load_model(work / name), voxels, affine), repeats)
        gc.collect()
        model = nnattn.load_model(work / name, tta=False)
        measure_repeated_calls(name, model, lambda seed: (add_noise(small, seed), affine))
    nnattn.train(write_pairs(work / "pairs", 40, 224), out=work / "2d", model="ag-sononet", folds=0, steps=10)
    model, pixels = nnattn.load_model(work / "2d"), np.random.default_rng(0).integers(240, size=(512, 512), dtype="u1")
    measure_overhead("ag-sononet", "512 x 512", partial(model, pixels), 20 * repeats)
    measure_repeated_calls("ag-sononet", model, partial(add_noise, pixels))
    measure_findings(repeats)
