"""Class names: which spellings are one class, and which class is the absence of a finding."""

import ast
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress

from nnattn_core.data.names import choose_spellings, normalize_integer, normalize_name
from nnattn_core.errors import InputError, Problems, format_truncated_list

SEPARATOR = "|"
NEGATIONS = ("no", "non", "not", "without")
POSITIVE = "abnormal|diseased?|malignant|pathologic(?:al)?|ill|sick|infected|affected|positive|pos|present|true|yes"
FINDING = rf"(?:{POSITIVE}|findings?|abnormalit(?:y|ies)|lesions?|tumou?rs?|cancer(?:ous)?|malignancy|pathology)"
NORMAL = re.compile(
    r"normal|healthy|neg(ative)?|controls?|background|absent|none|false|no|0"
    rf"|({'|'.join(NEGATIONS)}|un)_?{FINDING}|no_\w+_{FINDING}"
)
# Words that, of two classes, mark the one without the finding, strongest first.
NEGATIVE_WORDS = (
    {"normal", "healthy", "negative", "neg", "absent", "false", "none", "ok"},
    {"no", "without", "control", "controls", "background"},
    {"benign", "wt", "wildtype"},
)


def split_labels(cell: str) -> tuple[str, ...]:
    return tuple(label for part in cell.split(SEPARATOR) if (label := " ".join(part.split())))


def parse_label_cell(cell: str) -> tuple[str, ...]:
    """Parse a table cell of the form `a|b`, `a;b`, or `['a', 'b']` as pandas writes a list."""
    if re.fullmatch(r"\[[^\[\]]*\]", cell):
        with suppress(ValueError, SyntaxError, TypeError):
            cell = SEPARATOR.join(map(str, ast.literal_eval(cell)))
    return split_labels(re.sub(r"^(-?\d+),0$", r"\1", cell).replace(";", SEPARATOR))


def map_spellings(labels: Sequence[str]) -> dict[str, str]:
    spellings = choose_spellings(labels)
    return {label: normalize_integer(spellings[normalize_name(label)]) for label in set(labels)}


def reject_joined_labels(location: object, classes: Iterable[str], problems: Problems) -> None:
    """Reject a class such as `mass, effusion` if the other classes show that it may be a list of labels."""
    parts_by_class = {name: re.split(r"\s*(?:[,/+&]|\band\b)\s*", name) for name in sorted(classes)}
    keys = set(map(normalize_name, parts_by_class))
    part_counts = Counter(key for parts in parts_by_class.values() for key in set(map(normalize_name, parts)))
    for name, parts in parts_by_class.items():
        is_class = [normalize_name(part) in keys for part in parts]
        is_repeated = all(part_counts[normalize_name(part)] > 1 for part in parts)
        if len(parts) > 1 and all(parts) and (all(is_class) or ("," in name and (any(is_class) or is_repeated))):
            remedy = f"write {SEPARATOR.join(parts)} for several labels, or {' '.join(parts)} for one"
            problems.add(location, f"has the label '{name}', which joins others", remedy)


def _split_words(name: str) -> list[str]:
    return normalize_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)).split("_")


def _find_single_true(flags: Iterable[object]) -> int | None:
    indices = [index for index, flag in enumerate(flags) if flag]
    return indices[0] if len(indices) == 1 else None


def _find_negative_of_pair(classes: Sequence[str]) -> int | None:
    keys, words = list(map(normalize_name, classes)), list(map(_split_words, classes))
    compact = [re.sub(r"[\W_]", "", key) for key in keys]
    for index, other in ((0, 1), (1, 0)):  # `NonCOVID` negates `COVID-19`
        stems = [compact[index].removeprefix(word) for word in NEGATIONS if compact[index].startswith(word)]
        if any(len(stem) > 1 and compact[other].startswith(stem) for stem in stems):
            return other if {"benign", *NEGATIVE_WORDS[0]}.intersection(words[other]) else index
    if set(keys) in ({"-1", "1"}, {"-1", "+1"}, {"0", "1"}):
        return _find_single_true(key in ("-1", "0") for key in keys)
    positive = _find_single_true(re.search(rf"(^|_)({POSITIVE})$|\+(ve)?\)?$", key) for key in keys)
    candidates = [
        _find_single_true(re.search(r"-(ve)?\)?$", name) for name in classes),
        *(_find_single_true(group.intersection(name_words) for name_words in words) for group in NEGATIVE_WORDS),
        _find_single_true(NORMAL.fullmatch(key) or key.endswith("_free") for key in keys),
        None if positive is None else 1 - positive,
    ]
    return next((index for index in candidates if index is not None), None)


def find_normal_class(classes: Sequence[str], multi_label: bool = False) -> int | None:
    """Return the index of the class that means no finding, if the names identify one."""
    if len(classes) == 2 and not multi_label:
        return _find_negative_of_pair(classes)
    return next((index for index, name in enumerate(classes) if NORMAL.fullmatch(normalize_name(name))), None)


def find_positive_class(classes: Sequence[str], positive: str | None) -> str | None:
    """Return the class that `positive` names or, by default, the one of two classes that is not the normal class."""
    if positive is None:
        normal = find_normal_class(classes) if len(classes) == 2 else None
        return None if normal is None else classes[1 - normal]
    if matches := [name for name in classes if normalize_name(name) == normalize_name(positive)]:
        return matches[0]
    raise InputError(
        f"--set positive={positive}", "is not a class", f"choose from {format_truncated_list(classes, 20)}"
    )


def sort_classes(classes: Sequence[str], positive: str | None) -> list[str]:
    normal, last = find_normal_class(classes), find_positive_class(classes, positive)
    return sorted(classes, key=lambda name: (name == last, normal is None or name != classes[normal]))
