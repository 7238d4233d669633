"""Planning and preprocessing generated CT scans, each at its own spacing."""

import shutil

import blosc2
import numpy as np
import torch
from nnunet_task import NAME, Labelled, build_ras_grid, plan_and_preprocess, write_task
from timing import BenchmarkOptions, print_comparison, run_command, run_interleaved
from torch.nn import functional as F

SCANS = [((512, 512, 180), (0.7, 0.7, 1.5)), ((512, 512, 300), (0.8, 0.8, 1.0)), ((512, 512, 200), (0.9, 0.9, 1.25))]
SCANS += [((512, 512, 120), (0.75, 0.75, 2.0))]


def generate_chest_ct(shape: tuple[int, ...], spacing: tuple[float, ...]) -> Labelled:
    """A noisy cylinder in air, with two labelled tissues."""
    random = torch.Generator().manual_seed(shape[2])
    field = F.interpolate(torch.randn(1, 1, 12, 12, 12, generator=random), shape[::-1], mode="trilinear")[0, 0]
    across = torch.linspace(-1, 1, shape[0])
    body = across**2 + across[:, None] ** 2 < 0.6
    labels = ((field > 0.8).byte() + (field > 1.4)) * body
    scan = torch.where(body, 40 + 60 * field, -1000) + 20 * torch.randn(field.shape, generator=random)
    return scan.short().numpy().T[None], labels.numpy().T, build_ras_grid(shape, spacing)


def measure_row(setting: BenchmarkOptions) -> None:
    work = setting.work
    data = write_task(work / "raw" / NAME, (generate_chest_ct(*scan) for scan in SCANS), ["CT"])

    def time_nnattn() -> float:
        """The whole command, so also the check of the data, one small step and the report."""
        for directory in ("cache", "run"):
            shutil.rmtree(work / directory, ignore_errors=True)
        options = "--model", "unet", "--folds", "all", "--steps", 1, "--out", work / "run"
        return run_command("nnattn", "train", data, *options).seconds

    timers = {"peer": lambda: plan_and_preprocess(work, setting.threads).seconds, "nnattn": time_nnattn}
    seconds = run_interleaved(timers, setting.repeats or 2)
    peer_paths = {}
    for path in work.glob("preprocessed/*/*3d_fullres/case???.b2nd"):
        peer_paths[blosc2.open(str(path)).shape] = path, path.with_stem(f"{path.stem}_seg")
    errors, equal = [], []
    for directory in work.glob("cache/labelled/*"):
        image, mask = (blosc2.open(str(directory / name))[:] for name in ("image.b2nd", "mask.b2nd"))
        peer_image, peer_mask = (blosc2.open(str(path))[:] for path in peer_paths.pop(image.shape))
        errors.append(np.abs(image - peer_image).max())
        equal.append(np.mean(mask == peer_mask))
    assert errors and not peer_paths
    note = f"Images equal to {max(errors):.0e}; {min(equal):.3%} of labels equal or more"
    work = f"Planning and preprocessing {len(SCANS)} CT scans"
    print_comparison(work, "`nnUNetv2_plan_and_preprocess`", seconds["nnattn"], seconds["peer"], 4, note)
