"""Patients in the names and paths of cases."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from nnattn_core.data.patient_evidence import Ambiguity, Evidence, normalize_patient_id
from nnattn_core.data.splits import FOLD_COUNT
from nnattn_core.errors import format_truncated_list

FILE_EXTENSION = re.compile(r"\.(nii\.gz|seg\.nrrd|[a-z][a-z0-9]{1,3}|dicom)$", re.IGNORECASE)
BIDS_SUBJECT = re.compile(r"(?<![^/_])sub-[a-z0-9]+(?![^/_.])", re.IGNORECASE)
PATIENT_WORDS = "patient|subject|participant|person|volunteer|donor|animal|mouse"
PATIENT_ID = re.compile(
    rf"(?<![a-z])(?:(?:{PATIENT_WORDS})[-_ ]?(?:id[-_ ]?)?[a-z]{{0,3}}\d+|(?:subj|sub|pat|pt|pid|mrn)[-_ ]?\d+)"
    r"|(?<![^/])p[-_ ]?\d+(?![a-z0-9])|(?<=_)p_?\d{3,}(?![a-z0-9])",
    re.IGNORECASE,
)
# Words that distinguish the scans of one patient.
REPEAT_MARKER = (
    r"(?:(?:ses|session|visit|frame|slice|scan|series|study|exam|timepoint|time|tp|t|fu|follow-?up|day|week|month"
    r"|phase|view|run|acq|aug|patch|tile|crop|lesion|nodule)[-_]?\d+"
    r"|left|right|l|r|od|os|ed|es|pre|post|baseline|follow-?up|cc|mlo|ap|pa|lat|frontal|lateral)(?![a-z0-9])"
)
ID_BEFORE_MARKER = re.compile(rf"(?<![^/])[^/]*?\d[a-z]?(?=[-_ ./]+{REPEAT_MARKER})", re.IGNORECASE)
LEADING_MARKER = re.compile(rf"(?<![^/]){REPEAT_MARKER}[-_ /]+", re.IGNORECASE)
# Words that number groups other than patients.
OTHER_GROUP = re.compile(
    r"(?<![a-z])(?:site|cent(?:er|re)|hospital|scanner|vendor|batch|fold|split|set|subset|dataset|task|part|shard"
    r"|class|label|category|type|grade|stage|level|images|cohort)[-_ ]?\d+$",
    re.IGNORECASE,
)
TOKEN = re.compile(r"[^-_ /]+")


def read_name_evidence(paths: Mapping[str, str], class_names: Collection[str]) -> list[Evidence]:
    """Return the patients of names such as `sub-01_ses-2`, `patient001_frame12`, `p01/0.png` and `A17_visit2`.

    `paths` has each case's id, prefixed with the directories of its image.
    """
    class_keys = set(map(normalize_patient_id, class_names))
    bids_ids, keyword_ids, marker_ids = {}, {}, {}
    for case, name in _strip_common_prefix(paths).items():
        if match := BIDS_SUBJECT.search(paths[case]):
            bids_ids[case] = match[0]
            continue
        # Of nested directories such as `p10/p10000032`, the innermost is the patient.
        matches = PATIENT_ID.findall(name.rpartition("/")[0])[::-1] or PATIENT_ID.findall(name)
        if matches := [text for text in matches if normalize_patient_id(text) not in class_keys]:
            keyword_ids[case] = matches[0]
        elif (match := ID_BEFORE_MARKER.search(name)) and not _is_other_group(match[0], class_keys):
            marker_ids[case] = match[0]
    sources = (("BIDS names", bids_ids), ("names with a patient id", keyword_ids), ("names of repeats", marker_ids))
    return [
        Evidence(f"{source}, such as {next(iter(ids))}", ids, is_stated=False, is_heuristic=ids is not bids_ids)
        for source, ids in sources
        if ids
    ]


def find_name_ambiguities(root: Path, paths: Mapping[str, str], class_names: Collection[str]) -> list[Ambiguity]:
    """Find names such as `A17_1` and `A17_2`, whose common prefix may or may not be a patient id."""
    for ids in _list_groupings(_strip_common_prefix(paths), set(map(normalize_patient_id, class_names))):
        counts = Counter(ids.values())
        # Fewer groups than folds are more likely sites or years, unless the data set is small.
        is_plausible = len(counts) >= FOLD_COUNT or (
            sum(n > 1 for n in counts.values()) > 2 and len(ids) < 10 * len(counts)
        )
        if is_plausible and len(counts) < len(ids):
            prefix = next(group for group, count in counts.items() if count > 1)
            examples = format_truncated_list([case for case, group in ids.items() if group == prefix], 3)
            message = f"has cases whose names share '{prefix}' ({examples}). Are they of one patient?"
            return [Ambiguity(root, f"shared parts of names, such as {prefix}", message, ids)]
    return []


def _strip_common_prefix(paths: Mapping[str, str]) -> dict[str, str]:
    """Return each path without its extension, and without the directories that all share."""
    posix_paths = [path.replace("\\", "/") for path in paths.values()]
    start = os.path.commonprefix(posix_paths).rfind("/") + 1  # noqa: RUF071  # cut at a slash, as commonpath would
    return {case: FILE_EXTENSION.sub("", path[start:]) for case, path in zip(paths, posix_paths)}


def _is_other_group(prefix: str, class_keys: set[str]) -> bool:
    endings = {normalize_patient_id(prefix[token.start() :]) for token in TOKEN.finditer(prefix)}
    return bool(OTHER_GROUP.search(prefix) or endings & class_keys)


def _list_groupings(names: dict[str, str], class_keys: set[str]) -> Iterator[dict[str, str]]:
    """Yield the groupings of the cases that could be patients, finest first."""
    prefixes_by_length: dict[int, dict[str, str]] = defaultdict(dict)
    for case, name in names.items():
        for length, token in enumerate(TOKEN.finditer(name)):
            prefixes_by_length[length][case] = name[: token.end()]
    for _, prefixes in sorted(prefixes_by_length.items(), reverse=True):
        counts = Counter(prefixes.values())
        if len(counts) == len(prefixes):
            continue
        counts = Counter({prefix: n for prefix, n in counts.items() if not _is_other_group(prefix, class_keys)})
        numbered = {prefix for prefix in counts if re.search(r"\d[^-_ /]*$", prefix)}
        yield {case: prefix for case, prefix in prefixes.items() if prefix in numbered}
        # A word with many cases is a site or a diagnosis. Many words with a few cases each may be surnames.
        words = {prefix for prefix in counts if not re.search(r"\d", prefix)}
        is_small = sum(counts[word] for word in words) < FOLD_COUNT * len(words)
        has_keyword = all(re.search(PATIENT_WORDS, word, re.IGNORECASE) for word in words)
        if (is_small or has_keyword) and sum(counts[word] > 1 for word in words) >= FOLD_COUNT:
            yield {case: prefix for case, prefix in prefixes.items() if prefix in words}

    def remove_marker(match: re.Match[str]) -> str:
        return match[0] if normalize_patient_id(match[0]) in class_keys else ""

    unmarked = {case: LEADING_MARKER.sub(remove_marker, name) for case, name in names.items()}  # pre_017, post_017
    unlettered = {case: re.sub(r"(?<=\d)[a-zA-Z]$", "", name) for case, name in names.items()}  # 017a, 017b
    for ids in (unmarked, unlettered):
        if len(set(ids.values())) < 0.9 * len(set(names.values())):  # hexadecimal names collide by chance
            yield ids
