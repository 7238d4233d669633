"""Measure the time, memory and disk space of probability maps of 100 classes on 512 x 512 slices.

python benchmarks/probabilities.py --slices 300 --out DIRECTORY

The logits are generated, as a trained network's would be: each class is a ball, and its logit falls with the distance.
They take the place of the network, and the rest is the path of `predict --probabilities`.
"""

import argparse
import resource
from collections.abc import Iterator
from pathlib import Path
from time import process_time

import numpy as np
import torch

import nnattn
from nnattn_core.geometry import Grid
from nnattn_core.io.images import write_image
from nnunet_ag.pipeline.model import ModelSpec
from nnunet_ag.pipeline.predictor import restore_label_map

CLASS_COUNT, SIZE, RADIUS, COARSE_FACTOR = 100, 512, 16, 2


def generate_logits(depth: int, size: int) -> Iterator[torch.Tensor]:
    centres = torch.rand(CLASS_COUNT, 3, generator=torch.Generator().manual_seed(0)) * torch.tensor([depth, size, size])
    positions = torch.cartesian_prod(torch.arange(size), torch.arange(size)).float()
    squares = torch.cdist(positions, centres[:, 1:]).square_().view(size, size, -1)
    for index in range(depth):
        logits = (RADIUS - (squares + (index - centres[:, 0]) ** 2).sqrt_()).clamp_(min=-15)
        yield torch.nn.functional.pad(logits, (1, 0))


def build_model() -> ModelSpec:
    configuration = {"spacing": [COARSE_FACTOR] * 3, "architecture": {}}
    configuration |= {"resampling_fn_probabilities": "resample_data_or_seg_to_shape"}
    configuration |= {"resampling_fn_probabilities_kwargs": {"order": 1}}
    plans = {"transpose_forward": [0, 1, 2], "transpose_backward": [0, 1, 2], "image_reader_writer": "SimpleITKIO"}
    labels = {"background": 0} | {f"class {n}": n for n in range(1, CLASS_COUNT + 1)}
    return ModelSpec(plans | {"configurations": {"3d": configuration}}, {"labels": labels}, "3d", ())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--slices", type=int, default=300)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    nnattn.configure_allocator()
    shape = (arguments.slices, SIZE, SIZE)
    grid, coarse_shape = Grid(shape[::-1], np.eye(4)), [length // COARSE_FACTOR for length in shape]
    properties = {"shape_before_cropping": shape, "shape_after_cropping_and_before_resampling": shape}
    properties |= {"bbox_used_for_cropping": [[0, length] for length in shape], "shape": coarse_shape}
    start_time = process_time()
    with torch.inference_mode():
        _, _, maps = restore_label_map(build_model(), generate_logits(*coarse_shape[:2]), properties, grid, True)
    assert maps is not None
    computed_time = process_time()
    for label in maps:
        write_image(arguments.out / f"{label}.nii.gz", maps[label], grid)
    disk_bytes = sum((arguments.out / f"{label}.nii.gz").stat().st_size for label in maps)
    print(
        f"{computed_time - start_time:.0f} s of CPU time to compute and {process_time() - computed_time:.0f} s to "
        f"write; peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GB; "
        f"{disk_bytes / 2**20:.0f} MB on disk"
    )


if __name__ == "__main__":
    main()
