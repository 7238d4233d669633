"""Find a graph's 3D layers, and replace them with `BlockedLayers`.

The rewrite runs when a graph is loaded on a CPU, so the files keep the standard operators that suit GPUs and other
runtimes. A node that no rule matches is kept, and gets its inputs in the standard layout.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import helper

from nnattn.onnx.blocked_layers import BLOCKED_DOMAIN, BlockedLayers, FeatureMap
from nnattn.onnx.graph_editor import GraphEditor, Pattern, read_attributes


def _build_mean_pattern(values: Pattern) -> Pattern:
    return "ReduceMean", ("ReduceMean", ("ReduceMean", ("ReduceMean", values)))


# The nodes of `capture._normalise_by_axis`, and those that torch exports for `group_norm`.
CENTRED = "Sub", "grouped", _build_mean_pattern("grouped")
SIGMA = "Sqrt", ("Add", _build_mean_pattern(("Mul", CENTRED, CENTRED)), "epsilon")
NORM_BY_AXIS = "Reshape", ("Add", ("Mul", CENTRED, ("Div", "weight", SIGMA)), "bias")
GROUP_NORM = "Add", ("Mul", ("Reshape", "normalised", ("Shape", "source")), "weight"), "bias"


class _Rewriter:
    """A rule takes a node and returns its result in the blocked layout, or None if it does not apply."""

    def __init__(self, model: onnx.ModelProto, block_size: int, batch_size: int) -> None:
        self.editor = GraphEditor(model)
        self.layers, self.shapes = BlockedLayers(self.editor, block_size, batch_size), self.editor.item_shapes
        self.maps: dict[str, FeatureMap] = {}  # by the name of the original value
        self.rules: dict[str, Callable[[onnx.NodeProto], FeatureMap | None]] = {
            "Conv": self._rewrite_convolution,
            "ConvTranspose": self._rewrite_transposed_convolution,
            "InstanceNormalization": self._rewrite_instance_norm,
            "Reshape": lambda node: self._rewrite_norm_by_axis(node) or self._rewrite_identity_reshape(node),
            "Add": lambda node: self._rewrite_group_norm(node) or self._rewrite_elementwise(node),
            "Mul": lambda node: self._rewrite_elementwise(node) or self._rewrite_voxel_scaling(node),
            "Relu": lambda node: self._rewrite_rectifier(node, 0.0),
            "LeakyRelu": lambda node: self._rewrite_rectifier(node, read_attributes(node).get("alpha", 0.01)),
            "Concat": self._rewrite_concatenation,
            "Resize": self._rewrite_nearest_upsampling,
            "Slice": self._rewrite_crop,
        }

    def rewrite_graph(self) -> None:
        """Every rewritten value also gets its standard form. `replace_nodes` drops those that nothing reads."""
        for node in self.editor.graph.node:
            output, rule = node.output[0], self.rules.get(node.op_type)
            if rule and (result := rule(node)):
                self.maps[output], name = result, self.layers.to_standard(result)
                self.shapes[output] = (result.channel_count, *result.shape)
            elif node.op_type == "Transpose" and node.input[0] in self.maps and _is_to_channels_last(node):
                name = self.layers.to_channels_last(self.maps[node.input[0]])
            else:
                self.editor.nodes.append(node)
                continue
            self.editor.nodes.append(helper.make_node("Identity", [name], [output]))
        self.editor.replace_nodes()

    def _is_static_3d(self, name: str) -> bool:
        return len(shape := self.shapes.get(name, ())) == 4 and all(shape)

    def _get_map(self, name: str, block_size: int = 0) -> FeatureMap:
        if name in self.maps:
            return self.maps[name]
        channel_count, *shape = self.shapes[name]
        return self.layers.from_standard(name, channel_count, shape, block_size or self.layers.block_size)

    def _read_constants(self, *names: str) -> list[Any] | None:
        constants = [self.editor.read_constant(name) for name in names]
        return None if any(constant is None for constant in constants) else constants

    def _read_kernel(self, node: onnx.NodeProto, output_axis: int) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the weight and bias of a 3D convolution without groups or dilation."""
        attributes, constants = read_attributes(node), self._read_constants(*node.input[1:])
        is_dense = attributes.get("group", 1) == max(attributes.get("dilations", [1])) == 1
        if not (constants and is_dense and self._is_static_3d(node.input[0]) and constants[0].ndim == 5):
            return None
        weight, *bias = constants
        return weight, bias[0] if bias else np.zeros(weight.shape[output_axis], np.float32)

    def _rewrite_convolution(self, node: onnx.NodeProto) -> FeatureMap | None:
        if not (parameters := self._read_kernel(node, 0)):
            return None
        (_, channel_count, *kernel), attributes = parameters[0].shape, read_attributes(node)
        strides, pads = attributes["strides"], attributes.get("pads")
        if pads is None:  # torch's padding="same"
            if max(strides) > 1 or not all(size % 2 for size in kernel):
                return None
            pads = [size // 2 for size in kernel] * 2
        source = self._get_map(node.input[0], 1 if channel_count * kernel[0] < self.layers.block_size else 0)
        return self.layers.add_convolution(source, *parameters, strides, pads)

    def _rewrite_transposed_convolution(self, node: onnx.NodeProto) -> FeatureMap | None:
        parameters, attributes = self._read_kernel(node, 1), read_attributes(node)
        is_padded = any([*attributes.get("pads", []), *attributes.get("output_padding", [])])
        if not parameters or is_padded or attributes["strides"] != list(parameters[0].shape[2:]):
            return None
        return self.layers.add_transposed_convolution(self._get_map(node.input[0]), *parameters)

    def _rewrite_norm(self, source: str, group_count: int, weight: str, bias: str, epsilon: float) -> FeatureMap | None:
        if not self._is_static_3d(source) or not (parameters := self._read_constants(weight, bias)):
            return None
        weights, biases = (parameter.ravel() for parameter in parameters)
        return self.layers.add_group_norm(self._get_map(source), group_count, weights, biases, epsilon)

    def _rewrite_instance_norm(self, node: onnx.NodeProto) -> FeatureMap | None:
        source, weight, bias = node.input
        if not self._is_static_3d(source):
            return None
        return self._rewrite_norm(source, self.shapes[source][0], weight, bias, _read_epsilon(node))

    def _rewrite_group_norm(self, node: onnx.NodeProto) -> FeatureMap | None:
        if not (match := self.editor.match_pattern(node.output[0], GROUP_NORM)):
            return None
        inner = self.editor.match_pattern(match["normalised"], ("InstanceNormalization", ("Reshape", "source"), "ones"))
        if not inner or inner["source"] != match["source"] or not (ones := self._read_constants(inner["ones"])):
            return None
        epsilon = _read_epsilon(self.editor.producers[match["normalised"]])
        return self._rewrite_norm(match["source"], ones[0].size, match["weight"], match["bias"], epsilon)

    def _rewrite_norm_by_axis(self, node: onnx.NodeProto) -> FeatureMap | None:
        if not (match := self.editor.match_pattern(node.output[0], NORM_BY_AXIS)):
            return None
        inner = self.editor.match_pattern(match["grouped"], ("Reshape", "source", "shape"))
        if not inner or not (constants := self._read_constants(inner["shape"], match["epsilon"])):
            return None
        shape, epsilon = constants
        return self._rewrite_norm(inner["source"], int(shape[1]), match["weight"], match["bias"], epsilon.item())

    def _rewrite_identity_reshape(self, node: onnx.NodeProto) -> FeatureMap | None:
        is_identity = self.shapes.get(node.input[0]) == self.shapes.get(node.output[0])
        return self.maps.get(node.input[0]) if is_identity else None

    def _rewrite_rectifier(self, node: onnx.NodeProto, slope: float) -> FeatureMap | None:
        return self.layers.add_rectifier(self.maps[node.input[0]], slope) if node.input[0] in self.maps else None

    def _rewrite_elementwise(self, node: onnx.NodeProto) -> FeatureMap | None:
        sources = [self.maps[name] for name in node.input if name in self.maps]
        if len(sources) < len(node.input) or len({source[1:] for source in sources}) > 1:
            return None
        names = (source.name for source in sources)
        return sources[0]._replace(name=self.editor.add_node(node.op_type, *names))

    def _rewrite_voxel_scaling(self, node: onnx.NodeProto) -> FeatureMap | None:
        for name, factors in (node.input, reversed(node.input)):
            if name in self.maps and self.shapes.get(factors) == (1, *self.maps[name].shape):
                return self.layers.add_voxel_scaling(self.maps[name], factors)
        return None

    def _rewrite_concatenation(self, node: onnx.NodeProto) -> FeatureMap | None:
        if read_attributes(node)["axis"] != 1 or not all(map(self._is_static_3d, node.input)):
            return None
        if any(self.shapes[name][0] % self.layers.block_size for name in node.input[:-1]):
            return None
        if not self.maps.keys() & set(node.input):
            return None
        return self.layers.add_concatenation([self._get_map(name) for name in node.input])

    def _rewrite_nearest_upsampling(self, node: onnx.NodeProto) -> FeatureMap | None:
        modes = [read_attributes(node).get(key) for key in ("mode", "nearest_mode", "coordinate_transformation_mode")]
        if node.input[0] not in self.maps or modes != [b"nearest", b"floor", b"asymmetric"] or len(node.input) != 3:
            return None
        scales = self.editor.read_constant(node.input[2])
        if scales is None or len(scales) != 5 or any(scales % 1) or any(scales[:2] != 1):
            return None
        return self.layers.add_nearest_upsampling(self.maps[node.input[0]], scales[2:].astype(int).tolist())

    def _rewrite_crop(self, node: onnx.NodeProto) -> FeatureMap | None:
        source = self.maps.get(node.input[0])
        if not source or len(node.input) < 4 or not (constants := self._read_constants(*node.input[1:])):
            return None
        starts, stops, axes, *steps = (constant.ravel() for constant in constants)
        if any(starts) or any(stops <= 0) or any(axes < 2) or np.any(np.not_equal(steps, 1)):
            return None
        stops_by_axis = dict(zip(axes.tolist(), stops.tolist()))
        shape = tuple(min(size, stops_by_axis.get(axis, size)) for axis, size in enumerate(source.shape, 2))
        return self.layers.add_crop(source, shape)


def _read_epsilon(node: onnx.NodeProto) -> float:
    return read_attributes(node).get("epsilon", 1e-5)


def _is_to_channels_last(node: onnx.NodeProto) -> bool:
    return read_attributes(node).get("perm") == [0, 2, 3, 4, 1]


def rewrite_for_cpu(model: onnx.ModelProto, block_size: int, batch_size: int) -> None:
    """Rewrite the graph in place, for kernels with `block_size` channels in a block, and a fixed `batch_size`."""
    for value in model.graph.input:
        for axis in value.type.tensor_type.shape.dim[:1]:
            axis.dim_value = batch_size
    _Rewriter(model, block_size, batch_size).rewrite_graph()
    if block_size > 1:
        model.opset_import.append(helper.make_opsetid(BLOCKED_DOMAIN, 1))
