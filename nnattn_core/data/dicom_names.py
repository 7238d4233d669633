"""Case ids from the directories of DICOM series, where those cannot identify a patient."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from nnattn_core.data.names import group_by
from nnattn_core.data.patient_evidence import normalize_patient_id
from nnattn_core.data.series_selection import Candidate
from nnattn_core.io.dicom.series import Series
from nnattn_core.io.scan_files import FIRST_CHANNEL, encode_invalid_bytes

# Any other word of three or more letters may be a name.
GENERIC_WORD = re.compile(
    r"[a-z]{1,2}|(case|patient|pat|subject|subj|sub|ses|session|visit|study|exam|serie|scan|image|img|slice|volume|vol"
    r"|dicom|dcm|data|export|input|test|train|val|new|phantom|mri|pet|cta|cbct|flair|dwi|adc|axial|head|neck|brain"
    r"|chest|lung|abdomen|liver|pelvis)s?"
)
UID = re.compile(r"(?<![^_])[12](\.\d+){3,}(?![^_])")
MAX_DIGITS = 5  # a date or a record number has more


def is_safe_name(name: str, candidate: Candidate, is_nested: bool) -> bool:
    """Return whether `name` has only short numbers, and nothing of the patient's id and name.

    Like a file's name, that of an input or its child is the user's choice. Any other is an exporter's, and may have
    only generic words. So may one that could be a transliteration of the patient's name.
    """
    text = UID.sub("", name).casefold()
    words, digit_count = re.findall(r"[^\W\d_]+", text), sum(map(str.isdigit, text))
    identifiers = [candidate.patient_id, *re.split(r"[\^=, -]", candidate.patient_name)]
    tokens = f"_{normalize_patient_id(name)}_"
    if digit_count > MAX_DIGITS or any(len(i) > 1 and f"_{normalize_patient_id(i)}_" in tokens for i in identifiers):
        return False
    other_words = "".join(word for word in words if not GENERIC_WORD.fullmatch(word))
    if is_nested or not candidate.patient_name.isascii():
        return not other_words
    # `JDoe` and `mrnAB12` join an identifier with other letters.
    keys = [re.sub(r"[\W_]", "", item.casefold()) for item in identifiers]
    return not (other_words and any(len(key) > 2 and key in re.sub(r"[\W_]", "", text) for key in keys))


def _join_directories(directory: Path, depth: int) -> str:
    return encode_invalid_bytes("_".join(directory.parts[-depth:])).removesuffix(f"_{FIRST_CHANNEL}")


def name_after_directories(candidates: Mapping[Series, Candidate], roots: Iterable[Path]) -> dict[Series, str]:
    """Return the ids such as `p2_CT` that are safe and unique. Each series must have a directory of its own."""
    absolute_roots = {Path(os.path.abspath(root)) for root in roots}
    directories = {series: Path(os.path.abspath(series.directory)) for series in candidates}
    names = {}
    for series, directory in directories.items():
        if root := next(filter(absolute_roots.__contains__, (directory, *directory.parents)), None):
            names[series] = _join_directories(directory, max(1, len(directory.relative_to(root).parts)))
    for namesakes in group_by(list(names), names.__getitem__).values():
        if len(namesakes) > 1:
            parent = os.path.commonpath([directories[series].parent for series in namesakes])
            for series in namesakes:
                directory = directories[series]
                names[series] = _join_directories(directory, len(directory.relative_to(parent).parts))
    counts = Counter(name.casefold() for name in names.values())
    return {
        series: name
        for series, name in names.items()
        if counts[name.casefold()] == 1
        and is_safe_name(
            name,
            candidates[series],
            is_nested=absolute_roots.isdisjoint([directories[series], directories[series].parent]),
        )
    }


def match_predicted_ids(series: Iterable[Series], predicted_ids: Collection[str]) -> dict[Series, str]:
    """Return the id of each series' prediction: its digest, or the end of a path that no other series has."""
    known_ids = set(predicted_ids)
    names = {}
    for item in series:
        directory = Path(os.path.abspath(item.directory))
        names[item] = [item.id, *(_join_directories(directory, n) for n in range(len(directory.parts) - 1, 0, -1))]
    counts = Counter(name for item_names in names.values() for name in item_names)
    matches = {item: [n for n in item_names if n in known_ids and counts[n] == 1] for item, item_names in names.items()}
    return {item: item_names[0] for item, item_names in matches.items() if item_names}
