"""A loop over time steps that `torch.export` captures as one operator, so that a graph takes any length."""

from collections.abc import Callable

import torch
from torch import Tensor

from nnattn_core.ops.fast_paths import is_exporting

type Tensors = tuple[Tensor, ...]


def run_steps(
    step: Callable[[Tensors, Tensor], tuple[Tensors, Tensors]],
    state: Tensors,
    inputs: Tensor,
    is_finished: Callable[[int, Tensors], bool] = lambda index, state: False,
) -> Tensors:
    """Call `step(state, input)` along axis 1 of `inputs`. It returns the next state and the outputs to stack.

    An exported graph ignores `is_finished`, and takes all steps.
    """
    if is_exporting():
        from torch._higher_order_ops.scan import scan

        def copy_tensors(tensors: Tensors) -> Tensors:  # `scan` forbids aliases, and changes of layout
            return tuple(tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors)

        def run_step(state: Tensors, item: Tensor) -> tuple[Tensors, Tensors]:
            next_state, output = step(state, item)
            return copy_tensors(next_state), copy_tensors(output)

        stacked = scan(run_step, copy_tensors(state), inputs.transpose(0, 1))[1]
        return tuple(tensor.transpose(0, 1) for tensor in stacked)
    outputs = []
    for index, item in enumerate(inputs.unbind(1)):
        if is_finished(index, state):
            break
        state, output = step(state, item)
        outputs.append(output)
    return tuple(torch.stack(part, 1) for part in zip(*outputs))
