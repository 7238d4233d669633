"""The CSV tables of a 2D prediction."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnattn_classify.data.classes import SEPARATOR, split_labels
from nnattn_classify.data.label_tables import BOX_COLUMNS
from nnattn_classify.highlights import Highlight
from nnattn_core.data.names import group_by, normalize_name
from nnattn_core.errors import InputError
from nnattn_core.files import compute_digest
from nnattn_core.io.tables import Row, normalize_column_name, read_table, write_table
from nnattn_core.outputs.record import OutputRecord

PREDICTIONS, BOXES, REPORTS, HIGHLIGHTS = "predictions.csv", "boxes.csv", "reports.csv", "highlights.csv"


@dataclass(frozen=True)
class Prediction:
    """`report` is the generated report. `highlights` and `finding_words` are words of it, or of the input report.

    `report_hash` identifies the input report of a case with no image, whose id may be only a row number.
    """

    image: str
    labels: tuple[str, ...]
    probabilities: np.ndarray
    box: list[float] | None = None
    report: str | None = None
    highlights: tuple[str, ...] | None = None
    report_hash: str = ""
    finding_words: tuple[Highlight, ...] = ()


def hash_report(report: str) -> str:
    """The prefix keeps a spreadsheet from reading it as a number."""
    return "h" + compute_digest(report.split())


def write_predictions(directory: Path, classes: list[str], rows: list[Prediction]) -> list[Path]:
    """predictions.csv is written last, so its existence implies that of the other tables."""
    tables: dict[str, tuple[list[str], list[list[object]]]] = {}
    if box_rows := [[row.image, SEPARATOR.join(row.labels), *row.box] for row in rows if row.box]:
        tables[BOXES] = ["image", "label", *BOX_COLUMNS], box_rows
    if report_rows := [row for row in rows if row.highlights is not None]:
        generated_column = ["generated_report"] * (report_rows[0].report is not None)
        tables[REPORTS] = (
            ["image", *generated_column, "highlighted_words"],
            [
                [row.image, *[row.report] * len(generated_column), SEPARATOR.join(row.highlights or ())]
                for row in report_rows
            ],
        )
        highlight_rows: list[list[object]] = [[row.image, *item] for row in rows for item in row.finding_words]
        tables[HIGHLIGHTS] = ["image", *Highlight._fields], highlight_rows
    score_rows = [
        [row.image, SEPARATOR.join(row.labels), *(float(f"{p:.9g}") for p in row.probabilities)] for row in rows
    ]
    header = ["image", "label", *(f"p_{name}" for name in classes)]
    if any(row.report_hash for row in rows):
        header.append("report_hash")
        score_rows = [[*cells, row.report_hash] for cells, row in zip(score_rows, rows)]
    tables[PREDICTIONS] = header, score_rows
    for name, table in tables.items():
        write_table(directory / name, *table)
    return [directory / name for name in reversed(tables)]


def read_predictions(path: Path) -> tuple[list[str], list[Prediction]]:
    classes, rows = read_named_predictions(path)
    return list(map(normalize_name, classes)), rows


def _normalize_title(title: str) -> str:
    title = title.strip()
    return "p_" + title[2:] if title.lower().startswith("p_") else normalize_column_name(title)


def _parse_highlight(row: Row) -> Highlight:
    position, evidence = map(row.parse_number, ("position", "evidence"))
    return Highlight(row.cells["label"], row.cells["word"], int(position), evidence)


def read_named_predictions(path: Path) -> tuple[list[str], list[Prediction]]:
    """Return the classes as the file spells them, and the rows, with the boxes and reports that nnattn wrote."""
    header, rows = read_table(path, ("image",), normalize=_normalize_title)
    record = OutputRecord(path.parent)
    if not (columns := [name for name in header if name.startswith("p_")]):
        raise InputError(path, "has no p_<class> columns", "give the predictions first, and the reference second")
    rows_by_file = {
        name: group_by(read_table(file, ("image",))[1], lambda row: row.cells["image"])
        for name in (BOXES, REPORTS, HIGHLIGHTS)
        if path.name == PREDICTIONS and (file := path.with_name(name)).exists()
        if not record.path.exists() or record.is_unchanged(name)
    }
    predictions: dict[str, Prediction] = {}
    for row in rows:
        if (image := row.cells["image"]) in predictions:
            raise InputError(row.location, f"predicts {image} again", "keep one row for each image")
        box_row, report_row = (rows_by_file.get(name, {}).get(image, [None])[-1] for name in (BOXES, REPORTS))
        word_rows = rows_by_file.get(HIGHLIGHTS, {}).get(image, ())
        predictions[image] = Prediction(
            image,
            split_labels(row.cells.get("label", "")),
            np.array(list(map(row.parse_number, columns))),
            list(map(box_row.parse_number, BOX_COLUMNS))
            if box_row and box_row.cells.keys() >= {*BOX_COLUMNS}
            else None,
            report_row.cells.get("generated_report") if report_row else None,
            split_labels(report_row.cells.get("highlighted_words", "")) if report_row else None,
            row.cells.get("report_hash", ""),
            tuple(_parse_highlight(item) for item in word_rows if item.cells.keys() >= {*Highlight._fields}),
        )
    return [name[2:] for name in columns], list(predictions.values())
