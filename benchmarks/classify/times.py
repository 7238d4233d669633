"""Times and peak memory of `nnattn predict` on 1,000 and 10,000 images, and the cost of EGDCL's evidence.

python benchmarks/classify/times.py RUN IMAGES [--counts 1000 10000]
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter


def time_prediction(run: Path, images: list[Path], count: int) -> str:
    with tempfile.TemporaryDirectory() as directory:
        (input_directory := Path(directory, "images")).mkdir()
        for index, image in zip(range(count), itertools.cycle(images)):
            (input_directory / f"{index}{image.suffix}").symlink_to(image.resolve())
        start = perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", "nnattn", "predict", run, input_directory, "--out", f"{directory}/out"]
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("predict failed")
        return f"{count} images: {perf_counter() - start:.1f} s, {usage.ru_maxrss / 2**20:.2f} GB"


def time_evidence(path: Path) -> str:
    """Report the medians of interleaved passes. The plain pass is one backbone and its head."""
    import torch

    import nnattn
    from nnattn_classify.pipeline.system import System
    from nnattn_core.runs import Run
    from nnunet_ag.gates import resize_maps

    nnattn.configure_allocator()
    system = System.from_run(Run(path))
    network = system.load_network(Run(path).list_trained_folds()[0])[0].eval()
    images = torch.rand(16, *system.plan.shape)
    passes = {
        "plain": lambda: network.head(network.teacher(images).mean((2, 3))),
        "evidence map": lambda: resize_maps(
            network.student.compute_evidence(network.student.extract_features(images)), images.shape[2:]
        ),
    }
    seconds = torch.zeros(15, len(passes))
    with torch.inference_mode():
        for row in seconds:
            for index, run_pass in enumerate(passes.values()):
                start = perf_counter()
                run_pass()
                row[index] = perf_counter() - start
    plain, evidence = seconds.median(0).values.tolist()
    return f"16 images: plain {1000 * plain:.0f} ms, evidence map {1000 * evidence:.0f} ms, {evidence / plain:.2f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--counts", type=int, nargs="*", default=[1000, 10000])
    options = parser.parse_args()
    for count in options.counts:
        print(time_prediction(options.run, sorted(options.images.iterdir()), count), flush=True)
    if '"model": "egdcl"' in (options.run / "run.json").read_text():
        print(time_evidence(options.run))


if __name__ == "__main__":
    main()
