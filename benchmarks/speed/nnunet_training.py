"""Train fold 0 for a few short epochs with nnUNetTrainer or the gated trainer, and print the times and the Dice.

Both get the same first weights and the same batches.
"""

import json
import os
import random
import sys
from pathlib import Path

import numpy as np
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnattn_core.process_state import configure_allocator


def main(kind: str, name: str, epochs: str, steps: str) -> None:
    trainer_class = nnUNetTrainer
    if kind == "gated":
        from nnunet_ag.trainer import nnUNetTrainerAttentionGated as trainer_class

        configure_allocator()  # as under nnUNetv2_train
    directory = Path(os.environ["nnUNet_preprocessed"], name)  # noqa: SIM112 (nnU-Net's name)
    plans, dataset = (json.loads((directory / file).read_text()) for file in ("nnUNetPlans.json", "dataset.json"))
    trainer = trainer_class(plans | {"continue_training": False}, "3d_fullres", 0, dataset, torch.device("cpu"))
    trainer.num_epochs, trainer.num_iterations_per_epoch = int(epochs), int(steps)
    trainer.num_val_iterations_per_epoch = int(steps) // 5  # nnU-Net's own proportion
    trainer.initialize()
    torch.manual_seed(0)
    with torch.no_grad():  # drawn in one order, whatever the layout in memory
        for key, weight in trainer.network.named_parameters():
            if weight.dim() > 1 and not key.startswith("gates"):
                weight.copy_(torch.nn.init.kaiming_normal_(torch.empty(weight.shape), 1e-2))
    for seed in (random.seed, np.random.seed):
        seed(0)
    trainer.run_training()
    trainer.perform_actual_validation()
    starts, ends = (trainer.logger.get_value(f"epoch_{edge}_timestamps", None) for edge in ("start", "end"))
    summary = json.loads(Path(trainer.output_folder, "validation/summary.json").read_text())
    print(json.dumps([np.subtract(ends, starts).tolist(), summary["foreground_mean"]["Dice"]]))


if __name__ == "__main__":
    main(*sys.argv[1:])
