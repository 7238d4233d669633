"""Conversion of a torch module to an ONNX graph, through `torch.export`.

A capture takes many seconds, so the folds of a model reuse one. Each fold's graph is verified against torch.
"""

import logging
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor, nn
from torch.fx import config as fx_config

from nnattn.onnx.graph_editor import OPSET
from nnattn.onnx.runtime import OnnxGraph
from nnattn_core.errors import InputError
from nnattn_core.ops.fast_paths import describe_mismatch

NORMS = nn.GroupNorm, nn.InstanceNorm2d, nn.InstanceNorm3d
MAX_SEQUENTIAL_SUM = 2**14
TOLERANCE = 2e-3  # relative to an output's norm
MAX_ATTEMPTS = 3  # a tie that breaks differently can change many outputs, but not for every input
CAPTURE_BATCH_SIZE, CHECK_BATCH_SIZE = 3, 2  # `torch.export` specialises a size of 1 to a constant
REMEDY = "predict with the run itself, or install the versions in constraints.txt"
Tensors = dict[str, Tensor]
Axes = Mapping[str, Mapping[int, str]]


def _normalise_by_axis(layer: Any, image: Tensor) -> Tensor:
    """Compute group or instance norm, reducing one axis at a time.

    onnxruntime's operator sums all voxels sequentially in float32. On a large patch that is mostly background, its
    error is then 0.1 or more.
    """
    channels, *spatial_shape = map(int, image.shape[1:])
    groups = getattr(layer, "num_groups", channels)
    if channels // groups * math.prod(spatial_shape) <= MAX_SEQUENTIAL_SUM:
        return type(layer).forward(layer, image)
    grouped = image.reshape(-1, groups, channels // groups, *spatial_shape)
    parameter_shape = (groups, -1, *[1] * len(spatial_shape))

    def compute_mean(values: Tensor) -> Tensor:
        for axis in reversed(range(2, values.dim())):
            values = values.mean(axis, keepdim=True)
        return values

    centred = grouped - compute_mean(grouped)
    sigma = (compute_mean(centred * centred) + layer.eps).sqrt()
    result = (
        centred * (layer.weight.view(parameter_shape) / sigma) + layer.bias.view(parameter_shape)
        if layer.affine
        else centred / sigma
    )
    return result.reshape(-1, channels, *spatial_shape)


def _capture_graph(module: nn.Module, example: Tensors, outputs: Tensors, dynamic_axes: Axes) -> onnx.ModelProto:
    """Return a graph whose weights keep their `state_dict` names. `outputs` give the names and the static sizes."""
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass  # it imports sympy, which `predict` does not need

    inputs = tuple(example.values())
    dynamic_shapes = tuple(
        dict.fromkeys([0, *dynamic_axes.get(name, ())], torch.export.Dim.DYNAMIC) if value.dim() else None
        for name, value in example.items()
    )
    with ExitStack() as stack, torch.no_grad(), warnings.catch_warnings(action="ignore"):
        for layer in module.modules():
            if isinstance(layer, NORMS) and not getattr(layer, "track_running_stats", False):
                layer.forward = partial(_normalise_by_axis, layer)  # type: ignore[method-assign]
                stack.callback(delattr, layer, "forward")
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(max(logging.root.manager.disable, logging.WARNING))  # the exporter logs each of its passes
        if hasattr(fx_config, option := "do_not_emit_stack_traces"):  # older versions of torch lack it
            stack.callback(setattr, fx_config, option, getattr(fx_config, option))
            setattr(fx_config, option, True)  # stack traces take a tenth of the time, and are discarded
        program = torch.onnx.export(
            torch.export.export(module, inputs, dynamic_shapes=(dynamic_shapes,), strict=False),
            opset_version=OPSET,
            input_names=list(example),
            output_names=list(outputs),
            optimize=False,
            verbose=False,
        )
        assert program is not None
        graph, weight_names = program.model.graph, module.state_dict().keys()
        # The optimiser neither folds nor merges an initializer that is also an input.
        graph.inputs.extend(value for name, value in graph.initializers.items() if name in weight_names)
        program.optimize()
    ClearMetadataAndDocStringPass()(program.model)  # the metadata may contain local paths
    model = program.model_proto
    del model.graph.input[len(example) :], model.graph.value_info[:]
    for value in (*model.graph.input, *model.graph.output):
        sizes, axes = (example | outputs)[value.name].shape, {0: "batch", **dynamic_axes.get(value.name, {})}
        shape = [axes.get(axis, size) for axis, size in enumerate(sizes)]
        value.CopyFrom(onnx.helper.make_tensor_value_info(value.name, value.type.tensor_type.elem_type, shape))
    return model


def _serialize_graph(model: onnx.ModelProto, weights: Tensors) -> bytes:
    for initializer in model.graph.initializer:
        if initializer.name in weights:
            initializer.CopyFrom(numpy_helper.from_array(weights[initializer.name].numpy(), initializer.name))
    return model.SerializeToString()


class ExportableModule(nn.Module, ABC):
    """A network with named outputs. `create_example` names the inputs, each of which is batched or a scalar.

    A fraction `tie_fraction` of each output may differ from torch's, if the network ranks nearly equal scores.
    """

    tie_fraction = 0.0
    min_norm = 0.0  # the tolerance of a smaller output is that for this norm

    def __init__(self, network: Any, input_shape: Sequence[int]) -> None:
        """`input_shape` is that of one item of `patches`, without the batch axis."""
        super().__init__()
        self.network, self.input_shape = network, input_shape
        self.dynamic_axes: Axes = {}  # those other than the batch, of inputs and outputs
        self.captured_graph: onnx.ModelProto | None = None
        self.eval()

    @abstractmethod
    def compute_outputs(self, *inputs: Tensor) -> Tensors: ...

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.compute_outputs(*inputs).values())

    def create_example(self, size: int, seed: int) -> Tensors:
        """Return inputs whose dynamic sizes are all proportional to `size`."""
        return {"patches": torch.randn(size, *self.input_shape, generator=torch.Generator().manual_seed(seed))}

    def export_verified_graph(self, source: object) -> bytes:
        """Return the serialised graph with the network's current weights, after verifying it against torch."""
        for seed in range(MAX_ATTEMPTS if self.tie_fraction else 1):
            inputs = self.create_example(CHECK_BATCH_SIZE, seed)
            with torch.inference_mode():
                expected = self.compute_outputs(*inputs.values())
            if not all(output.isfinite().all() for output in expected.values()):
                raise InputError(source, "has outputs that are not finite", "train it again")
            try:
                if self.captured_graph is None:
                    example = self.create_example(CAPTURE_BATCH_SIZE, seed)
                    self.captured_graph = _capture_graph(self, example, expected, self.dynamic_axes)
                content = _serialize_graph(self.captured_graph, self.state_dict())
                actual = OnnxGraph(content, torch.device("cpu"), CHECK_BATCH_SIZE)(**inputs)
            except MemoryError as error:
                raise InputError(source, "needs more memory than is free", "use a larger machine") from error
            except Exception as error:  # exporters and runtimes fail in many ways
                cause = f"cannot be exported ({type(error).__name__}: {' '.join(str(error).split())[:300]})"
                raise InputError(source, cause, REMEDY) from error
            mismatch = describe_mismatch(
                list(actual.values()), list(expected.values()), TOLERANCE, self.tie_fraction, self.min_norm
            )
            if not mismatch:
                return content
        raise InputError(source, f"cannot be exported: its graph {mismatch}", REMEDY)
