"""`nnattn check`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nnattn.engine.config import parse_settings
from nnattn.engine.leakage import describe_duplicates
from nnattn.tasks import find_dataset_reader
from nnattn_core.io.unused import collect_unused
from nnattn_core.process_state import preserve_process_state


@preserve_process_state()
def check(
    dataset: str | Path, *, splits: str | Path | None = None, settings: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Read every case and describe the data set, or raise `InputError` with all its problems.

    `splits` is a file of folds, and `settings` has the keys of `--set` that `train` would read the data set with.
    The result has the `layout`, `cases`, `classes`, `patients`, `validation_cases` by fold, and the `unused` inputs.
    For named structures it also has the table of `structures`, each case's `unknown_classes`, and the `overlaps`.
    Nothing is written but the index of a DICOM tree, to the cache.
    """
    with collect_unused() as unused:
        reader = find_dataset_reader(path := Path(dataset))
        data_settings = parse_settings(reader.settings_type, settings)
        partitioned = reader.read_dataset(path, data_settings, Path(splits) if splits else None, None)
        return reader.summarise_dataset(partitioned) | {
            "twins": partitioned.duplicate_groups,
            "split_file": partitioned.split_file and str(partitioned.split_file),
            "patients": len(set(partitioned.patients.values())),
            "patient_sources": partitioned.get_patient_evidence().describe_sources(),
            "validation_cases": [len(split["val"]) for split in partitioned.splits],
            "unused": unused,
        }


def format_dataset_summary(path: Path, summary: Mapping[str, Any]) -> str:
    """Format what `check` returned for the data set at `path`."""
    lines, default_origin = find_dataset_reader(path).format_summary(summary)
    counts, origin = summary["validation_cases"], summary["split_file"] or default_origin
    lines.append(f"  {summary['patients']} patients; cases held out in each fold: {counts}, from {origin}")
    sources = summary["patient_sources"] or ["no table, column or name, so each case counts as one patient"]
    lines += [f"  Patients from {source}" for source in sources]
    return "\n".join([*lines, *map(describe_duplicates, summary["twins"])])
