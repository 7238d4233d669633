"""A whole training step on fake CUDA tensors: it reads no value, and is the same graph for any batch and step."""

from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException

from nnattn_core.device import CPU
from nnattn_core.ops import layers
from nnattn_core.ops.fused_norm import UNFUSED_BITS_PER_ACTIVATION
from nnattn_core.ops.layers import to_channels_last
from nnattn_core.training.loop import StepModule
from nnattn_core.training.optimizers import set_capturable
from nndet_detr.losses.total import compute_detector_losses
from nndet_detr.models import build_network
from nndet_detr.models.backbone import build_convolution_block
from nndet_detr.pipeline.fitting import pad_batch
from nndet_detr.pipeline.sampling import BatchDataset
from nndet_detr.planning.plan import MODELS
from nnunet_ag.pipeline import trainer_adapter
from tests.fake_cuda import (
    GPU,
    GraphRecorder,
    KeepHostTensorsReal,
    TensorType,
    move_to_fake_gpu,
    to_fake_gpu,
    use_fake_gpu,
)
from tests.helpers import build_tiny_plan, draw_boxes
from tests.nndet_detr.pipeline.test_sampling import prepare_mask_case
from tests.nnunet_ag.pipeline.test_fast_paths import build_cases, build_tiny_model

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")


def trace_steps(network, loss_function, plan, pad, dataset, steps):
    """Return the operations of `steps` as `CapturedStep` would capture them. The first step is eager and left out."""
    batches, graphs = [dataset[step] for step in steps], []
    with use_fake_gpu():
        module = StepModule(move_to_fake_gpu(network), loss_function, plan, pad)
        module.fabric.autocast = partial(torch.autocast, "cuda", torch.bfloat16)
        for batch in batches:
            module.advance_schedule()
            with KeepHostTensorsReal():
                batch = pad(dataset.augment_batch(to_fake_gpu(batch)))
            if module.steps_done == 1:
                module.run_step(batch)
                set_capturable(module.optimizer, GPU)
                continue
            with GraphRecorder() as recorder:
                module.run_step(batch)
            graphs.append(recorder.operations)
    return graphs


@pytest.mark.parametrize(
    "function",
    [lambda x: x.sum().item(), lambda x: x[x > 0], lambda x: x.cpu(), lambda x: x * torch.tensor(2.0)],
    ids=["value", "mask", "copy", "host operand"],
)
def test_the_recorder_refuses_what_a_graph_cannot_hold(function):
    with use_fake_gpu():
        values = torch.ones(3, device=GPU)
        with (
            GraphRecorder(),
            pytest.raises((AssertionError, DataDependentOutputException, DynamicOutputShapeException)),
        ):
            function(values)


def build_detector_inputs(model, directory):
    """Return the plan, the network, the data set, and three steps whose batches differ but share a graph."""
    stages = {"strides": [[2, 4, 4], [2, 2, 2]], "kernels": [[3, 3, 3]] * 2, "channels": [16, 16]}
    first_level, mask_channels = int(model != "dino"), 2 * (model == "nndetr")
    plan = build_tiny_plan(model, decoder_layers=1, first_level=first_level, mask_channels=mask_channels, **stages)
    boxes = [[x, y, 8, x + 3, y + 3, 11] for x in range(2, 40, 12) for y in range(2, 30, 10)]
    case = prepare_mask_case(directory, draw_boxes((40, 30, 20), boxes, [1, 2] * 6))
    # Unknown classes only add operations to a step, so this covers data without them too.
    cases = [case, replace(case, id="b", unknown_classes=(1,))]
    dataset = BatchDataset(cases, plan, [0]).defer_augmentation(CPU)
    steps = [next(n for n in range(200) if dataset.draw_batch(n)[1].valid.shape[1] == count) for count in (12, 9, 12)]
    return plan, to_channels_last(build_network(plan, 1, 2)), dataset, steps


def test_a_step_of_nndetr_with_masks_is_one_graph(tmp_path):
    plan, network, dataset, steps = build_detector_inputs("nndetr", tmp_path)
    first, second = trace_steps(network, compute_detector_losses, plan, pad_batch, dataset, steps)
    assert first == second
    kernel_names = {"match_kernel", "sample_kernel", "apply_kernel"}
    names = {operation.name for operation in first}
    assert kernel_names | {"convolution_backward", "linalg_vector_norm", "_fused_adamw_"} <= names


@pytest.mark.parametrize("model", [model for model in MODELS if model != "nndetr"])
def test_the_other_detectors_run_the_same_operations_for_any_batch(model, tmp_path, monkeypatch):
    """On a CPU, since fake tensors take seconds a step. `test_a_step_synchronises_only_to_match` covers the reads."""
    monkeypatch.setattr("nnattn_core.ops.layers._is_eager_on_cpu", lambda image: False)
    (_, network, dataset, steps), graphs = build_detector_inputs(model, tmp_path), []
    for step in steps:
        batch = pad_batch(dataset.augment_batch(dataset[step]))
        with GraphRecorder(CPU) as recorder:
            sum(compute_detector_losses(network, *batch).values()).backward()
        graphs.append(recorder.operations)
    assert graphs[1] == graphs[2] != []


def assert_features_are_16_bit_channels_last(operations, channel_counts):
    """A feature map is (2, C, D, H, W), or (2, D, H, W, C) in a Triton kernel, with C in `channel_counts`."""
    feature_count = 0
    for name, arguments in operations:
        for tensor in arguments:
            if isinstance(tensor, TensorType) and len(tensor.shape) == 5 and tensor.shape[0] == 2:
                for channel_axis in (axis for axis in (1, 4) if tensor.shape[axis] in channel_counts):
                    assert (tensor.strides[channel_axis], tensor.dtype) == (1, torch.bfloat16), (name, tensor)
                    feature_count += 1
    assert feature_count > 50


def build_wide_model():
    """Its feature maps have 7, 14 or 28 channels, unlike any other axis."""
    model = build_tiny_model("3d", "ignore")
    model.architecture["arch_kwargs"]["features_per_stage"] = [14] * 3
    return model


def test_a_step_of_a_gated_unet_is_one_graph_in_one_layout_and_dtype():
    plan = SimpleNamespace(optimizer="sgd", learning_rate=0.01, weight_decay=1e-5, gradient_clip=12, steps=9)
    model = build_wide_model()
    adapter = trainer_adapter.TrainerAdapter(model)
    cases = build_cases(unknown_outputs={"a": (), "b": (2,)})
    dataset = trainer_adapter.BatchDataset(adapter.build_loader(cases), [0]).defer_augmentation(CPU)
    first, second = trace_steps(
        model.build_network(True), adapter.compute_losses, plan, lambda batch: batch, dataset, range(3)
    )
    assert first == second
    assert {"apply_kernel", "linalg_vector_norm", "_fused_sgd_"} <= {operation.name for operation in first}
    assert_features_are_16_bit_channels_last(first, (7, 14, 28))


@pytest.mark.parametrize("group_count", [2, 14])
def test_a_compiler_gets_a_norm_that_keeps_the_layout_and_dtype(group_count, monkeypatch):
    norm, image = (
        layers.GroupNorm(group_count, 14),
        torch.randn(2, 14, 3, 4, 5).to(memory_format=torch.channels_last_3d),
    )
    weight, bias = map(torch.nn.init.normal_, norm.parameters())
    torch.testing.assert_close(layers.normalise_groups(image, group_count, weight, bias, norm.eps), norm(image))
    monkeypatch.setattr(layers, "_is_compiling", lambda: True)
    with use_fake_gpu(), torch.autocast("cuda", torch.bfloat16):
        output = move_to_fake_gpu(norm)(to_fake_gpu(image).bfloat16())
    assert (output.stride(), output.dtype) == (image.stride(), torch.bfloat16)


@pytest.mark.parametrize(("disabled_path", "bits"), [("", 16), ("norm", UNFUSED_BITS_PER_ACTIVATION)])
def test_the_memory_estimate_counts_the_maps_that_a_block_saves_under_autocast(disabled_path, bits, monkeypatch):
    monkeypatch.setenv("NNATTN_DISABLE", disabled_path)
    block, bytes_by_storage = to_channels_last(build_convolution_block(16, 16, [3] * 3)), {}

    def record_tensor(tensor):
        bytes_by_storage[tensor.untyped_storage()] = tensor.nbytes
        return tensor

    with use_fake_gpu(), torch.autocast("cuda", torch.bfloat16), GraphRecorder():
        image = torch.ones(1, 16, 64, 64, 64, device=GPU, dtype=torch.bfloat16)
        with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
            move_to_fake_gpu(block)(image)
    assert 8 * sum(bytes_by_storage.values()) / (2 * image.numel()) == pytest.approx(bits, rel=0.01)
