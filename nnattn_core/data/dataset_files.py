"""Finding the scans and the label files of a data set."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np

from nnattn_core.data.names import (
    LABEL_TOKEN,
    CaseIndex,
    is_label_directory,
    match_label_names,
    normalize_name,
    split_path_cell,
    strip_label_affix,
)
from nnattn_core.data.objects import get_instance_path, is_instance_mask, list_mask_values, read_instances
from nnattn_core.errors import InputError, format_truncated_list
from nnattn_core.io.dicom.files import contains_dicom
from nnattn_core.io.images import read_mask
from nnattn_core.io.scan_files import (
    FIRST_CHANNEL,
    FORMATS,
    add_detached_data,
    find_images,
    get_stem,
    group_channels,
    join_id,
    list_images,
    split_repeated_ids,
    walk_directories,
)
from nnattn_core.io.sources import LabelMap
from nnattn_core.io.tables import read_table
from nnattn_core.io.unused import list_entries
from nnattn_core.outputs import exclude_outputs

PLANAR_FORMATS = re.compile(r"\.(png|jpe?g|bmp|tiff?|webp|jp2)$", re.IGNORECASE)
VOLUME_FORMATS = re.compile(
    r"\.(hdr|img|mnc|vt[ki]|np[yz]|h(df)?5|mat|gipl|mrc|par|b2nd|nii\.(bz2|zst|xz|zip)|nrrd\.gz|tiff?)(\.gz)?$",
    re.IGNORECASE,
)
SCAN_DIRECTORY = re.compile(r"images|imagesTr|subset.*", re.IGNORECASE)
UNLABELLED_DIRECTORY = re.compile(r"imagesTs|test(ing)?|unlabell?ed", re.IGNORECASE)
MAX_MASK_VALUES = 32


def find_masks(directory: Path, recursive: bool = True) -> dict[str, Path]:
    """Return the label files by name. A name that occurs in several directories gets its directory as a prefix."""
    paths = find_images(directory) if recursive else list_images(directory)
    directory_counts = Counter(name for name, _ in {(get_stem(path), path.parent) for path in paths})
    masks: dict[str, Path] = {}
    for path in paths:
        name = get_stem(path)
        name = join_id(path.parent.relative_to(directory), name) if directory_counts[name] > 1 else name
        if masks.setdefault(name, path) != path:
            raise InputError(path, f"has the same case id as {masks[name].name}", "keep one of the two")
    return masks


def match_masks(masks: dict[str, Path], case_ids: Iterable[str]) -> dict[str, Path]:
    """Return `masks` keyed by the case ids of their scans. An unmatched mask keeps its name."""
    return {case_id: masks[name] for name, case_id in match_label_names(masks, case_ids).items()}


def read_mask_classes(mask: LabelMap) -> list[int]:
    """Return the classes of an instance mask, or the values of a semantic one."""
    if is_instance_mask(mask):
        return list(read_instances(get_instance_path(mask)).values())
    return list_mask_values(read_mask(mask)[0])


def group_scans(files: list[Path], root: Path, label_names: Iterable[str]) -> dict[str, list[Path]]:
    """Return each case's files. `label_names` show where an ending such as `_0001` belongs to the id."""
    return split_repeated_ids(group_channels(files, map(strip_label_affix, label_names)), root)


def refuse_unread_images(directory: Path, read_files: list[Path], recursive: bool = True) -> None:
    """Raise `InputError` if `directory` contains a scan in an unsupported format, since its case would be dropped."""
    directories = list(walk_directories(directory, is_label_directory)) if recursive else [directory]
    read_paths, read_names = set(add_detached_data(read_files)), set(map(get_stem, read_files))
    others = [path for parent in directories for path in list_entries(parent) if path not in read_paths]
    if not read_files and (planar := [path for path in others if PLANAR_FORMATS.search(path.name)]):
        name = planar[0].suffix[1:].upper()
        cause = f"contains {len(planar)} {name} file(s), and {name} is not supported for detectors and U-Nets"
        remedy = "convert images and labels to NIfTI, each 2D image as one slice, or train on them with nnUNetv2_train"
        raise InputError(directory, cause, remedy)
    volumes = [path for path in others if VOLUME_FORMATS.search(path.name)]
    if volumes := [path for path in volumes if VOLUME_FORMATS.sub("", path.name) not in read_names]:
        names = [path.relative_to(directory).as_posix() for path in volumes]
        cause = f"contains {len(names)} file(s) in a format that is not supported: {format_truncated_list(names)}"
        raise InputError(directory, cause, f"convert them to {FORMATS}, or move them out of this directory")
    if series := [path.name for path in directories if path.name not in read_names and contains_dicom(path)]:
        cause = f"contains DICOM series where image files are expected: {format_truncated_list(series)}"
        remedy = "convert them with dcm2niix, or give a directory of DICOM files with their RTSTRUCT or SEG files"
        raise InputError(directory, cause, remedy)


def find_table_scans(table: Path, channel_count: int | None = None, strict: bool = False) -> dict[str, list[Path]]:
    """Return the scans of a table of boxes by case id. With `strict`, scans in other formats are rejected.

    They lie in and below `images`, `imagesTr` and LUNA16's `subset*`. Without those, they lie beside the table, or in
    a directory beside it that contains a scan of the table.
    """
    root, cells = table.parent, list(dict.fromkeys(row.cells["case"] for row in read_table(table)[1]))
    names = {split_path_cell(cell)[-1] for cell in cells}
    scan_directories = [path for path in list_entries(root) if path.is_dir() and SCAN_DIRECTORY.fullmatch(path.name)]
    base = scan_directories[0] if len(scan_directories) == 1 else root

    def group_files(files: list[Path]) -> tuple[dict[str, list[Path]], set[str | None]]:
        scans = split_repeated_ids(_group_table_channels(files, names, channel_count), base)
        return scans, set(map(CaseIndex(scans).find_row_id, cells))

    # An optional directory is used only if a row names one of its scans.
    if scan_directories:
        directories = [path for top in scan_directories for path in walk_directories(top, is_label_directory)]
        files = [file for directory in directories for file in list_images(directory)]
        optional_directories = [path for path in directories if UNLABELLED_DIRECTORY.fullmatch(path.name)]
    else:
        files, optional_directories = list_images(root), []
        if None in group_files(files)[1]:
            optional_directories, sibling_files = _search_siblings(root, cells)
            files += sibling_files
    if strict:
        for directory in scan_directories or ([] if files else [root]):
            refuse_unread_images(directory, files, recursive=directory != root)
    scans, listed_ids = group_files(files := exclude_outputs(files))
    used_directories = {p for case_id in scans.keys() & listed_ids for p in scans[case_id][0].parents}
    if excluded := set(optional_directories) - used_directories:
        scans, listed_ids = group_files([file for file in files if excluded.isdisjoint(file.parents)])
    _require_named_directories(table, cells, scans, scan_directories)
    has_label_tokens = any(map(LABEL_TOKEN.search, names))
    return {
        case_id: paths
        for case_id, paths in scans.items()
        if case_id in listed_ids or not _is_mask(case_id, paths[0], scans, has_label_tokens)
    }


def _search_siblings(root: Path, cells: list[str]) -> tuple[list[Path], list[Path]]:
    """Return the directories in `root` and their images. Only those that start a row's path are searched in depth."""
    first_parts = {parts[0] for parts in map(split_path_cell, cells) if len(parts) > 1}
    directories = list(walk_directories(root, lambda path: path.parent != root or is_label_directory(path)))[1:]
    files = [
        file
        for directory in directories
        for file in (
            find_images(directory, is_label_directory) if directory.name in first_parts else list_images(directory)
        )
    ]
    return directories, files


def _group_table_channels(files: list[Path], names: set[str], channel_count: int | None) -> dict[str, list[Path]]:
    stems = set(map(get_stem, files))
    # Without a first channel, `scan_0001` and `scan_0002` are two cases.
    channel_count = channel_count or (None if any(name.endswith(f"_{FIRST_CHANNEL}") for name in stems) else 1)
    # If every file ends in `_0001` and the rows leave that out, it numbers the only channel.
    suffixes = {name.rpartition("_")[2] for name in stems}
    first = suffixes.pop() if len(suffixes) == 1 and names.isdisjoint(stems) else FIRST_CHANNEL
    # A row may name a case by the file of its first channel, so only other numbers show that ids are numbered.
    return group_channels(
        files, [name for name in names if not name.endswith(f"_{FIRST_CHANNEL}")], channel_count, first
    )


def _require_named_directories(
    table: Path, cells: list[str], scans: dict[str, list[Path]], scan_directories: list[Path]
) -> None:
    """Raise if `healthy/a.nii` would replace a missing `sick/a.nii`. Any path may match a scan directly in `images`."""
    index = CaseIndex(scans)
    for cell in cells:
        if len(parts := split_path_cell(cell)) > 1 and (case_id := index.find_row_id(cell)):
            actual = {normalize_name(path.parent.name) for path in scans[case_id]}
            is_nested = scans[case_id][0].parent not in (table.parent, *scan_directories)
            if is_nested and normalize_name(parts[-2]) not in actual:
                cause = f"names {cell}, but the only scan of that name is {scans[case_id][0]}"
                raise InputError(table, cause, "add the scan, or correct its path")


def _is_mask(case_id: str, path: Path, case_ids: Collection[str], scans_have_label_tokens: bool) -> bool:
    """Whether a file that no row names is a label, such as `s0_mask` or `s0_liver`, and not a scan without objects."""
    if LABEL_TOKEN.search(case_id) and not scans_have_label_tokens:
        return True
    if not any(case_id[: separator.start()] in case_ids for separator in re.finditer(r"[ _.-]", case_id)):
        return False
    try:
        return len(np.unique(read_mask(path)[0])) <= MAX_MASK_VALUES
    except InputError:  # fractions or negative values, as in a scan
        return False
