"""Splitting the scores of `evaluate` by the columns of a table, such as site, scanner or sex."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnattn.engine.evaluation import ScoredCases
from nnattn_core.data.names import choose_spellings, group_by, is_label_directory, normalize_name
from nnattn_core.data.patient_evidence import Evidence, group_cases, normalize_patient_id
from nnattn_core.data.patient_tables import (
    CasePathIndex,
    is_patient_column,
    match_rows,
    read_case_table,
    read_table_evidence,
)
from nnattn_core.data.patients import find_series_aliases, read_dicom_patient_ids
from nnattn_core.errors import InputError, format_truncated_list
from nnattn_core.io.tables import TABLE_SUFFIXES, Row, normalize_column_name
from nnattn_core.io.unused import list_entries, report_unused
from nnattn_core.progress import print_status

MAX_GROUPS = 50
MISSING_VALUE = "(no value)"
PER_CASE_KEYS = ("by_case", "scan_scores")


@dataclass(frozen=True)
class GroupTable:
    """A table with a row for each case or for each patient, and the `columns` to split by."""

    path: Path
    header: list[str]
    rows: list[Row]
    columns: list[str]

    def assign_groups(self, cases: ScoredCases) -> tuple[dict[str, str], dict[str, dict[str, list[str]]]]:
        """Return the patients joined with those that the table names, and the cases of each value of each column."""
        patients, case_ids = cases.patients, list(cases.patients)
        aliases = find_series_aliases(self.path.parent, cases.scans)
        evidence = read_table_evidence(self.path, [self.path], case_ids, False, aliases)[0]
        sources = [Evidence("the reference", patients, has_portable_ids=False), *evidence]
        patient_ids = [*(source.ids for source in sources), read_dicom_patient_ids(cases.scans)]
        rows_by_case = self._match_rows(CasePathIndex(case_ids, aliases), patient_ids)
        groups = {column: self._group_cases(column, rows_by_case) for column in self.columns}
        joined = group_cases(case_ids, sources)
        # Other names would change the bootstrap's draws, and so the intervals.
        is_changed = evidence and len(set(joined.values())) < len(set(patients.values()))
        return joined if is_changed else dict(patients), groups

    def _match_rows(self, index: CasePathIndex, patient_ids: Sequence[Mapping[str, str]]) -> dict[str, list[Row]]:
        """Each of `patient_ids` maps cases to an id by which a row may name their patient."""
        (case_column, row_cases), case_ids = match_rows(self.header, self.rows, index), list(index.case_ids)
        patient_column = next(filter(is_patient_column, self.header), None)
        matches = [[case] if case else [] for case in row_cases]
        if patient_column and case_column in (None, patient_column):
            cases_by_patient = group_by(
                {(normalize_patient_id(patient), case) for ids in patient_ids for case, patient in ids.items()},
                lambda pair: pair[0],
            )
            for row, cases in zip(self.rows, matches):
                cases += [case for _, case in cases_by_patient.get(normalize_patient_id(row.cells[patient_column]), ())]
        if not any(matches):
            remedy = f"give it a column 'case' with ids such as {case_ids[0]}, or a column 'patient'"
            raise InputError(self.path, "names none of the scored cases or their patients", remedy)
        unmatched_lines = [row.line for row, cases in zip(self.rows, matches) if not cases]
        report_unused(self.path, "row(s)", unmatched_lines, "they name no scored case")
        rows_by_case: dict[str, list[Row]] = {case: [] for case in case_ids}
        for row, cases in zip(self.rows, matches):
            for case in cases:
                rows_by_case[case].append(row)
        return rows_by_case

    def _group_cases(self, column: str, rows_by_case: Mapping[str, list[Row]]) -> dict[str, list[str]]:
        spellings, values = choose_spellings(row.cells[column] for row in self.rows), {}
        for case, rows in rows_by_case.items():
            names = sorted({spellings[normalize_name(row.cells[column])] for row in rows} - {""})
            if len(names) > 1:
                cause = f"gives {case} several values of '{column}': {format_truncated_list(names)}"
                raise InputError(self.path, cause, "give each case one value, in a table with a column 'case'")
            values[case] = names[0] if names else MISSING_VALUE
        groups = group_by(values, values.__getitem__)
        if len(groups) > MAX_GROUPS:
            cause = f"has {len(groups)} values of '{column}', over the limit of {MAX_GROUPS}"
            raise InputError(self.path, cause, "add a column with ranges of the values, such as 40-59")
        if missing := groups.get(MISSING_VALUE):
            names_text = format_truncated_list(missing)
            print_status(f"{len(missing)} case(s) have no '{column}', and form the group {MISSING_VALUE}: {names_text}")
        return dict(sorted(groups.items(), key=lambda item: (item[0] == MISSING_VALUE, item[0])))


def read_group_table(names: Sequence[str], path: Path | None, reference: Path) -> GroupTable | None:
    """Return the table with the columns `names`: that at `path`, or else the one in or beside `reference`."""
    columns = list(dict.fromkeys(map(normalize_column_name, names)))
    if not columns:
        if path:
            raise InputError("--group-table", "has no effect without --group-by", "add --group-by COLUMN")
        return None
    if identifying := list(filter(is_patient_column, columns)):
        cause = "identifies patients, which no report may show"
        raise InputError(f"--group-by {identifying[0]}", cause, "choose a column such as site, scanner or sex")
    path = path or _find_table(reference, columns)
    header, rows = read_case_table(path)
    if missing := [column for column in columns if column not in header]:
        remedy = f"choose --group-by from {format_truncated_list(list(filter(None, header)), 20)}"
        raise InputError(path, f"lacks the column(s) {format_truncated_list(missing)}", remedy)
    return GroupTable(path, header, rows, columns)


def _find_table(reference: Path, columns: list[str]) -> Path:
    def has_columns(path: Path) -> bool:
        with suppress(InputError):  # an unrelated table
            return path.suffix.lower() in TABLE_SUFFIXES and set(columns) <= set(read_case_table(path)[0])
        return False

    if reference.is_file() and has_columns(reference):
        return reference
    directory = reference if reference.is_dir() else reference.parent
    directories = [directory, directory.absolute().parent] if is_label_directory(directory) else [directory]
    tables = [path for directory in directories for path in list_entries(directory) if has_columns(path)]
    if len(tables) != 1:
        found = f"several tables ({format_truncated_list([path.name for path in tables])})" if tables else "no table"
        cause = f"has {found} with the column(s) {format_truncated_list(columns)}"
        raise InputError(directory, cause, "name the table with --group-table FILE")
    return tables[0]


def summarise_subgroups(
    cases: ScoredCases, patients: Mapping[str, str], groups: Mapping[str, Mapping[str, list[str]]]
) -> dict[str, dict[str, Any]]:
    """Return the scores of each value of each column. Every group has the predictions' own decisions."""

    def summarise_group(case_ids: list[str]) -> dict[str, Any]:
        group_patients = {case: patients[case] for case in case_ids}
        scores = cases.summarise_cases(group_patients)
        counts = {"patients": len(set(group_patients.values()))}
        return counts | {key: value for key, value in scores.items() if key not in PER_CASE_KEYS}

    return {column: {value: summarise_group(ids) for value, ids in group.items()} for column, group in groups.items()}
