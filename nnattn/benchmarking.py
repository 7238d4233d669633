"""`nnattn benchmark`: from data sets and a list of models to one table."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, Unpack

from nnattn.experiments.datasets import prepare_sources
from nnattn.experiments.planning import DatasetExperiment, plan_experiments
from nnattn.experiments.pooling import build_group, list_seed_notes
from nnattn.experiments.recipes import PublishedScores, get_recipe
from nnattn.experiments.reports import BENCHMARK_FILES, write_benchmark
from nnattn.experiments.runs import NamedRun, build_scoring_options
from nnattn.experiments.score_cache import RunScores, load_or_compute_scores, score_held_out_cases
from nnattn.experiments.transfer import Transfer
from nnattn.experiments.variants import parse_seeds, parse_variants, resolve_options
from nnattn.fanout import train_all
from nnattn.report.pages import read_histories
from nnattn_core.data.splits import FOLD_COUNT
from nnattn_core.errors import InputError
from nnattn_core.outputs import OutputDirectory
from nnattn_core.process_state import preserve_process_state
from nnattn_core.progress import print_status

type Models = Mapping[str, list[NamedRun]]


class TrainingArguments(TypedDict, total=False):
    """The keywords of `nnattn.train` that apply to every run of a benchmark."""

    folds: str | int | Sequence[int | str] | None
    time: str | float | None
    steps: int | None
    splits: str | Path | None
    preset: str | None
    settings: Mapping[str, Any] | None
    device: str | None
    seed: int
    cache: str | Path | None


@preserve_process_state()
def benchmark(
    datasets: str | Path | Sequence[str | Path],
    *,
    out: str | Path,
    models: str | Sequence[str] | None = None,
    seeds: str | int | Sequence[int] | None = None,
    recipe: str | None = None,
    transfer: str | Path | None = None,
    slurm: Mapping[str, Any] | None = None,
    **training_arguments: Unpack[TrainingArguments],
) -> dict[str, Any]:
    """Cross-validate each model on each data set, in `out/<data set>/<model>`. A repeated call resumes.

    A model may carry settings, as in `attention-unet:gates=2`. With `seeds`, each model is trained once for each, in
    `<model>-seed<n>`, and the intervals and verdicts cover the variance between those trainings.
    `models` are names with optional settings, such as `unet,attention-unet:gates=2`.
    `slurm` and `training_arguments` are as in `nnattn.train`.
    With a `recipe`, `datasets` are its downloads, and the other arguments override its choices.
    With `transfer`, the runs are also scored on that data set. Return the content of `out/benchmark.json`.
    """
    paths, out = list(map(Path, [datasets] if isinstance(datasets, str | Path) else datasets)), Path(out)
    if not paths:
        raise InputError("benchmark", "has no data set", "pass at least one")
    definition = get_recipe(recipe) if recipe else None
    variants = parse_variants(definition.models if definition and models is None else models)
    options = resolve_options(training_arguments, slurm, variants, parse_seeds(seeds))
    OutputDirectory(out).require_replaceable(BENCHMARK_FILES)
    sources, target = prepare_sources(paths, definition, out, options.settings)
    experiments = plan_experiments(sources, variants, options, out, Path(transfer) if transfer else target)

    trainings = [
        training
        for experiment in experiments
        for training in experiment.prepare_trainings()
        if not experiment.is_scored(training["out"])
    ]
    print_status(f"Benchmark: {len(trainings)} unfinished training(s) on {len(experiments)} data set(s), in {out}")
    if trainings:
        train_all(trainings, slurm)

    groups, notes = [], []
    for experiment in experiments:
        experiment.write_baseline_runs()
        experiment_groups, experiment_notes = _score_experiment(experiment)
        groups += experiment_groups
        notes += experiment_notes
    result: dict[str, Any] = {
        "recipe": recipe,
        "budget": options.describe_budget(variants),
        "groups": groups,
        "notes": list(dict.fromkeys(notes)),
    }
    write_benchmark(out, result)
    print_status(f"Report: {out / 'benchmark.html'}")
    return result


def _score_experiment(experiment: DatasetExperiment) -> tuple[list[dict[str, Any]], list[str]]:
    """Return a data set's table groups, and notes. In a group, runs of one task are scored on the same cases."""
    groups, notes, published = [], _list_setup_notes(experiment), _get_published_scores(experiment)
    if isinstance(published, str):
        notes.append(f"No published score is shown for {experiment.name}: {published}.")
    for task in dict.fromkeys(variant.task for variant in experiment.variants):
        variants = [variant for variant in experiment.variants if variant.task is task]
        models = {variant.name: experiment.list_runs(variant) for variant in variants}
        groups.append(_score_held_out_cases(experiment, models, ""))
        if isinstance(published, PublishedScores) and published.convention in task.conventions:
            rows = [
                {"name": f"{name} (published)", "scores": {published.metric: score}, "intervals": {}}
                for name, score in published.scores.items()
            ]
            group = _score_held_out_cases(experiment, models, published.scope, convention=published.convention)
            groups.append(group | {"published": rows})
            notes.append(f"Published scores, from {published.source}, are for other folds and a full schedule on GPUs.")
        trained = {variant.name: models[variant.name] for variant in variants if not variant.is_baseline}
        if (transfer := experiment.transfer) and trained:
            classes, class_ids = transfer.pair.source.dataset.rule.classes, list(transfer.pair.class_map)
            class_names, target_name = [classes[class_id] for class_id in class_ids], transfer.directory.name
            names = ", ".join(class_names)
            if len(class_ids) < len(classes):  # the in-domain scores that correspond to the transferred ones
                groups.append(_score_held_out_cases(experiment, models, f"{names} only", class_ids=class_ids))
            scores = {run.name: _score_transfer(experiment, transfer, run) for runs in trained.values() for run in runs}
            patients = {case.id: patient for case, patient in zip(transfer.pair.target.cases, transfer.patients)}
            group = build_group(trained, scores, patients, class_names)
            groups.append(_label_group(experiment, group, f"{names} transferred to {target_name}") | {"folds": []})
            notes.append(f"Scores in {target_name} are of the ensemble of each run's folds, with no tuning.")
        notes += list_seed_notes(models)
    if other_seeds := experiment.list_other_seeds():
        all_seeds = ",".join(map(str, sorted([*other_seeds, *experiment.options.seeds])))
        notes.append(f"{experiment.name} also has runs of other seeds. To include them, pass --seeds {all_seeds}.")
    return groups, notes


def _list_setup_notes(experiment: DatasetExperiment) -> list[str]:
    name, arguments, source = experiment.name, experiment.options.arguments, experiment.source
    presets = {variant.name: variant.build_arguments(arguments, source)["preset"] for variant in experiment.variants}
    models = [model for model, preset in presets.items() if preset]
    notes = [f"On {name}, the preset {presets[models[0]]} sets {', '.join(models)}."] if models else []
    return notes + experiment.variants[0].task.get_comparator().list_dataset_notes(name, experiment.dataset.metadata)


def _score_held_out_cases(experiment: DatasetExperiment, models: Models, scope: str, **options: Any) -> dict[str, Any]:
    metadata, folds, cache = experiment.dataset.metadata, experiment.folds, experiment.options.config.cache_directory
    runs = [run for seed_runs in models.values() for run in seed_runs]
    scoring_options = build_scoring_options(runs, **options)
    patients = {case: experiment.dataset.patients[case] for case in runs[0].get_prediction_paths(folds)}
    scores = {run.name: score_held_out_cases(run, folds, metadata, patients, scoring_options, cache) for run in runs}
    class_names = runs[0].task.get_comparator().list_class_names(metadata, scoring_options.class_ids)
    return _label_group(experiment, build_group(models, scores, patients, class_names), scope)


def _score_transfer(experiment: DatasetExperiment, transfer: Transfer, run: NamedRun) -> RunScores:
    return load_or_compute_scores(
        experiment.options.config.cache_directory,
        run,
        experiment.folds,
        (run.content, read_histories(run.run), transfer.pair.target.digest, transfer.pair.class_map),
        transfer.patients,
        lambda: sorted((transfer.directory / run.name).rglob("[!.]*")),
        lambda: transfer.score_run(run, experiment.options.local_device),
    )


def _label_group(experiment: DatasetExperiment, group: dict[str, Any], scope: str) -> dict[str, Any]:
    """A row's `run` is that of its first seed, relative to `out`."""
    name = experiment.name
    for row in group["runs"]:
        for entry in row["by_seed"]:
            entry["run"] = f"{name}/{entry['run']}"
        row["run"] = row["by_seed"][0]["run"]
    title = ", ".join(filter(None, (name, group["job"], scope)))
    return {"title": title, "dataset": name, "scope": scope, "folds": experiment.folds, **group, "published": []}


def _get_published_scores(experiment: DatasetExperiment) -> PublishedScores | str | None:
    """Return the recipe's published scores, or the reason why they are not comparable."""
    published, dataset = experiment.source.published, experiment.dataset
    if not isinstance(published, PublishedScores):
        return published
    rule, case_count = dataset.metadata.dataset.rule, len(dataset.patients)
    validation_cases = {case for fold in experiment.folds for case in dataset.splits[int(fold)]["val"]}
    if case_count != published.case_count:
        return f"it is for {published.case_count} cases, and this download has {case_count}"
    if len(experiment.folds) != FOLD_COUNT or len(validation_cases) != case_count:
        return f"it is for {FOLD_COUNT} folds that hold out every case"
    if rule.skipped or rule.one_box_per_label:
        return "the settings change which objects count"
    return published
