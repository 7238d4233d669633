from nnattn.onnx.capture import ExportableModule
from nnattn.onnx.graph_editor import read_attributes


class SingleOutput(ExportableModule):
    def compute_outputs(self, patches):
        return {"result": self.network(patches)}


def list_unrewritten_layers(model):
    """Return the operators of the remaining 3D convolutions, norms and nearest upsamplings."""
    means = {name for node in model.graph.node if node.op_type == "ReduceMean" for name in node.output}
    return [
        node.op_type
        for node in model.graph.node
        if node.op_type == "InstanceNormalization"
        or len(read_attributes(node).get("strides", ())) == 3
        or read_attributes(node).get("mode") == b"nearest"
        or (node.op_type == "ReduceMean" and node.input[0] in means and not node.output[0].startswith("rewritten/"))
    ]
