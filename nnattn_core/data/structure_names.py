"""The `structures` setting, which merges the spellings of structures' names and picks the classes."""

import re
from collections.abc import Collection, Iterable, Mapping
from itertools import count
from typing import NamedTuple

from nnattn_core.data.names import group_by, normalize_name
from nnattn_core.progress import print_status

WILDCARD = "*"
type Selection = dict[str, list[str]]  # each class's name, and the other names that belong to it


class StructureClass(NamedTuple):
    """`aliases` are the class's other names in the setting. `keys` are the normalised names that match the class."""

    name: str
    aliases: list[str]
    keys: list[str]


def parse_selection(value: object) -> object:
    """Convert `["GTV", "cord=SpinalCord|Myelon"]` or one such entry to a `Selection`. pydantic validates the result."""
    if isinstance(value, Mapping):
        return {name: [names] if isinstance(names, str) else names for name, names in value.items()}
    if value is None:
        return None
    selection: Selection = {}
    for entry in value if isinstance(value, list | tuple) else str(value).split(","):
        name, _, aliases = (part.strip() for part in str(entry).partition("="))
        if not name:
            raise ValueError("write NAME, or NAME=OTHER|OTHER to merge several names")
        selection.setdefault(name, []).extend(filter(None, map(str.strip, aliases.split("|"))))
    return selection


def format_selection(selection: Selection) -> str:
    entries = (f"{name}={'|'.join(aliases)}" if aliases else name for name, aliases in selection.items())
    return f"--set 'structures={','.join(entries)}'"


def match_keys(pattern: str, keys: Iterable[str]) -> list[str]:
    """Return the normalised names among `keys` that `pattern` matches. `*` matches any text."""
    key = normalize_name(re.sub(r"-(?=\*)|(?<=\*)-", "_", pattern))
    expression = re.compile(".*".join(map(re.escape, key.split(WILDCARD))))
    return list(filter(expression.fullmatch, keys))


def select_structures(selection: Selection, spellings: Mapping[str, str]) -> list[StructureClass]:
    """Return the classes in the order of `selection`. `spellings` has the display name of each normalised name.

    An entry with a wildcard and no aliases makes a class of each matching structure that no other entry names.
    """
    classes_by_entry = {}
    for names in group_by(selection, normalize_name).values():
        if (aliases := [alias for name in names for alias in selection[name]]) or WILDCARD not in names[0]:
            keys = {key for pattern in (names[0], *aliases) for key in match_keys(pattern, spellings)}
            classes_by_entry[names[0]] = [StructureClass(names[0], aliases, sorted(keys))]
    remaining_keys = spellings.keys() - {key for (entry,) in classes_by_entry.values() for key in entry.keys}
    for pattern in selection:
        if WILDCARD in pattern and pattern not in classes_by_entry:
            matched_keys = sorted(match_keys(pattern, remaining_keys))
            remaining_keys -= set(matched_keys)
            classes = [StructureClass(spellings[key], [], [key]) for key in matched_keys]
            is_unmatched = not match_keys(pattern, spellings) and pattern != WILDCARD
            classes_by_entry[pattern] = [StructureClass(pattern, [], [])] if is_unmatched else classes
    return [entry for name in selection for entry in classes_by_entry.get(name, [])]


def number_classes(classes: Iterable[StructureClass], known: Mapping[int, str]) -> dict[int, StructureClass]:
    """A class keeps the id that its name has in `known`. The others follow in order."""
    known_ids = {normalize_name(name): class_id for class_id, name in known.items()}
    new_ids = count(max(known, default=0) + 1)
    return dict(sorted((known_ids.get(normalize_name(entry.name)) or next(new_ids), entry) for entry in classes))


def report_similar_names(classes: Mapping[int, str], drawn_classes: Collection[Collection[int]]) -> None:
    """Warn about classes such as `Parotid_L` and `L Parotid` that no case draws together."""

    def get_sorted_words(class_id: int) -> str:
        return "_".join(sorted(normalize_name(classes[class_id]).split("_")))

    def get_joined_words(class_id: int) -> str:
        return re.sub(r"[_.]", "", normalize_name(classes[class_id]))

    for get_key in (get_sorted_words, get_joined_words):
        for class_ids in group_by(classes, get_key).values():
            if len(class_ids) > 1 and all(sum(n in drawn for n in class_ids) < 2 for drawn in drawn_classes):
                first, *others = (classes[class_id] for class_id in class_ids)
                print_status(
                    f"Warning: '{first}' and '{others[0]}' are separate classes, but may be one structure. "
                    f"Merge them with {format_selection({first: others, WILDCARD: []})}."
                )
