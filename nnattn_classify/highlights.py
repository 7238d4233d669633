"""The words of a report that TieNet highlights."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

PUNCTUATION = frozenset(".,;:!?()[]'\"/|")
REPORT_WORD_COUNT, FINDING_WORD_COUNT = 5, 3
MIN_RELATIVE_EVIDENCE = 0.5  # of a finding's first word


class Highlight(NamedTuple):
    """`position` counts the report's tokens from 1, which tells a word from a negated occurrence of it."""

    label: str
    word: str
    position: int
    evidence: float


def rank_words(words: Sequence[str], scores: np.ndarray) -> list[int]:
    """Return the indices of all words but punctuation, by descending score."""
    return [index for index in np.argsort(-scores, stable=True).tolist() if words[index] not in PUNCTUATION]


def select_report_words(words: Sequence[str], scores: np.ndarray) -> tuple[str, ...]:
    return tuple(dict.fromkeys(words[index] for index in rank_words(words, scores)))[:REPORT_WORD_COUNT]


def select_highlights(label: str, words: Sequence[str], evidence: np.ndarray) -> list[Highlight]:
    """Return the words with the most `evidence` for one finding, or none if no word has any."""
    indices = rank_words(words, evidence)[:FINDING_WORD_COUNT]
    return [
        Highlight(label, words[index], index + 1, round(float(evidence[index]), 3))
        for index in indices
        if evidence[index] > max(MIN_RELATIVE_EVIDENCE * evidence[indices[0]], 0)
    ]
