"""The attention gate and the gated networks."""

import pytest
import torch
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

import nnattn
from nnattn_core.ops.layers import replace_with_fast_layers
from nnunet_ag.architectures import UNET_MODULE, add_gates, build_meta_network, count_parameters, widen_architecture
from nnunet_ag.gates import GridGate
from nnunet_ag.paper import GatedSkip, PaperUNet

NORMALISATIONS = ["sigmoid", "softmax", "min-shifted"]
ANISOTROPIC_STRIDES = [[1, 1, 1], [1, 2, 2], [2, 2, 2], [1, 2, 2]]
STRIDES_2D = [[1, 1], [2, 2], [2, 2], [2, 1]]


def build_architecture(strides, channels=(4, 8, 12, 16), residual=False):
    axes = len(strides[0])
    options = {
        "n_stages": len(strides),
        "features_per_stage": list(channels),
        "conv_op": f"torch.nn.Conv{axes}d",
        "kernel_sizes": [[1, 3, 3][-axes:], *[[3] * axes] * (len(strides) - 1)],
        "strides": strides,
        "n_blocks_per_stage" if residual else "n_conv_per_stage": 2,
        "n_conv_per_stage_decoder": 2,
        "conv_bias": True,
        "norm_op": f"torch.nn.InstanceNorm{axes}d",
        "norm_op_kwargs": {"affine": True},
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {},
    }
    name = f"{UNET_MODULE}.{'ResidualEncoderUNet' if residual else 'PlainConvUNet'}"
    return {"network_class_name": name, "arch_kwargs": options, "_kw_requires_import": ["conv_op", "norm_op", "nonlin"]}


def build_network(description):
    return get_network_from_plans(*description.values(), 2, 3, deep_supervision=True)


def count_weights(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.mark.parametrize("normalisation", NORMALISATIONS)
@pytest.mark.parametrize(
    ("strides", "residual", "gates"),
    [(ANISOTROPIC_STRIDES, False, 1), (ANISOTROPIC_STRIDES, True, 3), (STRIDES_2D, False, 2)],
)
def test_gates_start_as_an_exact_identity_that_can_learn(strides, residual, gates, normalisation):
    plain = build_network(description := build_architecture(strides, residual=residual))
    network = build_network(add_gates(description, gates=gates, gate_normalisation=normalisation, gate_finest=True))
    missing, unexpected = network.load_state_dict(plain.state_dict(), strict=False)
    assert not unexpected
    assert {name.split(".")[0] for name in missing} == {"gates"}
    images = torch.randn(2, 2, 6, 24, 16)[..., 0, :, :] if strides is STRIDES_2D else torch.randn(2, 2, 6, 24, 16)
    assert torch.allclose(network(images)[0], plain(images)[0], atol=1e-4)
    replace_with_fast_layers(plain)  # the same arithmetic, so that the gates are the only difference
    assert [torch.equal(a, b) for a, b in zip(network(images), plain(images), strict=True)] == [True] * 3

    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        network(images)[0].square().mean().backward()
        optimizer.step()
    assert all(p.grad.any() for name, p in network.gates.named_parameters() if "weight" in name)
    network.decoder.deep_supervision = False
    assert network(images).shape == (2, 3, *images.shape[2:])


def test_the_gate_reads_the_coarser_map_before_upsampling():
    network, shapes = build_network(add_gates(build_architecture(ANISOTROPIC_STRIDES))), {}
    for level, gate in network.gates.items():
        gate.register_forward_hook(
            lambda _, inputs, maps, n=level: shapes.update({n: [t.shape[1:] for t in (*inputs, maps)]})
        )
    network(torch.randn(1, 2, 8, 32, 32))
    assert shapes == {
        "1": [(8, 8, 16, 16), (12, 4, 8, 8), (1, 8, 16, 16)],
        "2": [(12, 4, 8, 8), (16, 4, 4, 4), (1, 4, 8, 8)],
    }


def test_the_papers_sigmoid_gate_is_initialised_near_one():
    network = PaperUNet(1, 2, [4, 8, 16], [[3, 3]] * 3, STRIDES_2D[:3], gates=2)
    network.apply(network.initialize)
    maps = network.decoder.skips["1"].gate(torch.randn(2, 8, 8, 8), torch.randn(2, 16, 4, 4))
    assert 0.95 < maps.min() <= maps.max() < maps.min() + 1e-6 < 1


@pytest.mark.parametrize("normalisation", NORMALISATIONS[1:])
def test_the_papers_other_maps_sum_to_one_and_ignore_a_shift(normalisation):
    gate = GridGate(4, 6, 5, [1, 1], 2, normalisation, neutral=False)
    inputs = torch.randn(3, 4, 8, 6), torch.randn(3, 6, 2, 3)
    torch.nn.init.normal_(gate.psi.weight)
    before = gate(*inputs)
    assert before.sum((2, 3)).flatten().tolist() == pytest.approx([1] * 6)
    gate.psi.bias.data += 5
    assert torch.allclose(gate(*inputs), before, atol=1e-5)
    gate.psi.weight.data *= 3
    assert torch.allclose(gate(*inputs), before, atol=1e-5) == (normalisation == "min-shifted")
    gate.psi.weight.data.zero_()
    assert torch.allclose(gate(*inputs), torch.tensor(1 / 48))


@pytest.mark.parametrize(("gates", "parameters"), [(0, 5_888_004), (1, 6_214_151), (2, 6_473_322)])
def test_the_published_parameter_counts(gates, parameters):
    with torch.device("meta"):
        assert (
            count_weights(PaperUNet(1, 4, [16, 32, 64, 128, 256], [[3] * 3] * 5, [[1] * 3, *[[2] * 3] * 4], gates))
            == parameters
        )
    skip = GatedSkip(32, 64, [2, 2, 2], 1, "sigmoid")
    assert count_weights(skip.gate) + count_weights(skip.output) == 11_425


@pytest.mark.parametrize(
    ("axes", "channels"), [(3, [32, 64, 128, 256, 320, 320]), (3, [8, 16, 32, 64]), (2, [32, 64, 128, 256, *[512] * 4])]
)
def test_gates_add_under_a_tenth_and_the_widened_control_matches(axes, channels):
    plain = build_architecture([[1] * axes, *[[2] * axes] * (len(channels) - 1)], channels)
    before, after = (count_parameters(description, 1, 3) for description in (plain, add_gates(plain)))
    assert before < after < 1.1 * before
    assert count_parameters(widen_architecture(plain, after, 1, 3), 1, 3) == pytest.approx(after, rel=0.01)


def test_the_memory_estimate_counts_the_gates():
    plain = build_architecture(ANISOTROPIC_STRIDES)
    sizes = [
        build_meta_network(a, 1, 2).compute_conv_feature_map_size([8, 32, 32])
        for a in (plain, add_gates(plain), add_gates(plain, gates=2))
    ]
    gated_skips = 8 * 8 * 16 * 16 + 12 * 4 * 8 * 8
    assert sizes[0] + gated_skips < sizes[1] < sizes[2]


def test_another_architecture_is_refused():
    with pytest.raises(nnattn.InputError, match=r"Primus.*cannot be given attention gates"):
        add_gates({"network_class_name": "some.Primus"})
