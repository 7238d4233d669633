from nnattn.report.summaries import format_table


def test_cells_are_aligned_by_display_width_and_never_parsed_as_markup():
    assert format_table([["", "n"], ["[b]:smile:", 1], ["肝臓", 100]]).splitlines() == [
        "                n",
        "  [b]:smile:    1",
        "  肝臓        100",
    ]


def test_a_long_cell_is_neither_wrapped_nor_coloured(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert format_table([[name := "long name " * 30 + "end", 1]]) == f"  {name}  1"
