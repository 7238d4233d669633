"""Pooling the runs of each model over their seeds, into one group of a comparison or a benchmark."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from nnattn.engine.evaluation import AttentionStatistics
from nnattn.experiments.compared_run import COST_KEYS, ComparedRun
from nnattn.experiments.score_cache import RunScores
from nnattn.experiments.significance import compare_scores
from nnattn_core.errors import format_truncated_list
from nnattn_core.metrics.statistics import to_json_number

SEED_IN_NAME = re.compile(r"[-_./ ]*seed[-_=]?\d+", re.IGNORECASE)

type RunsByModel = Mapping[str, Sequence[ComparedRun]]


def group_runs(runs: Sequence[ComparedRun]) -> dict[str, list[ComparedRun]]:
    """Group the runs that differ only in their seed. A repeated seed is no new sample, so it starts another group."""
    groups, occurrences = defaultdict(list), Counter[object]()
    for run in runs:
        training = run.model_digest, run.path.resolve() if run.seed is None else run.seed
        occurrences[training] += 1
        groups[run.model_digest or run.name, occurrences[training]].append(run)
    names = [_get_shared_name([run.name for run in group]) for group in groups.values()]
    return {
        name if name and names.count(name) == 1 else " + ".join(run.name for run in group): group
        for name, group in zip(names, groups.values())
    }


def _get_shared_name(names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    return os.path.commonprefix([SEED_IN_NAME.sub("", name).lstrip("/") for name in names]).rstrip("-_./ ")  # noqa: RUF071


def build_group(
    models: RunsByModel,
    scores: Mapping[str, RunScores],
    patients: Mapping[str, str],
    class_names: Sequence[str],
) -> dict[str, Any]:
    """`scores` is keyed by run name. `patients` has the scored cases, in their order."""
    task = next(iter(models.values()))[0].task
    by_model = {name: [scores[run.name] for run in runs] for name, runs in models.items()}
    unique_names = [f"{name} ({n})" if class_names.count(name) > 1 else name for n, name in enumerate(class_names, 1)]
    group = compare_scores(task, by_model, list(patients.values()), unique_names)
    for row, runs in zip(group["runs"], models.values()):
        costs = [scores[run.name].cost for run in runs]
        row |= {**costs[0], **{key: _average_cost([cost[key] for cost in costs]) for key in COST_KEYS}}
        row["attention"] = _average_attention([cost.get("attention", {}) for cost in costs])
        row["seeds"] = [run.seed for run in runs]
        row["by_seed"] = [{"seed": run.seed, "run": run.name, **entry} for run, entry in zip(runs, row["by_seed"])]
    values = {name: np.mean([run.values for run in runs], axis=0) for name, runs in by_model.items()}
    group["by_case"] = {
        case: {"patient": patient, "scores": {name: to_json_number(values[name][index]) for name in values}}
        for index, (case, patient) in enumerate(patients.items())
    }
    return group


def _average_cost(values: list[Any]) -> float | None:
    if None in values or len(set(values)) == 1:
        return None if None in values else values[0]
    return round(fmean(values), None if isinstance(values[0], int) else 2)


def _average_attention(seeds: Sequence[AttentionStatistics]) -> AttentionStatistics:
    """Only the gates that every seed has measured are kept."""
    return {
        gate: {key: fmean(seed[gate][key] for seed in seeds) for key in row}
        for gate, row in seeds[0].items()
        if all(gate in seed for seed in seeds)
    }


def list_seed_notes(models: RunsByModel) -> list[str]:
    """Say what the seeds cannot show."""
    notes, single = [], [name for name, runs in models.items() if len(runs) == 1]
    for name, runs in models.items():
        if len({run.model_digest for run in runs}) > 1:
            notes.append(f"The seeds of {name} also differ in their settings or version, which adds to their spread.")
        elif len({run.plan_digest for run in runs}) > 1:
            notes.append(f"A time budget gave the seeds of {name} different plans, which adds to their spread.")
    if single:
        subject = "each model" if len(single) == len(models) else format_truncated_list(single)
        notes.append(f"With one seed, the interval of {subject} covers only the choice of patients.")
    if len(single) > 1:
        notes.append(
            "A verdict between two single trainings holds for those networks and not for their methods: another seed "
            "may reverse it. Train three seeds or more, as with benchmark --seeds 0,1,2."
        )
    if 0 < len(single) < len(models):
        notes.append("Against a model with several seeds, a single training is assumed to vary as much as those do.")
    if any(len(runs) == 2 for runs in models.values()):
        notes.append("Two seeds say little about their variance, so the intervals are wide. A third narrows them most.")
    return notes
