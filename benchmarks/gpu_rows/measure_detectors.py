"""Each detector's step as a CUDA graph and without one, and its memory beside the planner's estimate."""

import numpy as np
from measure_steps import plan_for_nodules, time_detector
from workspace import Workspace

from nndet_detr.planning.plan import MODELS


def measure_row(workspace: Workspace) -> None:
    device = workspace.device
    for model in MODELS:
        plan = plan_for_nodules(model, workspace.on_gpu)
        seconds, peak_gb = time_detector(plan, device)
        variants = {"without a graph": time_detector(plan, device, disabled_paths="graph")[0]}
        if workspace.on_gpu:
            variants["compiled, as in a long run"] = time_detector(plan, device, is_compiled=True)[0]
        print(
            f"A step of {model}, {plan.batch_size} x {plan.patch_size}: {1000 * np.median(seconds):.1f} ms",
            *(f"{1000 * np.median(values):.1f} ms {name}" for name, values in variants.items()),
            f"{peak_gb:.1f} GB, planned {plan.memory_gb:.1f}",
            sep="; ",
            flush=True,
        )
