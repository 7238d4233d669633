"""The sheets of an Excel workbook as rows of text, through python-calamine."""

import re
from collections.abc import Iterator
from datetime import date, datetime, time
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from zipfile import ZipFile

from nnattn_core.errors import InputError
from nnattn_core.files import MAX_FILE_BYTES

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
MAX_CELLS = 2**25  # of the rectangle around a sheet's values, which calamine allocates
FILLED_CELL = re.compile(rb'<(?:\w+:)?c r="([A-Z]+)(\d+)"(?: s="(\d+)")?[^>/]*>')
type Position = tuple[int, int]


def read_sheets(path: Path) -> dict[str, list[list[str]]]:
    """Return the rows of each sheet that has a value, from row 1 and column A."""
    from python_calamine import CalamineWorkbook, SheetTypeEnum

    try:
        widths_by_sheet = dict(_scan_sheets(path))
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            names = [sheet.name for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
            sheets = {
                name: _read_rows(workbook.get_sheet_by_name(name, load_merged_cells=True), widths_by_sheet[name])
                for name in names
            }
    except InputError:
        raise
    except Exception as error:  # zipfile, the XML parser and calamine each have their own exception types
        remedy = "save it as an Excel workbook without a password, or as CSV"
        raise InputError(path, f"cannot be read as a workbook ({error})", remedy) from error
    return {name: rows for name, rows in sheets.items() if any(map(any, rows))}


def _read_rows(sheet: Any, widths: dict[Position, int]) -> list[list[str]]:
    rows = [
        [_format_cell(value, widths.get((row_index, column), 0)) for column, value in enumerate(row)]
        for row_index, row in enumerate(sheet.to_python(skip_empty_area=False, preserve_errors=True))
    ]
    # Only the first row of a merged range stores its value, such as a patient's id beside several scans.
    for (first_row, column), (last_row, last_column) in sheet.merged_cell_ranges:
        for row in rows[first_row + 1 : last_row + 1] if column == last_column else ():
            row[column : column + 1] = rows[first_row][column : column + 1]
    return rows


def _format_cell(value: Any, width: int) -> str:
    """`width` is the number of digits to which the cell's format pads an integer."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return f"{int(value):0{width or 1}d}" if float(value).is_integer() else f"{value:.15g}"
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    return value.isoformat() if isinstance(value, date | time) else str(getattr(value, "value", value))


def _scan_sheets(path: Path) -> Iterator[tuple[str, dict[Position, int]]]:
    """Check each sheet's size, and yield its name and the widths of the cells with a format such as `000`.

    calamine exposes no number formats, so it would read the id 007 as 7.
    """
    with ZipFile(path) as archive:
        parts = [part for part in archive.infolist() if part.filename.endswith(".xml")]
        if sum(part.file_size for part in parts) > MAX_FILE_BYTES:
            cause = f"is over the limit of {MAX_FILE_BYTES >> 20} MB for tables once it is decompressed"
            raise InputError(path, cause, "save the table as CSV")
        width_by_style = _read_padded_styles(archive)
        relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        targets = {entry.attrib["Id"]: entry.attrib["Target"] for entry in relationships}
        for sheet in ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet"):
            target = targets[next(value for key, value in sheet.items() if key.endswith("}id"))]
            widths, row_count, column_count = {}, 0, 0
            for cell in FILLED_CELL.finditer(archive.read("xl/" + target.removeprefix("/xl/"))):
                row = int(cell[2])
                column = sum((letter - ord("@")) * 26**power for power, letter in enumerate(reversed(cell[1])))
                row_count, column_count = max(row_count, row), max(column_count, column)
                if width := width_by_style.get(int(cell[3] or 0)):
                    widths[row - 1, column - 1] = width
            if row_count * column_count > MAX_CELLS:
                cause = f"has values in {row_count:,} rows and {column_count:,} columns of '{sheet.get('name')}'"
                raise InputError(path, f"{cause}, over the limit of {MAX_CELLS:,} cells", "delete the stray cells")
            yield sheet.attrib["name"], widths


def _read_padded_styles(archive: ZipFile) -> dict[int, int]:
    if "xl/styles.xml" not in archive.namelist():
        return {}
    styles = ElementTree.fromstring(archive.read("xl/styles.xml"))
    codes = {entry.get("numFmtId"): entry.get("formatCode", "") for entry in styles.iterfind("{*}numFmts/*")}
    style_codes = (codes.get(entry.get("numFmtId"), "") for entry in styles.iterfind("{*}cellXfs/*"))
    return {index: len(code) for index, code in enumerate(style_codes) if set(code) == {"0"}}
