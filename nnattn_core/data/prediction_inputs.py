"""Finding the input scans of `predict`, and their case ids."""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from nnattn_core.data.dicom_inputs import find_dicom_scans
from nnattn_core.data.label_files import find_case_directories
from nnattn_core.data.names import group_by, is_label_directory, strip_channel_suffix, strip_label_affix
from nnattn_core.data.series_selection import SeriesChoice
from nnattn_core.errors import InputError, Problems, format_truncated_list
from nnattn_core.io.dicom.index import index_tree
from nnattn_core.io.images import read_grid
from nnattn_core.io.scan_files import (
    FIRST_CHANNEL,
    FORMATS,
    add_detached_data,
    get_stem,
    group_channels,
    has_channel_suffix,
    is_image,
    list_images,
    split_repeated_ids,
    walk_directories,
)
from nnattn_core.io.sources import Scan
from nnattn_core.io.unused import report_unused, report_unused_files
from nnattn_core.outputs import exclude_outputs
from nnattn_core.progress import print_status


def find_prediction_scans(
    inputs: Sequence[Path],
    channel_count: int,
    numbered_ids: bool,
    channel_suffix: str | None = None,
    *,
    choice: SeriesChoice | None = None,
    problems: Problems | None = None,
    use_cache: bool = True,
) -> dict[str, list[Scan]]:
    """Return each case's files or DICOM series. Directories are searched recursively.

    With `numbered_ids`, the model was trained on ids such as `case_0001`. `channel_suffix` is the number of its only
    channel in the training files, if that was not `0000`. A damaged DICOM file of no case is added to `problems`, or
    raised without them. `use_cache` remembers the index of the DICOM files.
    """
    for path in inputs:
        if not path.exists():
            raise InputError(path, "does not exist", "check the path")
    inputs = list(dict.fromkeys(path.parent if path.name.upper() == "DICOMDIR" else path for path in inputs))
    tree, choice = index_tree(*inputs, use_cache=use_cache), choice or SeriesChoice()
    dicom_paths = _group_by_input(tree.paths, inputs)
    root_by_file: dict[Path, Path] = {}
    cases = [item for path in inputs for item in find_case_directories(path).items()]
    labels = {path for _, case in cases for path in case.labels}
    for path in inputs:
        if path.is_dir():
            files = _search_directory(path, dicom_paths[path], labels)
        else:
            files = exclude_outputs(filter(is_image, [path]))
        if not files and not dicom_paths[path]:
            raise _build_empty_error(path)
        root_by_file = dict.fromkeys(files, path if path.is_dir() else path.parent) | root_by_file
    scans = _group_files(root_by_file, channel_count, numbered_ids, channel_suffix)
    # A data set with a directory for each case keeps the ids that `train` gives it.
    ids_by_scan: dict[Scan, str] = {case.scans[0]: case_id for case_id, case in cases if case.scans}
    renamed = {ids_by_scan.get(paths[0], case_id): paths for case_id, paths in scans.items()}
    scans = renamed if len(renamed) == len(scans) else scans
    dicom_problems = problems or Problems()
    if tree.paths:
        scans |= find_dicom_scans(tree, inputs, channel_count, choice, scans.keys(), dicom_problems)
    elif not choice.is_inherited:
        report_unused("--set", "setting(s)", ["series"] * bool(choice.selectors), "it applies to DICOM")
    if not problems or not scans:
        dicom_problems.raise_any()
    if not scans:
        raise _build_empty_error(inputs[0])
    return dict(sorted(scans.items()))


def _group_by_input(paths: Sequence[Path], inputs: Sequence[Path]) -> dict[Path, list[Path]]:
    """Return those of `paths` that each input is or contains."""
    grouped: dict[Path, list[Path]] = {path: [] for path in inputs}
    for directory, files in group_by(paths, lambda path: path.parent).items():
        for parent in filter(grouped.__contains__, (directory, *directory.parents)):
            grouped[parent] += files
    return grouped | {path: [path] for path in paths if path in grouped}


def _build_empty_error(path: Path) -> InputError:
    return InputError(path, "contains no scan", f"give {FORMATS} files, their directory, or a DICOM directory")


def _group_files(
    root_by_file: dict[Path, Path], channel_count: int, numbered_ids: bool, channel_suffix: str | None
) -> dict[str, list[Scan]]:
    files = list({os.path.abspath(file): file for file in root_by_file}.values())
    known_ids = [name for name in map(get_stem, files) if numbered_ids and not has_channel_suffix(name[:-5])]
    if channel_count == 1 and not numbered_ids:
        known_ids = _find_numbered_scans(files)
    scans: dict[str, list[Scan]] = defaultdict(list)
    for case_id, paths in group_channels(files, known_ids, channel_count, channel_suffix or FIRST_CHANNEL).items():
        roots = {root_by_file[path] for path in paths}
        cases = split_repeated_ids({case_id: paths}, *roots) if len(roots) == 1 else {case_id: paths}
        for qualified_id, case_paths in cases.items():
            scans[qualified_id] += case_paths
    return {case_id: sorted(paths, key=lambda path: get_stem(path)[-4:]) for case_id, paths in scans.items()}


def _search_directory(root: Path, dicom_paths: list[Path], labels: set[Path]) -> list[Path]:
    """Return the image files in and below `root`, without labels and outputs. `dicom_paths` are accounted for."""
    images = [file for directory in walk_directories(root, is_label_directory) for file in list_images(directory)]
    files = exclude_outputs(images)
    outputs = set(images) - set(files)
    scan_names = {(file.parent, strip_channel_suffix(get_stem(file))) for file in files}
    files = [
        file
        for file in files
        if (name := strip_label_affix(get_stem(file))) == get_stem(file) or (file.parent, name) not in scan_names
        if not file.name.lower().endswith(".seg.nrrd") and file not in labels
    ]
    report_unused_files(root, [*add_detached_data(files), *outputs, *dicom_paths])
    return files


def _find_numbered_scans(files: list[Path]) -> list[str]:
    """Return the names such as `scan_0000` to `scan_0002` that are cases of a model with one channel.

    They are surplus channels, which are refused later, if they share a grid and other cases are named in that way too.
    """
    numbered = [file for file in files if has_channel_suffix(get_stem(file))]
    groups = [paths for paths in group_channels(numbered).values() if get_stem(paths[0]).endswith(f"_{FIRST_CHANNEL}")]
    names = [
        name
        for paths in groups
        if len(group_names := dict.fromkeys(map(get_stem, paths))) > 1
        and (len(groups) == 1 or not _is_same_grid(paths))
        for name in group_names
    ]
    if names:
        print_status(f"The model has one channel, so each of these files is a case: {format_truncated_list(names)}")
    return names


def _is_same_grid(paths: list[Path]) -> bool:
    with suppress(InputError):  # an unreadable file is reported with its case
        return all(map(read_grid(paths[0]).is_close, map(read_grid, paths[1:])))
    return True
