"""The layouts of 2D inputs: a table, ChestX-ray14's table, a directory for each class, or Open-i."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path

from nnattn_classify.data.classes import map_spellings, reject_joined_labels, split_labels
from nnattn_classify.data.decoding import FORMATS
from nnattn_classify.data.examples import Collection, Example
from nnattn_classify.data.images import exclude_masks, find_images, is_image_file, is_in_mask_directory
from nnattn_classify.data.label_tables import KEY_COLUMNS, read_label_table, select_columns
from nnattn_classify.data.openi import find_openi_reports, read_openi
from nnattn_classify.data.splits import assign_partitions, parse_partition
from nnattn_core.data.layouts import has_volume_labels
from nnattn_core.errors import InputError, Problems, format_truncated_list
from nnattn_core.files import list_directory
from nnattn_core.io.dicom.index import index_tree
from nnattn_core.io.scan_files import encode_invalid_bytes, walk_files
from nnattn_core.io.scan_files import is_image as is_scan
from nnattn_core.io.tables import TABLE_SUFFIXES, Row, read_table
from nnattn_core.io.unused import list_entries, report_unused_files
from nnattn_core.outputs import exclude_outputs

CLASS_DIRECTORY_LAYOUT = "class folders"
GENERIC_DIRECTORY = re.compile(r"images?|imgs?|data|files|png|jpe?g|tiff?|dicom|dcm", re.IGNORECASE)
UNSUPPORTED_IMAGE = re.compile(r"\.(avif|hei[cf]|jxl|p[bgpn]m|tga|exr|psd|svs|ndpi|czi|nd2|dng|npy|nii(\.gz)?)$", re.I)
SCAN_LAYOUT_ENTRIES = ("labelsTr", "imagesTr", "raw_splitted")
DEPTH_COLUMNS = {"k_min", "z_min", "z", "coordz"}
MAX_STUDIES_PER_PATIENT = 2  # on average, in an export with a directory for each patient


def _iterate_class_directories(root: Path) -> Iterator[Path]:
    for path in filter(Path.is_dir, list_entries(root) if root.is_dir() else []):
        children = list(filter(Path.is_dir, list_entries(path))) if parse_partition(path.name) else [path]
        yield from (child for child in children if child.name.lower() not in ("masks", "labels"))


def _read_class_directories(root: Path, problems: Problems) -> Collection:
    """A directory inside a class names a patient, unless it has a generic name or that of a partition."""
    directories = list(_iterate_class_directories(root))
    images = {directory: find_images(directory) for directory in directories}
    image_paths = set(exclude_masks([path for paths in images.values() for path in paths]))
    cases = []
    for directory, paths in images.items():
        if unsupported := [path.name for path in walk_files(directory) if UNSUPPORTED_IMAGE.search(path.name)]:
            cause = f"contains {format_truncated_list(unsupported)}, in a format that is not read"
            problems.add(directory, cause, f"save them as {FORMATS}")
        labels = split_labels(encode_invalid_bytes(directory.name))
        for path in paths:
            relative_path = path.relative_to(directory)
            if path in image_paths and not is_in_mask_directory(relative_path):
                names = (part for part in relative_path.parts[:-1] if not GENERIC_DIRECTORY.fullmatch(part))
                patient = encode_invalid_bytes(next(filterfalse(parse_partition, names), ""))
                cases.append(Example(encode_invalid_bytes(path.relative_to(root).as_posix()), path, labels, patient))
    class_names = [directory.name for directory, paths in images.items() if paths]
    if not cases or any(name.lower() == "images" or not name.strip() for name in class_names):
        problems.raise_any()
        cause = f"has the directories {format_truncated_list(class_names)}, which are not classes"
        remedy = f"give a CSV with the columns image and label, or one subdirectory of {FORMATS} files per class"
        raise InputError(root, cause if class_names else "contains neither a label table nor class directories", remedy)
    return Collection(root, CLASS_DIRECTORY_LAYOUT, cases)


def _list_tables(path: Path) -> list[Path]:
    files = list_entries(path) if path.is_dir() else [path]
    tables = [file for file in files if file.suffix.lower() in TABLE_SUFFIXES]
    return exclude_outputs(tables) if path.is_dir() else tables


def _has_label_table_name(path: Path) -> bool:
    return re.fullmatch(r"labels|data_entry_2017.*", path.stem.lower()) is not None


def _try_read_table(path: Path) -> tuple[list[str], list[Row]]:
    with suppress(InputError):  # an unrelated table, or one whose own reader reports the error
        return read_table(path, (*KEY_COLUMNS, "case"))
    return [], []


def _is_label_table(path: Path) -> bool:
    columns = select_columns(_try_read_table(path)[0])
    return "label" in columns and ("image" in columns or "report" in columns)


def _count_class_directories(root: Path) -> int:
    directories = (path for path in _iterate_class_directories(root) if path.name.lower() != "images")
    return sum(any(map(is_image_file, walk_files(directory))) for directory in directories)


def _find_label_table(path: Path) -> Path | None:
    tables = _list_tables(path)
    candidates = list(filter(_has_label_table_name, tables)) or list(filter(_is_label_table, tables))
    if not candidates and _count_class_directories(path) < 2:
        candidates = tables  # the table reader then reports the missing columns
    if len(candidates) > 1 and not _has_label_table_name(candidates[0]):
        names = format_truncated_list([table.name for table in candidates])
        raise InputError(path, f"contains several tables: {names}", "pass the label table itself, or merge them")
    return next(iter(candidates), None)


def _is_scan_export(root: Path) -> bool:
    """Class directories may hold whole DICOM series too, but then each has many studies, and none has a label."""
    tree = index_tree(root)
    volumes = [series for series in tree.series if len(series.frames) > 1]
    if not volumes or tree.label_paths:
        return bool(tree.series and tree.label_paths)
    directories = {series.directory.relative_to(root).parts[:1] for series in volumes}
    study_count = len({series.study_uid for series in volumes})
    return len(directories) == 1 or 1 < study_count <= MAX_STUDIES_PER_PATIENT * len(directories)


def is_collection(path: Path) -> bool:
    """Return whether the data set at `path` consists of 2D images or reports, and not of 3D scans."""
    if not path.exists() or any((path / name).exists() for name in SCAN_LAYOUT_ENTRIES) or has_volume_labels(path):
        return False
    tables, has_2d_table = _list_tables(path), False
    for header, rows in map(_try_read_table, tables):
        columns = select_columns(header)
        if DEPTH_COLUMNS.intersection(header):
            return False
        lists_scans = "image" in columns and any(is_scan(Path(row.cells[columns["image"]])) for row in rows[:1])
        has_2d_table |= bool(columns.keys() & {"image", "report"}) and not lists_scans
    if has_2d_table or find_openi_reports(path):
        return True
    if path.is_dir() and _is_scan_export(path):
        return False
    if tables:
        return _count_class_directories(path) >= 2 or any(map(_has_label_table_name, tables))
    return path.is_dir() and any(any(map(is_image_file, walk_files(d))) for d in list_directory(path) if d.is_dir())


def read_collection(path: Path, problems: Problems, images: bool = True) -> Collection:
    """Errors of single cases are added to `problems`. No image is opened; with `images=False` none is located."""
    if not path.exists():
        raise InputError(path, "does not exist", "give a label table, or the parent of the class directories")
    if source := find_openi_reports(path):
        collection = read_openi(path, source, problems, labelled=True, images=images)
    elif table := _find_label_table(path):
        collection = read_label_table(table, problems, images=images)
    else:
        collection = _read_class_directories(path, problems)
    cases = sorted(collection.cases, key=lambda case: case.id)
    spellings = map_spellings([label for case in cases for label in case.labels])
    if not source:  # Open-i's headings have commas, and are never lists
        reject_joined_labels(collection.root, set(spellings.values()), problems)
    cases = [replace(case, labels=tuple(sorted({spellings[label] for label in case.labels}))) for case in cases]
    multi_label = collection.multi_label or any(len(case.labels) > 1 for case in cases)
    return replace(collection, cases=assign_partitions(collection.root, cases), multi_label=multi_label)


def read_inputs(paths: list[Path], problems: Problems, images: bool) -> list[Example]:
    """Read the inputs of `predict`. A repeated id is qualified with the image's path, or else with the table's."""
    unique: dict[object, tuple[Path, Example]] = {}
    for path in paths:
        for case in _read_input(path, problems, images):
            key = (case.image.absolute(), case.report) if case.image else (path.absolute(), case.id)
            unique.setdefault(key, (path, case))
    id_counts = Counter(case.id for _, case in unique.values())
    image_counts = Counter(case.image for _, case in unique.values())

    def add_path_to_id(path: Path, case: Example) -> Example:
        name = case.image.as_posix() if case.image and image_counts[case.image] == 1 else f"{path.as_posix()}/{case.id}"
        return replace(case, id=encode_invalid_bytes(name))

    return [add_path_to_id(path, case) if id_counts[case.id] > 1 else case for path, case in unique.values()]


def _read_input(path: Path, problems: Problems, images: bool) -> list[Example]:
    if not path.exists():
        raise InputError(path, "does not exist", "check the path")
    if source := find_openi_reports(path):
        return read_openi(path, source, problems, labelled=False, images=images).cases
    if not path.is_dir():
        if path.suffix.lower() in TABLE_SUFFIXES:
            return read_label_table(path, problems, labelled=False, images=images).cases
        return [Example(encode_invalid_bytes(path.name), path)]
    files = find_images(path)
    files = exclude_masks([file for file in files if not is_in_mask_directory(file.relative_to(path))])
    if not files:
        raise InputError(path, "contains no image", f"give {FORMATS} files, their directory, or a table")
    report_unused_files(path, files, f"masks, results, or not {FORMATS}")
    return [Example(encode_invalid_bytes(file.relative_to(path).as_posix()), file) for file in files]
