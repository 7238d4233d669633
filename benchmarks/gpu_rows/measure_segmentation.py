"""`nnattn train` of a gated U-Net, and its default prediction against nnU-Net's and `--exhaustive`."""

from pathlib import Path

import numpy as np
from timing import run_command
from workspace import Workspace, copy_to_five_folds

from nnattn_core.io.images import read_mask
from nnunet_ag.pipeline.model_directory import ModelDirectory


def measure_row(workspace: Workspace) -> None:
    model = ModelDirectory(workspace.train_fold("attention-unet") / "nnunet_3d_fullres")
    copy_to_five_folds(model.get_checkpoint_path("0"))
    [label_file] = (workspace.test_dataset / "labelsTr").iterdir()
    seconds, output_directory = workspace.predict_scan(model.path)
    reference, labels = (
        read_mask(directory / label_file.name)[0] for directory in (label_file.parent, output_directory)
    )

    def compute_dice(mask: np.ndarray) -> float:
        return float(2 * ((mask == reference) & (mask > 0)).sum() / ((mask > 0).sum() + (reference > 0).sum()))

    def record_speedup(key: str, peer_seconds: float, peer_directory: Path) -> None:
        peer_labels = read_mask(peer_directory / label_file.name)[0]
        note = (
            f"5 x {2 ** len(model.read().mirror_axes)} passes; {np.mean(labels == peer_labels):.4%} of voxels equal; "
            f"Dice {compute_dice(labels):.4f} against {compute_dice(peer_labels):.4f}"
        )
        workspace.table.record_speedup(key, [seconds], [peer_seconds], note)

    record_speedup("exhaustive segmentation", *workspace.predict_scan(model.path, "--exhaustive"))
    scans, peer_directory = workspace.test_dataset / "imagesTr", workspace.directory / "nnunet_labels"
    options = "-m", model.path, "-i", scans, "-o", peer_directory, "-device", workspace.device.type
    # Without our norm kernel, the gated network that nnU-Net builds runs as its own networks do.
    result = run_command(
        "nnUNetv2_predict_from_modelfolder", *options, **workspace.peer_variables, NNATTN_DISABLE="norm"
    )
    record_speedup("segmentation", result.seconds, peer_directory)
