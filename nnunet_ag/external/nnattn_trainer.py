"""nnUNet_extTrainer points to this directory, and nnU-Net imports every module in it."""

from nnunet_ag.trainer import nnUNetTrainerAttentionGated

__all__ = ["nnUNetTrainerAttentionGated"]
