"""The GPU fast paths, as far as they can be tested on a CPU."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from nnattn_core.errors import InputError
from nnattn_core.ops.fast_paths import describe_mismatch, verify_fast_path
from nnattn_core.training.compiling import compile_modules
from nnattn_core.training.cuda_graphs import measure_step
from nnattn_core.training.loop import StepModule
from nnattn_core.training.optimizers import set_capturable
from nndet_detr.losses.targets import pad_targets
from nndet_detr.losses.total import compute_detector_losses
from nndet_detr.models import build_network
from nndet_detr.models.backbone import repeat_voxels
from nndet_detr.nndetection.wrapper import HostedNetwork
from nndet_detr.pipeline.device_augmentation import Crop, IntensityParameters, apply_augmentation
from nndet_detr.pipeline.fitting import pad_batch
from nndet_detr.planning.plan import MODELS
from tests.helpers import build_tiny_plan

# They read a value, size their result by the values, or (lift_fresh) make a tensor from Python's numbers.
SYNCHRONISING_OPERATIONS = {
    "_local_scalar_dense",
    "equal",
    "is_nonzero",
    "nonzero",
    "masked_select",
    "bincount",
    "_unique2",
}
SYNCHRONISING_OPERATIONS |= {"unique_consecutive", "repeat_interleave", "lift_fresh"}


def find_synchronisations(step):
    """Return the operations in the second call of `step` that would synchronise a GPU."""
    operations = []

    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            name = function.overloadpacket.__name__
            indexing = name in ("index", "index_put", "index_put_", "_index_put_impl_")
            masked = indexing and any(index is not None and index.dtype == torch.bool for index in args[1])
            operations.extend([name] * (name in SYNCHRONISING_OPERATIONS or masked))
            return function(*args, **kwargs or {})

    class Transfers(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            operations.extend([function.__name__] * (function.__name__ in ("cpu", "tolist")))
            if (
                function.__name__ == "to"
                and kwargs
                and kwargs.get("non_blocking")
                and operations[-1:] == ["lift_fresh"]
            ):
                operations.pop()
            return function(*args, **kwargs or {})

    step()
    with Transfers(), Operations():
        step()
    return operations


@pytest.fixture
def gpu_code_paths(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr("nnattn_core.ops.layers._is_eager_on_cpu", lambda image: False)


@pytest.mark.parametrize(
    "step",
    [
        lambda x: bool(x.any()),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: x.new_tensor((1, 2)),
        lambda x: x.tolist(),
        lambda x: nn.functional.one_hot(x),
    ],
)
def test_each_kind_of_synchronisation_is_detected(step):
    numbers = torch.arange(3)
    assert find_synchronisations(lambda: step(numbers))


@pytest.mark.parametrize("has_instances", [False, True])
@pytest.mark.parametrize("model", MODELS)
def test_a_step_synchronises_only_to_match(model, has_instances, gpu_code_paths):
    network, patches, directions = (
        build_network(build_tiny_plan(model, mask_channels=2 * (has_instances and model == "nndetr")), 1, 2),
        torch.randn(2, 1, 16, 16, 16),
        torch.ones(2, 3),
    )
    targets = pad_targets([torch.tensor([[2.0, 3, 4, 8, 9, 12]]), torch.zeros(0, 6)], [torch.ones(1), torch.ones(0)])
    if has_instances:
        targets = targets._replace(instances=torch.randint(-1, 2, patches.shape, dtype=torch.int16))
    assert find_synchronisations(
        lambda: sum(compute_detector_losses(network, patches, targets, directions).values()).backward()
    ) == ["cpu"]


@pytest.mark.parametrize("edge_length", [4, 8], ids=["mirrored", "warped"])
def test_augmentation_never_synchronises(edge_length):
    crop = Crop(
        torch.ones(1, edge_length, edge_length, edge_length),
        [[1, 0, 0], [0, -1, 0], [0, 0, 1]],
        IntensityParameters([1], [2], [2], [-2]),
        torch.ones(1, edge_length, edge_length, edge_length, dtype=torch.int16),
        torch.tensor([0, 1, -1], dtype=torch.int16),
    )
    assert not find_synchronisations(lambda: apply_augmentation(crop, (4, 4, 4)))


def test_a_step_inside_nndetection_synchronises_only_to_match(gpu_code_paths):
    network, patches = HostedNetwork(build_tiny_plan(), 1, 2), torch.randn(1, 1, 16, 16, 16)
    targets = {"target_boxes": [torch.tensor([[2.0, 3, 8, 9, 4, 12]])], "target_classes": [torch.ones(1)]}
    assert find_synchronisations(lambda: sum(network.train_step(patches, targets).values()).backward()) == ["cpu"]


@pytest.mark.parametrize(
    ("result", "notice"),
    [
        (torch.ones(4) + 1e-5, None),
        (torch.ones(4) + 1e-3, "differs"),
        (torch.full([4], torch.nan), "differs"),
        (torch.ones(1), "other shapes"),
    ],
)
def test_a_path_passes_only_if_it_agrees(capsys, result, notice):
    assert verify_fast_path("triton", lambda: [result], lambda: [torch.ones(4)], 1e-4) == (notice is None)
    printed = capsys.readouterr().err
    assert notice in printed if notice else not printed


@pytest.mark.parametrize(("outliers", "agrees"), [([5.0], True), ([5.0, 5.0], False), ([torch.nan], False)])
def test_only_the_allowed_fraction_of_ties_may_differ(outliers, agrees):
    actual = torch.cat([torch.tensor(outliers), torch.ones(10 - len(outliers))])
    assert verify_fast_path("resampling", lambda: [actual], lambda: [torch.ones(10)], 1e-4, tie_fraction=0.1) == agrees


def test_a_disabled_path_is_not_tried_and_a_misspelt_one_is_refused(monkeypatch, capsys):
    monkeypatch.setenv("NNATTN_DISABLE", "triton,compile")
    assert not verify_fast_path("compile", pytest.fail, pytest.fail, 1) and not capsys.readouterr().err
    assert verify_fast_path("augmentation", list, list, 1)
    monkeypatch.setenv("NNATTN_DISABLE", "tritn")
    with pytest.raises(InputError, match="tritn"):
        verify_fast_path("triton", list, list, 1)


@pytest.mark.parametrize(
    ("corrupt_output", "used"),
    [(lambda y: y, True), (lambda y: 2 * y - y.detach(), False), (lambda y: 1 / 0, False)],
    ids=["right", "wrong gradient", "error"],
)
def test_a_compiled_module_trains_only_if_it_agrees_with_eager(monkeypatch, capsys, corrupt_output, used):
    torch.manual_seed(0)
    module, image, calls = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), torch.randn(5, 3), []
    monkeypatch.setattr(torch, "compile", lambda eager, **_: lambda x: calls.append(x) or corrupt_output(eager(x)))
    names = list(module.state_dict())
    with compile_modules([module]):
        module(image)
        assert module[1].num_batches_tracked == 1 and all(weight.grad is None for weight in module.parameters())
        module(image)
        module.eval()(image)
        assert list(module.state_dict()) == names
    module.train()(image)
    assert len(calls) == 1 + 2 * used
    assert ("torch.compile" in capsys.readouterr().err) != used


def test_repeating_voxels_is_nearest_neighbour_upsampling():
    image = torch.randn(2, 4, 3, 2, 5).to(memory_format=torch.channels_last_3d)
    actual = repeat_voxels(image, [1, 2, 3])
    assert actual.equal(nn.functional.interpolate(image, scale_factor=[1, 2, 3]))
    assert actual.is_contiguous(memory_format=torch.channels_last_3d)


@pytest.mark.parametrize("name", ["muon", "adamw", "adam", "sgd"])
def test_a_capturable_optimizer_takes_the_same_steps_and_measure_step_restores_the_state(name):
    def train_weights(capturable):
        torch.manual_seed(0)
        network = nn.Sequential(nn.Conv3d(16, 16, 3), nn.Conv3d(16, 2, 1)).to(memory_format=torch.channels_last_3d)
        module = StepModule(
            network, lambda network, x: {"square": network(x).square().mean()}, build_tiny_plan(optimizer=name)
        )
        for step in range(4):
            module.advance_schedule()
            run_step = partial(module.run_step, [torch.randn(2, 16, 4, 4, 4)])
            if capturable and step in (1, 3):
                expected = measure_step(module, run_step)
                set_capturable(module.optimizer, module.device if step == 1 else None)
                assert describe_mismatch(measure_step(module, run_step), expected, 1e-3, 0) is None
                assert all(part.norm() > 0 for part in expected)
            run_step()
        return network.state_dict()

    torch.testing.assert_close(train_weights(True), train_weights(False), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("object_count", "padded_count"), [(1, 1), (3, 3), (5, 6), (9, 12), (13, 16), (16, 16)])
def test_padding_a_batch_for_a_graph_keeps_its_losses(object_count, padded_count):
    torch.manual_seed(0)
    network, corners = build_network(build_tiny_plan(mask_channels=2), 1, 2), 8 * torch.rand(object_count, 3)
    targets = pad_targets([torch.cat([corners, corners + 5], 1)], [torch.arange(object_count) % 2])
    targets = targets._replace(instances=torch.randint(-1, object_count + 1, (1, 1, 16, 16, 16), dtype=torch.int16))
    batch = torch.randn(1, 1, 16, 16, 16), targets, torch.ones(1, 3)
    assert pad_batch(batch)[1].valid.shape == (1, padded_count)
    torch.testing.assert_close(
        compute_detector_losses(network, *pad_batch(batch)), compute_detector_losses(network, *batch)
    )
