"""nnU-Net's post-processing: removing all but the largest component of the foreground or of a class."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import cc3d
import numpy as np
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat
from scipy import ndimage

from nnattn_core.data.objects import select_values
from nnattn_core.files import read_json
from nnattn_core.geometry import Grid
from nnattn_core.progress import print_status

NNUNET_FUNCTION = "remove_all_but_largest_component_from_segmentation"


class RemovalStep(BaseModel):
    """Keeps the largest component of the union of `labels`, and any of at least `min_volume_ml`, if that is given.

    `labels` are the values of the data set's label maps.
    """

    model_config = ConfigDict(frozen=True)

    labels: Annotated[tuple[int, ...], Field(min_length=1)]
    min_volume_ml: Annotated[FiniteFloat, Field(ge=0)] | None = None

    def select_removed(self, volumes_ml: np.ndarray) -> np.ndarray:
        """Return whether each component is removed. As in nnU-Net, all that tie for the largest are kept."""
        return volumes_ml < min(volumes_ml.max(initial=0), np.inf if self.min_volume_ml is None else self.min_volume_ml)


class PostprocessingRecord(BaseModel):
    steps: list[RemovalStep]


def compute_voxel_volume_ml(grid: Grid) -> float:
    return abs(float(np.linalg.det(grid.affine[:3, :3]))) / 1000


class LabelRegions:
    """The bounding box of each value of a label map (i, j, k), so that many classes cost little more than one."""

    def __init__(self, labels: np.ndarray) -> None:
        boxes = ndimage.find_objects(labels.T)
        self.boxes = {value: box[::-1] for value, box in enumerate(boxes, 1) if box}

    def get_region(self, values: Sequence[int]) -> tuple[slice, ...] | None:
        """Return the slices that enclose all of `values`, or None if the map has none of them."""
        boxes = [self.boxes[value] for value in values if value in self.boxes]
        return tuple(slice(min(s.start for s in axis), max(s.stop for s in axis)) for axis in zip(*boxes)) or None


def label_components(labels: np.ndarray, values: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the 26-connected components of the union of `values`, numbered from 1, and their voxel counts."""
    # cc3d fails on a boolean mask that is one row with a gap.
    components = cc3d.connected_components(select_values(labels, values).view(np.uint8), connectivity=26)
    return components, cc3d.statistics(components)["voxel_counts"][1:]


def apply_postprocessing(
    labels: np.ndarray, grid: Grid, steps: Sequence[RemovalStep], label_ids: Mapping[int, int] | None = None
) -> np.ndarray:
    """Return `labels` (i, j, k) after `steps`. `label_ids` maps their values to the data set's, if those differ."""
    if not steps:
        return labels
    result, regions = labels.copy(order="K"), LabelRegions(labels)
    for step in steps:
        values = step.labels if label_ids is None else [n for n, value in label_ids.items() if value in step.labels]
        if region := regions.get_region(values):
            components, voxel_counts = label_components(result[region], values)
            if (is_removed := step.select_removed(voxel_counts * compute_voxel_volume_ml(grid))).any():
                np.copyto(result[region], 0, where=np.append(False, is_removed)[components])
    return result


def read_nnunet_postprocessing(directory: Path, folds: Sequence[str]) -> list[RemovalStep]:
    """Return the steps that `nnUNetv2_find_best_configuration` stored for `folds`, and print whether they are applied.

    nnU-Net writes them as a pickle, which is never loaded, and as JSON.
    """
    directories = [directory / f"crossval_results_folds_{'_'.join(folds)}", directory]
    directories += sorted(directory.glob("crossval_results_folds_*"))
    paths = (parent / f"postprocessing.{suffix}" for parent in directories for suffix in ("json", "pkl"))
    if (path := next(filter(Path.is_file, paths), None)) is None:
        return []
    try:
        steps = _parse_nnunet_steps(path)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        cause = f"{type(error).__name__}: {str(error).splitlines()[0]}"
        print_status(f"Warning: {path} is not applied ({cause}). Run nnUNetv2_apply_postprocessing on the results.")
        return []
    if steps:
        print_status(f"Using nnU-Net's {len(steps)} post-processing step(s) in {path}.")
    return steps


def _parse_nnunet_steps(path: Path) -> list[RemovalStep]:
    if path.suffix != ".json":
        raise ValueError("postprocessing.json is missing")
    content, steps = read_json(path), []
    for name, arguments in zip(content["postprocessing_fns"], content["postprocessing_kwargs"], strict=True):
        if name != NNUNET_FUNCTION or arguments.keys() != {"labels_or_regions"}:
            raise ValueError(f"it calls {name} with {list(arguments)}")
        steps.append(RemovalStep(labels=tuple(np.ravel(arguments["labels_or_regions"]).tolist())))
    return steps
