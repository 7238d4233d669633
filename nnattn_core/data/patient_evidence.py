"""Evidence that cases belong to one patient, and the grouping that several sources imply."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from scipy.cluster.hierarchy import DisjointSet

from nnattn_core.data.names import normalize_name


@lru_cache(maxsize=2**18)
def normalize_patient_id(patient_id: str) -> str:
    """Return one key for `P1`, `p-1` and `P01`, or for `7`, `7.0` and `007`.

    It is coarser than `normalize_name`: merging two patients is harmless, but splitting one causes leakage.
    """
    text = normalize_name(re.sub(r"^(\d+),0$", r"\1", patient_id.strip()))
    return "_".join(token.lstrip("0") or "0" for token in re.findall(r"\d+|[^\W\d_]+", text))


@dataclass(frozen=True)
class Evidence:
    """One source's patient id for some of the cases.

    `is_stated`: the user named the patients, so that ambiguous file names are ignored.
    `must_be_complete`: a stated source that leaves a case without any patient is refused.
    `is_heuristic`: the ids were parsed from names that follow no standard.
    `has_portable_ids`: the ids also identify the patient in another data set.
    `has_names`: the ids may appear in reports. DICOM's do not.
    """

    source: str
    ids: Mapping[str, str]
    is_stated: bool = True
    must_be_complete: bool = True
    is_heuristic: bool = False
    has_portable_ids: bool = True
    has_names: bool = True
    path: Path | None = None

    def count_patients(self) -> int:
        return len(set(map(normalize_patient_id, self.ids.values())))

    def describe_source(self) -> str:
        return self.source + f": {self.count_patients()} patient(s) in {len(self.ids)} case(s)" * bool(self.ids)


@dataclass(frozen=True)
class Ambiguity:
    """A source that may or may not identify patients. `ids` is the grouping that it implies, if it is readable."""

    location: object
    source: str
    message: str
    ids: Mapping[str, str] = field(default_factory=dict)
    has_names: bool = True

    def can_merge_patients(self, patient_by_case: Mapping[str, str]) -> bool:
        """Return whether this source could merge patients that are separate in `patient_by_case`."""
        pairs = {(group, patient_by_case[case]) for case, group in self.ids.items()}
        return not self.ids or len(pairs) > len(set(self.ids.values()))


def group_cases(case_ids: Sequence[str], evidence: Sequence[Evidence]) -> dict[str, str]:
    """Return each case's patient: the connected components of the cases that share an id in any source.

    Two sources may number the same patients differently, so only each case's first id is compared across sources.
    A patient is named by the first id of its first case. A case with no id is named after itself.
    """
    cases_by_key = defaultdict(list)
    first_ids: dict[str, str] = {}
    names: dict[str, str] = {}
    for index, source in enumerate(evidence):
        # The folds depend on the patients' names, so a heuristic that merges no cases must not rename any.
        gives_names = source.has_names and (source.is_stated or source.count_patients() < len(source.ids))
        for case, patient_id in source.ids.items():
            cases_by_key[str(index), _get_key(case, patient_id)].append(case)
            if source.has_portable_ids:
                first_ids.setdefault(case, patient_id)
            if gives_names:
                names.setdefault(case, patient_id)
    for case in case_ids:
        cases_by_key["name", names.setdefault(case, case)].append(case)
        if case in first_ids:
            cases_by_key["first", _get_key(case, first_ids[case])].append(case)
    components = DisjointSet(case_ids)
    for cases in cases_by_key.values():
        known_cases = [case for case in cases if case in components]
        for case in known_cases[1:]:
            components.merge(known_cases[0], case)
    name_by_root: dict[str, str] = {}
    return {case: name_by_root.setdefault(components[case], names[case]) for case in case_ids}


def _get_key(case_id: str, patient_id: str) -> str:
    """Do not normalise a path that is its own patient id, since `ER+/1.png` and `ER-/1.png` would collide."""
    return patient_id if patient_id == case_id and "/" in case_id else normalize_patient_id(patient_id) or patient_id
