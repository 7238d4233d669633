"""The step-based training loop of all models, and the seeds that make it resumable and reproducible."""

import random
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from nnattn_core.device import tune_cuda_backends
from nnattn_core.errors import InputError
from nnattn_core.process_state import configure_malloc, preserve_rng_state
from nnattn_core.progress import print_status, show_progress
from nnattn_core.training import ranks
from nnattn_core.training.compiling import MIN_COMPILE_STEPS, compile_modules
from nnattn_core.training.cuda_graphs import CapturedStep, can_capture
from nnattn_core.training.device_data import WARM_UP_STEPS, load_deferred_batches
from nnattn_core.training.loading import count_loader_workers, load_batches
from nnattn_core.training.monitoring import IdleTimer, Monitor, Publisher, TrainingHooks, defer_stop_signals
from nnattn_core.training.optimizers import (
    OptimizerConfig,
    compute_learning_rate_factor,
    make_optimizer,
    set_learning_rate,
)
from nnattn_core.training.validation import Validator

LossTerms = dict[str, Tensor]
CHECKPOINT_INTERVAL_SECONDS = 60


def seed_batch(seed: Sequence[int], step: int) -> None:
    """Seed the global generators, which batchgeneratorsv2 draws from."""
    state = int(np.random.SeedSequence([*seed, step]).generate_state(1)[0])
    random.seed(state)
    np.random.seed(state)
    torch.default_generator.manual_seed(state)


def seed_step(seed: Sequence[int], step: int, device: torch.device) -> None:
    """Seed dropout and denoising queries, which are drawn in the training process and not in a loader worker."""
    state = int(np.random.SeedSequence([*seed, step], spawn_key=[1]).generate_state(1)[0])
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(state)


@contextmanager
def seed_initialisation(seed: Sequence[int]) -> Iterator[None]:
    """Seed a network's initial weights. The caller's generators are restored on exit."""
    with preserve_rng_state():
        seed_batch(seed, 2**32)
        yield


class _LossModule(nn.Module):
    """DDP tracks a single `forward`, and some loss functions call the network's submodules directly."""

    def __init__(self, network: nn.Module, loss_function: Callable[..., LossTerms]) -> None:
        super().__init__()
        self.network, self.loss_function = network, loss_function

    def forward(self, *batch: Any) -> LossTerms:
        return self.loss_function(self.network, *batch)


class StepModule:
    """Minimises the sum of the terms of `loss_function(network, *batch)`, with the optimiser in `config`.

    With several ranks, the mean of their losses must be the loss of the global batch.
    With `pad_batch`, the step may be replayed as a CUDA graph. `pad_batch` must limit batches to a few shapes, and
    `loss_function` must then read no value from the device.
    """

    def __init__(
        self,
        network: nn.Module,
        loss_function: Callable[..., LossTerms],
        config: OptimizerConfig,
        pad_batch: Callable[[Any], Any] | None = None,
    ) -> None:
        self.network, self.loss_function, self.config, self.pad_batch = network, loss_function, config, pad_batch
        self.optimizer = make_optimizer(network, config)
        self.steps_done = 0
        self.compilable: Sequence[nn.Module] = getattr(network, "compilable", ())
        self.augment_batch: Callable[[Any], Any] | None = None
        self.scaler_state: dict[str, Any] = {}
        self.loss_module: nn.Module = _LossModule(network, loss_function)
        self._set_device(torch.device("cpu"))

    def _set_device(self, device: torch.device) -> None:
        from nnattn_core.training.fabric import create_fabric  # prediction imports this module, but needs no Lightning

        self.device, self.fabric = device, create_fabric(device)
        self.scaler = getattr(self.fabric.strategy.precision, "scaler", None) or torch.amp.GradScaler(enabled=False)

    @contextmanager
    def train_on(self, device: torch.device) -> Iterator[None]:
        self._set_device(device)
        self.network.to(device)
        if self.scaler_state:
            self.scaler.load_state_dict(self.scaler_state)
        if device.type == "cuda" and _requires_sync_batch_norm(self.network):  # torch has no SyncBatchNorm for a CPU
            from timm.layers import convert_sync_batchnorm  # torch's would drop the activations in timm's norm layers

            convert_sync_batchnorm(self.network)
        local_module = _LossModule(self.network, self.loss_function)
        # The wrapper of `Fabric.setup` would cast the whole batch to 16 bits, including the boxes.
        self.loss_module = self.fabric.strategy.setup_module(local_module)
        try:
            yield
        finally:
            self.loss_module = local_module

    def state_dict(self) -> dict[str, Any]:
        return {
            "network": self.network.state_dict(),
            # The parameter groups' options depend on the device, and follow from `config`.
            "optimizer": {"state": self.optimizer.state_dict()["state"]},
            "scaler": self.scaler.state_dict(),
            "steps_done": self.steps_done,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state["optimizer"]["state"]})
        self.steps_done, self.scaler_state = state["steps_done"], state.get("scaler", {})

    def advance_schedule(self) -> None:
        factor = compute_learning_rate_factor(self.config, self.steps_done)
        set_learning_rate(self.optimizer, self.config.learning_rate * factor)
        self.steps_done += 1

    def run_step(self, batch: Any) -> LossTerms:
        """Update the weights once. Return each term of the loss, and their sum as `loss`."""
        self.optimizer.zero_grad()
        # An overflow in float16 reaches batch norm's running statistics before the scaler detects it.
        buffers = list(self.network.buffers()) if self.scaler.is_enabled() else []
        saved_buffers, scale = [buffer.clone() for buffer in buffers], self.scaler.get_scale()
        with self.fabric.autocast():
            terms = self.loss_module(*batch)
        loss = torch.stack(list(terms.values())).sum()
        self.fabric.backward(loss)
        self.optimizer_step()
        if buffers and self.scaler.get_scale() < scale:
            torch._foreach_copy_(buffers, saved_buffers)
        return {name: term.detach() for name, term in {"loss": loss, **terms}.items()}

    def optimizer_step(self) -> None:
        self.fabric.strategy.optimizer_step(self.optimizer)


def _is_gpu(device: torch.device) -> bool:
    """Whether to use the code paths that are faster only on a GPU. Tests enable them on a CPU."""
    return device.type == "cuda"


def _requires_sync_batch_norm(network: nn.Module) -> bool:
    has_batch_norm = any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in network.modules())
    return has_batch_norm and ranks.state.world_size > 1


def _should_compile(module: StepModule, step_count: float, device: torch.device) -> bool:
    # Ranks verify their compiled code independently, which would mismatch the collectives of SyncBatchNorm.
    is_supported = bool(module.compilable) and not _requires_sync_batch_norm(module.network)
    return is_supported and _is_gpu(device) and step_count >= MIN_COMPILE_STEPS


@contextmanager
def run_steps(
    module: StepModule, batches: Dataset, steps: Sequence[int], device: torch.device
) -> Iterator[Iterator[tuple[LossTerms, float]]]:
    """Yield an iterator that runs one of `steps` per item. An item is the losses, and the seconds waited for data."""
    seed = ranks.derive_rank_seed(getattr(batches, "seed", ()))

    def iterate_steps(loaded_batches: Iterator[Any]) -> Generator[tuple[LossTerms, float], None, None]:
        step_function = CapturedStep(module) if can_capture(module, device) else module.run_step
        timer = IdleTimer(device)
        for batch in loaded_batches:
            arrival_time = timer.record_time()
            seed_step(seed, module.steps_done, device)
            module.advance_schedule()
            losses = step_function(module.augment_batch(batch) if module.augment_batch else batch)
            yield losses, timer.measure_idle_seconds(arrival_time)
            timer.request_time = timer.record_time()

    try:
        with ExitStack() as stack:
            configure_malloc(of_any_size=device.type != "cuda")
            stack.callback(configure_malloc)
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "Grad strides do not match")  # of 1 x 1 x 1 kernels, in any layout
            stack.enter_context(preserve_rng_state())
            stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
            defer_augmentation = getattr(batches, "defer_augmentation", None)
            deferred = defer_augmentation(device) if defer_augmentation and _is_gpu(device) else None
            module.augment_batch = deferred.augment_batch if deferred else None
            stack.enter_context(tune_cuda_backends(device))
            stack.enter_context(module.train_on(device))
            loaded_batches = stack.enter_context(
                load_deferred_batches(deferred, steps, device) if deferred else load_batches(batches, steps, device)
            )
            yield stack.enter_context(closing(iterate_steps(loaded_batches)))
    except torch.OutOfMemoryError as error:
        remedy = "free its memory, or start a new run with a lower --set memory_gb"
        raise InputError(device, "ran out of memory", remedy) from error


def fit(
    module: StepModule,
    batches: Dataset,
    device: torch.device,
    checkpoint: Path,
    title: str,
    probe: Callable[[nn.Module], Any] | None = None,
    validator: Validator | None = None,
    publish: Publisher | None = None,
) -> dict[str, Any]:
    """Train on `batches[0]`, `batches[1]`, ..., resuming from `checkpoint` if it exists.

    Return the history. `TrainingHooks` describes the last three arguments.
    """
    monitor = Monitor(module, checkpoint, CHECKPOINT_INTERVAL_SECONDS, TrainingHooks(probe, validator, publish))
    step_count = module.config.steps
    module.network.to(device)
    monitor.restore_checkpoint()
    if module.steps_done < step_count:
        with (
            compile_modules(module.compilable if _should_compile(module, step_count, device) else ()),
            show_progress(title, step_count, module.steps_done) as advance,
            defer_stop_signals(monitor),
            run_steps(module, batches, range(module.steps_done, step_count), device) as results,
        ):
            for losses, idle_seconds in results:
                if monitor.record_step(losses, idle_seconds):
                    break
                advance(monitor.describe_progress())
    module.network.cpu()
    return monitor.history


def _measure_step_seconds(module: StepModule, batches: Dataset, device: torch.device, duration: float) -> float:
    """Train for about `duration` seconds after a warm-up, and return rank 0's time per step, data loading included."""
    # The step after the warm-up waits for the loaders to start, or for the data set's copy to a GPU.
    prefetched_count = ranks.all_reduce_max(2 * count_loader_workers(device) + _is_gpu(device))[0]
    timings: list[tuple[float, float]] = []
    with run_steps(module, batches, range(10**6), device) as results:
        for _, idle_seconds in islice(results, WARM_UP_STEPS + prefetched_count - 1, None):
            timings.append((perf_counter(), idle_seconds))
            if ranks.all_reduce_max(len(timings) > 3 and timings[-1][0] - timings[0][0] > duration)[0]:
                break
    end_times, idle_times = np.array(timings).T
    # A GPU captures a graph for each new batch shape, which is rare in a long run. The median excludes those steps.
    busy_times = np.diff(end_times) - idle_times[1:]
    local_seconds = (np.median(busy_times) if device.type == "cuda" else busy_times.mean()) + idle_times[1:].mean()
    return ranks.broadcast_from_rank_zero(lambda: float(local_seconds))


def calibrate_step_count(plan: Any, module: StepModule, batches: Dataset, device: torch.device, seconds: float) -> Any:
    """Return `plan` with the number of steps that fit in `seconds`, by timing the step that `fit` will run."""
    print_status("Measuring the speed of a step")
    duration = min(seconds / 30, 60)
    step_seconds = _measure_step_seconds(module, batches, device, duration)
    if _should_compile(module, seconds / step_seconds, device):
        with compile_modules(module.compilable):
            step_seconds = _measure_step_seconds(module, batches, device, duration)
    reason = f"{seconds:.0f} s at a measured {1000 * step_seconds:.0f} ms a step"
    return replace(plan, steps=max(1, int(seconds / step_seconds)), reasons=plan.reasons | {"steps": reason})
