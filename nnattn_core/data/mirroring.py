"""Which axes may be mirrored, in training and in prediction. One rule serves detectors and U-Nets.

An axis is sided if a class's name states a side along it, or if a class stays on one side of another class, of the
scan's centre or of the body's centre. Each case casts one vote, with its objects weighted by volume, so that stray
voxels and a few flipped headers cannot hide the pattern. With too few cases to show both sides, the axis is sided.
"""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import combinations
from typing import Iterable, Iterator, Mapping, Sequence
from unicodedata import normalize

import numpy as np

from nnattn_core import boxes as box

AXIS_NAMES = ("inferior-superior", "anterior-posterior", "right-left")
BODY_CENTRE, SCAN_CENTRE = "the body's centre", "the scan's centre"
QUANTILES = (np.arange(8) + 0.5) / 8
MIN_DOMINANCE = 0.5  # a case votes if P(first > second) - P(first < second) reaches this
MIN_AGREEMENT = 0.75  # of the votes: 7 of 8 cases on one side
CLUSTER_FRACTION, CLUSTER_TOLERANCE = 0.75, 0.3  # or 3 of 4 cases, each within 30% of the median offset
STRAY_FRACTION = 0.05  # a case with less of a class's typical volume does not vote on that class
MAX_SIDED_ROTATION = np.pi / 6  # nnU-Net's limit in 3D
MIN_SHARED_CASES, MAX_POOLED_CASES = 8, 256
SUPERIOR_AXIS, POSTERIOR_AXIS, LEFT_AXIS = range(3)
# Each pattern matches one whole lower-case word.
LATERALITY_PATTERNS = {
    SUPERIOR_AXIS: re.compile(r"superior|inferior|sup|inf|upper|lower|top|bottom|cranial|caudal"),
    POSTERIOR_AXIS: re.compile(r"anterior|posterior|ant|ventral|dorsal|front|back"),
    LEFT_AXIS: re.compile(
        r"(left|right).*|.+(?<!c)left|.+(?<!b)(?<!up)right|[lr][th]?|lft|rgt|[lr][uml]l"
        r"|link(s|e[mnrs]?)|recht(s|e[mnrs]?)|gauches?|droite?s?|izquierd[ao]s?|derech[ao]s?|esquerd[ao]s?|direit[ao]s?"
        r"|sinist(er|r[aeio]|rum)|dex(ter|tra|trum)|destr[aeio]|.*[左右].*"
    ),
}
COUNTERPART_WORDS = {"od": "os", "os": "od", "sin": "dex", "dex": "sin", "li": "re", "re": "li"}


@dataclass(frozen=True)
class CaseGeometry:
    """One case in millimetres along the standard axes: `extent` (3,), `boxes` (N, 6), `classes` (N,).

    `body_centre` (3,) approximates the midline of a scan that is off centre.
    """

    extent: np.ndarray
    boxes: np.ndarray
    classes: np.ndarray
    body_centre: np.ndarray | None = None


def list_flip_combinations(axes: Sequence[int]) -> list[tuple[int, ...]]:
    """Return every subset of `axes`, starting with the empty one."""
    return [flip for count in range(len(axes) + 1) for flip in combinations(axes, count)]


def find_sided_axes(cases: Sequence[CaseGeometry], class_names: Mapping[int, str]) -> dict[int, str]:
    """Return each standard axis that must not be mirrored, with the evidence.

    `class_names` contains the classes that are trained. Other classes in `cases` serve only as landmarks.
    """
    evidence = {}
    for axis in range(3):
        names = find_sided_names(class_names.values(), axis)
        if names:
            evidence[axis] = f"the name {names[0]!r} states a side"
    is_lateral = {}
    for (class_id, landmark), (dominances, offsets) in _compare_positions(cases, class_names):
        if len(evidence) == 3:
            break
        is_sided = _is_one_sided(dominances, offsets)
        if landmark == BODY_CENTRE:
            is_lateral[class_id] = np.median(np.abs(dominances), 0) >= MIN_DOMINANCE
        elif landmark not in (*class_names, SCAN_CENTRE):
            # A class on the body's midline has no counterpart among the labels that are not trained.
            is_sided &= is_lateral.get(class_id, True)
        for axis in np.flatnonzero(is_sided).tolist():
            other = landmark if isinstance(landmark, str) else repr(class_names.get(landmark, f"label {landmark}"))
            evidence.setdefault(axis, f"{class_names[class_id]!r} stays on one side of {other}")
    return dict(sorted(evidence.items()))


def find_flipped_cases(cases: Sequence[CaseGeometry], class_names: Mapping[int, str]) -> list[int]:
    """Return the indices of the few cases whose left and right classes are swapped relative to the other cases."""
    sided_names = find_sided_names(class_names.values())
    class_ids = [class_id for class_id, name in class_names.items() if name in sided_names]
    if len(class_ids) < 2:
        return []
    offsets = np.ma.masked_all((len(cases), len(class_ids)))
    for index, case in enumerate(cases):
        for column, class_id in enumerate(class_ids):
            if class_id in case.classes:
                offsets[index, column] = np.median(
                    _compute_quantiles(case.boxes[case.classes == class_id])[:, LEFT_AXIS]
                )
    offsets -= offsets.mean(1, keepdims=True)
    agreement = (offsets * np.ma.median(offsets, 0)).sum(1).filled(0)
    # A flip reverses the whole offset. Two classes of one side can differ in order by a small one.
    flipped = np.flatnonzero(agreement < -np.percentile(np.abs(agreement), 75) / 2).tolist()
    return flipped if len(flipped) <= (1 - CLUSTER_FRACTION) * np.count_nonzero(agreement) else []


def choose_mirror_axes(sided_axes: Mapping[int, str], network_axes: Sequence[int] = (0, 1, 2)) -> tuple[list[int], str]:
    """Return the indices into `network_axes` (standard axes, in the network's order) to mirror, and the reason."""
    excluded = [f"not {AXIS_NAMES[axis]}, as {sided_axes[axis]}" for axis in network_axes if axis in sided_axes]
    indices = [index for index, axis in enumerate(network_axes) if axis not in sided_axes]
    return indices, "; ".join(excluded) or "all: no class stays on one side"


def limit_sided_rotation(angle_range: Sequence[float]) -> tuple[float, float]:
    """Clip `angle_range` (radians). nnU-Net rotates in-plane by up to 180 degrees, which swaps left and right."""
    return max(angle_range[0], -MAX_SIDED_ROTATION), min(angle_range[1], MAX_SIDED_ROTATION)


def _compute_quantiles(boxes: np.ndarray) -> np.ndarray:
    """Return `QUANTILES` (Q, 3) of the coordinates inside `boxes` (N, 6), which count by their volumes."""
    volumes = box.get_sizes(boxes).prod(1)
    points = (boxes[:, None, :3] + QUANTILES[:, None] * box.get_sizes(boxes)[:, None]).reshape(-1, 3)
    order = points.argsort(0, kind="stable")
    cumulative = np.repeat(volumes, len(QUANTILES))[order].cumsum(0)
    indices = [np.searchsorted(column, QUANTILES * column[-1]) for column in cumulative.T]
    return np.take_along_axis(np.take_along_axis(points, order, 0), np.transpose(indices), 0)


def _compute_dominance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return P(first > second) - P(first < second) for each axis of the points (..., P, 3) and (..., Q, 3)."""
    differences = first[..., :, None, :] - second[..., None, :, :]
    return np.sign(differences).mean((-3, -2))


def _compare_positions(
    cases: Sequence[CaseGeometry], class_names: Mapping[int, str]
) -> Iterator[tuple[tuple[int, int | str], tuple[np.ndarray, np.ndarray]]]:
    """Yield ((class, landmark), (dominances, offsets)), with a row (3,) for each case that contains the class."""
    boxes_by_class: dict[int, dict[int, np.ndarray]] = defaultdict(dict)
    for index, case in enumerate(cases):
        for class_id in np.unique(case.classes).tolist():
            boxes_by_class[class_id][index] = case.boxes[case.classes == class_id]
    points: dict[int | str, dict[int, np.ndarray]] = {}
    for class_id, boxes_by_case in boxes_by_class.items():
        volumes = {index: box.get_sizes(boxes).prod(1).sum() for index, boxes in boxes_by_case.items()}
        min_volume = STRAY_FRACTION * np.percentile(list(volumes.values()), 75)
        points[class_id] = {n: _compute_quantiles(boxes_by_case[n]) for n in volumes if volumes[n] >= min_volume}
    class_ids = [class_id for class_id in class_names if class_id in points]
    landmarks: list[int | str] = [*class_ids, BODY_CENTRE, *sorted(set(boxes_by_class) - set(class_ids)), SCAN_CENTRE]
    points[BODY_CENTRE] = {n: c.body_centre[None] for n, c in enumerate(cases) if c.body_centre is not None}
    points[SCAN_CENTRE] = {n: c.extent[None] / 2 for n, c in enumerate(cases)}
    for class_index, class_id in enumerate(class_ids):
        for landmark in landmarks[class_index + 1 :]:
            common_indices = sorted(points[class_id].keys() & points[landmark].keys())
            first, second = points[class_id], points[landmark]
            if common_indices and len(common_indices) >= min(MIN_SHARED_CASES, len(first) / 2, len(second) / 2):
                pairs = np.array([first[n] for n in common_indices]), np.array([second[n] for n in common_indices])
            elif not isinstance(landmark, str):  # the classes occur in separate cases: compare positions in the scan
                centres = [
                    np.array([quantiles.mean(0) / cases[n].extent for n, quantiles in points_by_case.items()])
                    for points_by_case in (first, second)
                ]
                pairs = centres[0][:, None], centres[1][None, :: 1 + len(second) // MAX_POOLED_CASES]
            else:
                continue
            yield (class_id, landmark), (_compute_dominance(*pairs), pairs[0].mean(1) - pairs[1].mean(1))


def _is_one_sided(dominances: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """For each axis of (cases, 3): nearly all cases agree on the side, or most lie at nearly the same offset."""
    votes, median = np.sign(dominances) * (np.abs(dominances) >= MIN_DOMINANCE), np.median(offsets, 0)
    clustered = (votes != 0) & (np.abs(offsets - median) <= CLUSTER_TOLERANCE * np.abs(median))
    return (np.abs(votes.mean(0)) >= MIN_AGREEMENT) | (clustered.mean(0) >= CLUSTER_FRACTION)


def find_sided_names(class_names: Iterable[str], axis: int = LEFT_AXIS) -> list[str]:
    """Return the names that state a side along the standard `axis`, such as `kidney_left`, `ParotidR` or `LV`.

    An abbreviation such as `LV` or `OD` counts only if its counterpart is among `class_names`.
    """
    words_by_name = {name: _split_words(name) for name in class_names}
    known = set(words_by_name.values())
    return [
        name
        for name, words in words_by_name.items()
        if any(map(LATERALITY_PATTERNS[axis].fullmatch, words))
        or (axis == LEFT_AXIS and not known.isdisjoint(_list_counterparts(words)))
    ]


def _split_words(name: str) -> tuple[str, ...]:
    """Split at punctuation and camel case. Digits stay in their word, so the vertebra `L1` states no side."""
    spaced = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", normalize("NFKC", name))
    return tuple(re.findall(r"[^\W_]+", spaced.casefold()))


def _list_counterparts(words: tuple[str, ...]) -> list[tuple[str, ...]]:
    """Return `words` with one word changed to the other side: `l` and `r` swapped at its start or end."""
    opposite = {"l": "r", "r": "l"}
    return [
        (*words[:index], other, *words[index + 1 :])
        for index, word in enumerate(words)
        for other in (
            opposite.get(word[0], word[0]) + word[1:],
            word[:-1] + opposite.get(word[-1], word[-1]),
            COUNTERPART_WORDS.get(word, word),
        )
        if other != word
    ]
