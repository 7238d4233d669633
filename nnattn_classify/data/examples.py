"""A collection of labelled 2D examples, its settings, and lookup of examples by name."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal
from unicodedata import normalize

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, PositiveInt

from nnattn_core.data.names import normalize_name
from nnattn_core.errors import InputError, format_truncated_list

PAPER_MODES = {"r": "report", "i+r": "image+report", "i+gr": "image+generated", "i": "image"}
Mode = Annotated[
    Literal["report", "image+report", "image+generated", "image"],
    BeforeValidator(lambda name: PAPER_MODES.get(str(name).lower(), str(name).lower())),
]


class ScoreSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    positive: str | None = None
    patient_pattern: str | None = None


class CollectionSettings(ScoreSettings):
    min_cases: PositiveInt | None = None
    mode: Mode | None = None


@dataclass(frozen=True)
class Example:
    """`id` is the image's name in the table. `box` is left, top, right, bottom in pixels.

    `partition` is `train`, `val`, `test` or a fold number if the data set has a predefined split.
    """

    id: str
    image: Path | None
    labels: tuple[str, ...] = ()
    patient: str = ""
    report: str = ""
    box: tuple[float, ...] | None = None
    other_names: tuple[str, ...] = ()
    partition: str = ""


@dataclass(frozen=True)
class Collection:
    """With `multi_label`, a case has any number of labels. `source` is the table or the archive, if any."""

    root: Path
    layout: str
    cases: list[Example]
    multi_label: bool = False
    source: Path | None = None

    @property
    def channels(self) -> list[str]:
        return [kind + "s" for kind in ("image", "report") if any(getattr(case, kind) for case in self.cases)]

    def count_labels(self) -> Counter[str]:
        return Counter(label for case in self.cases for label in case.labels)


def encode_targets(labels: Sequence[Sequence[str]], classes: Sequence[str]) -> np.ndarray:
    """Return a multi-hot matrix of shape (cases, classes)."""
    index_by_key = {normalize_name(name): index for index, name in enumerate(classes)}
    targets = np.zeros((len(labels), len(classes)), bool)
    for row, names in zip(targets, labels):
        row[[index_by_key[key] for key in map(normalize_name, names) if key in index_by_key]] = True
    return targets


class CaseNameIndex:
    """Looks up a case id by a longer or shorter path: `images/a.png`, `a.png` and `a` match each other."""

    def __init__(self, location: object, ids: Iterable[str]) -> None:
        self.location, self.ids_by_path, self.ids_by_suffix = location, defaultdict(list), defaultdict(list)
        for case_id in ids:
            path = self._parse_path(case_id)
            self.ids_by_path[path.parts].append(case_id)
            for parts in {path.parts, (*path.parts[:-1], path.stem)}:
                for start in range(len(parts)):
                    self.ids_by_suffix[parts[start:]].append(case_id)

    @staticmethod
    def _parse_path(name: str) -> PurePosixPath:
        return PurePosixPath(normalize("NFC", name).replace("\\", "/"))

    def find_case(self, name: str) -> str | None:
        path = self._parse_path(name)
        forms = path.parts, (*path.parts[:-1], path.stem)
        suffix_matches = (self.ids_by_path.get(parts[start:]) for start in range(len(path.parts)) for parts in forms)
        matches = (
            self.ids_by_path.get(path.parts)
            or self.ids_by_suffix.get(path.parts)
            or next(filter(None, suffix_matches), [])
        )
        if len(matches) > 1:
            cause = f"has several images that could be {name}: {format_truncated_list(matches)}"
            raise InputError(self.location, cause, "include its directory in the name")
        return next(iter(matches), None)
