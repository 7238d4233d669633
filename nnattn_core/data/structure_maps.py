"""The masks of a case's structures. They are read once, kept compressed, and drawn into a label map on demand."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnattn_core import __version__
from nnattn_core.errors import format_truncated_list
from nnattn_core.files import compute_digest, write_atomically
from nnattn_core.geometry import Grid
from nnattn_core.io.caching import load_cached, read_file_stamps
from nnattn_core.io.dicom.slice_stacks import merge_masks
from nnattn_core.io.images import read_grid
from nnattn_core.io.sources import LabelMapSource, Notify, Scan, StructureSource
from nnattn_core.io.structure_files import align_structure, check_alignment
from nnattn_core.masks import CompressedMask, Mask

CACHE_FORMAT = 1  # enters the cache key: increment it when a stored field changes its name or meaning


class StoredMask(NamedTuple):
    start: list[int]
    voxel_count: int
    digest: str
    bits: CompressedMask

    @staticmethod
    def from_mask(mask: Mask) -> "StoredMask":
        start, checksum = mask.start.tolist(), hashlib.sha256(np.packbits(mask.values.ravel(order="F")).tobytes())
        digest = compute_digest(start, mask.values.shape, checksum.hexdigest())
        return StoredMask(start, int(np.count_nonzero(mask.values)), digest, CompressedMask.from_array(mask.values))


@dataclass(frozen=True)
class CaseStructures:
    """`masks` has the classes with a voxel on `grid`. `overlaps` has rows of two class ids and their shared voxels."""

    grid: Grid
    masks: dict[int, StoredMask]
    overlaps: list[list[int]]
    warnings: list[str]

    def sort_classes(self, members_by_class: Mapping[int, Sequence[int]]) -> list[int]:
        """Return the drawing order of the classes in `members_by_class`: larger first, and each before its members."""

        def get_rank(class_id: int) -> tuple[int, int, int]:
            members = members_by_class[class_id]
            voxel_count = max(self.masks[n].voxel_count for n in (class_id, *members) if n in self.masks)
            return -voxel_count, -len(members), class_id

        return sorted(self.masks.keys() & members_by_class.keys(), key=get_rank)


@dataclass(frozen=True, eq=False)
class StructureLabelMap(LabelMapSource):
    """`masks` is in drawing order, so the last class that covers a voxel gives it its value."""

    sources: tuple[StructureSource, ...]
    grid: Grid
    masks: dict[int, StoredMask] = field(repr=False)

    def __str__(self) -> str:
        return ", ".join(map(str, self.sources))

    def __repr__(self) -> str:
        return f"StructureLabelMap({self.digest})"

    @property
    def name(self) -> str:
        return ", ".join(source.name for source in self.sources)

    @property
    def digest(self) -> str:
        return compute_digest([(class_id, mask.digest) for class_id, mask in self.masks.items()])

    def list_files(self) -> Sequence[Path]:
        return [path for source in self.sources for path in source.list_files()]

    def iterate_masks(self, grid: Grid | None) -> Iterator[tuple[int, Mask]]:
        """Yield each class's whole mask, including the voxels that another class covers in the label map."""
        for class_id, stored in self.masks.items():
            mask = Mask(np.array(stored.start), stored.bits.to_array())
            yield class_id, align_structure(self, mask, self.grid, grid) if grid else mask

    def read_labels(self, grid: Grid | None, notify: Notify) -> tuple[np.ndarray, Grid]:
        grid = grid or self.grid
        if self.masks:
            check_alignment(self, self.grid, grid, notify)
        labels = np.zeros(grid.shape, np.min_scalar_type(max(self.masks, default=0)), order="F")
        for class_id, mask in self.iterate_masks(grid):
            np.copyto(labels[mask.region], class_id, where=mask.values)
        return labels, grid


def load_structures(
    sources: Sequence[StructureSource], scan: Scan, class_ids_by_name: Mapping[str, list[int]], cache: Path | None
) -> CaseStructures:
    """Read the structures in `class_ids_by_name` onto the grid of `scan`. A class is the union of its structures."""
    if cache is None:
        return _read_structures(sources, scan, class_ids_by_name)
    inputs = [*sources, scan]
    key = compute_digest(__version__, CACHE_FORMAT, read_file_stamps(inputs), repr(inputs), class_ids_by_name)
    if (structures := load_cached(path := cache / "structures" / f"{key}.npz", _load_entry)) is None:
        _save_entry(path, structures := _read_structures(sources, scan, class_ids_by_name))
    return structures


def _read_structures(
    sources: Sequence[StructureSource], scan: Scan, class_ids_by_name: Mapping[str, list[int]]
) -> CaseStructures:
    grid, parts, warnings = read_grid(scan), defaultdict[int, list[Mask]](list), list[str]()
    source_counts = Counter[str]()
    for source in sources:
        if names := set(source.list_names()) & class_ids_by_name.keys():
            source_counts.update(names)
            for name, mask in source.iterate_masks(names, grid, warnings.append):
                for class_id in class_ids_by_name[name]:
                    parts[class_id].append(mask)
    if repeated := sorted(name for name, count in source_counts.items() if count > 1):
        warnings.append(
            f"Warning: {len(sources)} files have structures of {scan}, and several draw "
            f"{format_truncated_list(repeated)}. Their union is used. If they are versions, keep one file."
        )
    masks = {class_id: union for class_id in sorted(parts) if (union := merge_masks(parts.pop(class_id)))}
    stored = {class_id: StoredMask.from_mask(mask) for class_id, mask in masks.items() if mask.values.any()}
    return CaseStructures(grid, stored, list(_iterate_overlaps(masks)), list(dict.fromkeys(warnings)))


def _iterate_overlaps(masks: Mapping[int, Mask]) -> Iterator[list[int]]:
    for (first_id, first), (second_id, second) in combinations(masks.items(), 2):
        start, stop = np.maximum(first.start, second.start), np.minimum(first.stop, second.stop)
        if (start < stop).all():
            shared = first.crop_values(start, stop) & second.crop_values(start, stop)
            if voxel_count := int(np.count_nonzero(shared)):
                yield [first_id, second_id, voxel_count]


def _save_entry(path: Path, structures: CaseStructures) -> None:
    masks = [[class_id, mask.bits.shape, *mask[:3]] for class_id, mask in structures.masks.items()]
    fields = json.dumps([structures.grid.to_json(), masks, structures.overlaps, structures.warnings])
    arrays = [np.frombuffer(mask.bits.data, np.uint8) for mask in structures.masks.values()]
    with write_atomically(path) as partial_path:
        np.savez(partial_path, *arrays, fields=fields)


def _load_entry(path: Path) -> CaseStructures:
    with path.open("rb") as file, np.load(file) as stored:
        grid, rows, overlaps, warnings = json.loads(str(stored["fields"]))
        masks = {
            class_id: StoredMask(start, count, digest, CompressedMask(tuple(shape), stored[f"arr_{index}"].tobytes()))
            for index, (class_id, shape, start, count, digest) in enumerate(rows)
        }
    return CaseStructures(Grid.from_json(grid), masks, overlaps, warnings)
