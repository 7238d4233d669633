"""The table that maps DICOM cases to their directories. Those may name patients, so no other output has them."""

import os
from collections.abc import Mapping, Sequence

from nnattn_core.io.dicom.series import Series, UnresolvedStudy
from nnattn_core.io.sources import Scan, find_source_directory
from nnattn_core.io.tables import read_table, write_table
from nnattn_core.outputs import OutputDirectory

SOURCE_TABLE = "sources.csv"
COLUMNS = ("case", "channel", "directory", "first_file", "series_uid")


def update_source_table(output: OutputDirectory, scans: Mapping[str, Sequence[Scan]]) -> None:
    """Write a row for each DICOM channel of `scans`, and keep the rows of other cases. Without any, do nothing."""
    rows = []
    for case_id, channels in scans.items():
        for index, scan in enumerate(channels):
            if isinstance(scan, Series | UnresolvedStudy):
                directory, uid = str(find_source_directory(scan)), scan.uid if isinstance(scan, Series) else ""
                rows.append([case_id, str(index), directory, os.path.relpath(scan.list_files()[0], directory), uid])
    if not rows:
        return
    output.require_replaceable([SOURCE_TABLE])
    if (path := output.path / SOURCE_TABLE).exists():
        stored_rows = (row.cells for row in read_table(path)[1])
        rows += [[cells[column] for column in COLUMNS] for cells in stored_rows if cells["case"] not in scans]
    with output.guard_writes():
        write_table(path, COLUMNS, sorted(rows, key=lambda row: row[0]))
