"""Reading tables from workbooks and from CSV in the dialects that spreadsheets export, and writing CSV."""

import csv
import io
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from nnattn_core.errors import InputError, format_truncated_list
from nnattn_core.files import read_text, write_text
from nnattn_core.io.unused import report_unused
from nnattn_core.io.workbooks import WORKBOOK_SUFFIXES, read_sheets

TABLE_SUFFIXES = (".csv", ".tsv", *WORKBOOK_SUFFIXES)
CASE_COLUMNS = ("case", "case_id", "seriesuid")
MAX_ROWS = 1_000_000
FORMULA = re.compile(r"'*[=+\-@\t\r]")
DECIMAL_COMMA_CELL = re.compile(r"(?:^|;) *[+-]?\d+,\d+ *(?:;|$)", re.MULTILINE)
GROUPED_NUMBER = re.compile(r"([+-]?[1-9]\d{0,2})([.,])(\d{3})")
NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
type NumberedRows = Iterator[tuple[int, list[str]]]


@dataclass(frozen=True)
class Row:
    """A row's cells by column name. They stay text, which preserves ids such as `007` and `NA`.

    `thousands_separator` is the character, if any, that may be a thousands separator in this row's table.
    """

    location: str
    cells: dict[str, str]
    thousands_separator: str

    @property
    def line(self) -> str:
        return self.location.rpartition(", ")[2]

    def parse_number(self, column: str) -> float:
        text = self.cells[column].replace("\N{MINUS SIGN}", "-")
        if not NUMBER.fullmatch(text) or not math.isfinite(value := float(text.replace(",", "."))):
            raise InputError(self.location, f"{column} is '{text}', not a number", "write a plain number such as 12.5")
        if (match := GROUPED_NUMBER.fullmatch(text)) and match[2] == self.thousands_separator:
            remedy = f"write {match[1]}{match[3]}, or {text}0 for a decimal fraction"
            raise InputError(self.location, f"{column} is '{text}', which is ambiguous", remedy)
        return value


def normalize_column_name(cell: str) -> str:
    name = re.sub(r"[\s-]+", "_", cell.strip().lower())
    return "case" if name in CASE_COLUMNS else name


def _parse_cell(text: str) -> str:
    text = text.strip()
    return text[1:] if text.startswith("'") and FORMULA.match(text) else text  # undoes write_table's guard


def _iterate_rows(path: Path, text: str, delimiter: str) -> NumberedRows:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        yield from ((reader.line_num, row) for row in reader if "".join(row).strip())
    except csv.Error as error:
        raise InputError(
            f"{path}, line {reader.line_num}", f"is not valid CSV ({error})", "check the quotes"
        ) from error


def read_table(
    path: Path,
    keys: Sequence[str] = ("case",),
    allow_single_column: bool = False,
    normalize: Callable[[str], str] = normalize_column_name,
) -> tuple[list[str], list[Row]]:
    """Return the column names, mapped through `normalize`, and the rows of a CSV file or a workbook.

    The header is the first row that contains one of `keys`. Every row must have a value in that column.
    Of a workbook's sheets, exactly one must have such a header.
    """

    def find_header(rows: NumberedRows, min_column_count: int) -> tuple[list[str], str] | None:
        for _, row in rows:
            header = list(map(normalize, row))
            if (present_keys := [key for key in keys if key in header]) and sum(map(bool, header)) >= min_column_count:
                return header, present_keys[0]
        return None

    column_counts = (2, 1) if allow_single_column else (2,)
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        sheets, remedy = read_sheets(path), "start a sheet with a row of column names"
        for min_column_count in column_counts:
            rows_by_sheet = {name: _iterate_sheet_rows(rows) for name, rows in sheets.items()}
            headers = {name: found for name in sheets if (found := find_header(rows_by_sheet[name], min_column_count))}
            if len(headers) > 1:
                cause = f"has a table on several sheets: {format_truncated_list(list(headers))}"
                raise InputError(path, cause, "keep the rows on one sheet, or save each sheet as its own file")
            for name, (header, key) in headers.items():
                report_unused(path, "sheet(s)", [other for other in sheets if other != name], f"'{name}' is the table")
                return header, _parse_rows(path, header, rows_by_sheet[name], key, ",", normalize)
    else:
        text, remedy = read_text(path), "start it with a row of column names, separated by commas, semicolons or tabs"
        if text.count("\n") > MAX_ROWS + 1:
            raise InputError(path, f"has more rows than the limit of {MAX_ROWS:,}", "check that it is the right table")
        for min_column_count, delimiter in itertools.product(column_counts, ",;\t"):
            if found := find_header(rows := _iterate_rows(path, text, delimiter), min_column_count):
                separator = "," if delimiter != ";" else "." if DECIMAL_COMMA_CELL.search(text) else ""
                return found[0], _parse_rows(path, found[0], rows, found[1], separator, normalize)
    names = " or ".join(f"'{key}'" + " (or 'seriesuid')" * (key == "case") for key in keys)
    raise InputError(path, f"has no header with the column {names}", remedy)


def _iterate_sheet_rows(rows: list[list[str]]) -> NumberedRows:
    return ((number, row) for number, row in enumerate(rows, 1) if "".join(row).strip())


def read_leading_lines(path: Path, line_count: int) -> list[str]:
    """Return the first lines of a CSV file, or those of each sheet with tabs between the cells, to identify a table."""
    try:
        if path.suffix.lower() in WORKBOOK_SUFFIXES:
            return ["\t".join(row) for rows in read_sheets(path).values() for row in rows[:line_count]]
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return [line.replace("\0", "") for line in itertools.islice(file, line_count)]
    except InputError:  # an unrelated workbook, or one whose own reader reports the error
        return []
    except OSError as error:
        raise InputError(path, f"cannot be read ({error.strerror})", "check its permissions") from error


def _parse_rows(
    path: Path,
    header: list[str],
    rows: NumberedRows,
    key: str,
    thousands_separator: str,
    normalize: Callable[[str], str],
) -> list[Row]:
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise InputError(path, f"has two '{repeated[0]}' columns", "keep one")
    body = []
    for line, row in rows:
        location, cells = f"{path}, line {line}", list(map(_parse_cell, row))
        if list(map(normalize, row)) == header:  # concatenated tables repeat the header
            continue
        if any(cells[len(header) :]):
            raise InputError(location, "has more cells than the header", "put quotes around cells that contain a comma")
        # Columns without a name share one key, under which an empty one must not hide a filled one.
        named_cells = dict.fromkeys(header, "") | {name: cell for name, cell in zip(header, cells) if cell}
        body.append(Row(location, named_cells, thousands_separator))
        if not body[-1].cells[key]:
            raise InputError(location, f"names no {key}", f"fill in the {key}, or delete the row")
    return body


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write CSV. Text that a spreadsheet would evaluate as a formula gets a leading apostrophe."""
    buffer = io.StringIO()
    escaped_rows = ([f"'{c}" if isinstance(c, str) and FORMULA.match(c) else c for c in row] for row in rows)
    csv.writer(buffer).writerows([header, *escaped_rows])
    write_text(path, buffer.getvalue())
