"""The kernels for norms and matching: on a GPU if there is one, and otherwise in Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn

triton = pytest.importorskip("triton")

from nnattn_core.ops import fused_norm, fused_norm_triton  # noqa: E402
from nnattn_core.ops.fast_paths import describe_mismatch  # noqa: E402
from nndet_detr.losses.matcher import match_on_host, verify_device_matcher  # noqa: E402
from nndet_detr.losses.matcher_triton import match_kernel, match_on_device  # noqa: E402
from nndet_detr.ops.deformable_attention_triton import sample_kernel  # noqa: E402

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def check_matcher_equals_scipy():
    assert verify_device_matcher(DEVICE, 9)
    large_sizes = [(300, 120), (64, 200)] * (DEVICE.type == "cuda")
    for seed, (query_count, object_count) in enumerate([(1, 1), (1, 4), (5, 5), (3, 7), (8, 4), (40, 6), *large_sizes]):
        cost = torch.randn(3, 3, query_count, object_count, generator=torch.Generator().manual_seed(seed))
        cost[1], cost[2] = cost[1].round(), 0
        valid = torch.arange(object_count) < torch.tensor([[object_count], [object_count // 2], [0]])
        assert match_on_device(cost.to(DEVICE), valid.to(DEVICE)).cpu().equal(match_on_host(cost, valid))


def check_block_equals_torch():
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Conv3d(2, 6, 1), nn.InstanceNorm3d(6, affine=True), nn.LeakyReLU(0.1)),
        nn.Sequential(nn.Conv3d(2, 72, 1), nn.GroupNorm(3, 72), nn.ReLU()),
        nn.Sequential(nn.Conv3d(2, 8, 1), nn.GroupNorm(2, 8)),
    ]
    image = torch.randn(2, 2, 3, 11, 17, device=DEVICE)
    for block in blocks:
        parameters = [nn.init.normal_(parameter) for parameter in block.to(DEVICE).parameters()]
        outputs = [fused_norm.run_fused_block(block, image), block(image)]
        gradient = torch.randn_like(outputs[0])
        actual, expected = (
            [output, torch.cat([part.flatten() for part in torch.autograd.grad(output, parameters, gradient)])]
            for output in outputs
        )
        assert describe_mismatch(actual, expected, 1e-4, 0) is None
    assert all(fused_norm._verified.values())


def check_variance_of_a_nearly_constant_image():
    image = (1000 + torch.rand(1, 16, 9, 10, 11, generator=torch.Generator().manual_seed(0))).to(DEVICE)
    weight, bias = torch.ones(16, device=DEVICE), torch.zeros(16, device=DEVICE)
    actual = fused_norm_triton.NormActivation.apply(image, 16, weight, bias, 1e-5, 1.0)
    torch.testing.assert_close(actual.double(), nn.functional.instance_norm(image.double()), atol=1e-3, rtol=0)


def test_kernels_equal_their_references():
    """Runs in a subprocess, because TRITON_INTERPRET must be set before Triton's first import."""
    environment = os.environ | {"TRITON_INTERPRET": str(int(DEVICE.type == "cpu")), "NNATTN_DISABLE": ""}
    subprocess.run([sys.executable, __file__], env=environment, check=True)


@pytest.mark.parametrize("capability", [75, 80, 90])
@pytest.mark.parametrize("is_backward", [False, True], ids=["forward", "backward"])
def test_kernels_compile_without_a_gpu(capability, is_backward):
    from triton.backends.compiler import GPUTarget

    types = dict.fromkeys(["coefficients", "sums", "weight", "bias", "backward_terms", "costs"], "*fp32")
    types |= dict.fromkeys(["image", "gradient", "result"], "*fp16" if capability < 80 else "*bf16")
    types |= {"slope": "fp32", "epsilon": "fp32", "valid": "*i1", "matches": "*i64"}
    types |= dict.fromkeys(["value_map", "locations", "weights", "output"], "*fp32") | {"levels": "*i32"}
    types |= dict.fromkeys(["value_gradient", "location_gradient", "weight_gradient"], "*fp32")
    values = {"ROWS": 32, "LANES": 32, "CHUNKS": 32, "BACKWARD": is_backward}
    values |= {"HEADS": 2, "LEVELS": 2, "MAP_LEVELS": 1, "POINTS": 4, "WIDTH": 24, "BLOCK": 1}
    kernels = [getattr(fused_norm_triton, f"{name}_kernel") for name in ("sum", "combine", "apply")]
    for kernel in (*kernels, sample_kernel, *[match_kernel] * (not is_backward)):
        signature = {name: "constexpr" if name in values else types.get(name, "i32") for name in kernel.arg_names}
        constants = {name: values[name] for name in kernel.arg_names if name in values}
        source = triton.compiler.ASTSource(kernel, signature, constants)
        assert triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm["cubin"]


if __name__ == "__main__":
    torch.backends.cudnn.allow_tf32 = False
    check_matcher_equals_scipy()
    check_block_equals_torch()
    if DEVICE.type == "cpu":
        fused_norm_triton.MAX_CHUNKS = 2  # so that a small image has several tiles in a chunk
    check_variance_of_a_nearly_constant_image()
