"""The optimisers and their learning-rate schedules."""

from __future__ import annotations

import inspect
from collections import defaultdict
from typing import Any, Callable, Protocol

import torch
from torch import Tensor, nn

WARMUP_STEPS = 30
DECAY_FRACTION = 0.7
NEWTON_SCHULZ_STEPS = 5
FOREACH_OPTIONS: dict[str, Any] = (
    {"foreach": True} if "foreach" in inspect.signature(torch.optim.AdamW).parameters else {}
)  # not in torch 1.11


class OptimizerConfig(Protocol):
    """The fields of a plan that configure optimisation. `optimizer` is muon, adamw, adam or sgd."""

    @property
    def optimizer(self) -> str: ...
    @property
    def learning_rate(self) -> float: ...
    @property
    def weight_decay(self) -> float: ...
    @property
    def gradient_clip(self) -> float: ...
    @property
    def steps(self) -> int: ...


def _compute_quintic_factor(gram: Tensor) -> Tensor:
    """Return the factor by which one Newton-Schulz iteration multiplies a matrix, given its Gram matrix."""
    factor = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
    factor.diagonal(dim1=1, dim2=2).add_(3.4445)
    return factor


def compute_orthogonal_update(matrices: Tensor) -> Tensor:
    """Bring the singular values of (n, rows, columns) near 1 by Newton-Schulz iteration. Fastest if columns >= rows."""
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    if matrices.device.type != "cpu" or matrices.shape[2] < 3 * matrices.shape[1]:
        for _ in range(NEWTON_SCHULZ_STEPS):
            matrices = torch.bmm(_compute_quintic_factor(torch.bmm(matrices, matrices.transpose(1, 2))), matrices)
        return matrices
    # A kernel is far wider than its Gram matrix, so iterate on the Gram matrix. TF32 on a GPU is too imprecise for it.
    gram = torch.bmm(matrices, matrices.transpose(1, 2))
    product = factor = _compute_quintic_factor(gram)
    for _ in range(NEWTON_SCHULZ_STEPS - 1):
        gram = torch.bmm(torch.bmm(factor, gram), factor)
        factor = _compute_quintic_factor(gram)
        product = torch.bmm(factor, product)
    return torch.bmm(product, matrices)


class ClippingOptimizer(torch.optim.Optimizer):
    """Clips the gradient norm in `step`: the hosts' hooks differ, but all unscale the gradients before `step`."""

    def __init__(self, parameters: Any, config: OptimizerConfig, **options: Any) -> None:
        options.update(FOREACH_OPTIONS, lr=config.learning_rate, weight_decay=config.weight_decay)
        super().__init__(parameters, **options)
        self.max_gradient_norm = config.gradient_clip

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        nn.utils.clip_grad_norm_([p for group in self.param_groups for p in group["params"]], self.max_gradient_norm)
        self._update_matrices(self.param_groups[0])
        super().step()
        return loss

    def _update_matrices(self, group: dict[str, Any]) -> None:
        """Hook for a subclass that updates the first parameter group by another rule."""


class AdamW(ClippingOptimizer, torch.optim.AdamW):
    pass


class Adam(ClippingOptimizer, torch.optim.Adam):
    pass


class Sgd(ClippingOptimizer, torch.optim.SGD):
    pass


class Muon(AdamW):
    """Orthogonalised momentum for the hidden weight matrices and kernels, AdamW for the other parameters.

    `torch.optim.Muon` accepts no convolution kernels and computes in bfloat16, which many CPUs only emulate.
    """

    def __init__(self, network: nn.Module, config: OptimizerConfig) -> None:
        # An orthogonalised update has a fixed norm, too large for embeddings and zero-initialised heads.
        exempt_modules = [m for m in network.modules() if isinstance(m, nn.Embedding) or hasattr(m, "starts_at_zero")]
        exempt_parameters = {module.weight for module in exempt_modules}

        def is_hidden_weight(parameter: Tensor) -> bool:
            return (
                parameter.dim() > 1
                and min(len(parameter), parameter[0].numel()) >= 16
                and parameter not in exempt_parameters
            )

        parameters = list(network.parameters())
        groups = [
            {"params": [p for p in parameters if is_hidden_weight(p)]},
            {"params": [p for p in parameters if not is_hidden_weight(p)], "weight_decay": 0.0},
        ]
        super().__init__(groups, config, betas=(0.9, 0.99))

    @torch.no_grad()
    def _update_matrices(self, group: dict[str, Any]) -> None:
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        if not parameters:
            return
        for parameter in parameters:
            if not self.state[parameter]:  # `AdamW.load_state_dict` requires `step`
                self.state[parameter].update(step=torch.tensor(0.0), momentum=torch.zeros_like(parameter))
        beta, learning_rate, updates_by_shape = group["betas"][0], group["lr"], defaultdict(list)
        gradients, momenta = [p.grad for p in parameters], [self.state[p]["momentum"] for p in parameters]
        torch._foreach_mul_(momenta, beta)
        torch._foreach_add_(momenta, gradients)
        torch._foreach_mul_(parameters, 1 - learning_rate * group["weight_decay"])
        for parameter, update in zip(parameters, torch._foreach_add(gradients, momenta, alpha=beta)):
            parameter.grad = None  # so that AdamW skips it
            # The order of a kernel's columns does not matter, and this one needs no copy in channels-last format.
            weight, matrix = parameter.movedim(1, -1), update.movedim(1, -1).flatten(1)
            if len(matrix) > matrix.shape[1]:
                weight, matrix = weight.movedim(0, -1), matrix.t()
            updates_by_shape[matrix.shape].append((weight, matrix))
        for shape, updates in updates_by_shape.items():
            weights, matrices = zip(*updates)
            scale = 0.2 * shape[1] ** 0.5  # matches the norm of AdamW's update, so both use one learning rate
            for weight, update in zip(
                weights, compute_orthogonal_update(torch.stack(matrices)).mul_(learning_rate * scale)
            ):
                weight.sub_(update.view(weight.shape))


def make_optimizer(network: nn.Module, config: OptimizerConfig) -> torch.optim.Optimizer:
    if config.optimizer == "muon":
        return Muon(network, config)
    if config.optimizer == "sgd":
        return Sgd(network.parameters(), config, momentum=0.99, nesterov=True)  # as in nnU-Net
    return {"adamw": AdamW, "adam": Adam}[config.optimizer](network.parameters(), config)


def set_capturable(optimizer: torch.optim.Optimizer, device: torch.device | None) -> None:
    """Move the learning rates and step counters to `device`, where a CUDA graph reads them. None reverses that."""
    is_capturable = device is not None
    for group in optimizer.param_groups:
        learning_rate = torch.tensor(float(group["lr"]), device=device) if is_capturable else float(group["lr"])
        group.update(lr=learning_rate, fused=is_capturable, foreach=not is_capturable)
        if "capturable" in group:
            group["capturable"] = is_capturable
    for state in optimizer.state.values():
        if "step" in state:
            state["step"] = state["step"].to(device or "cpu")


def set_learning_rate(optimizer: torch.optim.Optimizer, learning_rate: float) -> None:
    for group in optimizer.param_groups:
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(learning_rate)
        else:
            group["lr"] = learning_rate


def compute_learning_rate_factor(config: OptimizerConfig, step: int) -> float:
    """Return the learning rate's multiplier: warm-up, constant, then linear decay for Muon; the papers' otherwise."""
    remaining_fraction = max(1 - step / config.steps, 0)
    if config.optimizer == "muon":
        return min((step + 1) / max(WARMUP_STEPS, config.steps / 100), 1.0, remaining_fraction / DECAY_FRACTION)
    return 0.5 ** (4 * step // config.steps) if config.optimizer == "adam" else remaining_fraction**0.9
