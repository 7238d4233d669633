"""Box tables: the labels of data sets without masks."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnattn_core import boxes as box
from nnattn_core.data.names import CaseIndex, choose_spellings, normalize_integer, normalize_name, split_path_cell
from nnattn_core.data.objects import MAX_OBJECTS, ObjectRule, Objects, build_ellipsoid_outlines, format_classes
from nnattn_core.data.patient_tables import is_patient_column
from nnattn_core.errors import InputError, Problems, format_truncated_list
from nnattn_core.geometry import Grid
from nnattn_core.io.scan_files import EXTENSION
from nnattn_core.io.tables import Row, read_table
from nnattn_core.io.unused import report_unused, report_unused_columns

FRAMES = ("voxel", "LPS", "RAS")
FRAME_COLUMNS = ("frame", "coordinate_frame", "coordinate_system", "coordinatesystem")
UNNAMED_CLASS = "object"
VOXEL_CORNERS = ("i_min", "j_min", "k_min", "i_max", "j_max", "k_max")
CORNERS = ("x_min", "y_min", "z_min", "x_max", "y_max", "z_max")
LUNA16_COLUMNS = ("coordx", "coordy", "coordz", "diameter_mm")
# The accepted sets of coordinate columns, each with the coordinate frame that it implies.
FRAME_BY_COLUMNS = {
    VOXEL_CORNERS: "voxel",
    LUNA16_COLUMNS: "LPS",
    CORNERS: None,
    ("x", "y", "z", "size_x", "size_y", "size_z"): None,
    ("x", "y", "z", "diameter"): None,
}
CLASS_WORD = r"(?:(?:object|lesion)_?)?(?:labels?|class(?:es)?|categor(?:y|ies)|cls)"
ID_COLUMN = re.compile(rf"{CLASS_WORD}_?(?:id|index|idx)")
NAME_COLUMN = re.compile(rf"{CLASS_WORD}(?:_?names?)?")
PREFERRED_COLUMNS = ("class_id", "label", "class")
CLASS_ID = re.compile(r"0|[1-9][0-9]{0,8}")


@dataclass(frozen=True)
class TableBox:
    location: str
    bounds: tuple[float, ...]
    frame: str
    class_id: int

    def to_voxels(self, grid: Grid, frame: str) -> np.ndarray:
        bounds = np.array(self.bounds)
        if frame == "voxel":
            return bounds
        return grid.from_world_boxes(box.mirror_boxes(bounds, (0, 1) if frame == "RAS" else (), (0, 0, 0)))


@dataclass(frozen=True)
class ClassColumns:
    """A table may have either column, both or neither. Without an id column, names may be ids."""

    id_column: str | None
    name_column: str | None

    @property
    def names(self) -> list[str]:
        return [column for column in (self.id_column, self.name_column) if column]


@dataclass(frozen=True)
class BoxTable:
    boxes: dict[str, list[TableBox]]
    classes: dict[int, str]
    channels: list[str]
    class_columns: ClassColumns


def read_box_table(
    path: Path, frame: str | None, case_ids: Iterable[str], declared: dict[int, str] | None = None
) -> BoxTable:
    """Read the boxes of `case_ids`. If `declared` is not empty, the table may use only those classes.

    A row without coordinates lists a scan without objects. Duplicate rows count once.
    """
    header, rows = read_table(path)
    coordinate_columns = _find_coordinate_columns(path, header)
    frame_column = next((column for column in FRAME_COLUMNS if column in header), None)
    if not (FRAME_BY_COLUMNS[coordinate_columns] or frame or frame_column):
        remedy = "add a 'frame' column, or --set frame=..., with voxel, LPS (ITK's world) or RAS (Slicer's, NIfTI's)"
        raise InputError(path, "does not state the frame of its coordinates", remedy)

    for case, count in Counter(row.cells["case"] for row in rows).most_common(1):
        if count > MAX_OBJECTS:
            raise InputError(path, f"gives {case} more than {MAX_OBJECTS:,} objects", "check its 'case' column")
    box_rows = [row for row in rows if any(row.cells[column] for column in coordinate_columns)]
    columns, is_luna16 = find_class_columns(path, header, box_rows), coordinate_columns == LUNA16_COLUMNS
    classes, class_ids = read_classes(path, columns, box_rows, declared or {}, "nodule" if is_luna16 else UNNAMED_CLASS)
    case_by_cell, problems = find_row_cases(rows, CaseIndex(case_ids)), Problems()
    unique_boxes: dict[tuple[str, tuple[float, ...], str, int], TableBox] = {}
    repeated_lines = []
    for row, class_id in zip(box_rows, class_ids):
        with problems.collect_errors():
            row_frame = _get_frame(row, coordinate_columns, row.cells[frame_column] if frame_column else "", frame)
            entry = TableBox(row.location, _parse_bounds(row, coordinate_columns), row_frame, class_id)
            key = case_by_cell[row.cells["case"]], entry.bounds, row_frame, class_id
            if unique_boxes.setdefault(key, entry) is not entry:
                repeated_lines.append(row.line)
    problems.raise_any()
    boxes: dict[str, list[TableBox]] = {case: [] for case in case_by_cell.values()}
    for (case, *_), entry in unique_boxes.items():
        boxes[case].append(entry)

    report_unused(path, "row(s)", repeated_lines, "each duplicates an earlier box")
    used_columns = {"case", *coordinate_columns, *columns.names, frame_column or "frame"}
    hint = "" if columns.names else "all boxes are of one class; name a column 'label' if it is the class"
    report_unused_columns(path, rows, used_columns.union(filter(is_patient_column, header)), hint)
    if columns.name_column:
        class_names = set(map(normalize_name, classes.values()))
        empty_rows = [row for row in rows if not any(row.cells[column] for column in coordinate_columns)]
        empty_rows = [row for row in empty_rows if normalize_name(row.cells[columns.name_column]) in class_names]
        report_unused(path, "label(s)", [row.line for row in empty_rows], "the row has no box")
    if frame and frame_column and all(row.cells[frame_column] for row in box_rows):
        report_unused("--set", "setting(s)", [f"frame={frame}"], f"every row of {path.name} states its frame")
    return BoxTable(boxes, classes, ["CT"] if is_luna16 else [], columns)


def find_row_cases(rows: Iterable[Row], index: CaseIndex) -> dict[str, str]:
    """Map each value of the `case` column to its case id, or to the value without its extension if none matches."""
    case_by_cell: dict[str, str] = {}
    first_paths: dict[str, list[str]] = {}
    for cell, row in {row.cells["case"]: row for row in rows}.items():
        case = case_by_cell[cell] = index.find_row_id(cell) or EXTENSION.sub("", cell)
        parts = split_path_cell(cell)
        if len(parts) > 1 and (other := first_paths.setdefault(case, parts))[-2] != parts[-2]:
            cause = f"names {cell} and another row {'/'.join(other)}, but there is only one case '{case}'"
            raise InputError(row.location, cause, "add the missing scan or prediction, or correct the path")
    return case_by_cell


def _find_coordinate_columns(path: Path, header: list[str]) -> tuple[str, ...]:
    for columns in FRAME_BY_COLUMNS:
        if set(columns) <= set(header):
            return columns
    nearest = max(FRAME_BY_COLUMNS, key=lambda columns: len(set(columns) & set(header)))
    cause = f"lacks the column(s) {', '.join(column for column in nearest if column not in header)}"
    raise InputError(path, cause, "use one of these sets: " + "; ".join(map(", ".join, FRAME_BY_COLUMNS)))


def _get_frame(row: Row, coordinate_columns: tuple[str, ...], cell: str, setting: str | None) -> str:
    implied_frame = FRAME_BY_COLUMNS[coordinate_columns]
    frame_name = cell or setting or implied_frame or ""
    frame = next((frame for frame in FRAMES if frame_name.lower() in (frame.lower(), frame.lower() + "s")), None)
    if frame is None:
        raise InputError(row.location, f"the frame is '{frame_name}'", "write voxel, LPS or RAS")
    if implied_frame and (implied_frame == "voxel") != (frame == "voxel"):
        unit = "voxels" if implied_frame == "voxel" else "millimetres"
        cause = f"has the frame {frame}, but the columns {', '.join(coordinate_columns)} are in {unit}"
        remedy = f"remove the frame, or name the columns {', '.join(CORNERS)} or x, y, z, diameter"
        raise InputError(row.location if cell else f"--set frame={setting}", cause, remedy)
    return frame


def _parse_bounds(row: Row, coordinate_columns: tuple[str, ...]) -> tuple[float, ...]:
    numbers = np.array([row.parse_number(column) for column in coordinate_columns])
    bounds = numbers if coordinate_columns in (VOXEL_CORNERS, CORNERS) else box.from_centres(numbers[:3], numbers[3:])
    if (box.get_sizes(bounds) <= 0).any():
        remedy = "make each maximum exceed its minimum: an object on voxels 4 to 6 has min 4 and max 7"
        raise InputError(row.location, f"the box has size {box.get_sizes(bounds).round(3).tolist()}", remedy)
    return tuple(bounds.tolist())


def convert_table_boxes(rows: list[TableBox], grid: Grid | None, rule: ObjectRule) -> Objects:
    """Return the boxes in voxels of `grid`, clipped to it. Without `grid`, the rows must be in voxels."""
    rows = [row for row in rows if row.class_id in rule.classes]
    boxes = np.array([_map_to_grid(row, grid) if grid else row.bounds for row in rows]).reshape(-1, 6)
    return Objects(boxes, np.array([row.class_id for row in rows], int), build_ellipsoid_outlines(boxes))


def _map_to_grid(row: TableBox, grid: Grid) -> np.ndarray:
    def is_inside(frame: str) -> bool:
        centre = box.get_centres(row.to_voxels(grid, frame))
        return bool(((centre >= 0) & (centre <= grid.shape)).all())

    if not is_inside(row.frame):
        valid_frames = " or ".join(frame for frame in FRAMES if is_inside(frame))
        remedy = (
            f"check the frame: read as {valid_frames}, it lies inside"
            if valid_frames
            else "check the case and the axis order"
        )
        raise InputError(row.location, f"read as {row.frame}, the box lies outside its scan ({grid})", remedy)
    return box.intersect_boxes(row.to_voxels(grid, row.frame), box.from_shape(grid.shape))


def find_class_columns(path: Path, header: Sequence[str], rows: Sequence[Row]) -> ClassColumns:
    id_columns, name_columns = (list(filter(pattern.fullmatch, header)) for pattern in (ID_COLUMN, NAME_COLUMN))
    if not id_columns and len(name_columns) > 1:  # such as a numeric `label` beside `class_name`
        id_columns = [c for c in name_columns if all(CLASS_ID.fullmatch(normalize_integer(r.cells[c])) for r in rows)]
        id_columns = id_columns[:1] if len(id_columns) < len(name_columns) else []
    name_columns = [column for column in name_columns if column not in id_columns]
    return ClassColumns(_choose_column(path, id_columns), _choose_column(path, name_columns))


def _choose_column(path: Path, candidates: list[str]) -> str | None:
    preferred = [column for column in PREFERRED_COLUMNS if column in candidates]
    if len(candidates) > 1 and not preferred:
        remedy = "name the column of class names 'label', or that of class ids 'class_id'"
        raise InputError(
            path, f"has several columns that could be the class: {format_truncated_list(candidates)}", remedy
        )
    return next(iter(preferred or candidates), None)


def read_classes(
    path: Path, columns: ClassColumns, rows: Sequence[Row], declared: dict[int, str], default_name: str
) -> tuple[dict[int, str], list[int]]:
    """Return all classes and each row's class id. The rows may add no class to those `declared`, if there are any."""
    if not columns.names:
        if len(declared) > 1:
            raise InputError(path, f"has no 'label' column, but there are {len(declared)} classes", "add the column")
        classes = declared or {1: default_name}
        return classes, [*classes] * len(rows)
    entries = [_read_entry(row, columns) for row in rows]
    first_rows = dict(zip(reversed(entries), reversed(rows)))
    if declared:
        ids = {entry: _find_declared(row, *entry, declared) for entry, row in first_rows.items()}
        return declared, [ids[entry] for entry in entries]

    spellings = choose_spellings(name for _, name in entries if name)
    if len({unicodedata.normalize("NFKC", key).strip(".\0") for key in spellings}) < len(spellings):
        labels = format_truncated_list(sorted(spellings.values()), 20)
        cause = f"has labels that differ only in punctuation or Unicode form, among {labels}"
        raise InputError(path, cause, "spell each class one way")
    names = {entry: spellings.get(normalize_name(entry[1]), "") for entry in first_rows}
    # Names without ids are numbered in alphabetical order, unless they are all numbers.
    is_numeric = all(map(CLASS_ID.fullmatch, spellings.values()))
    numbers = {name: int(name) if is_numeric else n for n, name in enumerate(sorted(spellings.values()), 1)}
    ids = {entry: numbers[name] if entry[0] is None else entry[0] for entry, name in names.items()}
    _require_one_to_one([(first_rows[entry], ids[entry], names[entry]) for entry in dict.fromkeys(entries)])
    classes = {class_id: str(class_id) for class_id in sorted(ids.values())}
    return classes | {ids[entry]: name for entry, name in names.items() if name}, [ids[entry] for entry in entries]


def _read_entry(row: Row, columns: ClassColumns) -> tuple[int | None, str]:
    required_column = columns.names[0]
    if not row.cells[required_column]:
        raise InputError(row.location, f"has no {required_column}", "fill it in")
    name = row.cells[columns.name_column] if columns.name_column else ""
    name = normalize_integer(name.replace(",", ".")) if re.fullmatch(r"\d+[.,]0{1,2}", name) else name
    if columns.id_column is None:
        return None, normalize_integer(name)
    if not CLASS_ID.fullmatch(text := f"{row.parse_number(columns.id_column):.12g}"):
        raise InputError(row.location, f"{columns.id_column} is {text}", "write a non-negative integer")
    return int(text), name


def _find_declared(row: Row, class_id: int | None, name: str, declared: dict[int, str]) -> int:
    named_ids = [
        other_id for other_id, other in declared.items() if name and normalize_name(other) == normalize_name(name)
    ]
    if class_id is None and (named_ids or name in map(str, declared)):
        return named_ids[0] if named_ids else int(name)
    if class_id is None or (class_id not in declared and not named_ids):
        cause = f"uses the label {name or class_id}, but the classes are {format_classes(declared)}"
        raise InputError(row.location, cause, "use the classes' names or ids")
    if class_id not in named_ids and (named_ids or name not in ("", str(class_id))):
        cause = f"has class_id {class_id} with the label '{name}', but the data set declares {format_classes(declared)}"
        raise InputError(row.location, cause, "correct one of the two columns, or the data set's description")
    return class_id


def _require_one_to_one(entries: list[tuple[Row, int, str]]) -> None:
    name_by_id: dict[int, str] = {}
    id_by_name: dict[str, int] = {}
    remedy = "give each class_id one label, and each label one class_id"
    for row, class_id, name in entries:
        if name and (other_name := name_by_id.setdefault(class_id, name)) != name:
            raise InputError(row.location, f"gives class_id {class_id} the labels '{other_name}' and '{name}'", remedy)
        if name and (other_id := id_by_name.setdefault(name, class_id)) != class_id:
            raise InputError(row.location, f"gives the label '{name}' the class_ids {other_id} and {class_id}", remedy)
