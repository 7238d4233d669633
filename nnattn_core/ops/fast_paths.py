"""When a fast path may run: it is enabled, no export is being captured, and it matches its reference on the device."""

from __future__ import annotations

import os
import sys
from collections import abc

import torch
from torch import Tensor

from nnattn_core.errors import InputError

FAST_PATHS = {
    "triton": "The Triton kernel for deformable attention",
    "norm": "The Triton kernel for norms",
    "matching": "Matching on the GPU",
    "graph": "The training step as a CUDA graph",
    "compile": "torch.compile",
    "augmentation": "Augmentation on the GPU",
    "dataset": "Keeping the data set on the GPU",
    "preprocessing": "Preprocessing on the GPU",
    "resampling": "Blending and resampling on the GPU",
}


def is_fast_path_enabled(path: str) -> bool:
    value = os.environ.get("NNATTN_DISABLE", "")
    disabled = set(value.replace(",", " ").split())
    if disabled - set(FAST_PATHS):
        raise InputError(f"NNATTN_DISABLE={value}", "is not known", f"list any of {', '.join(FAST_PATHS)}")
    return path not in disabled


def verify_fast_path(
    path: str,
    run_fast: abc.Callable[[], abc.Sequence[Tensor]],
    run_reference: abc.Callable[[], abc.Sequence[Tensor]],
    tolerance: float,
    tie_fraction: float = 0,
) -> bool:
    """Return whether `path` is enabled, runs, and matches each reference tensor within the relative `tolerance`.

    A `tie_fraction` of each tensor's values may differ, for an argmax over near ties. A failure is printed.
    An exception of `run_reference` propagates, since it has no fallback.
    """
    if not is_fast_path_enabled(path):
        return False
    # The first caller may be in inference mode, and gradients are verified too.
    with torch.inference_mode(False), torch.enable_grad():
        expected = run_reference()
        try:
            mismatch = describe_mismatch(run_fast(), expected, tolerance, tie_fraction)
        except Exception as error:  # compilers raise many exception types, and none should end a run
            mismatch = f"failed ({type(error).__name__}: {' '.join(str(error).split())[:200]})"
    if mismatch:
        remedy = f"The reference implementation runs instead; NNATTN_DISABLE={path} skips this check."
        print(f"{FAST_PATHS[path]} {mismatch}. {remedy}", file=sys.stderr)
    return not mismatch


def describe_mismatch(
    actual: abc.Sequence[Tensor],
    expected: abc.Sequence[Tensor],
    tolerance: float,
    tie_fraction: float,
    min_norm: float = 0.0,
) -> str | None:
    if [tensor.shape for tensor in actual] != [tensor.shape for tensor in expected]:
        return "gives other shapes than its reference"
    for actual_tensor, expected_tensor in zip(actual, expected):
        errors = (actual_tensor.to(expected_tensor.device).float() - expected_tensor.float()).flatten()
        if excluded_count := int(tie_fraction * len(errors)):
            errors[errors.abs().topk(excluded_count).indices] *= 0  # NaN stays NaN
        error, expected_norm = errors.norm().item(), expected_tensor.float().norm().item()
        if not error <= tolerance * max(expected_norm, min_norm):  # also true for NaN
            return f"differs from its reference by {error:.2g} in {expected_norm:.2g}"
    return None


def append_gradients(outputs: abc.Sequence[Tensor], *groups: abc.Sequence[Tensor]) -> list[Tensor]:
    """Return `outputs`, then the gradient of their squares for each group of inputs.

    A group's gradients are concatenated, since a gradient that should be zero has no relative error.
    """
    inputs = [tensor for group in groups for tensor in group]
    # Scaled so that the gradients and their sums stay within float16's range.
    output_gradients = [output.detach() / output.numel() ** 0.5 for output in outputs]
    gradients = iter(torch.autograd.grad(outputs, inputs, output_gradients, allow_unused=True))
    rows = [[row.flatten() for _, row in zip(group, gradients) if row is not None] for group in groups]
    return [*(output.detach() for output in outputs), *map(torch.cat, rows)]


def is_exporting() -> bool:
    """Return whether `torch.export` is capturing a graph. nnDetection's torch versions lack the query."""
    return hasattr(getattr(torch, "compiler", None), "is_exporting") and torch.compiler.is_exporting()
