"""Patient ids in a data set's tables, in the entries of dataset.json, and in the JSON sidecars of scans."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from nnattn_core.data.names import CaseIndex, normalize_name
from nnattn_core.data.patient_evidence import Ambiguity, Evidence, normalize_patient_id
from nnattn_core.data.patient_names import FILE_EXTENSION, PATIENT_WORDS
from nnattn_core.data.splits import FOLD_COUNT
from nnattn_core.errors import InputError, format_truncated_list
from nnattn_core.files import read_json
from nnattn_core.io.tables import TABLE_SUFFIXES, Row, normalize_column_name, read_leading_lines, read_table
from nnattn_core.io.unused import list_entries
from nnattn_core.io.workbooks import WORKBOOK_SUFFIXES, read_sheets

SUBDIRECTORIES = ("raw_splitted", "imagesTr", "labelsTr", "images", "labels", "metadata")
HEADER_LINE_COUNT = 20
MAX_UNRELATED_BYTES = 2**24  # a larger table is parsed only if its header suggests patients
# The column patterns apply to names without separators: `Patient ID` is `patientid`.
ID_WORDS = "ids?|uid|no|nr|num|number|name|code|key|index|identifier"
PATIENT_COLUMN = re.compile(
    rf"(id|anon(ymi[sz]ed)?|hashed)?({PATIENT_WORDS}|individual|subj|pat)s?({ID_WORDS})?|(pt|sub)({ID_WORDS})|pid|mrn"
)
CASE_COLUMN = re.compile(r"(case|image|img|scan|file|filename|path|filepath|volume)(id|index|name|path|file)?")
CANDIDATE_COLUMN = re.compile(rf".*({PATIENT_WORDS}|pa[cz]ient|proband|accession).*|.*id|name|group|study|exam|family")
ATTRIBUTE_COLUMN = re.compile(
    r".*(age|sex|gender|weight|height|size|position|orientation|birth|date|race|status|diagnosis|history|comments?)"
    r"|(class|label|category|detection|instance|object|box|site|cent(er|re)|scanner|reader|fold|split)(id)?"
    r"|report|findinglabels|frame|(in)?valid|covid|thyroid|grid|fluid|solid|centroid"
)
ID_VALUE = re.compile(r"[A-Za-z]+[-_ ]?\d{2,}|[Pp]\d")
PATIENT_FILE = re.compile(r"(?<![a-z])(patient|subject|participant)", re.IGNORECASE)
UNREAD_SUFFIXES = (".xls", ".ods", ".json", ".txt", ".yaml", ".yml", ".pkl", ".parquet")


def is_patient_column(name: str) -> bool:
    return bool(PATIENT_COLUMN.fullmatch(_strip_separators(name)))


def is_patient_table(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES and any(map(is_patient_column, _read_header_cells(path)))


def read_table_evidence(
    root: Path, tables: Iterable[Path], case_ids: Sequence[str], require_match: bool, aliases: Mapping[str, str]
) -> tuple[list[Evidence], list[Ambiguity]]:
    """Read `tables` and those in `root`. With `require_match`, a patient table that matches no case is ambiguous."""
    directories = [path for path in (root, *(root / name for name in SUBDIRECTORIES)) if path.is_dir()]
    files = [path for directory in directories for path in list_entries(directory)]
    patient_files = [path for path in files if PATIENT_FILE.search(path.stem) and not re.search(r"\d", path.stem)]
    paths = [
        path for path in (*patient_files, *tables, *files) if path.suffix.lower() in TABLE_SUFFIXES and path.is_file()
    ]
    index, evidence, ambiguities = CasePathIndex(case_ids, aliases), [], []
    for path in {path.resolve(): path for path in paths}.values():
        table_evidence, table_ambiguities = _read_evidence(path, index, path in patient_files)
        evidence += table_evidence
        ambiguities += table_ambiguities
        if require_match and not table_evidence and (path in patient_files or is_patient_table(path)):
            message = f"seems to list patients, but no row matches a case: {format_truncated_list(case_ids, 3)}"
            ambiguities.append(Ambiguity(path, path.name, message))
    for path in patient_files:
        # participants.json describes the columns of participants.tsv, and patient_a.json the case patient_a.
        is_sidecar = index.find_case(path.stem) or any(table.stem == path.stem for table in paths)
        if path.suffix.lower() in UNREAD_SUFFIXES and not is_sidecar:
            ambiguities.append(
                Ambiguity(path, path.name, "is not a CSV, TSV or XLSX table. Does it name the cases' patients?")
            )
    return evidence, ambiguities


class CasePathIndex:
    """Finds the case that a cell names, with or without directories, an extension or a channel suffix.

    `aliases` maps other exact names to their case, such as the UID of a DICOM series.
    """

    def __init__(self, case_ids: Sequence[str], aliases: Mapping[str, str] | None = None) -> None:
        self.case_ids, self.aliases = dict.fromkeys(case_ids), aliases or {}
        # A 3D id never contains a slash: the scan p2/ct.mhd may have the id p2_ct.
        self.scan_index = None if any("/" in case for case in case_ids) else CaseIndex(case_ids)
        self.by_path: dict[str, set[str]] = defaultdict(set)
        self.by_suffix: dict[str, set[str]] = defaultdict(set)
        for case in case_ids:
            for form in {case, FILE_EXTENSION.sub("", case)}:
                suffixes = _list_path_suffixes(form)
                self.by_path[suffixes[0]].add(case)
                for suffix in suffixes:
                    self.by_suffix[suffix].add(case)

    def find_case(self, cell: str) -> str | None:
        if cell in self.case_ids:
            return cell
        if cell in self.aliases:
            return self.aliases[cell]
        if self.scan_index and (case := self.scan_index.find_row_id(cell)):
            return case
        stem = FILE_EXTENSION.sub("", cell)
        for form in dict.fromkeys((cell, stem, re.sub(r"_00\d\d$", "", stem))):
            path, *suffixes = _list_path_suffixes(form)
            for cases in (self.by_path.get(path), self.by_suffix.get(path), *map(self.by_path.get, suffixes)):
                if cases:
                    return next(iter(cases)) if len(cases) == 1 else None
        return None


def _list_path_suffixes(path: str) -> list[str]:
    parts = normalize_name(path).replace("\\", "/").split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _strip_separators(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _read_header_cells(path: Path) -> list[str]:
    """Return the cells of the first line with a case or patient column, else of the first line with two cells."""
    rows = [
        [name for cell in re.split("[,;\t]", line) if (name := normalize_column_name(cell.strip('" \n')))]
        for line in read_leading_lines(path, HEADER_LINE_COUNT)
    ]
    rows = [row for row in rows if len(row) > 1]
    headers = (
        row for row in rows if any(is_patient_column(c) or CASE_COLUMN.fullmatch(_strip_separators(c)) for c in row)
    )
    return next(headers, rows[0] if rows else [])


def read_case_table(path: Path) -> tuple[list[str], list[Row]]:
    """Read a table whose rows may name their cases in any column."""
    keys = sorted(_read_header_cells(path), key=lambda name: not CASE_COLUMN.fullmatch(_strip_separators(name)))
    return read_table(path, keys or ["case"])


def _read_evidence(path: Path, index: CasePathIndex, is_named: bool) -> tuple[list[Evidence], list[Ambiguity]]:
    cells = _read_header_cells(path)
    has_patients = any(map(is_patient_column, cells))
    is_candidate = has_patients or any(map(_is_candidate_column, cells))
    if is_named and not cells and path.suffix.lower() in WORKBOOK_SUFFIXES:
        read_sheets(path)  # raises if it is corrupt
    if not cells or (not is_candidate and path.stat().st_size > MAX_UNRELATED_BYTES):
        return [], []
    try:
        header, rows = read_case_table(path)
    except InputError:
        if has_patients or is_named:
            raise
        return [], []  # an unrelated table, or one whose own reader reports the error
    columns = list(filter(is_patient_column, header))
    case_column, cases = match_rows(header, rows, index)
    evidence = []
    for column in columns:
        source = f"the column '{column}' of {path.name}"
        if case_column not in (None, column):
            evidence.append(Evidence(source, _read_column(rows, cases, column), path=path))
        else:
            evidence.append(Evidence(source, _match_prefixes(rows, column, index), is_stated=False, path=path))
    others = [name for name in header if name and name != case_column and name not in columns]
    ambiguities = [ambiguity for name in others if (ambiguity := _find_column_ambiguity(path, rows, cases, name))]
    return [source for source in evidence if source.ids], ambiguities


def match_rows(header: list[str], rows: list[Row], index: CasePathIndex) -> tuple[str | None, list[str | None]]:
    """Return the column that names the cases, and each row's case. A column of another name must fit most rows."""
    case_columns = [name for name in header if CASE_COLUMN.fullmatch(_strip_separators(name))]
    other_columns = [name for name in header if name and not ATTRIBUTE_COLUMN.fullmatch(_strip_separators(name))]
    for columns, min_count in ((case_columns, 1), (other_columns, max(1, min(len(rows), len(index.case_ids)) // 2))):
        matches = {name: [index.find_case(row.cells[name]) for row in rows] for name in columns}
        ranks = {name: (len(set(cases) - {None}), not is_patient_column(name)) for name, cases in matches.items()}
        if ranks and ranks[best := max(ranks, key=ranks.__getitem__)][0] >= min_count:
            return best, matches[best]
    return None, [None] * len(rows)


def _read_column(rows: list[Row], cases: list[str | None], column: str) -> dict[str, str]:
    ids: dict[str, str] = {}
    for row, case in zip(rows, cases):
        key = normalize_patient_id(patient_id := row.cells[column])
        if case and key and normalize_patient_id(ids.setdefault(case, patient_id)) != key:
            cause = f"gives {case} a second patient: {patient_id} after {ids[case]}"
            raise InputError(row.location, cause, "keep one patient for each case")
    return ids


def _match_prefixes(rows: list[Row], column: str, index: CasePathIndex) -> dict[str, str]:
    """Match a table with one row per patient to the cases whose file or directory name starts with the id."""
    id_by_key = {normalize_patient_id(row.cells[column]): row.cells[column] for row in rows}
    ids = {}
    for case in index.case_ids:
        parts = [normalize_patient_id(part).split("_") for part in case.split("/")]
        prefixes = ("_".join(tokens[:end]) for tokens in parts for end in range(len(tokens), 0, -1))
        if key := next((prefix for prefix in prefixes if prefix and prefix in id_by_key), None):
            ids[case] = id_by_key[key]
    return ids


def _is_candidate_column(name: str) -> bool:
    key = _strip_separators(name)
    return bool(CANDIDATE_COLUMN.fullmatch(key)) and not ATTRIBUTE_COLUMN.fullmatch(key)


def _find_column_ambiguity(path: Path, rows: list[Row], cases: list[str | None], column: str) -> Ambiguity | None:
    """A column is ambiguous if it has one value per case, enough distinct values for the folds, and duplicates."""
    pairs = {(case, row.cells[column]) for row, case in zip(rows, cases) if case and row.cells[column]}
    ids, values = dict(sorted(pairs)), {value for _, value in pairs}
    if (
        len(ids) < len(pairs)
        or not FOLD_COUNT <= len(values) < len(ids)
        or ATTRIBUTE_COLUMN.fullmatch(_strip_separators(column))
    ):
        return None
    if not _is_candidate_column(column) and not all(map(ID_VALUE.fullmatch, values)):
        return None
    message = f"has the column '{column}', with {len(values)} values in {len(ids)} cases. Does it name the patient?"
    return Ambiguity(path, f"the column '{column}' of {path.name}", message + " If so, rename it to 'patient'", ids)


def read_description_evidence(root: Path, case_ids: Sequence[str]) -> list[Evidence]:
    """Read entries such as `{"image": "./imagesTr/a.nii.gz", "patient": "P1"}` in any list of dataset.json."""
    lists = [value for value in _read_object(root / "dataset.json").values() if isinstance(value, list)]
    entries = [(entry, patient_id) for entries in lists for entry in entries if (patient_id := _get_patient_id(entry))]
    if not entries:
        return []
    index = CasePathIndex(case_ids)
    cases = [index.find_case(str(entry.get("label") or entry.get("image"))) for entry, _ in entries]
    ids = {case: patient_id for case, (_, patient_id) in zip(cases, entries) if case}
    return [Evidence("the entries of dataset.json", ids)] if ids else []


def read_sidecar_ids(image_paths: Mapping[str, Path]) -> dict[str, str]:
    sidecars = {case: path.with_name(FILE_EXTENSION.sub("", path.name) + ".json") for case, path in image_paths.items()}
    return {case: patient_id for case, path in sidecars.items() if (patient_id := _get_patient_id(_read_object(path)))}


def _read_object(path: Path) -> dict[str, object]:
    with suppress(InputError):  # the layout's reader reports a corrupt file
        if path.is_file() and isinstance(content := read_json(path), dict):
            return content
    return {}


def _get_patient_id(entry: object) -> str:
    items = sorted(entry.items()) if isinstance(entry, dict) else []  # sorted, so that PatientID precedes PatientName
    return next((str(value) for key, value in items if is_patient_column(key) and isinstance(value, str | int)), "")
