"""Running an ONNX graph with onnxruntime."""

import os
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np
import onnx
import torch
from onnx import numpy_helper, parser
from torch import Tensor

from nnattn.onnx.cpu_rewrite import rewrite_for_cpu
from nnattn_core.errors import InputError
from nnattn_core.process_state import preserve_process_state
from nnattn_core.progress import get_cpu_count, print_status

# onnxruntime's official builds send telemetry. Only this variable disables all of it, and it is read once, on import.
with preserve_process_state():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
onnxruntime.disable_telemetry_events()  # for Windows, and if the caller imported onnxruntime first

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
GPU_REMEDY = "replace the package onnxruntime with onnxruntime-gpu for your CUDA version"
LOG_SEVERITY_FATAL = 4  # other failures are raised, and need not be logged too
BLOCK_SIZES = 8, 16  # the vector widths of AVX2 and AVX-512
# Its rewrite has each kind of blocked convolution. All block sizes divide the channel count.
PROBE_GRAPH = """<ir_version: 8, opset_import: ["" : 18]>
probe (float[1, 1, 3, 8, 12] patches) => (float[1, 32, 3, 8, 12] result) {
    features = Conv <strides = [1, 1, 1], pads = [1, 1, 1, 1, 1, 1]> (patches, first)
    normalised = InstanceNormalization (features, scales, scales)
    rectified = LeakyRelu (normalised)
    hidden = Conv <strides = [1, 1, 1], pads = [1, 1, 1, 1, 1, 1]> (rectified, second)
    result = Conv <strides = [1, 1, 1], pads = [0, 0, 0, 0, 0, 0]> (hidden, third)
}"""
PROBE_WEIGHTS = {"first": (32, 1, 3, 3, 3), "scales": (32,), "second": (32, 32, 3, 3, 3), "third": (32, 32, 1, 1, 1)}


def select_supported_devices(devices: list[torch.device], is_explicit: bool) -> list[torch.device]:
    """Return `devices`, or the CPU if onnxruntime does not support them and they are only the default."""
    gpus = [device for device in devices if device.type == "cuda"]
    if not gpus or CUDA in onnxruntime.get_available_providers():
        return devices
    if is_explicit:
        raise InputError(f"--device {gpus[0]}", "is not supported by onnxruntime", f"{GPU_REMEDY}, or use --device cpu")
    print_status(f"The export runs on the CPU. To use a GPU, {GPU_REMEDY}.")
    return [torch.device("cpu")]


@cache
def _register_arena() -> None:
    """Use one arena for all sessions. With none, page faults double the time; with one each, their peaks add up."""
    allocator_type, memory_type = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, onnxruntime.OrtMemType.DEFAULT
    with suppress(RuntimeError):  # the calling program has already registered an allocator
        onnxruntime.create_and_register_allocator(
            onnxruntime.OrtMemoryInfo("Cpu", allocator_type, 0, memory_type), None
        )


def _create_options(thread_count: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = thread_count, LOG_SEVERITY_FATAL
    # The folds run sequentially, so an idle session must neither spin nor retain its working memory.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.enable_mem_pattern = False
    return options


@cache
def find_block_size() -> int:
    """Return the block size for which onnxruntime's blocked convolution matches its standard one, or 1 if none does.

    The blocked layout depends on the CPU and the build, and onnxruntime has no function that reports it.
    """
    generator = np.random.default_rng(0)
    arrays = {name: generator.standard_normal(shape, np.float32) for name, shape in PROBE_WEIGHTS.items()}
    weights = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    patches = generator.standard_normal((1, 1, 3, 8, 12), np.float32)

    def run_probe(block_size: int | None) -> np.ndarray:
        model = parser.parse_model(PROBE_GRAPH)
        model.graph.initializer.extend(weights)
        if block_size:
            rewrite_for_cpu(model, block_size, 1)
        session = onnxruntime.InferenceSession(model.SerializeToString(), _create_options(1), [CPU])
        return session.run(None, {"patches": patches})[0]

    expected = run_probe(None)
    for block_size in BLOCK_SIZES:
        with suppress(Exception):  # a build may lack the operator, and its errors have no common base class
            if np.abs(run_probe(block_size) - expected).max() < 1e-4 * np.abs(expected).max():
                return block_size
    return 1


class OnnxGraph:
    """Maps named input tensors to named outputs. Thread-safe: each call uses its thread's torch thread count.

    A CPU runs the input `patches` in parts of `cpu_batch_size`, which must divide it. One patch fits the cache best.
    A graph without that input is neither split nor rewritten.
    """

    def __init__(self, content: bytes, device: torch.device, cpu_batch_size: int = 1) -> None:
        model = onnx.load_from_string(content)
        self.inputs = [value.name for value in model.graph.input]
        self.outputs = [value.name for value in model.graph.output]
        self.is_split = device.type == "cpu" and "patches" in self.inputs
        if device.type == "cpu":
            _register_arena()
        if self.is_split:
            rewrite_for_cpu(model, find_block_size(), cpu_batch_size)
            content = model.SerializeToString()
        self.content, self.device, self.cpu_batch_size = content, device, cpu_batch_size
        self.lock = threading.Lock()
        self.idle_sessions: dict[int, list[Any]] = defaultdict(list)  # by thread count
        if device.type != "cpu":  # so that missing CUDA libraries are reported before any scan is read
            self.idle_sessions[1].append(self._create_session(1))

    def __call__(self, **inputs: Tensor) -> dict[str, Tensor]:
        arrays = {name: inputs[name].cpu().contiguous().numpy() for name in self.inputs}
        parts = [arrays]
        if self.is_split:
            patches = arrays["patches"]
            parts = [arrays | {"patches": part} for part in np.split(patches, len(patches) // self.cpu_batch_size)]
        try:
            with self._acquire_session() as session:
                results = [session.run(self.outputs, part) for part in parts]
        except Exception as error:  # onnxruntime has no class for a failed allocation
            if any(text in str(error) for text in ("bad_alloc", "bad allocation", "Failed to allocate")):
                raise MemoryError(str(error)) from error
            raise
        outputs = results[0] if len(results) == 1 else map(np.concatenate, zip(*results))
        return dict(zip(self.outputs, map(torch.from_numpy, outputs)))

    @contextmanager
    def _acquire_session(self) -> Iterator[Any]:
        """A single-threaded session runs in the calling thread, so callers share it. One with a pool is exclusive."""
        thread_count = min(torch.get_num_threads(), get_cpu_count()) if self.device.type == "cpu" else 1
        with self.lock:
            idle = self.idle_sessions[thread_count]
            idle[:] = idle or [self._create_session(thread_count)]
            session = idle[0] if thread_count == 1 else idle.pop()
        try:
            yield session
        finally:
            if thread_count > 1:
                with self.lock:
                    idle.append(session)

    def _create_session(self, thread_count: int) -> Any:
        options = _create_options(thread_count)
        if self.device.type == "cpu":
            return onnxruntime.InferenceSession(self.content, options, [CPU])
        session = onnxruntime.InferenceSession(self.content, options, [(CUDA, {"device_id": self.device.index}), CPU])
        if CUDA not in session.get_providers():
            raise InputError(self.device, "could not be opened by onnxruntime", f"{GPU_REMEDY}, or use --device cpu")
        return session
