"""A table with a row for each image or report."""

import difflib
import os
import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PurePosixPath

from nnattn_classify.data.classes import SEPARATOR, parse_label_cell
from nnattn_classify.data.examples import CaseNameIndex, Collection, Example
from nnattn_classify.data.images import find_images, is_in_mask_directory
from nnattn_classify.data.splits import parse_partition
from nnattn_core.data.names import normalize_integer
from nnattn_core.data.patient_tables import is_patient_column
from nnattn_core.errors import InputError, Problems, format_truncated_list
from nnattn_core.io.scan_files import encode_invalid_bytes
from nnattn_core.io.tables import Row, read_table
from nnattn_core.io.unused import report_unused, report_unused_columns

IMAGE_COLUMNS = (
    *("image", "image_index", "image_path", "image_name", "image_file", "image_id"),
    *("filename", "file_name", "filepath", "file_path", "file", "path"),
)
# For each role, the titles that its column may have, in order of preference.
COLUMN_TITLES = {
    "image": IMAGE_COLUMNS,
    "label": ("label", "labels", "finding_labels", "class_name", "class", "category", "diagnosis", "target"),
    "patient": ("patient", "patient_id"),
    "report": ("report",),
    "split": ("split", "partition", "subset", "set"),
    "fold": ("fold", "kfold"),
    "id": ("report_id", "case", "id", "uid"),
}
KEY_COLUMNS = (*IMAGE_COLUMNS, "report")
BOX_COLUMNS = ("x_min", "y_min", "x_max", "y_max")
EMBEDDED_ROW = re.compile(r"\n[^\n,;\t]+\.(png|jpe?g|tiff?|bmp|dcm)[,;\t]", re.IGNORECASE)


class ImageLocator:
    """Resolves an image name from a table. A name that is not a path relative to `root` is searched for below it."""

    def __init__(self, root: Path) -> None:
        self.root = root

    @cached_property
    def path_by_name(self) -> dict[str, Path]:
        paths = (path for path in find_images(self.root) if not is_in_mask_directory(path.relative_to(self.root)))
        return {encode_invalid_bytes(path.relative_to(self.root).as_posix()): path for path in paths}

    @cached_property
    def name_index(self) -> CaseNameIndex:
        return CaseNameIndex(self.root, self.path_by_name)

    def locate_image(self, name: str) -> Path:
        relative = PurePosixPath(name.replace("\\", "/"))
        direct = self.root / relative
        if os.path.isfile(direct) or not (match := self.name_index.find_case(name)):
            return direct
        # If the named directory exists, a file of that name outside it is another image.
        is_outside = len(PurePosixPath(match).parts) < len(relative.parts) and os.path.isdir(direct.parent)
        return direct if is_outside else self.path_by_name[match]


def select_columns(header: list[str]) -> dict[str, str]:
    return {role: title for role, titles in COLUMN_TITLES.items() for title in titles[::-1] if title in header}


def read_label_table(path: Path, problems: Problems, labelled: bool = True, images: bool = True) -> Collection:
    """With `labelled=False`, as for prediction, only the image, report and id columns are read."""
    header, rows = read_table(path, KEY_COLUMNS, allow_single_column=not labelled)
    if not rows:
        raise InputError(path, "has no rows", "list the images below the header")
    columns = select_columns(header)
    if "id" in columns and ("image" in columns or len({row.cells[columns["id"]] for row in rows} - {""}) < len(rows)):
        del columns["id"]
    for role in ("split", "fold"):  # a `subset` may name a source, and not a partition
        if columns.get(role) in ("subset", "set") and not any(parse_partition(r.cells[columns[role]]) for r in rows):
            del columns[role]
    if set(BOX_COLUMNS).issubset(header):
        columns |= dict(zip(BOX_COLUMNS, BOX_COLUMNS))
    if labelled:
        _validate_columns(path, header, columns)
        report_unused_columns(path, rows, [*columns.values(), *filter(is_patient_column, header)])
    else:
        report_unused_columns(path, rows, [columns.get(role, "image") for role in ("image", "report", "id")])

    cases: dict[str, Example] = {}
    locator, repeated_names = ImageLocator(path.parent), []
    for row_number, row in enumerate(rows, 1):
        with problems.collect_errors():
            if any(EMBEDDED_ROW.search(cell) for cell in row.cells.values()):
                raise InputError(
                    row.location, "ends a quoted cell that contains the preceding rows", "close the quote that opens it"
                )
            cells = {role: row.cells[title] for role, title in columns.items()}
            name = cells.get("image") or cells.get("id") or f"row {row_number}"
            image = locator.locate_image(name) if images and "image" in cells else None
            case = Example(name, image, report=cells.get("report", ""))
            case = _add_annotations(case, replace(row, cells=cells)) if labelled else case
            if name in cases:
                repeated_names.append(name)
            if cases.setdefault(name, case) != case:
                remedy = f"give each image one row, with several labels as A{SEPARATOR}B"
                raise InputError(row.location, f"lists {name} again, with other content", remedy)
    report_unused(path, "row(s)", repeated_names, "they repeat an earlier row")
    is_chestxray14 = columns.get("image") == "image_index"
    layout = "ChestX-ray14" if is_chestxray14 else "table"
    return Collection(path.parent, layout, list(cases.values()), multi_label=is_chestxray14, source=path)


def _validate_columns(path: Path, header: list[str], columns: dict[str, str]) -> None:
    problems, remedy = Problems(), "name the columns image, label and, if you have them, patient, report and split"
    titles = [title for title in COLUMN_TITLES["label"] if title in header]
    if not titles:
        problems.add(path, "has no 'label' column", remedy)
    elif len(titles) > 1 and titles[0] not in ("label", "finding_labels"):
        problems.add(
            path,
            f"has several columns that could be the label: {format_truncated_list(titles)}",
            "rename one to 'label'",
        )
    # A misspelt `patient` or `split` column would be ignored, and cause data leakage.
    missing_roles = [role for role in ("patient", "split", "report") if role not in columns]
    other_titles = [title for title in header if title not in columns.values() and not is_patient_column(title)]
    if misspelt := [title for title in other_titles if difflib.get_close_matches(title, missing_roles, cutoff=0.8)]:
        problems.add(path, f"has the unknown column(s) {format_truncated_list(misspelt)}", remedy)
    problems.raise_any()


def _add_annotations(case: Example, row: Row) -> Example:
    cells = row.cells
    if not (labels := parse_label_cell(cells["label"])):
        raise InputError(row.location, "has no label", "fill it in (No Finding, if there is none), or delete the row")
    if cells.get("patient") == "":
        raise InputError(row.location, "names no patient", "fill it in, or delete the whole column")
    box = tuple(map(row.parse_number, BOX_COLUMNS)) if any(map(cells.get, BOX_COLUMNS)) else None
    if box and (box[2] <= box[0] or box[3] <= box[1]):
        cause = f"has the box {box}, whose x_max or y_max does not exceed its minimum"
        raise InputError(row.location, cause, "give its corners, not its size")
    return replace(case, labels=labels, patient=cells.get("patient", ""), box=box, partition=_read_partition(row))


def _read_partition(row: Row) -> str:
    """If a table has both columns, `fold` applies to the cases whose `split` is not `test`."""
    if "split" not in row.cells and "fold" not in row.cells:
        return ""
    split = row.cells.get("split", "")
    cell = split if parse_partition(split) == "test" else row.cells.get("fold") or split
    match = re.fullmatch(r"(?:fold[ _-]?)?(\d+)", normalize_integer(cell), re.IGNORECASE | re.ASCII)
    if partition := parse_partition(cell) or (match and str(int(match[1]))):
        return partition
    raise InputError(row.location, f"has the split '{cell}'", "write train, val, test or a fold's number")
