"""Every verb on a small phantom, to show that each one works on this device."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import nnunetv2
from workspace import Workspace

from nnattn_core.data.phantom import Phantom


def measure_row(workspace: Workspace) -> None:
    root, device = workspace.directory / "verbs", ("--device", workspace.device)
    dataset, small_patch = root / "phantom", ("--set", "patch_size=[16,32,32]")
    Phantom().write(dataset, training=10, test=1)

    def run_verb(verb: str, *arguments: object, **variables: object) -> None:
        seconds = workspace.run_command("nnattn", verb, *arguments, **variables).seconds
        print(f"`nnattn {verb}`: {seconds:.0f} s", flush=True)

    def run_demo() -> None:
        shutil.copytree(dataset, root / "demo/Task000_Phantom")  # the demo keeps a phantom that exists
        run_verb("demo", "--out", root / "demo", "--time", "2s")

    def run_one_model() -> None:
        run_verb("train", dataset, "--out", root / "run", "--folds", 0, "--steps", 6, *small_patch, *device)
        run_verb("predict", root / "run", dataset / "imagesTs", "--out", root / "predictions", *device)
        run_verb("evaluate", root / "predictions", dataset / "labelsTs")
        run_verb("export", root / "run", "--out", root / "export")

    def run_benchmark() -> None:
        options = "--models", "dino,detr", "--folds", 0, "--steps", 6, *small_patch, *device
        run_verb("benchmark", dataset, "--out", root / "benchmark", *options)
        runs = sorted(path.parent for path in (root / "benchmark").rglob("run.json"))
        run_verb("compare", *runs, "--out", root / "comparison")

    def run_short_verbs() -> None:
        run_verb("check", dataset)
        # `register` writes into nnU-Net's package, so it gets a copy.
        shutil.copytree(nnunetv2.__path__[0], root / "packages/nnunetv2")
        run_verb("register", PYTHONPATH=os.pathsep.join([str(root / "packages"), *sys.path]))

    with ThreadPoolExecutor(4 if workspace.on_gpu else 1) as pool:
        futures = [pool.submit(function) for function in (run_demo, run_one_model, run_benchmark, run_short_verbs)]
    for future in futures:
        future.result()
