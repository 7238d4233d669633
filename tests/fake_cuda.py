"""Running GPU code without a GPU, on fake CUDA tensors. They have shapes and strides, and raise if a value is read."""

import heapq
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import pytest
import torch
from torch import Tensor, nn
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from nnattn_core.ops import constants, fused_norm
from nndet_detr.losses import matcher
from nndet_detr.ops import deformable_attention

GPU = torch.device("cuda:0")


class TensorType(NamedTuple):
    shape: tuple
    strides: tuple
    dtype: torch.dtype


class Operation(NamedTuple):
    """A torch operator or a Triton kernel, with a `TensorType` in place of each tensor among its `arguments`."""

    name: str
    arguments: list


def _list_devices(leaves):
    return {
        leaf.device if torch.is_tensor(leaf) else leaf for leaf in leaves if isinstance(leaf, Tensor | torch.device)
    }


def _apply_cudnn_layout(result, image, weight):
    """cuDNN's results are channels-last if either operand is. Without a GPU, fake tensors follow another backend."""
    if torch.channels_last_3d not in map(suggest_memory_format, (image, weight)):
        return result
    return tree_map_only(Tensor, lambda x: x.to(memory_format=torch.channels_last_3d) if x.dim() == 5 else x, result)


class GraphRecorder(TorchDispatchMode):
    """Records what a CUDA graph would capture, and refuses an operation that involves another device than `device`."""

    def __init__(self, device=GPU):
        super().__init__()
        self.device, self.operations = device, []

    def add_operation(self, name, *arguments):
        leaves = tree_leaves(arguments)
        assert _list_devices(leaves) <= {self.device}, f"{name} involves the host"
        types = [
            TensorType(leaf.shape, leaf.stride(), leaf.dtype) if torch.is_tensor(leaf) else leaf for leaf in leaves
        ]
        self.operations.append(Operation(name, types))

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if function.namespace == "aten":
            self.add_operation(name, args, kwargs)
        if name.startswith(("_fused_adam", "_fused_sgd")):  # they work in place, and fake tensors lack them
            return None
        result = function(*args, **kwargs or {})
        if name.startswith("convolution") and self.device == GPU:
            return _apply_cudnn_layout(result, *(args[:2] if name == "convolution" else args[1:3]))
        return result

    def __enter__(self):
        def record_launch(kernel, *arguments, **options):
            self.add_operation(kernel.__name__, arguments, options)

        self.patch = pytest.MonkeyPatch()
        self.patch.setattr("triton.runtime.JITFunction.run", record_launch)
        return super().__enter__()

    def __exit__(self, *exception):
        self.patch.undo()
        return super().__exit__(*exception)


class KeepHostTensorsReal(TorchDispatchMode):
    """Lets code read the parameters that it keeps on the host."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        with nullcontext() if GPU in _list_devices(tree_leaves((args, kwargs))) else unset_fake_temporarily():
            return function(*args, **kwargs or {})


@torch.no_grad()
def run_backward(loss, *_, **__):
    """Call each node of the autograd graph, latest first. torch's engine would ask the CUDA driver for streams."""
    gradients, queue = {loss.grad_fn: {0: torch.ones_like(loss)}}, [(0, 0, loss.grad_fn)]
    while queue:
        node = heapq.heappop(queue)[-1]
        inputs = [gradients[node].get(index) for index in range(len(node._input_metadata))]
        if hasattr(node, "variable"):
            node.variable.grad = torch.empty_like(node.variable).copy_(inputs[0])
            continue
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            for index, metadata in enumerate(node._input_metadata):
                if inputs[index] is None:
                    inputs[index] = torch.zeros(metadata.shape, dtype=metadata.dtype, device=GPU)
            outputs = [output for output, is_needed in zip(node.apply(*inputs), node.needs_input_grad) if is_needed]
            edges = [edge for edge in node.next_functions if edge[0]]
        else:
            outputs, edges = node(*inputs), node.next_functions
        for output, (next_node, index) in zip([outputs] if torch.is_tensor(outputs) else outputs, edges):
            if output is None or next_node is None:
                continue
            if next_node not in gradients:
                priority = 1 if hasattr(next_node, "variable") else -next_node._sequence_nr()
                heapq.heappush(queue, (priority, len(gradients), next_node))
            metadata, sums = next_node._input_metadata[index], gradients.setdefault(next_node, {})
            output = output.sum_to_size(metadata.shape).to(metadata.dtype)
            sums[index] = sums[index] + output if index in sums else output


@contextmanager
def use_fake_gpu():
    """The fast paths count as verified. Triton's kernels are not launched, so their outputs are only allocated."""
    generator = torch.Generator()
    with (
        pytest.MonkeyPatch.context() as patch,
        FakeTensorMode(allow_non_fake_inputs=True),
        sdpa_kernel(SDPBackend.MATH),
    ):
        patch.setattr(fused_norm, "verify_fused_norm", lambda *_: True)
        patch.setattr(matcher, "verify_device_matcher", lambda *_: True)
        patch.setattr(deformable_attention, "select_gpu_sampler", lambda *_: deformable_attention._sample_with_triton)
        # These need the CUDA driver.
        patch.setattr("triton.runtime.JITFunction.run", lambda *_, **__: None)
        patch.setattr(Tensor, "backward", run_backward)
        patch.setattr(torch.cuda, "device_of", nullcontext)
        patch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
        patch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
        patch.setattr(torch, "Generator", lambda device: generator)
        try:
            yield
        finally:
            constants._get_cached_tensor.cache_clear()


def to_fake_gpu(tree):
    def convert_tensor(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=GPU)

    return tree_map_only(Tensor, convert_tensor, tree)


def move_to_fake_gpu(network):
    """`Module.to` cannot turn a real parameter into a fake one."""
    for layer in network.modules():
        for name, parameter in list(layer.named_parameters(recurse=False)):
            setattr(layer, name, nn.Parameter(to_fake_gpu(parameter)))
        for name, buffer in list(layer.named_buffers(recurse=False)):
            setattr(layer, name, to_fake_gpu(buffer))
    return network
