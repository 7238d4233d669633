"""A gated epoch against nnU-Net's plain one, on the plans that nnU-Net makes for 50 cases."""

import json
from pathlib import Path

import torch
from nnunet_task import NAME, get_nnunet_variables, plan_and_preprocess, read_small_cases, write_task
from timing import BenchmarkOptions, format_utilisation, print_comparison, run_command
from torch.utils.flop_counter import FlopCounterMode

from nnattn_core.files import read_json
from nnunet_ag.architectures import build_meta_network

CASES, STEPS = 50, 25


def count_forward_flop(configuration: dict, channels: int) -> float:
    """Of one patch."""
    with FlopCounterMode(display=False) as counter:
        patch = torch.empty(1, channels, *configuration["patch_size"], device="meta")
        build_meta_network(configuration["architecture"], channels, 2)(patch)
    return counter.get_total_flops()


def measure_row(setting: BenchmarkOptions) -> None:
    cases, channels = read_small_cases(setting, CASES)
    write_task(setting.work / "raw" / NAME, cases, channels)
    plan_and_preprocess(setting.work, setting.threads)
    epochs, script = setting.repeats or 7, Path(__file__).with_name("nnunet_training.py")

    def train(kind: str) -> tuple[list[float], float]:
        # Loader processes would take the same cores, and would draw batches in no fixed order.
        variables = get_nnunet_variables(setting.work) | {"nnUNet_n_proc_DA": 0, "nnUNet_def_n_proc": setting.threads}
        output = run_command("python", script, kind, NAME, epochs, STEPS, **variables).output
        return json.loads(next(line for line in output.splitlines() if line.startswith("[[")))

    (peer_seconds, peer_dice), (nnattn_seconds, nnattn_dice) = train("plain"), train("gated")
    plan = read_json(setting.work / "preprocessed" / NAME / "nnUNetPlans.json")["configurations"]["3d_fullres"]
    flop = count_forward_flop(plan, len(channels)) * plan["batch_size"] * (3 * STEPS + STEPS // 5)
    work = f"Gated epoch of {STEPS} steps, {plan['batch_size']} x {plan['patch_size']}"
    note = f"Dice {nnattn_dice:.3f} against {peer_dice:.3f} after {epochs * STEPS} steps; " + format_utilisation(
        flop, nnattn_seconds
    )
    print_comparison(work, "`nnUNetTrainer`, no gates", nnattn_seconds, peer_seconds, 2, note)
