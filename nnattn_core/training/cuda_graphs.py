"""Replaying a whole training step as one CUDA graph, so that the host launches one operation instead of thousands."""

from __future__ import annotations

import gc
import warnings
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from nnattn_core.ops.fast_paths import is_fast_path_enabled, verify_fast_path
from nnattn_core.training import ranks
from nnattn_core.training.optimizers import set_capturable

if TYPE_CHECKING:
    from nnattn_core.training.loop import LossTerms, StepModule

EAGER_STEPS = 2  # they create the optimiser's state, and check and tune the kernels
TOLERANCE = 0.1


def can_capture(module: StepModule, device: torch.device) -> bool:
    """Loss scaling reads a value from the device in each step, and several processes exchange counts on the host."""
    is_supported = device.type == "cuda" and ranks.state.world_size == 1 and not module.scaler.is_enabled()
    return is_supported and module.pad_batch is not None and is_fast_path_enabled("graph")


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    loss_names: list[str]
    losses: Tensor


def _list_tensors(batch: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(batch) if leaf is not None]


class CapturedStep:
    """`module.run_step`, with one graph for each shape of batch. They share their memory, since one runs at a time.

    The first graph must agree with the eager step, by `measure_step`. Otherwise all steps are eager.
    """

    def __init__(self, module: StepModule) -> None:
        assert module.pad_batch
        self.module, self.pad_batch = module, module.pad_batch
        self.graphs: dict[tuple[torch.Size, ...], _Graph] = {}
        self.stream, self.pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self.step_count, self.is_verified = 0, False

    def __call__(self, batch: Any) -> LossTerms:
        batch = self.pad_batch(batch)
        if self.step_count == EAGER_STEPS:
            self.is_verified = self._verify_graph(batch)
        self.step_count += 1
        return self._replay_graph(batch) if self.is_verified else self._run_eagerly(batch)

    def _run_eagerly(self, batch: Any) -> LossTerms:
        """On the stream of the captures, for which cuBLAS thereby allocates its workspace."""
        self.stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self.stream):
                return self.module.run_step(batch)
        finally:
            torch.cuda.current_stream().wait_stream(self.stream)

    def _run_without_synchronising(self, batch: Any) -> LossTerms:
        """Raises if the step reads a value from the device."""
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            torch.cuda.set_sync_debug_mode("error")
            try:
                return self._run_eagerly(batch)
            finally:
                torch.cuda.set_sync_debug_mode(mode)

    def _capture_graph(self, batch: Any) -> _Graph:
        graph, inputs = torch.cuda.CUDAGraph(), tree_map_only(Tensor, torch.clone, batch)
        self.module.optimizer.zero_grad()
        gc.collect()  # destroying an earlier fold's graph during the capture would invalidate it
        # The DataLoader's thread pins memory meanwhile.
        with (
            torch.cuda.stream(self.stream),  # a failed capture does not restore the current stream
            torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"),
        ):
            losses = self.module.run_step(inputs)
            stacked_losses = torch.stack(list(losses.values()))
        return _Graph(graph, _list_tensors(inputs), list(losses), stacked_losses)

    def _replay_graph(self, batch: Any) -> LossTerms:
        tensors = _list_tensors(batch)
        shapes = tuple(tensor.shape for tensor in tensors)
        if shapes not in self.graphs:
            self.graphs[shapes] = self._capture_graph(batch)
        graph, inputs, loss_names, losses = self.graphs[shapes]
        for destination, source in zip(inputs, tensors):
            destination.copy_(source)
        graph.replay()
        return dict(zip(loss_names, losses.clone()))

    def _verify_graph(self, batch: Any) -> bool:
        """Leaves the weights, the optimiser's state and the generator as they were."""
        module, optimizer = self.module, self.module.optimizer
        generator = torch.cuda.default_generators[module.device.index]
        generator_state = generator.clone_state()

        def try_step(step_function: Callable[[Any], LossTerms]) -> list[Tensor]:
            try:
                return measure_step(module, partial(step_function, batch))
            finally:
                generator.set_state(generator_state.get_state())

        def try_graph() -> list[Tensor]:
            set_capturable(optimizer, module.device)
            try_step(self._run_without_synchronising)  # an error here is harmless, unlike one during a capture
            return try_step(self._replay_graph)

        agrees = verify_fast_path("graph", try_graph, partial(try_step, self._run_eagerly), TOLERANCE)
        if not agrees:
            self.graphs.clear()
            set_capturable(optimizer, None)
            generator.graphsafe_set_state(generator_state)  # a failed capture leaves the generator in capture mode
        return agrees


def measure_step(module: StepModule, run_step: Callable[[], LossTerms]) -> list[Tensor]:
    """Take a step and undo it. Returns its losses, the change of the momenta, and the size of each weight's change.

    Gradients are summed in no fixed order, and the optimisers amplify those rounding errors in a change's direction.
    """
    weights = [weight.detach() for weight in module.network.parameters()]
    optimizer_state = [value for state in module.optimizer.state.values() for value in state.values()]
    momenta = [value for value in optimizer_state if value.dim()]
    tensors = [*weights, *momenta, *(value for value in optimizer_state if not value.dim()), *module.network.buffers()]
    saved_tensors = [tensor.clone() for tensor in tensors]
    try:
        losses = torch.stack(list(run_step().values()))
        changes = [(new - old).flatten() for new, old in zip([*weights, *momenta], saved_tensors)]
        return [
            losses,
            torch.cat(changes[len(weights) :]),
            torch.stack([change.norm() for change in changes[: len(weights)]]),
        ]
    finally:
        for tensor, saved in zip(tensors, saved_tensors):
            tensor.copy_(saved)
