"""Planning a run, then fitting, saving and validating its folds. All ranks of a launch execute this together."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from nnattn.engine.aggregation import aggregate_folds
from nnattn.engine.config import TrainingConfig
from nnattn.engine.context import TrainingContext, build_training_context
from nnattn.engine.leakage import MANIFEST_NAME, TrainingManifest, build_manifest
from nnattn.engine.task import Stage
from nnattn.engine.tracking import Tracker, track_run
from nnattn_core.device import get_memory_gb, measure_convolution_gflops, tune_convolutions
from nnattn_core.errors import InputError
from nnattn_core.files import remove_partials, write_json
from nnattn_core.io.checkpoints import write_weights
from nnattn_core.io.split_files import Split
from nnattn_core.plans import Budget
from nnattn_core.progress import print_status, show_progress
from nnattn_core.runs import Fold
from nnattn_core.training import ranks
from nnattn_core.training.launching import init_process_group, select_local_device
from nnattn_core.training.loop import calibrate_step_count, fit
from nnattn_core.training.validation import TIME_FRACTION

DEFAULT_CPU_SECONDS = 40 * 60  # for all folds together, so that the whole command ends within an hour
USABLE_MEMORY_FRACTION = 0.9


def run_cross_validation(config: TrainingConfig, assigned_fold: str | None = None) -> dict[str, Any]:
    """Train the folds of `config` and return the run's scores.

    A submitted job trains only `assigned_fold`, and waits if another process has locked that fold.
    """
    with init_process_group(), track_run(config) as tracker:
        context = build_training_context(config, select_local_device(config.device))
        run, trainer, splits_by_fold = context.run, context.trainer, context.splits_by_fold
        identity = run.path.resolve(), config.stored_request, splits_by_fold, context.dataset.metadata.digest
        ranks.require_equal_across_ranks(identity)
        names = [assigned_fold] if assigned_fold else list(splits_by_fold)
        tracker.report.folds, tracker.report.activity = names, "Planning"
        with ranks.lock_on_rank_zero(run.lock):
            if not ranks.broadcast_from_rank_zero(lambda: run.exists):
                _create_run(context)
            plan = ranks.broadcast_from_rank_zero(partial(_read_plan, context))
        ranks.validate_batch_size(plan["batch_size"]["value"])
        description = trainer.open_run(run, context.dataset)
        print_status(f"Plan: {plan['steps']['value']} steps of {description}, on {context.device}")
        print_status(f"Follow the training in {run.report}")
        trainer.prepare_data()

        for name in names:
            fold = run.get_fold(name)
            with (
                ranks.lock_on_rank_zero(partial(fold.lock, wait=bool(assigned_fold))),
                tracker.report.follow_fold(name, len(trainer.list_stages(fold))),
            ):
                _run_fold(context, tracker, fold, splits_by_fold[name])
            if name != names[-1] and ranks.broadcast_from_rank_zero(partial(run.has_scored, name)):
                continue
            with ranks.lock_on_rank_zero(run.lock):  # after each fold, so that a long run has a report early
                scores = ranks.broadcast_from_rank_zero(partial(_score_run, context))
        print_status(f"Report: {run.report}")
        return scores


def validate_training_config(config: TrainingConfig, device: torch.device | None) -> None:
    """Raise what training would raise before its first step, without creating the run.

    `device` is None if another machine trains. The plan depends on the device, so it is then not checked.
    """
    context = build_training_context(config, device or torch.device("cpu"))
    if not context.adopt_existing_run() and device:
        try:
            _plan_run(context, config.seconds, calibrate=False)
        except InputError as error:  # a planner's message does not name the run
            first, *others = (item._replace(where=f"{item.where} for {config.out}") for item in error.problems)
            raise InputError(*first, *others) from error


def _plan_run(context: TrainingContext, seconds: float | None, calibrate: bool = True) -> dict[str, Any]:
    trainer, metadata, device = context.trainer, context.dataset.metadata, context.device
    gflops = ranks.broadcast_from_rank_zero(lambda: measure_convolution_gflops(device) if seconds else 0.0)
    memory_gb = USABLE_MEMORY_FRACTION * min(ranks.all_gather_object(get_memory_gb(device) or math.inf))
    budget = Budget(device.type == "cuda", memory_gb, seconds, gflops, context.config.settings.steps)
    model: Any = ranks.broadcast_from_rank_zero(partial(trainer.plan_model, metadata, budget))
    model = replace(model, plan=ranks.adjust_batch_size(model.plan, context.config.settings.plan_overrides))
    if seconds and calibrate:
        trial, stage_count = trainer.build_trial(model, metadata)
        stage_seconds = (1 - TIME_FRACTION) * seconds / stage_count  # the rest is for validation
        plan = calibrate_step_count(model.plan, trial.module, trial.batches, device, stage_seconds)
        model = replace(model, plan=plan)
    return trainer.serialise_model(model, metadata)


def _create_run(context: TrainingContext) -> None:
    config, seconds = context.config, context.config.seconds
    has_limit = seconds is not None or config.settings.steps is not None or context.trainer.has_schedule
    if not has_limit and context.device.type == "cpu":
        seconds = DEFAULT_CPU_SECONDS / len(context.splits_by_fold)
        print_status(f"On a CPU, training takes {seconds / 60:.3g} minutes a fold to end within the hour; see --time.")
    model_content = _plan_run(context, seconds)
    if ranks.is_rank_zero():
        content = {"model": config.model, "seed": config.seed, "request": config.stored_request}
        context.run.create(content | context.dataset.metadata.record | model_content)


def _read_plan(context: TrainingContext) -> dict[str, Any]:
    context.adopt_run()
    remove_partials(context.run.path)
    plan = context.run.read()["plan"]
    if not (path := context.run.path / "plan.json").exists():
        write_json(path, plan)
    return plan


def _run_fold(context: TrainingContext, tracker: Tracker, fold: Fold, split: Split) -> None:
    """Do the part of training and validation that earlier calls have not finished."""
    trainer, guard = context.trainer, context.guard
    split = split | {"train": trainer.select_training_cases(fold, split["train"])}
    if ranks.is_rank_zero() and not (fold.path / MANIFEST_NAME).exists():
        manifest = build_manifest(split["train"], guard.patients, guard.digests_by_case)
        if source := trainer.source:  # the weights also depend on its training cases
            manifest |= source.find_manifest(context.dataset, guard, fold.name) or TrainingManifest(is_complete=False)
        manifest.write(fold.path)
    for stage in trainer.list_stages(fold):
        if not ranks.broadcast_from_rank_zero(stage.weights.exists):
            _fit_stage(context, tracker, fold, split, stage)
        ranks.broadcast_from_rank_zero(partial(stage.checkpoint.unlink, missing_ok=True))
    ranks.broadcast_from_rank_zero(partial(trainer.finish_training, fold))
    _validate_fold(context, fold, split)
    ranks.barrier()


def _fit_stage(context: TrainingContext, tracker: Tracker, fold: Fold, split: Split, stage: Stage) -> None:
    """Save the weights of the last step, so that the validation cases select nothing."""
    module, batches, save, probe, extra_history, validator = context.trainer.build_components(fold, split, stage)
    title = ", ".join(filter(None, [f"Training fold {fold.name}", stage.name]))
    stages = context.trainer.list_stages(fold)
    with tracker.track_stage(fold, stages.index(stage), len(stages), module.config.steps) as publish:
        history = fit(module, batches, context.device, stage.checkpoint, title, probe, validator, publish)
    if ranks.is_rank_zero():
        if stage == stages[-1]:
            del history["measurements"]  # they are in history.csv
            write_json(fold.history, history | dict(extra_history))
        (save or partial(write_weights, stage.weights))(module.network)


def _validate_fold(context: TrainingContext, fold: Fold, split: Split) -> None:
    trainer, paths = context.trainer, fold.get_prediction_paths(context.config.task.prediction_name, split["val"])
    pending = ranks.broadcast_from_rank_zero(lambda: [case for case, path in paths.items() if not path.exists()])
    if not pending:
        return
    ranks.broadcast_from_rank_zero(partial(trainer.prepare_validation, fold, split))
    results = []
    if local_cases := list(ranks.get_local_shard(pending)):
        with tune_convolutions(), show_progress(f"Validating fold {fold.name}", len(local_cases)) as advance:
            for result in trainer.predict_cases(fold, local_cases):
                results.append(result)
                advance()
    shards = ranks.all_gather_object(results)
    if ranks.is_rank_zero():
        trainer.finish_validation(fold, [result for shard in shards for result in shard])


def _score_run(context: TrainingContext) -> dict[str, Any]:
    scorer = context.trainer.create_scorer(context.run, context.dataset)
    return aggregate_folds(context.run, context.config.task, context.dataset.metadata, scorer)
