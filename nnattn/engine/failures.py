"""The cases that could not be predicted, and their rows in scans.csv."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from nnattn_core.errors import Problem
from nnattn_core.files import compute_digest
from nnattn_core.outputs import OutputDirectory
from nnattn_core.outputs.summaries import UNIDENTIFIED_CASE, ScanSummary

FAILURES_KEY = "/failures"  # in the output record; no relative path starts with a slash
MAX_STORED_FILES = 50


class Failure(NamedTuple):
    """`case_id` is None for an input that could not be parsed into a case. `files` are the case's."""

    case_id: str | None
    problem: Problem
    files: Sequence[Path] = ()

    @property
    def storable_cause(self) -> str:
        """A path may name the patient. It may be in `where`, in later lines, or in a library's message in brackets."""
        return re.sub(r" \(.*[/\\].*\)", "", self.problem.cause.partition("\n")[0])


def list_summaries(summaries: Mapping[str, ScanSummary], failures: Sequence[Failure]) -> list[ScanSummary]:
    """Return the rows of scans.csv, with the causes of `failures`."""
    causes = {item.case_id: item.storable_cause for item in failures if item.case_id}
    rows = {
        **summaries,
        **{case: replace(summaries.get(case, ScanSummary(case)), error=causes[case]) for case in causes},
    }
    unidentified = [ScanSummary(UNIDENTIFIED_CASE, error=item.storable_cause) for item in failures if not item.case_id]
    return [*(rows[case] for case in sorted(rows)), *unidentified]


def update_failures(output: OutputDirectory, predicted_ids: Iterable[str], failures: list[Failure]) -> list[Failure]:
    """Record `failures`, and return them after those of earlier calls that were not retried. Hold the record's lock.

    A retry is also recognised by its files, since a DICOM study gets another id once its series is chosen.
    """
    stored, retried_ids = output.record.read_entry(FAILURES_KEY).get("cases", {}), set(predicted_ids)
    hashes = set(map(compute_digest, output.inputs)) if stored else set()
    entries = {
        case: entry for case, entry in stored.items() if case not in retried_ids and hashes.isdisjoint(entry["files"])
    }
    earlier_failures = [Failure(case, Problem(case, entry["cause"], "")) for case, entry in entries.items()]
    for failure in filter(lambda item: item.case_id, failures):
        files = [compute_digest(os.path.realpath(path)) for path in failure.files[:MAX_STORED_FILES]]
        entries[failure.case_id] = {"cause": failure.storable_cause, "files": files}
    if entries != stored:
        output.record.write_entry(FAILURES_KEY, {"cases": entries})
    return earlier_failures + failures
