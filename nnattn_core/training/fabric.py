"""Lightning Fabric, configured to change nothing in the process and to print nothing.

The ranks are started by torchrun or srun and joined by `launching`. So `Fabric.launch` is never called: it would
re-execute the script, write to `os.environ` and set the thread count.
"""

import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision, Precision
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.strategies import DDPStrategy, SingleDeviceStrategy, Strategy

from nnattn_core.device import get_compute_dtype
from nnattn_core.training import ranks


class _RankEnvironment(LightningEnvironment):
    """Presents each rank as a node with one device, since nodes may differ in their number of ranks.

    Without an explicit environment, Fabric would take any Slurm allocation for a distributed launch.
    """

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return ranks.state.rank


class _ExternalDDPStrategy(DDPStrategy):
    def _configure_launcher(self) -> None:
        """The ranks already exist."""

    def _determine_ddp_device_ids(self) -> None:
        """With device IDs, Fabric would build DDP on a side stream, with which each backward pass must synchronise."""


def create_fabric(device: torch.device) -> Fabric:
    """Return a Fabric for this rank's `device`, in that device's compute dtype."""
    dtype, precision = get_compute_dtype(device), Precision()
    if dtype != torch.float32:  # given as a string, the precision would be logged, and float16 refused on a CPU
        precision = MixedPrecision("16-mixed" if dtype == torch.float16 else "bf16-mixed", device.type)
    strategy: Strategy = SingleDeviceStrategy(device)
    if ranks.state.world_size > 1:
        # A weight that no rank used keeps no gradient, so the optimiser skips it as it would in one process.
        strategy = _ExternalDDPStrategy(parallel_devices=[device], find_unused_parameters=True)
    return Fabric(
        accelerator=device.type,
        strategy=strategy,
        devices=1,
        num_nodes=ranks.state.world_size,
        plugins=[precision, _RankEnvironment()],
    )
