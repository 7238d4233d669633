"""Pairing scans with their label files, in the layouts that consist of image files."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from nnattn_core.data.dataset_files import SCAN_DIRECTORY, find_masks, group_scans, match_masks, refuse_unread_images
from nnattn_core.data.names import LABEL_DIRECTORY, LABEL_TOKEN, CaseIndex, is_label_directory, match_label_names
from nnattn_core.errors import InputError, Problems, format_truncated_list
from nnattn_core.io.scan_files import (
    FORMATS,
    encode_invalid_bytes,
    find_images,
    get_stem,
    group_channels,
    is_image,
    list_images,
    walk_directories,
)
from nnattn_core.io.sources import Scan, StructureSource
from nnattn_core.io.structure_files import MaskDirectory, open_slicer_segmentation
from nnattn_core.io.unused import list_entries
from nnattn_core.outputs import exclude_outputs

type Label = Path | Sequence[StructureSource]
SCAN_DIRECTORY_BY_LABELS = {"labelsTr": "imagesTr", "labelsTs": "imagesTs"}


class CaseQuery(NamedTuple):
    """`predicted_ids` is given by `evaluate`, which needs the labels under those ids and may lack the scans."""

    channel_count: int | None = None
    series: list[str] | None = None
    predicted_ids: Collection[str] | None = None


@dataclass(frozen=True)
class CaseFiles:
    """What a layout finds before any class is chosen. `channels` has the names that the files themselves give."""

    layout: str
    scans: Mapping[str, Sequence[Scan]]
    labels: Mapping[str, Label]
    used_paths: list[Path]
    channels: list[str] = field(default_factory=list)
    unpaired: Sequence[str] = ()


def open_label(path: Path) -> Label:
    """A directory has a mask for each structure, unless its only file is a label map such as `seg.nii.gz`."""
    if not path.is_dir():
        return path
    files = list_images(path)
    refuse_unread_images(path, files, recursive=False)
    if len(files) == 1 and (LABEL_DIRECTORY.fullmatch(get_stem(files[0])) or open_slicer_segmentation(files[0])):
        return files[0]
    segmentations = list(filter(None, map(open_slicer_segmentation, files)))
    return segmentations if segmentations and len(segmentations) == len(files) else [MaskDirectory(path, tuple(files))]


def list_label_files(labels: Iterable[Label]) -> list[Path]:
    return [
        path
        for label in labels
        for path in ([label] if isinstance(label, Path) else (file for item in label for file in item.list_files()))
    ]


def find_plain_labels(root: Path) -> Path | None:
    """Return the directory of 3D label files beside `images`: `labels`, or else the only one with a name like it."""
    directories = {path.name.lower(): path for path in _list_directories(root)}
    candidates = [path for path in directories.values() if "images" in directories and _has_label_files(path)]
    if len(candidates) > 1 and directories.get("labels") not in candidates:
        cause = f"has several directories of labels: {format_truncated_list([path.name for path in candidates])}"
        raise InputError(root, cause, "name the one to use 'labels'")
    return min(candidates, key=lambda path: path.name.lower() != "labels", default=None)


def find_paired_cases(root: Path, directory: Path, query: CaseQuery, problems: Problems) -> CaseFiles:
    """Pair the labels in `directory` with the scans in the directory beside it."""
    images, is_training = _get_scan_directory(directory), query.predicted_ids is None
    if is_training and not images.is_dir():
        raise InputError(images, "does not exist", "put the training scans there")
    files = find_images(images) if images.is_dir() else []
    if is_training:
        refuse_unread_images(images, files := exclude_outputs(files))
    masks = _find_case_labels(directory, files, query.predicted_ids or ())
    if not is_training:
        masks = match_masks(masks, query.predicted_ids or ())
    scans = group_scans(files, images, masks)
    if is_training:
        masks = match_masks(masks, scans)
        for name in sorted(masks.keys() - scans.keys()):
            remedy = f"add {name}_0000.nii.gz there, or remove the label"
            problems.add(masks[name], f"has no scan in {images.name}", remedy)
        for name in sorted(scans.keys() - masks.keys()):
            remedy = "add one (all zeros if the scan has no object)"
            problems.add(scans[name][0], f"has no label in {directory.name}", remedy)
        if not masks and not scans:
            raise InputError(images, "contains no scans", f"put {FORMATS} files there")
    labels = {case: open_label(path) for case, path in masks.items()}
    used_paths = [*files, *list_label_files(labels.values())]
    return CaseFiles("images and labels", scans, labels, used_paths, unpaired=sorted(scans.keys() ^ masks.keys()))


def _get_scan_directory(labels: Path) -> Path:
    parent = Path(os.path.abspath(labels)).parent if labels.name in ("", "..") else labels.parent
    if name := SCAN_DIRECTORY_BY_LABELS.get(labels.name):
        return parent / name if (parent / name).is_dir() or not (parent / "images").is_dir() else parent / "images"
    siblings = _list_directories(parent) if os.access(parent, os.R_OK) else []
    return next((path for path in siblings if path.name.lower() == "images"), parent / "imagesTr")


def _find_case_labels(directory: Path, scan_files: list[Path], predicted_ids: Collection[str]) -> dict[str, Path]:
    """Return each case's label file, or its directory of masks.

    Subdirectories are cases if one is named like a case and the files are not. Otherwise they only group label files.
    """
    if subdirectories := _list_directories(directory):
        names = [encode_invalid_bytes(path.name) for path in subdirectories]
        scans = group_scans(scan_files, Path(os.path.commonpath([p.parent for p in scan_files] or [Path()])), names)
        case_ids = {*scans, *predicted_ids}
        # The scan `images/c0/ct.nii.gz` has the id `c0_ct`.
        parent_counts = Counter(paths[0].parent.name for paths in scans.values())
        aliases = {
            paths[0].parent.name: case for case, paths in scans.items() if parent_counts[paths[0].parent.name] == 1
        }
        index = CaseIndex(case_ids)
        ids = [index.find_id(name) or aliases.get(name) for name in names]
        if any(ids) and not _match_nested_files(directory, subdirectories, case_ids):
            cases = {case or name: path for case, name, path in zip(ids, names, subdirectories)}
            masks = find_masks(directory, recursive=False)
            if repeated := sorted(match_masks(masks, cases).keys() & cases.keys()):
                raise InputError(cases[repeated[0]], "has the same case id as a file beside it", "keep one of the two")
            return masks | cases
    return find_masks(directory, is_label_directory(directory))


def _match_nested_files(directory: Path, subdirectories: list[Path], case_ids: set[str]) -> bool:
    """Return whether most files below `subdirectories` are label maps of cases, by their names or paths."""
    paths = [path.relative_to(directory) for parent in subdirectories for path in find_images(parent)]
    names = {name for path in paths for name in (get_stem(path), "_".join([*path.parts[:-1], get_stem(path)]))}
    return len(case_ids.intersection(match_label_names(names, case_ids).values())) > len(paths) / 2


class CaseDirectory(NamedTuple):
    """`labels` has a case's directory of masks, or else its label files."""

    scans: list[Path]
    labels: list[Path]


def find_case_directories(root: Path) -> dict[str, CaseDirectory]:
    """Return the cases of a data set such as `s0001/ct.nii.gz` with `s0001/segmentations/`; {} for another layout.

    A case's id is the name of its directory, unless every scan has its own name.
    """
    if not root.is_dir() or list_images(root):
        return {}
    cases = {}
    for directory in (path for path in _list_directories(root) if not is_label_directory(path)):
        if SCAN_DIRECTORY.fullmatch(directory.name):
            return {}
        entries = list_entries(directory)
        if images := list(filter(is_image, entries)):
            label_files = [path for path in images if LABEL_TOKEN.search(get_stem(path))]
            scans = [path for path in images if path not in label_files]
            cases[directory] = CaseDirectory(scans, list(filter(_has_label_files, entries)) or label_files)
    scan_ids = {directory: list(group_channels(case.scans)) for directory, case in cases.items()}
    if sum(len(scan_ids[path]) == 1 and bool(case.labels) for path, case in cases.items()) <= len(cases) / 2:
        return {}
    has_own_names = len({ids[0] for ids in scan_ids.values() if len(ids) == 1}) == len(cases) > 1
    return {scan_ids[path][0] if has_own_names else encode_invalid_bytes(path.name): cases[path] for path in cases}


def find_directory_cases(root: Path, _: Path, query: CaseQuery, problems: Problems) -> CaseFiles:
    directories = find_case_directories(root)
    ids = match_label_names(directories, query.predicted_ids or ())
    scans, labels = {}, {}
    for name, (scan_paths, label_paths) in directories.items():
        case, location = ids[name], (scan_paths or label_paths)[0].parent
        if scan_paths:
            scans[case] = scan_paths
            # Predicted without their labels beside them, the scans have ids such as `s0001_ct`.
            if (joined_id := f"{name}_{next(iter(group_channels(scan_paths)))}") in (query.predicted_ids or ()):
                scans[case := joined_id] = scans.pop(ids[name])
        if len(label_paths) > 1:
            cause = f"has several labels: {format_truncated_list([path.name for path in label_paths])}"
            problems.add(location, cause, "keep one, or put the masks of its structures in a directory 'segmentations'")
        elif label_paths:
            labels[case] = open_label(label_paths[0])
        if query.predicted_ids is None and not (scan_paths and label_paths):
            problems.add(location, f"has no {'label' if scan_paths else 'scan'}", "add it, or move the directory away")
    files = [path for paths in scans.values() for path in paths]
    channels = ["CT"] if {get_stem(path).casefold() for path in files} == {"ct"} else []
    used_paths, unpaired = [*files, *list_label_files(labels.values())], sorted(scans.keys() ^ labels.keys())
    return CaseFiles("a directory for each case", scans, labels, used_paths, channels, unpaired)


def _list_directories(root: Path) -> list[Path]:
    paths = list_entries(root) if root.is_dir() else []
    return [path for path in paths if os.path.isdir(path) and os.access(path, os.R_OK | os.X_OK)]


def _has_label_files(path: Path) -> bool:
    return is_label_directory(path) and path.is_dir() and any(map(list_images, walk_directories(path)))
