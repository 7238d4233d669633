"""`torch.compile` for the parts of a network whose shapes stay the same throughout a training."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from nnattn_core.ops.fast_paths import append_gradients, verify_fast_path

MIN_COMPILE_STEPS = 10_000  # amortises a minute or two of compilation
# Fused operations round differently, and a rounding that crosses a ReLU's threshold moves a gradient by much more.
TOLERANCE, MIXED_TOLERANCE = 0.02, 0.15


class _VerifiedForward:
    """Replaces a module's `forward`, whose input and output are each a tensor or a list of tensors."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.eager = module, module.forward
        self.compiled: Any = None
        self.forward_by_signature: dict[Any, Any] = {}

    def __call__(self, inputs: Any) -> Any:
        if not (self.module.training and torch.is_grad_enabled()):
            return self.eager(inputs)
        signature = tuple((tensor.shape, tensor.dtype) for tensor in _as_sequence(inputs))
        if signature not in self.forward_by_signature:
            self.forward_by_signature[signature] = self.compiled if self._verify_compiled(inputs) else self.eager
        return self.forward_by_signature[signature](inputs)

    def _verify_compiled(self, module_input: Any) -> bool:
        def compute_results(forward: Any) -> list[Tensor]:
            leaves = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in _as_sequence(module_input)]
            inputs = [tensor for tensor in (*leaves, *self.module.parameters()) if tensor.requires_grad]
            return append_gradients(
                _as_sequence(forward(leaves[0] if isinstance(module_input, Tensor) else leaves)), inputs
            )

        def run_compiled() -> list[Tensor]:
            self.compiled = torch.compile(self.eager, dynamic=False)
            return compute_results(self.compiled)

        is_mixed_precision = torch.is_autocast_enabled(_as_sequence(module_input)[0].device.type)
        saved_buffers = [buffer.clone() for buffer in self.module.buffers()]
        is_verified = verify_fast_path(
            "compile",
            run_compiled,
            lambda: compute_results(self.eager),
            MIXED_TOLERANCE if is_mixed_precision else TOLERANCE,
        )
        for buffer, value in zip(self.module.buffers(), saved_buffers):
            buffer.data.copy_(value)  # batch norm's running statistics must exclude the verification
        return is_verified


def _as_sequence(tensors: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else tensors


@contextmanager
def compile_modules(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Train each of `modules` compiled, if its values and gradients on the first batch match eager mode's.

    The modules are not wrapped, so their `state_dict` keys are unchanged. Evaluation stays eager.
    """
    for module in modules:
        module.forward = _VerifiedForward(module)
    try:
        yield
    finally:
        for module in modules:
            del module.forward
