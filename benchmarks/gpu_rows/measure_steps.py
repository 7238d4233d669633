"""One training step on a batch that lies on the device: nnDETR's against MONAI's RetinaNet."""

import gc
import os
from collections.abc import Callable
from dataclasses import asdict
from time import perf_counter
from typing import Any
from unittest.mock import patch

import monai_peer
import numpy as np
import torch
from timed_training import take_step
from workspace import Workspace

from nnattn_core import boxes as box
from nnattn_core.device import create_autocast, tune_cuda_backends
from nnattn_core.ops.layers import to_channels_last
from nnattn_core.plans import Budget
from nnattn_core.training.compiling import compile_modules
from nnattn_core.training.cuda_graphs import CapturedStep, can_capture
from nnattn_core.training.loop import StepModule
from nndet_detr.losses.targets import pad_targets
from nndet_detr.losses.total import compute_detector_losses
from nndet_detr.models import build_network
from nndet_detr.pipeline.fitting import pad_batch
from nndet_detr.planning.plan import Plan
from nndet_detr.planning.rules import make_plan
from nndet_detr.planning.statistics import ObjectStatistics

OBJECT_SIZES = [[4, 4, 4], [7, 7, 7], [12, 12, 12]]  # in voxels; also MONAI's anchors


def plan_for_nodules(model: str, on_gpu: bool) -> Plan:
    """The default plan for chest CT of 1.25 x 0.7 x 0.7 mm with objects of 4 to 25 mm."""
    generator = np.random.default_rng(0)
    sizes = np.exp(generator.uniform(np.log(4), np.log(25), (200, 3, 1)))
    boxes = list(box.from_centres(generator.uniform(60, 290, (200, 3, 3)), sizes))
    spacing, extents = np.array([1.25, 0.7, 0.7]), np.full((200, 3), 350)
    statistics = ObjectStatistics(spacing, extents, boxes, [np.zeros(3)] * 200, has_masks=True)
    return make_plan(statistics, Budget(gpu=True) if on_gpu else Budget(gpu=False, steps=300), None, model)


def make_batch(plan: Plan, device: torch.device) -> tuple[Any, ...]:
    """Noise, with three bright boxes a patch."""
    generator = np.random.default_rng(0)
    patches, boxes = torch.randn(plan.batch_size, 1, *plan.patch_size, device=device), []
    instances = torch.zeros_like(patches, dtype=torch.int16)
    for image, instance_map in zip(patches, instances):
        low = generator.integers(0, np.array(plan.patch_size) - 12, (3, 3))
        boxes.append(torch.tensor(box.from_corners(low, low + OBJECT_SIZES), device=device))
        for instance_id, bounds in enumerate(boxes[-1].tolist(), 1):
            region = (0, *map(slice, bounds[:3], bounds[3:]))
            image[region] += 4
            instance_map[region] = instance_id
    targets = pad_targets(boxes, [torch.zeros(3, device=device)] * len(boxes))
    if plan.mask_channels:
        targets = targets._replace(instances=instances)
    return patches, targets, torch.ones(len(boxes), 3, device=device)


def time_step(run_step: Callable[[], object], device: torch.device) -> tuple[list[float], float]:
    """The seconds of a step in three rounds after a warm-up, and the peak of allocated memory in GB."""
    on_gpu, seconds = device.type == "cuda", []
    for step_count in (1, 5, 10, 10, 10) if on_gpu else (1, 1, 1):
        start_time = perf_counter()
        for _ in range(step_count):
            run_step()
        torch.get_device_module(device).synchronize(device)
        seconds.append((perf_counter() - start_time) / step_count)
        if on_gpu and len(seconds) == 1:  # cuDNN's trials take whatever memory is free
            gc.collect()
            torch.cuda.reset_peak_memory_stats(device)
    return seconds[2:], torch.cuda.max_memory_allocated(device) / 2**30 if on_gpu else np.nan


def time_detector(
    plan: Plan, device: torch.device, disabled_paths: str = "", is_compiled: bool = False
) -> tuple[list[float], float]:
    module = StepModule(to_channels_last(build_network(plan, 1, 1)), compute_detector_losses, plan, pad_batch)
    batch = make_batch(plan, device)
    with (
        patch.dict(os.environ, NNATTN_DISABLE=f"{os.environ.get('NNATTN_DISABLE', '')},{disabled_paths}"),
        compile_modules(module.compilable if is_compiled else ()),
        tune_cuda_backends(device),
        module.train_on(device),
    ):
        step_function = CapturedStep(module) if can_capture(module, device) else module.run_step

        def run_step() -> None:
            module.advance_schedule()
            step_function(batch)

        return time_step(run_step, device)


def time_monai(plan: Plan, device: torch.device) -> tuple[list[float], float]:
    design = asdict(plan) | {"scans": [None], "classes": 1, "object_sizes": OBJECT_SIZES}
    detector, batch = monai_peer.build_detector(design).to(device), make_batch(plan, device)
    optimizer = monai_peer.build_optimizer(detector)

    def run_step() -> None:
        with create_autocast(device):
            loss = monai_peer.compute_loss(detector, *batch)
        take_step(optimizer, loss)

    with tune_cuda_backends(device):
        return time_step(run_step, device)


def measure_row(workspace: Workspace) -> None:
    plan = plan_for_nodules("nndetr", workspace.on_gpu)
    (seconds, peak_gb), (peer_seconds, peer_gb) = (
        function(plan, workspace.device) for function in (time_detector, time_monai)
    )
    note = (
        f"{plan.batch_size} x {plan.patch_size}; {peak_gb:.1f} GB (planned {plan.memory_gb:.1f}) against {peer_gb:.1f}"
    )
    workspace.table.record_speedup("step", seconds, peer_seconds, note)
