import pytest

from nnattn_core.data.names import normalize_name
from nnattn_core.io.tables import read_table
from nnattn_core.io.unused import collect_unused, report_unused_columns, report_unused_files


@pytest.mark.parametrize(
    "spellings",
    [
        ["Kidney left", "kidney_left", " KIDNEY-LEFT ", "kidney - left", "kidney\N{EN DASH}left"],
        ["l\N{LATIN SMALL LETTER E WITH ACUTE}sion", "LE\N{COMBINING ACUTE ACCENT}SION"],
        ["1", "1.0", "1.00"],
        ["-1", "-1.0", "\N{MINUS SIGN}1"],
    ],
)
def test_spellings_of_one_name_have_equal_keys(spellings):
    assert len(set(map(normalize_name, spellings))) == 1


def test_signs_and_digits_keep_names_distinct():
    names = ["ER", "ER-", "ER+", "1", "-1", "01", "10", "1.10", "1.1", "1_2", "12", "score 1", "score -1"]
    assert len(set(map(normalize_name, names))) == len(names)


def test_unused_files_and_filled_columns_are_reported(tmp_path, capsys):
    for name in ("images/a.nii", "images/b.txt", "images/Thumbs.db", "images/._a.nii", "notes/1.txt", "notes/2.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (table := tmp_path / "table.csv").write_text("case,reader,empty\na,first,\n")
    with collect_unused() as messages:
        report_unused_files(tmp_path, [tmp_path / "images/a.nii", table])
        report_unused_columns(table, read_table(table)[1], ["case"])
    assert messages == [f"{tmp_path}: 2 file(s): images/b.txt, notes/", f"{table}: 1 column(s): reader"]
    assert capsys.readouterr().err.count("Not used: ") == 2
