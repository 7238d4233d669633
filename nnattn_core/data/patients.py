"""Grouping cases by patient. All sources of evidence are merged, and none overrides another."""

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from nnattn_core.data.names import group_by
from nnattn_core.data.patient_evidence import Ambiguity, Evidence, group_cases, normalize_patient_id
from nnattn_core.data.patient_names import find_name_ambiguities, read_name_evidence
from nnattn_core.data.patient_tables import read_description_evidence, read_sidecar_ids, read_table_evidence
from nnattn_core.data.splits import FOLD_COUNT, SPLIT_FILES
from nnattn_core.errors import InputError, Problems, format_truncated_list
from nnattn_core.files import read_json
from nnattn_core.io.dicom.files import is_dicom, may_be_dicom, read_patient_id
from nnattn_core.io.dicom.series import Series
from nnattn_core.io.sources import Scan
from nnattn_core.io.split_files import Split, read_unchecked_splits
from nnattn_core.io.unused import report_unused
from nnattn_core.outputs.directory import find_enclosing_run
from nnattn_core.outputs.record import OutputRecord
from nnattn_core.progress import map_cases

REMEDY = (
    "name each case's patient in a patients.csv with the columns case and patient, or with --set patient_pattern=REGEX;"
    " if each case is a different patient, --set 'patient_pattern=.+'"
)
DUPLICATES = "identical images"
PLACEHOLDER_ID = re.compile(r"anon(ym[a-z]*)?|unknown|none|null|n_?a|removed|no_?id|patient_?id|x+|0")


@dataclass(frozen=True)
class Patients:
    """The `evidence` on the patients of `case_ids`, and the `ambiguities` that remain."""

    case_ids: Sequence[str]
    evidence: list[Evidence]
    ambiguities: list[Ambiguity]

    def get_patient_by_case(self, join_duplicates: bool = True) -> dict[str, str]:
        evidence = [source for source in self.evidence if join_duplicates or source.source != DUPLICATES]
        return group_cases(self.case_ids, evidence)

    def get_table_paths(self) -> list[Path]:
        return list(dict.fromkeys(evidence.path for evidence in self.evidence if evidence.path))

    def describe_sources(self) -> list[str]:
        """Of sources with equal ids, such as a column that the layout's reader also passed, name the last."""
        by_ids = {
            frozenset((c, value.casefold()) for c, value in source.ids.items()): source for source in self.evidence
        }
        return [source.describe_source() for source in by_ids.values()]

    def get_identifiers(self, case_id: str) -> set[str]:
        """Return the normalised ids under which another data set may know this case or its patient."""
        patient_ids = (evidence.ids.get(case_id, "") for evidence in self.evidence if evidence.has_portable_ids)
        return set(map(normalize_patient_id, (case_id, *patient_ids))) - {""}

    def resolve_ambiguities(self, splits: Sequence[Split] = ()) -> "Patients":
        """Raise `InputError` for each ambiguity, unless none of the user's `splits` divides any of its groups."""
        problems, confirmed = Problems(), []
        for ambiguity in self.ambiguities:
            if splits and ambiguity.ids and not find_leaked_patients(ambiguity.ids, splits):
                source = f"{ambiguity.source if ambiguity.has_names else 'names or columns'}, as the folds confirm"
                confirmed.append(Evidence(source, ambiguity.ids, is_stated=False, has_names=ambiguity.has_names))
            else:
                problems.add(ambiguity.location, ambiguity.message, REMEDY)
        problems.raise_any()
        return replace(self, evidence=[*self.evidence, *confirmed], ambiguities=[])


def infer_patients(
    root: Path,
    case_ids: Sequence[str],
    pattern: str | None = None,
    *,
    tables: Iterable[Path] = (),
    evidence: Iterable[Evidence] = (),
    image_paths: Mapping[str, Scan] | None = None,
    duplicates: Sequence[Sequence[str]] = (),
    class_names: Collection[str] = (),
    require_all: bool = True,
) -> Patients:
    """Collect the evidence on a data set's patients. Call `resolve_ambiguities` before splitting or bootstrapping.

    `tables` are read besides those in `root`. `evidence` is what only the caller's layout knows. `image_paths` are
    read for DICOM's PatientID. `class_names` in a case's path are not patients. With `require_all`, a data set that
    states the patients of some cases must state those of all.
    """
    scans = image_paths or {}
    series = {case: scan for case, scan in scans.items() if isinstance(scan, Series)}
    names = _get_pattern_names(root, case_ids, scans)
    sources = [*([] if pattern is None else [match_patient_pattern(names, pattern)]), *evidence]
    aliases = find_series_aliases(root, scans)
    table_evidence, ambiguities = read_table_evidence(root, tables, case_ids, require_all, aliases)
    dicom_evidence = _read_dicom_evidence(scans)
    sources += [*table_evidence, *read_description_evidence(root, case_ids), *dicom_evidence]
    is_stated = {case for source in sources if source.is_stated for case in source.ids}.issuperset(case_ids)
    # The directories of a series are often numbered anew in each export, so they count only without a PatientID.
    identified_series = series.keys() & {case for source in dicom_evidence for case in source.ids}
    if identified_series.issuperset(case_ids):  # an export's clinical table lists patients, but no cases
        unmatched = [ambiguity.source for ambiguity in ambiguities if not ambiguity.ids]
        report_unused(root, "table(s) of patients", unmatched, "no row names a case; PatientID gives the patients")
        ambiguities = [ambiguity for ambiguity in ambiguities if ambiguity.ids]
    sources += _group_by_study({case: item for case, item in series.items() if case not in identified_series})
    paths = {
        case: _add_directory_prefix(case, scans.get(case), root) for case in case_ids if case not in identified_series
    }
    # A name such as `p53_001` gives too few patients for any folds. Stated patients show that it was misread.
    sources += [
        source
        for source in read_name_evidence(paths, class_names)
        if not (is_stated and source.is_heuristic and source.count_patients() < FOLD_COUNT)
    ]
    named_cases = {case for source in sources for case in source.ids}
    required = [source for source in sources if source.is_stated and source.must_be_complete]
    if require_all and required and (missing := [case for case in case_ids if case not in named_cases]):
        raise InputError(
            required[0].path or required[0].source, f"names no patient for {format_truncated_list(missing)}", REMEDY
        )
    if duplicates:
        ids = {case: str(index) for index, group in enumerate(duplicates) for case in group}
        sources.append(Evidence(DUPLICATES, ids, is_stated=False, has_portable_ids=False, has_names=False))
    if series:  # any source may repeat the PatientID or a directory's name, which no output may contain
        sources = [replace(source, has_names=False) for source in sources]
    if is_stated:
        return Patients(case_ids, sources, [])
    ambiguities += find_name_ambiguities(
        root, {case: paths[case] for case in paths if case not in named_cases}, class_names
    )
    ambiguities = [replace(ambiguity, has_names=not series) for ambiguity in ambiguities]
    patient_by_case = group_cases(case_ids, sources)
    return Patients(
        case_ids, sources, [ambiguity for ambiguity in ambiguities if ambiguity.can_merge_patients(patient_by_case)]
    )


def read_evaluation_patients(
    predictions: Path,
    root: Path,
    case_ids: Sequence[str],
    pattern: str | None = None,
    *,
    tables: Iterable[Path] = (),
    evidence: Iterable[Evidence] = (),
    image_paths: Mapping[str, Scan] | None = None,
    class_names: Collection[str] = (),
) -> dict[str, str]:
    """Return each case's patient, from the reference in `root` and from the run that wrote `predictions`."""
    directory = predictions if predictions.is_dir() else predictions.parent
    run_evidence = _read_run_evidence(directory, _get_pattern_names(root, case_ids, image_paths or {}))
    patients = infer_patients(
        root,
        case_ids,
        pattern,
        tables=tables,
        evidence=[*evidence, *run_evidence],
        image_paths=image_paths,
        class_names=class_names,
        require_all=False,
    )
    splits_path = root / SPLIT_FILES[0]
    splits = read_unchecked_splits(splits_path) if patients.ambiguities and splits_path.is_file() else []
    return patients.resolve_ambiguities(splits).get_patient_by_case()


def find_leaked_patients(patient_by_case: Mapping[str, str], splits: Sequence[Split]) -> list[str]:
    """Return the patients that have both training and validation cases in one split."""
    leaked: set[str] = set()
    for split in splits:
        train, val = (
            {patient_by_case[c] for c in split[subset] if c in patient_by_case} for subset in ("train", "val")
        )
        leaked |= train & val
    return sorted(leaked)


def match_patient_pattern(
    case_ids: Collection[str], pattern: str, source: str = "--set patient_pattern", require_all: bool = False
) -> Evidence:
    """Take the patient id from the first group of `pattern`, or from the full match if it has no group.

    If `case_ids` is a mapping, `pattern` is searched in its values.
    """
    names = case_ids if isinstance(case_ids, Mapping) else {case: case for case in case_ids}
    try:
        matches = {case: re.search(pattern, name) for case, name in names.items()}
    except re.error as error:
        raise InputError(source, f"is not a regular expression ({error})", "correct it") from error
    ids = {case: match[min(match.re.groups, 1)] for case, match in matches.items() if match}
    if require_all and (missing := [case for case in case_ids if not ids.get(case)]):
        raise InputError(source, f"names no patient for {format_truncated_list(missing)}", REMEDY)
    return Evidence(source, {case: patient for case, patient in ids.items() if patient})


def find_series_aliases(root: Path, scans: Mapping[str, Scan]) -> dict[str, str]:
    """Map the UID of each DICOM series, and its directory below `root`, to its case, unless several cases have it."""
    pairs = [
        (alias, case)
        for case, scan in scans.items()
        if isinstance(scan, Series)
        for alias in (scan.uid, Path(os.path.relpath(scan.directory, root)).as_posix())
    ]
    return {alias: group[0][1] for alias, group in group_by(pairs, lambda pair: pair[0]).items() if len(group) == 1}


def _get_pattern_names(root: Path, case_ids: Sequence[str], scans: Mapping[str, Scan]) -> dict[str, str]:
    """The id of a DICOM series is a digest, so a pattern is also given its directories."""
    return {
        case: _add_directory_prefix(case, scans[case], root) if isinstance(scans.get(case), Series) else case
        for case in case_ids
    }


def _add_directory_prefix(case_id: str, image_path: Scan | None, root: Path) -> str:
    """An id may omit the directories of its image, as for `images/p01/a.nii.gz`."""
    if isinstance(image_path, Series):
        image_path, root = Path(os.path.abspath(image_path.directory), case_id), Path(os.path.abspath(root))
    if "/" in case_id or not isinstance(image_path, Path) or not image_path.is_relative_to(root):
        return case_id
    return "/".join([*image_path.relative_to(root).parts[:-1], case_id])


def _read_run_evidence(directory: Path, case_ids: Collection[str]) -> list[Evidence]:
    """Out-of-fold predictions have the run's patients. `predict` stores the run's pattern in its output record."""
    run_directory = find_enclosing_run(directory)
    if run_directory and (path := run_directory / "source.json").is_file():
        stored = read_json(path).get("patients", {})
        return [Evidence("the run's folds", {case: stored[case] for case in case_ids if case in stored})]
    patterns = OutputRecord(directory).read_properties().get("patient_patterns", [])
    return [match_patient_pattern(case_ids, pattern, "the run's patient_pattern") for pattern in patterns]


def read_dicom_patient_ids(scans: Mapping[str, Scan]) -> dict[str, str]:
    """Return the PatientID of each case whose scan or JSON sidecar has one. No output may contain these."""

    def read_id(path: Path) -> str | None:
        with suppress(InputError, OSError):  # the image reader reports a corrupt file
            return read_patient_id(path) if path.is_dir() or is_dicom(path) else None
        return None

    files = {case: scan for case, scan in scans.items() if isinstance(scan, Path)}
    paths = {case: path for case, path in files.items() if may_be_dicom(path)}
    paths |= {case: scan.frames[0].path for case, scan in scans.items() if isinstance(scan, Series)}
    values = map_cases("Reading PatientID", read_id, list(paths.values())) if paths else []
    return read_sidecar_ids(files) | {case: value for case, value in zip(paths, values) if value}


def _group_by_study(series: Mapping[str, Series]) -> list[Evidence]:
    ids = {case: item.study_uid for case, item in series.items() if item.study_uid}
    is_informative = 1 < len(set(ids.values())) < len(ids)
    return [Evidence("DICOM StudyInstanceUID", ids, is_stated=False, has_portable_ids=False)] * is_informative


def _read_dicom_evidence(image_paths: Mapping[str, Scan]) -> list[Evidence]:
    if not (ids := read_dicom_patient_ids(image_paths)):
        return []
    ids = {case: value for case, value in ids.items() if not PLACEHOLDER_ID.fullmatch(normalize_patient_id(value))}
    patient_count = len(set(ids.values()))
    if not ids or (patient_count == 1 and len(ids) == len(image_paths) > 1):
        return [Evidence("DICOM PatientID: not used, since it is a placeholder or the same in all files", {}, False)]
    # An anonymiser may give each file a new id, so ids that never repeat resolve no ambiguity.
    is_stated = patient_count < len(ids)
    return [Evidence("DICOM PatientID", ids, is_stated, must_be_complete=False, has_names=False)]


def find_duplicates(digest_by_case: Mapping[str, str]) -> list[list[str]]:
    return [ids for ids in group_by(digest_by_case, digest_by_case.__getitem__).values() if len(ids) > 1]


def check_duplicate_leakage(
    source: object, splits: list[Split], duplicate_groups: list[list[str]], problems: Problems
) -> None:
    """Add a problem for each of `duplicate_groups` that a split divides between training and validation."""
    subsets_by_fold = [[set(subset) for subset in split.values()] for split in splits]
    for group in map(set, duplicate_groups):
        if leaking_folds := [n for n, subsets in enumerate(subsets_by_fold) if all(group & ids for ids in subsets)]:
            case_ids, folds = format_truncated_list(sorted(group)), format_truncated_list(leaking_folds)
            cause = f"has the same scan, stored as {case_ids}, on both sides of fold {folds}"
            problems.add(source, cause, "remove the copies, or list them all in either train or val")
