from xml.sax.saxutils import escape
from zipfile import ZipFile

import numpy as np
import pytest

import nnattn
from nnattn_core.io.tables import read_table
from tests.helpers import write_image

MAIN = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
RELATIONSHIP = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
PADDED, DATE = 1, 2  # indices into cellXfs
STYLES = f"""<styleSheet {MAIN}><numFmts><numFmt numFmtId="164" formatCode="000"/></numFmts>
<cellXfs><xf numFmtId="0"/><xf numFmtId="164"/><xf numFmtId="14"/></cellXfs></styleSheet>"""


def format_cell(reference, value):
    """A tuple is a number and its style."""
    if isinstance(value, str):
        if value.startswith("#"):
            return f'<c r="{reference}" t="e"><v>{value}</v></c>'
        return f'<c r="{reference}" t="inlineStr"><is><t>{escape(value)}</t></is></c>'
    number, style = value if isinstance(value, tuple) else (value, 0)
    return f'<c r="{reference}" s="{style}"><v>{number}</v></c>'


def write_workbook(path, *sheets, merged="", last_row=""):
    numbers = range(1, len(sheets) + 1)
    entries = "".join(f'<sheet name="S{n}" sheetId="{n}" r:id="r{n}"/>' for n in numbers)
    targets = "".join(
        f'<Relationship Id="r{n}" Type="{RELATIONSHIP}/worksheet" Target="worksheets/{n}.xml"/>' for n in numbers
    )
    package = f'<Relationship Id="r1" Type="{RELATIONSHIP}/officeDocument" Target="xl/workbook.xml"/>'
    merges = f'<mergeCells><mergeCell ref="{merged}"/></mergeCells>' if merged else ""
    with ZipFile(path, "w") as archive:
        archive.writestr("_rels/.rels", f"<Relationships>{package}</Relationships>")
        archive.writestr(
            "xl/workbook.xml", f'<workbook {MAIN} xmlns:r="{RELATIONSHIP}"><sheets>{entries}</sheets></workbook>'
        )
        archive.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{targets}</Relationships>")
        archive.writestr("xl/styles.xml", STYLES)
        for number, rows in zip(numbers, sheets):
            data = ""
            for line, row in enumerate(rows, 1):
                cells = (format_cell(f"{c}{line}", value) for c, value in zip("ABCDEFGHI", row) if value is not None)
                data += f'<row r="{line}">{"".join(cells)}</row>'
            content = f"<worksheet {MAIN}><sheetData>{data}{last_row}</sheetData>{merges}</worksheet>"
            archive.writestr(f"xl/worksheets/{number}.xml", content)
    return path


def test_cells_keep_their_ids_dates_and_numbers(tmp_path):
    rows = [["Export"], [], [None, "Case", "value"], [None, "007", 0.1 + 0.2], [None, 7.0, (45000, DATE)]]
    rows += [[None, (7, PADDED), "#N/A"], [None, "7.0", (45000.5, DATE)], [], [None, 123456789012, -1.5]]
    actual = read_table(write_workbook(tmp_path / "t.xlsx", rows))[1]
    assert [(row.cells["case"], row.cells["value"]) for row in actual] == [
        ("007", "0.3"),
        ("7", "2023-03-15"),
        ("007", "#N/A"),
        ("7.0", "2023-03-15T12:00:00"),
        ("123456789012", "-1.5"),
    ]
    assert actual[-1].line == "line 9"


def test_a_merged_cell_fills_its_rows(tmp_path):
    path = write_workbook(tmp_path / "t.xlsx", [["case", "patient"], ["a", "P1"], ["b"], ["c", "P2"]], merged="B2:B3")
    assert [row.cells["patient"] for row in read_table(path)[1]] == ["P1", "P1", "P2"]


def test_one_of_several_sheets_is_read_only_if_no_other_is_a_table(tmp_path, capsys):
    table = [["case", "x"], ["a", 1]]
    assert len(read_table(write_workbook(tmp_path / "t.xlsx", [["Notes", "none"]], table, []))[1]) == 1
    assert "1 sheet(s): S1 ('S2' is the table)" in capsys.readouterr().err
    with pytest.raises(nnattn.InputError, match="has a table on several sheets: S1, S2"):
        read_table(write_workbook(tmp_path / "t.xlsx", table, table))


def test_corrupt_and_oversized_workbooks_are_refused(tmp_path):
    stray_cell = f'<row r="1048576">{format_cell("XFD1048576", 1)}</row>'
    with pytest.raises(nnattn.InputError, match="1,048,576 rows and 16,384 columns"):
        read_table(path := write_workbook(tmp_path / "t.xlsx", [["case", "x"]], last_row=stray_cell))
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(nnattn.InputError, match="cannot be read as a workbook"):
        read_table(path)


def test_boxes_and_patients_come_from_workbooks(tmp_path):
    for index in range(6):
        write_image(tmp_path / f"images/00{index}.nii", np.random.default_rng(index).random((8, 8, 8)))
    header = ["case", "i_min", "j_min", "k_min", "i_max", "j_max", "k_max"]
    write_workbook(tmp_path / "boxes.xlsx", [header, *([(n, PADDED), 1, 1, 1, 4, 4, 4.5] for n in range(6))])
    write_workbook(tmp_path / "patients.xlsx", [["case", "patient"], *([f"00{n}", min(n, 4)] for n in range(6))])
    (tmp_path / "~$patients.xlsx").write_bytes(b"Excel's lock file")
    summary = nnattn.check(tmp_path)
    assert (summary["classes"][1]["objects"], summary["patients"], summary["unused"]) == (6, 5, [])
