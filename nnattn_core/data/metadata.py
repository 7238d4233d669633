"""Reading every case once before training: validation, digests, objects and intensity statistics."""

import hashlib
import json
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from nnattn_core import __version__
from nnattn_core.data.box_tables import convert_table_boxes
from nnattn_core.data.label_maps import require_consistent_segment_names
from nnattn_core.data.layouts import DICOM_LAYOUT, Case, Dataset, DataSettings, read_dataset
from nnattn_core.data.mirroring import CaseGeometry, find_flipped_cases, find_sided_axes
from nnattn_core.data.objects import (
    CompressedMask,
    ObjectRule,
    Objects,
    extract_objects,
    get_instance_path,
    is_instance_mask,
    read_instances,
)
from nnattn_core.data.ranges import (
    Ranges,
    build_training_ranges,
    compute_intensity_spans,
    compute_sample_step,
    find_outliers,
    find_unit_errors,
    sample_voxels,
)
from nnattn_core.data.structure_maps import StructureLabelMap
from nnattn_core.errors import InputError, Problems, format_truncated_list
from nnattn_core.files import compute_digest, write_atomically
from nnattn_core.geometry import Grid
from nnattn_core.io.caching import load_cached, read_file_stamps
from nnattn_core.io.image_checks import inspect_in_threads
from nnattn_core.io.images import ignore_message, read_mask, read_scan
from nnattn_core.io.scan_files import get_stem, has_channel_suffix
from nnattn_core.io.sources import LabelMap, locate_source
from nnattn_core.progress import print_status

CACHE_FORMAT = 4  # enters the cache key: increment it when a stored field changes its name or meaning
JSON_FIELDS = ("channels", "scan_digest", "label_digest", "content", "intensities", "warnings")
THRESHOLD_ITERATIONS = 8
AIR_RANGE_HU = (-3100, -900)  # of the 0.5th percentile of a CT scan: air, or the padding outside its field of view


@dataclass(frozen=True)
class CaseMetadata:
    """`scan_digest` hashes the scan's voxels and grid, regardless of file names; `label_digest` hashes the labels.

    `content` is a digest that is invariant to format, orientation and origin. `warnings` are the readers' messages.
    """

    source: Case
    grid: Grid
    channels: int
    scan_digest: str
    label_digest: str
    content: str
    intensities: list[list[float]]
    objects: Objects
    geometry: CaseGeometry
    warnings: list[str]

    @property
    def id(self) -> str:
        return self.source.id

    def read_scan(self) -> tuple[np.ndarray, Grid]:
        """Read the scan again, without repeating its warnings."""
        return read_scan(self.source.images, notify=ignore_message)


@dataclass(frozen=True)
class DatasetMetadata:
    dataset: Dataset
    cases: list[CaseMetadata]

    @property
    def numbered_ids(self) -> bool:
        """Whether scans are named like `case_0001` where that is a case and not a channel."""
        return any(has_channel_suffix(case.id) and get_stem(case.source.images[0]) == case.id for case in self.cases)

    @property
    def ranges(self) -> Ranges:
        grids, spans = [case.grid for case in self.cases], [case.intensities for case in self.cases]
        outlier_indices = {index for index, case in enumerate(self.cases) if case.id in self.outliers}
        return build_training_ranges(grids, spans, self._ct_channels, outlier_indices)

    @property
    def _ct_channels(self) -> list[int]:
        return [index for index, name in enumerate(self.dataset.channels) if name.casefold() == "ct"]

    @cached_property
    def outliers(self) -> dict[str, list[str]]:
        grids, spans = [case.grid for case in self.cases], [case.intensities for case in self.cases]
        return {self.cases[n].id: texts for n, texts in find_outliers(grids, spans, self._ct_channels).items()}

    @property
    def inlier_cases(self) -> list[CaseMetadata]:
        """The cases that determine the plan and the normalisation. Outliers count if no other case has objects."""
        cases = [case for case in self.cases if case.id not in self.outliers]
        return cases if any(len(case.objects) for case in cases) else self.cases

    @cached_property
    def sided_axes(self) -> dict[int, str]:
        """The standard axes that must not be mirrored, with the evidence."""
        return find_sided_axes([case.geometry for case in self.cases], self.dataset.rule.classes)

    @property
    def digest(self) -> str:
        """Changes when a scan, a mask, an object, a class or a channel's name does."""
        cases = [
            (c.id, c.scan_digest, c.label_digest, c.objects.boxes.round(3).tolist(), c.objects.classes.tolist())
            for c in self.cases
        ]
        return compute_digest(cases, self.dataset.channels, asdict(self.dataset.rule))

    @property
    def record(self) -> dict[str, Any]:
        """The data set's entries in run.json."""
        record: dict[str, Any] = {"data_digest": self.digest, "ranges": self.ranges.model_dump()}
        record |= {"dicom": True} if self.dataset.layout == DICOM_LAYOUT else {}
        return record | ({"channel_suffix": suffix} if (suffix := self.dataset.channel_suffix) else {})


def inspect_dataset(path: Path, settings: DataSettings, cache: Path | None = None) -> DatasetMetadata:
    """Read and check a data set. With a `cache`, files that have not changed are not read again."""
    problems = Problems()
    metadata = inspect_cases(read_dataset(path, settings, problems, cache), cache, problems)
    problems.raise_any()
    return metadata


def inspect_cases(dataset: Dataset, cache: Path | None, problems: Problems) -> DatasetMetadata:
    """Read each case. An invalid case is added to `problems` and omitted."""
    inspect = partial(_inspect_case_cached, cache=cache) if cache else _inspect_case
    cases = inspect_in_threads(lambda case: inspect(case, dataset), dataset.cases, problems)
    if cases and not dataset.channels:
        expected_count = Counter(case.channels for case in cases).most_common(1)[0][0]
        dataset = replace(dataset, channels=_infer_channels(dataset.root, cases, expected_count))
        for case in cases:
            if case.channels != expected_count:
                cause = f"expected {expected_count} channel(s) like the other cases, found {case.channels}"
                problems.add(locate_source(case.source.images[0]), cause, "give each case the same channels")
    if not problems.items and not any(len(case.objects) for case in cases):
        problems.add(dataset.root, "has no object in any case", "check the labels, and the 'labels' setting")
    metadata = DatasetMetadata(dataset, cases)
    for message in (message for case in cases for message in case.warnings):
        print_status(message)
    if cases and len({case.channels for case in cases}) == 1:
        _report_outliers(metadata, problems)
    flipped_indices = find_flipped_cases([case.geometry for case in cases], dataset.rule.declared)
    if flipped_ids := [cases[index].id for index in flipped_indices]:
        print_status(
            f"Warning: the left and right classes of {format_truncated_list(flipped_ids, 20)} are swapped relative to "
            "the other cases. Check the orientation in their headers, and their labels."
        )
    return metadata


def _infer_channels(root: Path, cases: list[CaseMetadata], channel_count: int) -> list[str]:
    """Beside masks, a channel is CT if its darkest voxels are at the Hounsfield units of air in most cases."""
    if not cases[0].source.has_mask:
        return ["unnamed"] * channel_count
    lows = np.array([case.intensities for case in cases if case.channels == channel_count])[..., 0]
    has_air = ((lows >= AIR_RANGE_HU[0]) & (lows <= AIR_RANGE_HU[1])).mean(0) > 0.5
    names = ["CT" if is_ct else "unnamed" for is_ct in has_air]
    print_status(
        f"Note: {root} does not name its channels, so they are taken as {', '.join(names)}. CT is recognised by air at "
        "-1000, and any other channel is z-scored in each scan. To name them, use --set modality=CT or modality=T2,ADC."
    )
    return names


def _report_outliers(metadata: DatasetMetadata, problems: Problems) -> None:
    """Add unit errors to `problems`, since resampling would destroy those cases. Warn about other outliers."""
    grids = [case.grid for case in metadata.cases]
    median, unit_errors = np.median([grid.standard_spacing for grid in grids], 0), find_unit_errors(grids)
    for index, case in enumerate(metadata.cases):
        if index in unit_errors:
            actual, expected = (
                " x ".join(f"{mm:.3g}" for mm in spacing) for spacing in (case.grid.standard_spacing, median)
            )
            problems.add(
                locate_source(case.source.images[0]),
                f"has a spacing of {actual} mm, but the data set's median is {expected} mm",
                "correct the spacing or its unit (xyzt_units in NIfTI) in the scan and its label, or remove the case",
            )
        elif deviations := metadata.outliers.get(case.id):
            print_status(
                f"Warning: {locate_source(case.source.images[0])} is unlike the other scans: {'; '.join(deviations)}. "
                "It is trained on, but does not enter the plan or the normalisation. Check it."
            )


def _inspect_case(case: Case, dataset: Dataset) -> CaseMetadata:
    problems, grid, rule = Problems(), None, dataset.rule
    warnings: list[str] = []
    with problems.collect_errors():
        scan, grid = read_scan(case.images, len(dataset.channels) or None, warnings.append)
    if case.has_mask:
        with problems.collect_errors():
            mask = read_mask(case.mask, grid, warnings.append)[0]
            require_consistent_segment_names(case.mask, rule)
            objects = extract_objects(mask, case.mask, rule)
    problems.raise_any()
    assert grid is not None
    if not isinstance(case.label, list):
        label_digest = _compute_label_digest(case.label, mask, case.unknown_classes)
        components = find_all_components(mask, case.label, rule, objects)
    else:
        label_digest = ""
        objects = components = convert_table_boxes(case.label, grid, rule)
    sample = sample_voxels(grid.to_standard_array(scan)).astype(np.float32)
    content = compute_digest(_hash_voxels(sample), np.count_nonzero(scan))
    scan_digest = compute_digest(_hash_voxels(scan), Grid(grid.shape, grid.affine).to_json())
    geometry, spans = compute_case_geometry(scan, grid, components), compute_intensity_spans(scan)
    return CaseMetadata(case, grid, len(scan), scan_digest, label_digest, content, spans, objects, geometry, warnings)


def _compute_label_digest(label: LabelMap, mask: np.ndarray, unknown_classes: tuple[int, ...]) -> str:
    instances = read_instances(get_instance_path(label)) if is_instance_mask(label) else None
    voxel_digest = label.digest if isinstance(label, StructureLabelMap) else _hash_voxels(mask[None])
    return compute_digest(voxel_digest, instances, *unknown_classes)


def _hash_voxels(array: np.ndarray) -> str:
    voxels = hashlib.sha256(array.dtype.str.encode())
    for channel in array:
        voxels.update(np.ascontiguousarray(channel.T).data)
    return voxels.hexdigest()


def _inspect_case_cached(case: Case, dataset: Dataset, cache: Path) -> CaseMetadata:
    labels = [case.mask] if case.has_mask else []
    sidecars = [get_instance_path(label) for label in labels if isinstance(label, Path)]
    stamps = read_file_stamps([*case.images, *labels, *sidecars])
    key = compute_digest(__version__, CACHE_FORMAT, stamps, case, dataset.channels, asdict(dataset.rule))
    path = cache / "metadata" / f"{key}.npz"
    if (metadata := load_cached(path, partial(_load_case, case))) is None:
        _save_case(path, metadata := _inspect_case(case, dataset))
    return metadata


def _save_case(path: Path, case: CaseMetadata) -> None:
    fields = {name: getattr(case, name) for name in JSON_FIELDS} | {"grid": case.grid.to_json()}
    with write_atomically(path) as partial_path:
        np.savez(
            partial_path,
            fields=json.dumps(fields),
            boxes=case.objects.boxes,
            classes=case.objects.classes,
            points=np.concatenate([np.zeros((0, 3), np.float32), *case.objects.outlines]),
            ends=np.cumsum([len(outline) for outline in case.objects.outlines], dtype=int),
            ignored=np.frombuffer(case.objects.ignored.data if case.objects.ignored else b"", np.uint8),
            **{f"geometry_{name}": array for name, array in vars(case.geometry).items()},
        )


def _load_case(source: Case, path: Path) -> CaseMetadata:
    with path.open("rb") as file, np.load(file) as stored:
        fields = json.loads(str(stored["fields"]))
        grid = Grid.from_json(fields.pop("grid"))
        ignored = CompressedMask(grid.shape, data) if (data := stored["ignored"].tobytes()) else None
        outlines = np.split(stored["points"], stored["ends"])[:-1]
        objects = Objects(stored["boxes"], stored["classes"], outlines, ignored)
        geometry = {name.removeprefix("geometry_"): stored[name] for name in stored if name.startswith("geometry_")}
    return CaseMetadata(source, grid, objects=objects, geometry=CaseGeometry(**geometry), **fields)


def compute_case_geometry(scan: np.ndarray, grid: Grid, objects: Objects) -> CaseGeometry:
    spacing = grid.standard_spacing
    boxes, centre = grid.to_standard_boxes_mm(objects.boxes), grid.to_standard_points(_compute_body_centre(scan))
    return CaseGeometry(grid.standard_shape * spacing, boxes, objects.classes, centre * spacing)


def find_all_components(mask: np.ndarray, path: LabelMap, rule: ObjectRule, objects: Objects) -> Objects:
    """Return the components of all declared labels, including those that `objects` omits or merges.

    An untrained label can be the contralateral counterpart of a trained one. A subsampled mask suffices to locate it.
    """
    is_named = isinstance(path, StructureLabelMap)  # it has no skipped class, and its objects cannot be subsampled
    if (rule.skipped and not is_named) or rule.one_box_per_label:
        step = 1 if is_named or is_instance_mask(path) else compute_sample_step(mask.size)
        full_rule = replace(rule, classes=rule.declared, skipped={}, one_box_per_label=False)
        with suppress(InputError):  # the limit on objects applies only to the trained labels
            subsampled = extract_objects(
                np.asfortranarray(mask[::step, ::step, ::step]), path, full_rule, outlines=False
            )
            is_missed = ~np.isin(objects.classes, subsampled.classes)
            return Objects(
                np.concatenate([subsampled.boxes * step - (step - 1) / 2, objects.boxes[is_missed]]),
                np.concatenate([subsampled.classes, objects.classes[is_missed]]),
            )
    return objects


def _compute_body_centre(scan: np.ndarray) -> np.ndarray:
    """Return the centroid (i, j, k) of the first channel's voxels above the Ridler-Calvard threshold."""
    sample = sample_voxels(scan[:1])[0].astype(np.float32)
    values = sample.ravel(order="K")[:: 1 + sample.size // 2**17]
    low, high = np.percentile(values, [0.1, 99.9])
    values, threshold = values.clip(low, high), (low + high) / 2
    if not low < threshold < high:
        return np.array(scan.shape[1:]) / 2
    for _ in range(THRESHOLD_ITERATIONS):
        is_bright = values > threshold
        threshold = (values[is_bright].mean(dtype=float) + values[~is_bright].mean(dtype=float)) / 2
    body = sample > threshold
    profiles = [body.sum(axes) for axes in ((1, 2), (0, 2), (0, 1))]
    indices = np.array([np.average(np.arange(len(profile)), weights=profile) for profile in profiles])
    return indices * compute_sample_step(scan[0].size) + 0.5
