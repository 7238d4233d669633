"""Comparing the names of classes, patients and cases across spellings, and matching labels and rows to cases."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from pathlib import Path

from nnattn_core.io.scan_files import CHANNEL_SUFFIX, EXTENSION

DASH = re.compile("[\N{HYPHEN}-\N{HORIZONTAL BAR}\N{MINUS SIGN}]")
# A hyphen separates only between two words. Elsewhere it is a sign, as in `ER-` and `-1`.
SEPARATOR = re.compile(r"[\s_]+-+[\s_]+|(?<=[^\W_])-+(?=[^\W_])|[\s_]+")
INTEGRAL_FLOAT = re.compile(r"(-?\d+)\.0+", re.ASCII)
LABEL_WORD = r"(?:d?segs?|segmentations?|masks?|labels?|labelmaps?|gt|ground[ _-]?truth|rois?|annotations?)"
LABEL_AFFIX = re.compile(rf"(?:[ _.-]{LABEL_WORD})+$|^{LABEL_WORD}[ _.-]", re.IGNORECASE)
LABEL_TOKEN = re.compile(rf"(?<![a-z]){LABEL_WORD}(?![a-z])", re.IGNORECASE)
LABEL_DIRECTORY = re.compile(rf"(?:gt_)?{LABEL_WORD}(?:Tr|Ts)?", re.IGNORECASE)


def normalize_integer(text: str) -> str:
    """Return `1` for `1.0`, which pandas writes in an integer column with gaps. `007` and `1.10` are unchanged."""
    match = INTEGRAL_FLOAT.fullmatch(text)
    return match[1] if match else text


@lru_cache(maxsize=4096)  # each detection repeats its label
def normalize_name(name: str) -> str:
    """Return the key by which names are compared. It is not for display.

    Letter case, Unicode composition, the separator (space, hyphen, underscore) and `1.0` against `1` do not count.
    """
    text = DASH.sub("-", unicodedata.normalize("NFC", name.casefold())).strip()
    return SEPARATOR.sub("_", normalize_integer(text))


def choose_spellings(names: Iterable[str]) -> dict[str, str]:
    ranked_names = (name for name, _ in Counter(names).most_common())
    return {key: spellings[0] for key, spellings in group_by(ranked_names, normalize_name).items()}


def group_by[Item, Key](items: Iterable[Item], get_key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Unlike `itertools.groupby`, this needs no sorted input, and keeps the order of first occurrence."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(get_key(item), []).append(item)
    return groups


def is_label_directory(path: Path) -> bool:
    return LABEL_DIRECTORY.fullmatch(path.name) is not None


def strip_label_affix(name: str) -> str:
    """Return `c0` for `c0.seg`, `c0-label` (both as 3D Slicer saves them), `c0_mask` and `mask_c0`."""
    return LABEL_AFFIX.sub("", name) or name


def strip_channel_suffix(name: str) -> str:
    match = CHANNEL_SUFFIX.fullmatch(name)
    return match[1] if match else name


class CaseIndex:
    """Looks up case ids by normalised name. A name that matches several ids matches none."""

    def __init__(self, case_ids: Iterable[str]) -> None:
        self.case_ids = set(case_ids)
        self.ids_by_key = group_by(self.case_ids, normalize_name)

    def find_id(self, *names: str) -> str | None:
        for name in names:
            candidates = [name] if name in self.case_ids else self.ids_by_key.get(normalize_name(name), [])
            if len(candidates) == 1:
                return candidates[0]
        return None

    def find_row_id(self, cell: str) -> str | None:
        """Return the case that a table's `cell` names by its id, its file name or its path."""
        return self.find_id(*_iterate_path_ids(cell))


def split_path_cell(cell: str) -> list[str]:
    """Return the directories and the extensionless file name of a POSIX or Windows path."""
    return [part for part in re.split(r"[/\\]", EXTENSION.sub("", cell)) if part not in ("", ".")] or [cell]


def _iterate_path_ids(cell: str) -> Iterator[str]:
    parts = split_path_cell(cell)
    for start in range(len(parts)):
        name = "_".join(parts[start:])
        yield from (name, strip_channel_suffix(name))


def match_label_names(label_names: Iterable[str], case_ids: Iterable[str]) -> dict[str, str]:
    """Map each of `label_names` to its case id, or to itself if none matches.

    Exact names match first. The rest match one to one after stripping a label affix or a channel suffix, so
    `c0_seg` does not match `c0` if the labels `c0` or `c0_mask` exist too.
    """
    names, remaining_ids = list(label_names), set(case_ids)
    matched = {name: name for name in names if name in remaining_ids}
    remaining_ids -= matched.keys()
    index = CaseIndex(remaining_ids)
    unsuffixed_ids = group_by(remaining_ids, strip_channel_suffix)

    def find_id(name: str) -> str | None:
        plain_name = strip_label_affix(name)
        suffixed_ids = unsuffixed_ids.get(plain_name, [])
        case_id = index.find_id(name, plain_name, plain_name.removesuffix("_0000"))
        return case_id or (suffixed_ids[0] if len(suffixed_ids) == 1 else None)

    names_by_id = group_by([name for name in names if name not in matched], find_id)
    matched |= {
        candidates[0]: case_id for case_id, candidates in names_by_id.items() if case_id and len(candidates) == 1
    }
    return {name: matched.get(name, name) for name in names}
