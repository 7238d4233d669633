"""Choosing the series of a study: by the `series` setting, by the labels' references, or because it is the only one."""

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from nnattn_core.data.names import group_by, normalize_name
from nnattn_core.errors import InputError
from nnattn_core.io.dicom.files import translate_dicom_errors
from nnattn_core.io.dicom.series import Series
from nnattn_core.io.unused import report_unused

EVERY_SERIES = "all"
MODALITIES_BY_NAME = {"ct": "CT", "mr": "MR", "mri": "MR", "pt": "PT", "pet": "PT", "nm": "NM", "us": "US"}
LOCALIZER_DESCRIPTION = re.compile(r"locali[sz]er|scout|survey|topogram|surview", re.IGNORECASE)
MAX_LISTED_SERIES = 20
REMEDY = (
    "choose with --set series=X, where X is a modality, a series number or a part of the description; "
    "give X,Y for two channels, 'X|Y' for alternatives, or all to make each series a case"
)


def parse_selectors(value: object) -> list[str]:
    """Return the value of the `series` setting as one selector for each channel."""
    selectors = [str(item).strip() for item in (value if isinstance(value, list | tuple) else str(value).split(","))]
    if not selectors or not all(selectors):
        raise InputError("--set series", f"cannot be {value!r}", REMEDY)
    return selectors


@dataclass(frozen=True)
class SeriesChoice:
    """How `predict` chooses series. `selectors` are those of its command, or else the run's if `is_inherited`.

    `channel_names` are the model's. A model that `was_trained_on_dicom` never names a case after its directory.
    """

    selectors: Sequence[str] = ()
    is_inherited: bool = False
    channel_names: Sequence[str] = ()
    was_trained_on_dicom: bool = False

    @staticmethod
    def from_run(
        record: Mapping[str, Any], selectors: Sequence[str] | None = None, channel_names: Sequence[str] = ()
    ) -> "SeriesChoice":
        """`record` is the content of run.json or export.json."""
        is_dicom = bool(record.get("dicom"))
        stored = record.get("series") or record.get("request", {}).get("series") or ()
        return SeriesChoice(selectors or (stored if is_dicom else ()), not selectors, channel_names, is_dicom)

    @property
    def modalities(self) -> list[str | None]:
        return [MODALITIES_BY_NAME.get(name.casefold()) for name in self.channel_names]


class Candidate(NamedTuple):
    """A series with those fields of its header that the index does not store. They must not enter an output."""

    series: Series
    number: str = ""
    description: str = ""
    protocol: str = ""
    patient_id: str = ""
    patient_name: str = ""

    def format_row(self) -> str:
        series, suffix = self.series, f"#{self.series.part}" * bool(self.series.part)
        size = " x ".join(map(str, (*series.shape, len(series.frames))))
        thickness = series.layout.affine[:3, 2] @ series.directions[:, 2]
        text = self.description or self.protocol
        return f"{self.number or '-'}{suffix:<4} {series.modality:<3} {text!r}, {size}, {thickness:.3g} mm, {series.id}"


def read_candidate(series: Series) -> Candidate:
    keywords = ("SeriesNumber", "SeriesDescription", "ProtocolName", "PatientID", "PatientName")
    try:
        with translate_dicom_errors(series.directory):
            header = series.read_header()
            values = [header.get(keyword) for keyword in keywords]
            return Candidate(series, *("" if value is None else str(value).strip() for value in values))
    except InputError:  # reported if the series is read
        return Candidate(series)


def group_studies(series: Iterable[Series]) -> list[list[Candidate]]:
    """PatientID counts too, since some writers give all their studies one UID."""
    candidates = map(read_candidate, series)
    return list(group_by(candidates, lambda item: (item.series.study_uid or item.series.id, item.patient_id)).values())


def match_selector(selector: str, study: Sequence[Candidate]) -> list[Candidate]:
    """Return the matches of the first alternative that has any. A whole field takes precedence over a part of one."""
    for alternative in selector.split("|"):
        text, _, part = alternative.strip().rpartition("#")
        text, part = (text, part) if "#" in alternative and part.isdecimal() else (alternative.strip(), "")
        key = normalize_name(text)
        candidates = [item for item in study if not part or item.series.part == int(part)]
        if key in MODALITIES_BY_NAME:
            matches = [item for item in candidates if item.series.modality == MODALITIES_BY_NAME[key]]
        else:
            matches = [item for item in candidates if key in (EVERY_SERIES, "", *_list_fields(item))]
        if not matches and not key.isdecimal() and key not in MODALITIES_BY_NAME:
            pattern = f"*{key.replace('[', '[[]')}*"
            matches = [item for item in candidates if fnmatchcase(normalize_name(item.description), pattern)]
            matches = matches or [item for item in candidates if fnmatchcase(normalize_name(item.protocol), pattern)]
        if matches:
            return matches
    return []


def _list_fields(candidate: Candidate) -> list[str]:
    series = candidate.series
    number = candidate.number.lstrip("0") or candidate.number[:1]
    description = normalize_name(candidate.description or candidate.protocol)
    return [number, description, series.modality.lower(), series.uid, series.id]


def exclude_auxiliary_series(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Drop single slices and unmarked localizers, unless nothing else remains."""
    volumes = [item for item in candidates if len(item.series.frames) > 1] or list(candidates)
    return [item for item in volumes if not LOCALIZER_DESCRIPTION.search(item.description)] or volumes


def choose_series(
    study: Sequence[Candidate], selectors: Sequence[str], labelled: Collection[Series]
) -> list[tuple[Series, ...]]:
    """Return the channels of each case in `study`. Raise `InputError` unless `selectors` and `labelled` decide them."""
    channels = []
    for selector in selectors or [""]:
        if not (matches := match_selector(selector, study)):
            raise build_choice_error(study, f"has no series that matches '{selector}'")
        if selector.lower() == EVERY_SERIES and len(selectors) == 1:
            return [(item.series,) for item in exclude_auxiliary_series(matches)]
        referenced = [item for item in matches if item.series in labelled]
        if referenced and len(selectors) <= 1:
            return [(item.series,) for item in referenced]
        if len(matches := referenced or exclude_auxiliary_series(matches)) > 1:
            qualifier = f"that match '{selector}'" if selector else "that could be the scan"
            raise build_choice_error(matches, f"has {len(matches)} series {qualifier}")
        channels.append(matches[0].series)
    if len(set(channels)) < len(channels):
        raise build_choice_error(study, f"gives one series for several of the channels {', '.join(selectors)}")
    return [tuple(channels)]


def build_choice_error(candidates: Sequence[Candidate], cause: str, remedy: str = REMEDY) -> InputError:
    ordered = sorted(candidates, key=lambda item: (len(item.number), item.number, item.series.part))
    rows = [item.format_row() for item in ordered[:MAX_LISTED_SERIES]]
    rows += [f"and {len(ordered) - len(rows)} more"] * (len(ordered) > len(rows))
    directory = os.path.commonpath([os.path.abspath(item.series.directory) for item in candidates])
    return InputError(f"The study in {directory}", "\n    ".join([cause, *rows]), remedy)


def choose_in_studies(
    studies: Sequence[Sequence[Candidate]], selectors: Sequence[str], labelled: Collection[Series]
) -> tuple[list[tuple[Series, ...]], list[tuple[Sequence[Candidate], InputError]]]:
    """Return the channels of all cases, and the studies that fail. A study of other modalities is in neither list."""
    cases, failures = [], []
    for study in studies:
        try:
            cases += choose_series(study, selectors, labelled)
        except InputError as error:
            failures.append((study, error))
    if selectors and (modalities := {series.modality for channels in cases for series in channels}):
        failures = [item for item in failures if any(other.series.modality in modalities for other in item[0])]
    return cases, failures


def report_unused_series(root: Path, series: Iterable[Series], reason: str) -> None:
    names = [
        f"{os.path.relpath(item.directory, root)} ({item.modality}, {len(item.frames)} slices, {item.id})"
        for item in series
    ]
    report_unused(root, "DICOM series", sorted(names), reason)
