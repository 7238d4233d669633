"""A run's bootstrapped scores, which are cached so that adding a seed or a model scores only the new runs."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np

from nnattn.engine.evaluation import CaseScores, ScoringOptions
from nnattn.experiments.compared_run import ComparedRun
from nnattn_core import __version__
from nnattn_core.files import compute_digest, write_atomically
from nnattn_core.metrics.statistics import RESAMPLE_COUNT, draw_bootstrap_samples
from nnattn_core.progress import print_status

CACHE_SUBDIRECTORY = "scores"


class RunScores(NamedTuple):
    """The `metrics` on all cases, and their `samples` in the bootstrap. `cost` is that of `compute_cost`."""

    metrics: Mapping[str, float]
    samples: Mapping[str, np.ndarray]
    values: np.ndarray
    example_scores: np.ndarray
    cost: Mapping[str, Any] = {}  # cached too, since counting parameters may build the network


def bootstrap_scores(scores: CaseScores, patients: Sequence[str]) -> RunScores:
    samples = draw_bootstrap_samples(scores.compute_metrics, patients, RESAMPLE_COUNT)
    return RunScores(scores.compute_metrics(np.ones(len(patients))), samples, scores.values, scores.example_scores)


def score_held_out_cases(
    run: ComparedRun, folds: list[str], metadata: Any, patients: Mapping[str, str], options: ScoringOptions, cache: Path
) -> RunScores:
    paths = run.get_prediction_paths(folds)
    class_names = run.task.get_comparator().list_class_names(metadata, options.class_ids)
    return load_or_compute_scores(
        cache,
        run,
        folds,
        (list(paths), metadata.digest, class_names, options),
        [patients[case] for case in paths],
        lambda: run.list_scored_files(paths),
        lambda: run.score_cases(paths, metadata, options),
    )


def load_or_compute_scores(
    cache: Path,
    run: ComparedRun,
    folds: list[str],
    key: object,
    patients: Sequence[str],
    list_files: Callable[[], Iterable[Path]],
    score_cases: Callable[[], CaseScores],
) -> RunScores:
    """`key` holds all else that the scores depend on. An entry is stale once a file of `list_files` has changed."""
    class_metrics = run.task.get_comparator().class_metrics
    digest = compute_digest(__version__, class_metrics, run.path.resolve(), folds, key, patients)
    path = cache / CACHE_SUBDIRECTORY / f"{digest}.npz"
    with suppress(OSError, ValueError, KeyError, EOFError, BadZipFile), path.open("rb") as file, np.load(file) as entry:
        if entry["state"] == _digest_file_states(list_files()):
            metrics, samples = (dict(zip(entry["keys"].tolist(), entry[name])) for name in ("metrics", "samples"))
            return RunScores(metrics, samples, entry["values"], entry["example_scores"], json.loads(str(entry["cost"])))
    print_status(f"Scoring {run.name}")
    scores = bootstrap_scores(score_cases(), patients)._replace(cost=run.compute_cost(folds))
    with write_atomically(path) as temporary_path:
        np.savez(
            temporary_path,
            state=_digest_file_states(list_files()),
            keys=list(scores.metrics),
            metrics=list(scores.metrics.values()),
            samples=[scores.samples[metric] for metric in scores.metrics],
            values=scores.values,
            example_scores=scores.example_scores,
            cost=json.dumps(scores.cost),
        )
    return scores


def _digest_file_states(paths: Iterable[Path]) -> str:
    states = []
    for path in paths:
        with suppress(FileNotFoundError):
            status = path.stat()
            states.append((path.name, status.st_size, status.st_mtime_ns))
    return compute_digest(states)
