"""The cache of preprocessed scans and labels, as nnU-Net's loader reads them."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile, ZipFile

import numpy as np

from nnattn_core import __version__
from nnattn_core.data.label_maps import read_label_map, remap_labels, to_label_map_rule
from nnattn_core.data.metadata import CaseMetadata
from nnattn_core.data.objects import ObjectRule
from nnattn_core.data.preprocessing import require_resamplable
from nnattn_core.files import compute_digest, write_atomically
from nnattn_core.geometry import Grid
from nnattn_core.io.arrays import open_array, verify_array, write_array
from nnattn_core.io.caching import load_cached
from nnattn_core.io.images import ignore_message
from nnattn_core.io.sources import Scan
from nnattn_core.progress import map_cases
from nnunet_ag.pipeline.model import ModelSpec
from nnunet_ag.pipeline.nnunet_internals import sample_foreground_locations

IN_MEMORY_BYTES = 2**29
LOCATIONS_FILE = "places.npz"
PREPROCESSING_KEYS = (
    "spacing",
    "normalization_schemes",
    "use_mask_for_norm",
    "resampling_fn_data_kwargs",
    "resampling_fn_seg_kwargs",
)


class CachedCase(NamedTuple):
    """`unknown_outputs` are the indices of the network's outputs whose classes were not drawn in the case."""

    directory: Path
    unknown_outputs: tuple[int, ...]


def validate_resampled_size(path: Scan, grid: Grid, model: ModelSpec) -> None:
    shape = np.array(model.to_reader_axes(np.broadcast_to(0, (1, *grid.shape)), grid).shape[1:])
    require_resamplable(path, shape, model.get_reader_spacing(grid), model.compute_target_spacing(grid))


def _write_entry(directory: Path, image: np.ndarray, mask: Any, labels: Any) -> None:
    """Write a cache entry. The foreground locations are written last and mark it as complete."""
    sampled_labels = list(labels.foreground_regions if labels.has_regions else labels.foreground_labels)
    if labels.has_ignore_label:  # randomly positioned patches must also contain labelled voxels
        sampled_labels.append([-1, *labels.all_labels])
    write_array(directory / "image.b2nd", image)
    write_array(directory / "mask.b2nd", mask)
    locations = {
        json.dumps(np.array(key).tolist()): np.array(value, np.int32)
        for key, value in sample_foreground_locations(mask, sampled_labels).items()
    }
    with write_atomically(directory / LOCATIONS_FILE) as partial:
        np.savez(partial, **locations)  # type: ignore[arg-type]


def _verify_entry(locations_path: Path) -> Path:
    """Raise if a file of the cache entry is missing or corrupt."""
    with ZipFile(locations_path) as archive:
        if corrupt_name := archive.testzip():
            raise BadZipFile(corrupt_name)
    for name in ("image.b2nd", "mask.b2nd"):
        verify_array(locations_path.with_name(name))
    return locations_path


def _find_outputs(class_ids: Sequence[int], rule: ObjectRule, model: ModelSpec) -> tuple[int, ...]:
    """Return the indices of the network's outputs for `class_ids`. A class that is not trained has none."""
    labels = model.label_manager
    values = {value for n, value in zip(rule.classes, to_label_map_rule(rule).classes) if n in class_ids}
    output_labels = labels.regions_class_order if labels.has_regions else labels.all_labels
    return tuple(index for index, label in enumerate(output_labels) if model.label_ids[label] in values)


def preprocess_cases(
    cases: Sequence[CaseMetadata], rule: ObjectRule, model: ModelSpec, cache: Path
) -> dict[str, CachedCase]:
    """Preprocess the cases that are not cached."""
    configuration, plans = model.configuration.configuration, model.plans
    cache_key = [configuration[key] for key in (*PREPROCESSING_KEYS, "resampling_fn_data", "resampling_fn_seg")]
    cache_key += [plans["image_reader_writer"], plans["transpose_forward"], asdict(rule), model.dataset["labels"]]
    if "CTNormalization" in configuration["normalization_schemes"]:
        cache_key.append(model.plans_manager.foreground_intensity_properties_per_channel)
    label_mapping = {original: value for value, original in model.label_ids.items()}
    if rule.ignore is not None:
        label_mapping[rule.ignore] = model.label_manager.ignore_label

    def prepare_case(case: CaseMetadata) -> CachedCase:
        directory = cache / "labelled" / compute_digest(__version__, case.scan_digest, case.label_digest, cache_key)
        if load_cached(directory / LOCATIONS_FILE, _verify_entry) is None:
            validate_resampled_size(case.source.images[0], case.grid, model)
            labels = remap_labels(read_label_map(case.source.mask, rule, case.grid, ignore_message)[0], label_mapping)
            _write_entry(
                directory, *model.preprocess_scan(case.read_scan()[0], labels, case.grid)[:2], model.label_manager
            )
        return CachedCase(directory, _find_outputs(case.source.unknown_classes, rule, model))

    return dict(zip((case.id for case in cases), map_cases("Preprocessing", prepare_case, cases)))


class PreparedCases:
    """The dataset interface of nnU-Net's loader. `coarse_label_paths` holds a cascade's previous-stage labels."""

    def __init__(self, cases: dict[str, CachedCase], coarse_label_paths: dict[str, Path] | None = None) -> None:
        self.coarse_label_paths, self.identifiers = coarse_label_paths, sorted(cases)
        self.directories = {case: cases[case].directory for case in self.identifiers}
        self.unknown_outputs = {case: cases[case].unknown_outputs for case in self.identifiers}
        self.loaded_cases: dict[str, tuple[Any, ...]] = {}
        self.free_bytes = IN_MEMORY_BYTES

    def open_arrays(self, case: str) -> tuple[Any, ...]:
        """Return the image and the mask, without reading the foreground locations."""
        if case in self.loaded_cases:
            return self.loaded_cases[case][:2]
        return tuple(open_array(self.directories[case] / name) for name in ("image.b2nd", "mask.b2nd"))

    def load_case(self, case: str) -> tuple[Any, ...]:
        if case in self.loaded_cases:
            return self.loaded_cases[case]
        image, mask = self.open_arrays(case)
        # nnU-Net's loader expects the coarse labels without a channel axis.
        coarse = open_array(self.coarse_label_paths[case])[0] if self.coarse_label_paths else None
        with np.load(self.directories[case] / LOCATIONS_FILE) as stored:
            keys = {name: json.loads(name) for name in stored}
            properties = {
                "class_locations": {tuple(k) if isinstance(k, list) else k: stored[n] for n, k in keys.items()}
            }
        if (size := 2 * image.nbytes) <= min(self.free_bytes, IN_MEMORY_BYTES // 32):
            self.free_bytes -= size
            self.loaded_cases[case] = image[:], mask[:], coarse, properties
        return image, mask, coarse, properties
