"""The objects of a scan, extracted at its native resolution."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, TypeGuard

import cc3d
import numpy as np
from pydantic import TypeAdapter
from scipy import ndimage

from nnattn_core import boxes as box
from nnattn_core.data.names import normalize_name
from nnattn_core.data.structure_maps import StructureLabelMap
from nnattn_core.errors import InputError, format_truncated_list
from nnattn_core.files import read_json
from nnattn_core.geometry import Grid
from nnattn_core.io.scan_files import EXTENSION
from nnattn_core.io.sources import LabelMap
from nnattn_core.masks import CompressedMask, Mask

MAX_OBJECTS = 100_000
OUTLINE_SAMPLES = 256
INSTANCE_KEY = re.compile(r"instances?|\d+", re.IGNORECASE)
# An outline keeps an object's farthest voxel along each of these, so its box stays tight when it is rotated.
DIRECTIONS = np.delete(np.indices((5, 5, 5)).reshape(3, -1).T - 2, 62, axis=0).astype(np.float32)


@dataclass(frozen=True)
class Objects:
    """`boxes` (N, 6) along the file's axes and the user's `classes` (N,).

    An outline is a sample (P, 3) of an object's voxel centres that includes its outermost ones.
    `ignored` marks the scan's voxels that have the ignore label, if there are any.
    """

    boxes: np.ndarray
    classes: np.ndarray
    outlines: list[np.ndarray] = field(default_factory=list)
    ignored: CompressedMask | None = None

    def __len__(self) -> int:
        return len(self.classes)


@dataclass(frozen=True)
class ObjectRule:
    """Maps labels to objects. The fields are keys of stored files, and enter `data_digest`.

    `classes` has the names of the selected class ids, and `skipped` those of the other declared ones. `values` lists
    a class's mask values if they differ from its id (nnU-Net's regions). `ignore` is nnU-Net's ignore label.
    """

    classes: dict[int, str]
    values: dict[int, list[int]] = field(default_factory=dict)
    skipped: dict[int, str] = field(default_factory=dict)
    one_box_per_label: bool = False
    ignore: int | None = None

    @property
    def declared(self) -> dict[int, str]:
        return dict(sorted((self.classes | self.skipped).items()))

    def select_classes(self, labels: Sequence[int | str] | None, one_box_per_label: bool | None) -> "ObjectRule":
        """Return the rule restricted to `labels` (ids or names), with `one_box_per_label` overridden unless None."""
        declared = self.declared
        ids = {normalize_name(name): class_id for class_id, name in declared.items()}
        ids |= {name: class_id for class_id, name in declared.items()} | {str(n): n for n in declared}
        id_by_label = {label: ids.get(str(label), ids.get(normalize_name(str(label)))) for label in labels or []}
        if unknown := [label for label, class_id in id_by_label.items() if class_id is None]:
            cause = f"the data has no label {format_truncated_list(unknown)}"
            raise InputError("--set labels", cause, f"choose from {format_classes(declared)}")
        selected_ids = set(id_by_label.values() or self.classes)
        return replace(
            self,
            classes={class_id: name for class_id, name in declared.items() if class_id in selected_ids},
            skipped={class_id: name for class_id, name in declared.items() if class_id not in selected_ids},
            one_box_per_label=self.one_box_per_label if one_box_per_label is None else one_box_per_label,
        )

    def get_mask_values(self, class_id: int) -> list[int]:
        return self.values.get(class_id, [class_id])

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "ObjectRule":
        """Raises `KeyError` for a missing field, and `ValueError` for an invalid one."""
        rule_type = StructureRule if "aliases" in stored else ObjectRule
        return TypeAdapter(rule_type).validate_python({entry.name: stored[entry.name] for entry in fields(rule_type)})


@dataclass(frozen=True)
class StructureRule(ObjectRule):
    """The rule of named structures. It travels with a model's predictions, so that `evaluate` needs no settings.

    `aliases` has the other names of a class in the `structures` setting. `series` is the setting of that name.
    """

    aliases: dict[int, list[str]] = field(default_factory=dict)
    undrawn_is_absent: bool = False
    series: list[str] | None = None


def format_classes(classes: Mapping[int, str]) -> str:
    return format_truncated_list([n if name in ("", str(n)) else f"{n} ({name})" for n, name in classes.items()], 20)


def get_instance_path(mask_path: Path) -> Path:
    """`c0.json` for `c0.nii.gz`; also for 3D Slicer's `c0.seg.nrrd`, unless `c0.seg.json` exists."""
    name = EXTENSION.sub("", mask_path.name)
    path = mask_path.with_name(name + ".json")
    return path if path.exists() else mask_path.with_name(name.removesuffix(".seg") + ".json")


def is_instance_mask(mask_path: LabelMap) -> TypeGuard[Path]:
    """Return whether the mask has a JSON sidecar that lists instances, even malformed. A BIDS sidecar lists none."""
    if not isinstance(mask_path, Path) or not (path := get_instance_path(mask_path)).exists():
        return False
    content = read_json(path)
    return not isinstance(content, dict) or any(INSTANCE_KEY.fullmatch(key.strip()) for key in content)


def read_instances(path: Path) -> dict[int, int]:
    """Return the class id of each instance id, from nnDetection's `<case>.json`."""
    try:
        content = {key.strip().lower(): value for key, value in read_json(path).items()}
        return TypeAdapter(dict[int, int]).validate_python(content["instances"])
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        remedy = 'write {"instances": {"1": 0, "2": 0}}, or remove the file if the mask is semantic'
        raise InputError(path, "does not map each instance id to an integer class id", remedy) from error


def list_mask_values(mask: np.ndarray) -> list[int]:
    flat = mask.ravel(order="K")
    return np.unique(flat[flat != 0]).tolist()


def select_values(mask: np.ndarray, values: Sequence[int]) -> np.ndarray:
    """Like `np.isin`, but in the memory layout of `mask`: transposing a scan takes longer than comparing it."""
    if len(values) == 1:
        return mask == values[0]
    return np.isin(mask.T, values).T if mask.strides[0] < mask.strides[-1] else np.isin(mask, values)


def _iterate_instance_maps(mask: np.ndarray, path: LabelMap, rule: ObjectRule) -> Iterator[tuple[Mask, dict[int, int]]]:
    """Yield maps of instance ids, with the class of each id: an instance mask, or the components of each label."""
    mask_ids, origin = list_mask_values(mask), np.zeros(3, int)
    has_large_ids = max(mask_ids, default=0) > MAX_OBJECTS  # find_objects allocates an entry for every smaller id
    numbered = np.searchsorted([0, *mask_ids], mask) if has_large_ids else mask
    if is_instance_mask(path):
        class_by_instance = read_validated_instances(path, mask_ids, list(rule.declared))
        if has_large_ids:
            class_by_instance = dict(enumerate((class_by_instance[instance] for instance in mask_ids), 1))
        yield Mask(origin, numbered), {n: label for n, label in class_by_instance.items() if label in rule.classes}
        return
    offset = int(0 in rule.declared)  # 0 is the background of a semantic mask, so such classes start at 1 there
    require_declared(path, mask_ids, rule, offset)
    # Each label is searched inside its bounding box, so that many labels cost little more than one.
    region_by_value = dict(zip(mask_ids, (region[::-1] for region in ndimage.find_objects(numbered.T) if region)))
    for label in rule.classes:
        values = [value + offset for value in rule.get_mask_values(label)]
        if axes := list(zip(*(region_by_value[value] for value in values if value in region_by_value))):
            # cc3d numbers the components of a single slice in another order, which would change `data_digest`.
            region = tuple(slice(max(min(s.start for s in a) - 1, 0), max(s.stop for s in a) + 1) for a in axes)
            selected = mask[region] == values[0] if len(values) == 1 else np.isin(mask[region], values)
            yield _label_components(Mask(np.array([axis.start for axis in region]), selected), label, rule)


def _label_components(mask: Mask, class_id: int, rule: ObjectRule) -> tuple[Mask, dict[int, int]]:
    values: np.ndarray = mask.values.view(np.uint8)
    count = 1
    if not rule.one_box_per_label:
        values, count = cc3d.connected_components(values, connectivity=26, return_N=True)
    return Mask(mask.start, values), dict.fromkeys(range(1, count + 1), class_id)


def iterate_object_masks(
    mask: np.ndarray, path: LabelMap, rule: ObjectRule, grid: Grid | None = None
) -> Iterator[tuple[int, Mask]]:
    """Yield each object's class id, and its boolean mask within its bounding box.

    Named structures may cover each other in `mask`, so their objects come from their own masks. These need the `grid`
    of `mask`, unless it is the scan's.
    """
    object_count, instance_maps = 0, _iterate_instance_maps(mask, path, rule)
    if isinstance(path, StructureLabelMap):
        instance_maps = (
            _label_components(whole, n, rule) for n, whole in path.iterate_masks(grid) if n in rule.classes
        )
    for instances, class_by_instance in instance_maps:
        if (object_count := object_count + len(class_by_instance)) > MAX_OBJECTS:
            raise InputError(
                path, f"contains more than {MAX_OBJECTS:,} objects", "check that it is a label, not an image"
            )
        regions = ndimage.find_objects(instances.values.T)  # files store i fastest, so the transpose is contiguous
        for instance, class_id in class_by_instance.items():
            region = regions[instance - 1][::-1]
            start = instances.start + [axis.start for axis in region]
            yield class_id, Mask(start, instances.values[region] == instance)


def extract_objects(
    mask: np.ndarray, path: LabelMap, rule: ObjectRule, outlines: bool = True, grid: Grid | None = None
) -> Objects:
    """Return the instances of an instance mask, or the 26-connected components of each label of a semantic mask."""
    boxes, classes, sampled_outlines = [], [], []
    for class_id, object_mask in iterate_object_masks(mask, path, rule, grid):
        boxes.append([*object_mask.start, *object_mask.stop])
        classes.append(class_id)
        if outlines:
            sampled_outlines.append(_sample_outline(object_mask.values) + object_mask.start.astype(np.float32))
    ignored = None
    if rule.ignore is not None and not is_instance_mask(path) and (is_ignored := mask == rule.ignore).any():
        ignored = CompressedMask.from_array(is_ignored)
    return Objects(np.array(boxes, float).reshape(-1, 6), np.array(classes, int), sampled_outlines, ignored)


def read_label_values(path: LabelMap, rule: ObjectRule) -> tuple[dict[int, list[int]], int | None]:
    """Return the values of each class in the mask at `path`, and that of the ignore label, which instances lack."""
    if is_instance_mask(path):
        instances = read_instances(get_instance_path(path))
        return {n: [instance for instance in instances if instances[instance] == n] for n in rule.classes}, None
    offset = int(0 in rule.declared)
    return {n: [value + offset for value in rule.get_mask_values(n)] for n in rule.classes}, rule.ignore


def require_declared(path: LabelMap, mask_ids: list[int], rule: ObjectRule, offset: int = 0) -> None:
    declared_values = {value + offset for label in rule.declared for value in (label, *rule.get_mask_values(label))}
    if unknown := sorted(set(mask_ids) - declared_values - {rule.ignore}):
        remedy = "save it as 0/1, not 0/255" if unknown == [255] else "check that it is a label, not an image"
        expected = format_truncated_list(sorted(declared_values), 20)
        cause = f"contains {format_truncated_list(unknown)}, but the declared labels are {expected}"
        raise InputError(path, cause, f"{remedy}, or declare the values in dataset.json")


def read_validated_instances(path: Path, mask_ids: list[int], declared: list[int]) -> dict[int, int]:
    """Read the sidecar of the mask at `path`. It must list exactly `mask_ids`, with only `declared` classes."""
    json_path = get_instance_path(path)
    class_by_instance = read_instances(json_path)
    if unlisted := sorted(set(mask_ids) - set(class_by_instance)):
        cause = f"contains instance {format_truncated_list(unlisted)}, which {json_path.name} lacks"
        raise InputError(path, cause, "give its class there")
    if absent := sorted(set(class_by_instance) - set(mask_ids)):
        cause = f"lists instance {format_truncated_list(absent)}, which {path.name} lacks"
        raise InputError(json_path, cause, "remove it or correct the mask")
    if unknown := sorted(set(class_by_instance.values()) - set(declared)):
        cause = f"uses the undeclared class {format_truncated_list(unknown)}"
        raise InputError(json_path, cause, "declare it in dataset.json")
    return class_by_instance


def _sample_outline(mask: np.ndarray) -> np.ndarray:
    if np.count_nonzero(mask) <= OUTLINE_SAMPLES:
        return np.argwhere(mask).astype(np.float32) + 0.5
    # Only the two ends of a row can be farthest in any direction.
    rows = np.argwhere(mask.any(0))
    ends = mask.argmax(0), len(mask) - 1 - mask[::-1].argmax(0)
    surface = np.concatenate([np.column_stack([end[tuple(rows.T)], rows]) for end in ends]).astype(np.float32)
    farthest = surface[np.unique((DIRECTIONS @ surface.T).argmax(1))]
    sample = np.random.default_rng(0).choice(np.flatnonzero(mask), OUTLINE_SAMPLES, replace=False)
    return np.concatenate([farthest, np.column_stack(np.unravel_index(sample, mask.shape))], dtype=np.float32) + 0.5


def build_ellipsoid_outlines(boxes: np.ndarray) -> list[np.ndarray]:
    """Return outlines for objects that have only boxes. An ellipsoid approximates a lesion better than a cuboid."""
    sphere = DIRECTIONS / np.linalg.norm(DIRECTIONS, axis=1, keepdims=True)
    ball = np.concatenate([sphere, sphere * 0.55])
    radii = (box.get_sizes(boxes) - 1).clip(min=0) / 2
    return list((box.get_centres(boxes)[:, None] + ball * radii[:, None]).astype(np.float32))
