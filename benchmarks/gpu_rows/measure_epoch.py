"""A gated epoch of `nnUNetv2_train` against the stock trainer's plain one, on nnU-Net's own plans."""

import re
from concurrent.futures import ThreadPoolExecutor

from nnunet_task import NAME, get_nnunet_variables
from workspace import Workspace

import nnunet_ag
from nnattn_core.device import get_memory_gb
from nnattn_core.files import read_json

# The first epoch compiles and tunes, and is left out. The trainers share a lock for it, and then take it in turn.
SCRIPT = """
import fcntl, sys
name, trainer_name, device, step_count, lock_path = sys.argv[1:]
lock = open(lock_path, "w")
fcntl.flock(lock, fcntl.LOCK_SH)
import torch
from nnunetv2.run.run_training import get_trainer_from_args
torch.set_num_threads(1)
torch.backends.cudnn.benchmark = True
trainer = get_trainer_from_args(name, "3d_fullres", 0, trainer_name, device=torch.device(device))
trainer.num_epochs, trainer.num_iterations_per_epoch = 2, int(step_count)
trainer.num_val_iterations_per_epoch = int(step_count) // 5
start_epoch = trainer.on_epoch_start
def start_epoch_with_lock():
    if trainer.current_epoch == 1:
        fcntl.flock(lock, fcntl.LOCK_EX)
    start_epoch()
trainer.on_epoch_start = start_epoch_with_lock
trainer.run_training()
"""
STEP_COUNT = 100
TRAINER_NAMES = ("nnUNetTrainerAttentionGated", "nnUNetTrainer")
MIN_CONCURRENT_GB = 30  # for two trainers on one GPU


def measure_row(workspace: Workspace) -> None:
    variables = {**get_nnunet_variables(workspace.directory), **workspace.peer_variables}
    variables["nnUNet_extTrainer"] = f"{nnunet_ag.__path__[0]}/external"
    step_count = STEP_COUNT if workspace.on_gpu else 5

    def time_epochs(trainer_name: str) -> tuple[list[float], list[float]]:
        arguments = NAME, trainer_name, workspace.device.type, step_count, workspace.directory / "epoch.lock"
        output = workspace.run_command("python", "-c", SCRIPT, *arguments, **variables).output
        patterns = r"Epoch time: ([\d.]+)", r"train_loss (-?[\d.]+)"
        seconds, losses = ([float(value) for value in re.findall(pattern, output)] for pattern in patterns)
        return seconds, losses

    is_concurrent = (get_memory_gb(workspace.device) or 0) >= MIN_CONCURRENT_GB
    with ThreadPoolExecutor(2 if is_concurrent else 1) as pool:
        (seconds, losses), (peer_seconds, peer_losses) = pool.map(time_epochs, TRAINER_NAMES)
    plan = read_json(workspace.directory / "preprocessed" / NAME / "nnUNetPlans.json")["configurations"]["3d_fullres"]
    note = f"{step_count} steps of {plan['batch_size']} x {plan['patch_size']}"
    note += f"; loss {losses[-1]} against {peer_losses[-1]}"
    workspace.table.record_speedup("epoch", seconds[1:], peer_seconds[1:], note)
