import pytest
import torch
from torch import nn

from nnattn_core.training.optimizers import compute_orthogonal_update, make_optimizer
from tests.helpers import build_tiny_plan


def compute_update_by_svd(matrix):
    """Apply the Newton-Schulz iteration to each singular value, in float64."""
    left, values, right = torch.linalg.svd(matrix.double() / matrix.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return ((left * values) @ right).float()


@pytest.mark.parametrize("rank", [1, 5, 32])
@pytest.mark.parametrize("columns", [40, 864])
def test_orthogonalising_is_stable_at_any_rank(rank, columns):
    torch.manual_seed(0)
    matrix = torch.randn(32, rank) @ torch.randn(rank, columns)
    assert torch.allclose(compute_orthogonal_update(matrix[None])[0], compute_update_by_svd(matrix), atol=2e-3)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d])
def test_muon_updates_each_weight_along_its_orthogonalised_gradient(layout):
    torch.manual_seed(0)
    layers = [nn.Conv3d(16, 16, 3), nn.Conv3d(2, 64, (1, 3, 3)), nn.Linear(16, 32), nn.Linear(32, 16)]
    network, plan = nn.ModuleList(layers).to(memory_format=layout), build_tiny_plan(learning_rate=0.1)
    expected = []
    for layer in layers:
        layer.weight.grad = torch.randn_like(layer.weight)
        gradient = layer.weight.grad.flatten(1)
        update = 0.2 * max(gradient.shape) ** 0.5 * compute_update_by_svd(gradient).view(layer.weight.shape)
        expected.append(layer.weight.detach() - 0.1 * (update + plan.weight_decay * layer.weight.detach()))
    make_optimizer(network, plan).step()
    for layer, weight in zip(layers, expected):
        assert torch.allclose(layer.weight, weight, atol=1e-3)
