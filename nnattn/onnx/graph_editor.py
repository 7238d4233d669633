"""Inspecting an ONNX graph, and replacing its node list."""

import itertools
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, version_converter

OPSET = 18  # of the added nodes, and the oldest that torch's exporter writes
# A variable name, or an operator followed by a pattern for each of its leading inputs.
Pattern = str | tuple[Any, ...]


def read_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


class GraphEditor:
    """Values are referred to by name. Queries see the original graph; `replace_nodes` installs the new `nodes`."""

    def __init__(self, model: onnx.ModelProto) -> None:
        if next(entry.version for entry in model.opset_import if not entry.domain) < OPSET:  # an earlier export
            model.CopyFrom(version_converter.convert_version(model, OPSET))
        self.graph, inferred = model.graph, onnx.shape_inference.infer_shapes(model, data_prop=True).graph
        # Without the batch axis. A dynamic size is 0.
        self.item_shapes = {
            value.name: tuple(axis.dim_value for axis in value.type.tensor_type.shape.dim[1:])
            for value in (*inferred.input, *inferred.value_info, *inferred.output)
        }
        self.constants = {tensor.name: tensor for tensor in self.graph.initializer}
        for node in self.graph.node:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                self.constants[node.output[0]] = node.attribute[0].t
        self.producers = {name: node for node in self.graph.node for name in node.output}
        self.nodes: list[onnx.NodeProto] = []
        self.new_names = (f"rewritten/{index}" for index in itertools.count())

    def read_constant(self, name: str) -> np.ndarray | None:
        """Return the constant behind `name`, in its stored shape, or None if `name` is computed."""
        while name in self.producers and self.producers[name].op_type in ("Identity", "Reshape", "Unsqueeze"):
            name = self.producers[name].input[0]
        return numpy_helper.to_array(self.constants[name]) if name in self.constants else None

    def match_pattern(self, name: str, pattern: Pattern) -> dict[str, str] | None:
        """Return the value of each variable of `pattern`, or None if the nodes that compute `name` differ from it."""
        variables: dict[str, str] = {}

        def match_value(value: str, part: Pattern) -> bool:
            if isinstance(part, str):
                return variables.setdefault(part, value) == value
            node = self.producers.get(value)
            return node is not None and node.op_type == part[0] and all(map(match_value, node.input, part[1:]))

        return variables if match_value(name, pattern) else None

    def add_node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Return the name of the node's output. An input that is not a name becomes a float32 or int64 constant."""
        names = [value if isinstance(value, str) else self.add_constant(value) for value in inputs]
        self.nodes.append(helper.make_node(operator, names, [output := next(self.new_names)], **attributes))
        return output

    def add_reshape(self, name: str, *shape: int) -> str:
        return self.add_node("Reshape", name, shape)

    def add_constant(self, values: Any) -> str:
        array = np.asarray(values)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64, copy=False)
        self.graph.initializer.append(numpy_helper.from_array(array, name := next(self.new_names)))
        return name

    def replace_nodes(self) -> None:
        """Store the `nodes` on which the outputs depend, and delete the initializers that none of them reads."""
        used_names, used_nodes = {value.name for value in self.graph.output}, []
        for node in reversed(self.nodes):
            if used_names.intersection(node.output):
                used_nodes.append(node)
                used_names.update(node.input)
        del self.graph.node[:]
        self.graph.node.extend(reversed(used_nodes))
        for index in reversed(range(len(self.graph.initializer))):
            if self.graph.initializer[index].name not in used_names:
                del self.graph.initializer[index]
