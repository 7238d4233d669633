"""Device and precision selection."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

import torch
from torch.nn import functional as F

from nnattn_core.errors import InputError

CPU = torch.device("cpu")


def choose_device(name: str | None) -> torch.device:
    if name in (None, "auto"):
        name = "cuda" if torch.cuda.is_available() else "cpu"
    available_names = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    resolved_name = "cuda:0" if name == "cuda" else str(name)
    if resolved_name not in available_names:
        raise InputError(f"--device {name}", "torch finds no such device", f"choose from {', '.join(available_names)}")
    device = torch.device(resolved_name)
    if device.type == "cuda":
        _require_kernels(device)
    return device


def _require_kernels(device: torch.device) -> None:
    """A binary `sm_XY` runs on later minor versions of X. The intermediate code `compute_XY` runs on all later."""
    major, minor = torch.cuda.get_device_capability(device)
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if builds and not any(
        (int(built_major), int(built_minor)) <= (major, minor) and (kind == "compute" or int(built_major) == major)
        for kind, built_major, built_minor in builds
    ):
        raise InputError(
            f"{device} ({torch.cuda.get_device_name(device)})",
            f"has compute capability {major}.{minor}, and torch {torch.__version__} has kernels only for "
            f"{', '.join(torch.cuda.get_arch_list())}",
            "install a build of torch for this GPU (https://pytorch.org/get-started), or give --device cpu",
        )


def parse_device_names(names: str | None) -> list[str]:
    """Return the names in a list such as `cuda:0,cuda:1`; by default, every GPU."""
    if names in (None, "auto"):
        return [f"cuda:{index}" for index in range(torch.cuda.device_count() * torch.cuda.is_available())] or ["cpu"]
    return [name.strip() for name in str(names).split(",")]


def choose_devices(names: str | None) -> list[torch.device]:
    """A device that `names` lists twice is returned twice."""
    return list(map(choose_device, parse_device_names(names)))


def get_compute_dtype(device: torch.device) -> torch.dtype:
    """Return a 16-bit dtype if the hardware supports one natively. Emulation is slower than float32."""
    if name := os.environ.get("NNATTN_PRECISION"):
        if name not in ("float32", "bfloat16", "float16"):
            raise InputError(f"NNATTN_PRECISION={name}", "is not known", "choose float32, bfloat16 or float16")
        return getattr(torch, name)
    if device.type == "cuda":
        major = torch.cuda.get_device_capability(device)[0]
        return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else torch.float32
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def create_autocast(device: torch.device) -> torch.autocast:
    dtype = get_compute_dtype(device)
    is_reduced = dtype != torch.float32
    return torch.autocast(device.type, dtype if is_reduced else None, enabled=is_reduced)


@contextmanager
def tune_convolutions() -> Iterator[None]:
    """Have cuDNN time its algorithms for each new shape. The flag is global, so enter this outside any threads."""
    benchmark, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = benchmark


@contextmanager
def tune_cuda_backends(device: torch.device) -> Iterator[None]:
    """For training on a GPU: cuDNN times its algorithms, and in mixed precision float32 matrix products use TF32."""
    if device.type != "cuda":
        yield
        return
    matmul = torch.backends.cuda.matmul
    precision = matmul.fp32_precision
    enables_tf32 = get_compute_dtype(device) != torch.float32 and precision != "tf32"
    if enables_tf32:
        matmul.allow_tf32 = True  # this sets `fp32_precision` too; readers of the one raise if the other disagrees
    try:
        with torch.cuda.device(device), tune_convolutions():
            yield
    finally:
        if enables_tf32:
            matmul.allow_tf32 = False
        matmul.fp32_precision = precision


def get_memory_gb(device: torch.device) -> float | None:
    return torch.cuda.get_device_properties(device).total_memory / 2**30 if device.type == "cuda" else None


def get_free_bytes(device: torch.device) -> int:
    """Return the memory of a GPU that torch could allocate, including its cached blocks. It is 0 for a CPU."""
    if device.type != "cuda":
        return 0
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes


def measure_convolution_gflops(device: torch.device) -> float:
    """Return the peak GFLOP/s of a typical 3D convolution, measured for 0.3 s."""
    edge_length = 96 if device.type == "cuda" else 16
    image = torch.ones(2, 32, edge_length, edge_length, edge_length, device=device).to(
        memory_format=torch.channels_last_3d
    )
    kernel = torch.ones(32, 32, 3, 3, 3, device=device)
    seconds: list[float] = []
    with torch.no_grad(), create_autocast(device):
        while len(seconds) < 3 or sum(seconds[1:]) < 0.3:
            start = perf_counter()
            F.conv3d(image, kernel, padding=1)[0, 0, 0, 0, 0].item()  # item() synchronises the device
            seconds.append(perf_counter() - start)
    return 2 * 2 * edge_length**3 * kernel.numel() / min(seconds) / 1e9
