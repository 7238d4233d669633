"""`nnattn compare`: paired tests of runs on the same held-out cases."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nnattn.engine.evaluation import Panel, ScoringOptions
from nnattn.experiments.compared_run import ComparedRun
from nnattn.experiments.pooling import RunsByModel, build_group, group_runs, list_seed_notes
from nnattn.experiments.reports import COMPARISON_FILES, write_comparison
from nnattn.experiments.runs import (
    build_scoring_options,
    find_shared_folds,
    list_training_splits,
    locate_dataset,
    open_runs,
    read_shared_dataset,
)
from nnattn.experiments.score_cache import RunScores, score_held_out_cases
from nnattn.report.summaries import format_difference
from nnattn_core.data.patients import find_leaked_patients
from nnattn_core.errors import InputError, format_truncated_list
from nnattn_core.files import validate_output_path
from nnattn_core.metrics.statistics import DECIMALS
from nnattn_core.outputs import OutputDirectory
from nnattn_core.process_state import preserve_process_state
from nnattn_core.progress import print_status
from nnattn_core.runs import get_cache_directory

EXAMPLE_COUNT = 6


@preserve_process_state()
def compare(
    runs: Sequence[str | Path],
    *,
    out: str | Path,
    dataset: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    cache: str | Path | None = None,
) -> dict[str, Any]:
    """Compare every pair of models on the held-out cases of the folds that all `runs` have finished.

    Runs that differ only in their seed are pooled as one model.
    `dataset` is needed only if it has moved since training. `settings` may hold a `patient_pattern`, for runs that
    were trained without one. `cache` is as in `nnattn.train`. Return the content of `out/comparison.json`.
    """
    if isinstance(runs, str | Path) or len(runs) < 2:
        raise InputError("compare", "needs at least two runs", "pass the --out directories of `nnattn train`")
    named_runs, out = open_runs(list(map(Path, runs))), Path(out)
    folds, first = find_shared_folds(named_runs), named_runs[0]
    OutputDirectory(out).require_replaceable(COMPARISON_FILES)
    dataset_path = Path(dataset) if dataset else locate_dataset(named_runs)
    validate_output_path(out, dataset_path)
    cache_directory = get_cache_directory(Path(cache) if cache else None)
    reference = read_shared_dataset(named_runs, dataset_path, cache_directory, settings or {})
    metadata, cases = reference.metadata, list(first.get_prediction_paths(folds))
    patients = {case: reference.patients[case] for case in cases}

    options, models = build_scoring_options(named_runs), group_runs(named_runs)
    scores = {
        run.name: score_held_out_cases(run, folds, metadata, patients, options, cache_directory) for run in named_runs
    }
    class_names, notes = first.task.get_comparator().list_class_names(metadata, ()), list_seed_notes(models)
    group = build_group(models, scores, patients, class_names)
    if len(models) == 1:
        models = {run.name: [run] for run in named_runs}
        group = _add_seed_pairs(group, build_group(models, scores, patients, class_names))
    notes = _list_run_notes(named_runs, folds, group["runs"]) + notes
    if leaked := find_leaked_patients(reference.patients, list_training_splits(named_runs, folds, reference.patients)):
        names = format_truncated_list(leaked)
        notes.append(f"A fold both trains and validates on {names}, so all these scores are too high.")
    if group["patients"] == len(cases):
        notes.append("Each case counts as one patient. If a patient has several cases, pass --set patient_pattern.")
    result = {"dataset": metadata.dataset.root.resolve().name, "folds": folds, **group, "notes": notes}
    write_comparison(out, result, _build_examples(models, scores, metadata, folds, options))
    print_status(f"Report: {out / 'comparison.html'}")
    return result


def _add_seed_pairs(pooled: Mapping[str, Any], separate: dict[str, Any]) -> dict[str, Any]:
    """With only one model, show its seeds and their differences before their mean. Chance makes no seed better."""
    key, (row,) = pooled["score"], pooled["runs"]
    for pair in separate["pairs"]:
        difference = format_difference(pair["differences"][key], pair["intervals"][key])
        verdict = f"{pair['first']} and {pair['second']} differ only in their seed, by {difference}."
        pair |= {"better": None, "verdict": verdict}
    return separate | {"runs": [*separate["runs"], row | {"name": f"{row['name']} (mean)"}]}


def _list_run_notes(runs: Sequence[ComparedRun], folds: list[str], rows: list[dict[str, Any]]) -> list[str]:
    notes = [note for run in runs for note in run.list_notes()]
    for run in runs:
        if unshared := [fold for fold in run.paths_by_fold if fold not in folds]:
            notes.append(f"Fold {', '.join(unshared)} of {run.name} is left out, since not every run has finished it.")
    counts = {row["name"]: row["training_cases"] for row in rows if row["training_cases"] is not None}
    for name, count in counts.items():
        if count < (max_count := max(counts.values())):
            notes.append(f"{name} trained on fewer cases: {count:g} per fold, against {max_count:g}.")
    return list(dict.fromkeys(notes))


def _build_examples(
    models: RunsByModel, scores: Mapping[str, RunScores], metadata: Any, folds: list[str], options: ScoringOptions
) -> dict[str, list[Panel]]:
    """Return the panels of the cases with the largest range of scores across the models. They show the first seeds."""
    means = [np.mean([scores[run.name].example_scores for run in runs], axis=0) for runs in models.values()]
    ranges, shown = np.ptp(means, axis=0).round(DECIMALS), {name: runs[0] for name, runs in models.items()}
    if not (indices := np.argsort(-ranges, kind="stable")[: min(EXAMPLE_COUNT, np.sum(ranges > 0))].tolist()):
        return {}
    predictions, examples = {}, {}
    for name, run in shown.items():
        items = list(run.get_prediction_paths(folds).items())
        paths = dict(items[index] for index in indices)
        predictions[name] = dict(zip(paths, run.score_cases(paths, metadata, options).predictions))
    for case, index in zip(paths, indices):
        case_predictions = {name: predictions[name][case] for name in shown}
        case_scores = {name: scores[run.name].example_scores[index] for name, run in shown.items()}
        examples[case] = run.task.get_comparator().build_panels(metadata, case, case_predictions, case_scores)
    return examples
