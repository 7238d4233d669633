import onnx
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from torch import nn
from torch.nn import functional as F

from nnattn.onnx import blocked_layers, runtime
from nnattn.onnx.cpu_rewrite import rewrite_for_cpu
from nnattn.onnx.runtime import CPU, find_block_size, onnxruntime
from nnattn_core.ops.layers import X86
from tests.nnattn.onnx.helpers import SingleOutput, list_unrewritten_layers

BLOCK_SIZES = 1, 8, 16


def create_blocked_convolution_type(block_size):
    """Emulate onnxruntime's blocked convolution, for a `block_size` that this CPU lacks."""

    class Conv(OpRun):
        op_domain = blocked_layers.BLOCKED_DOMAIN

        def _run(self, images, weight, bias=None, group=1, strides=None, pads=None, **attributes):
            def remove_blocks(array, shape, order):
                return torch.tensor(array.reshape(shape).transpose(order).reshape(array.shape))

            (batch_size, channel_count, *plane), (_, input_count, *kernel) = images.shape, weight.shape
            image_block, input_block = (
                block_size if count >= block_size else 1 for count in (channel_count, input_count)
            )
            images = remove_blocks(images, (batch_size, -1, *plane, image_block), (0, 1, 4, 2, 3))
            weight_shape = -1, input_count // input_block, *kernel, input_block, block_size
            weight = remove_blocks(weight, weight_shape, (0, 5, 1, 4, 2, 3))
            bias = None if bias is None else torch.tensor(bias)
            result = F.conv2d(images, weight, bias, strides or 1, (pads or [0])[:2], 1, int(group))
            if "activation" in attributes:
                result = F.leaky_relu(result, float(attributes.get("activation_params", [0])[0]))
            return (result.unflatten(1, (-1, block_size)).movedim(2, -1).reshape(result.shape).numpy(),)

    return Conv


def run_rewritten_graph(model, patches, block_size):
    rewrite_for_cpu(model, block_size, len(patches))
    if block_size in (1, find_block_size()):
        session = onnxruntime.InferenceSession(model.SerializeToString(), providers=[CPU])
    else:
        session = ReferenceEvaluator(model, new_ops=[create_blocked_convolution_type(block_size)])
    return torch.tensor(session.run(None, {"patches": patches.numpy()})[0])


def build_layer_graph(operator, layer, patches):
    weights = [numpy_helper.from_array(value.numpy(), name) for name, value in layer.state_dict().items()]
    node = helper.make_node(
        operator, ["patches", *layer.state_dict()], ["result"], strides=layer.stride, pads=2 * layer.padding
    )
    inputs = [helper.make_tensor_value_info("patches", onnx.TensorProto.FLOAT, ["batch", *patches.shape[1:]])]
    outputs = [helper.make_tensor_value_info("result", onnx.TensorProto.FLOAT, [None] * 5)]
    graph = helper.make_graph([node], "layer", inputs, outputs, weights)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)])


def assert_rewrite_matches_layer(operator, layer, shape):
    patches = torch.randn(2, layer.in_channels, *shape)
    for block_size in BLOCK_SIZES:
        model = build_layer_graph(operator, layer, patches)
        torch.testing.assert_close(run_rewritten_graph(model, patches, block_size), layer(patches), atol=1e-4, rtol=0)
        assert not list_unrewritten_layers(model)


def generate_triples(*values):
    return st.tuples(*[st.sampled_from(values)] * 3)


channel_counts = st.sampled_from([1, 2, 3, 8, 12, 32])


@settings(max_examples=25)
@given(channel_counts, channel_counts, generate_triples(3, 1, 2, 5), generate_triples(1, 2), generate_triples(1, 4, 9))
@example(8, 12, (3, 5, 2), (1, 1, 1), (9, 4, 9))
def test_a_convolution_matches_torch(input_count, output_count, kernel, stride, shape):
    torch.manual_seed(0)
    layer = nn.Conv3d(input_count, output_count, kernel, stride, tuple(size // 2 for size in kernel))
    assert_rewrite_matches_layer("Conv", layer, shape)


@pytest.mark.parametrize("chunk_values", [1, 2**22])
@pytest.mark.parametrize(
    ("channel_count", "kernel", "shape"),
    [
        (12, (3, 3, 3), (13, 4, 5)),
        (64, (3, 3, 3), (7, 11, 8)),
        (68, (1, 3, 3), (2, 20, 15)),
        (64, (3, 3, 1), (1, 9, 60)),
    ],
)
def test_a_winograd_convolution_matches_torch(monkeypatch, chunk_values, channel_count, kernel, shape):
    monkeypatch.setattr(blocked_layers, "CHUNK_VALUES", chunk_values)
    torch.manual_seed(0)
    layer = nn.Conv3d(channel_count, channel_count, kernel, padding=tuple(size // 2 for size in kernel), bias=True)
    assert blocked_layers._choose_tile(shape, layer.weight.shape)
    assert_rewrite_matches_layer("Conv", layer, shape)


@settings(max_examples=10)
@given(channel_counts, channel_counts, generate_triples(2, 1, 3), generate_triples(1, 3))
def test_a_transposed_convolution_matches_torch(input_count, output_count, stride, shape):
    torch.manual_seed(0)
    assert_rewrite_matches_layer("ConvTranspose", nn.ConvTranspose3d(input_count, output_count, stride, stride), shape)


class MixedNetwork(nn.Module):
    """Has every rewritten layer, and between them a dilated convolution, which has no rule."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv3d(2, 8, 3, padding="same"), nn.GroupNorm(1, 8), nn.LeakyReLU(0.2))
        self.down = nn.Sequential(nn.Conv3d(8, 12, 3, 2, 1, bias=False), nn.GroupNorm(3, 12), nn.ReLU())
        self.dilated = nn.Sequential(nn.Conv3d(12, 12, 3, 1, 2, 2), nn.InstanceNorm3d(12, affine=True))
        self.gate = nn.Conv3d(8, 1, 1)
        for parameter in self.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
        self.dilated[0].bias.data[:] = self.down[1].bias  # equal weights must not be merged

    def forward(self, patches):
        skip = self.stem(patches)
        coarse = self.down(skip)
        context = F.interpolate((coarse + self.dilated(coarse)).relu(), scale_factor=2.0)[..., :15, :13, :11]
        return torch.cat([skip * self.gate(skip).sigmoid(), context], 1).permute(0, 2, 3, 4, 1)


def test_a_network_of_all_layers_matches_torch():
    torch.manual_seed(0)
    network, patches = MixedNetwork(), torch.randn(3, 2, 15, 13, 11)
    content = SingleOutput(network, patches.shape[1:]).export_verified_graph("network")
    for block_size in BLOCK_SIZES:
        model = onnx.load_from_string(content)
        torch.testing.assert_close(run_rewritten_graph(model, patches, block_size), network(patches), atol=1e-4, rtol=0)
        assert list_unrewritten_layers(model) == ["Conv"]


@pytest.mark.skipif(not X86, reason="only the x86 builds of onnxruntime always have blocked convolutions")
def test_a_block_size_is_used_only_if_its_results_match(monkeypatch):
    block_size = find_block_size()
    assert block_size > 1
    monkeypatch.setattr(runtime, "BLOCK_SIZES", [size for size in runtime.BLOCK_SIZES if size != block_size])
    assert find_block_size.__wrapped__() == 1


def test_a_build_without_blocked_convolutions_gets_standard_operators(monkeypatch):
    monkeypatch.setattr(blocked_layers, "BLOCKED_DOMAIN", "missing")
    assert find_block_size.__wrapped__() == 1
