"""The commands demo, check, train and register."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import nnattn
from nnattn.cli.common import DatasetArgument, SetOption, SplitsOption, app, handle_cli_errors, parse_set_options
from nnattn.tasks import DEFAULT_MODEL, MODELS_BY_PACKAGE, get_task
from nnattn_core.errors import InputError

SlurmOption = Annotated[
    list[str] | None,
    Option(
        "--slurm",
        metavar="KEY=VALUE",
        help="Train each fold as a Slurm job, such as partition=gpu, time=12h, gpus=4 or nodes=2; may be repeated.",
    ),
]


def parse_slurm_options(pairs: list[str] | None) -> dict[str, str] | None:
    for pair in pairs or []:
        if "=" not in pair:
            raise InputError(f"--slurm {pair}", "has no '='", "write --slurm KEY=VALUE")
    return {key.strip(): value.strip() for key, value in (pair.split("=", 1) for pair in pairs)} if pairs else None


@app.command()
@handle_cli_errors()
def demo(
    out: Annotated[Path, Option(help="Directory for the phantom, run and predictions.")] = Path("nnattn_demo"),
    time: Annotated[str, Option(help="Training time.")] = "2m",
) -> None:
    """Make a phantom data set, train on it, predict, and write a report."""
    print(get_task(DEFAULT_MODEL).get_evaluator().format_scores(nnattn.demo(out, time=time)))


@app.command()
@handle_cli_errors()
def check(dataset: DatasetArgument, splits: SplitsOption = None, settings: SetOption = None) -> None:
    """List every problem of a data set. Exit status 0 means that it can be trained on."""
    from nnattn.checking import format_dataset_summary

    print(format_dataset_summary(dataset, nnattn.check(dataset, splits=splits, settings=parse_set_options(settings))))


@app.command()
@handle_cli_errors()
def train(
    dataset: DatasetArgument,
    out: Annotated[Path, Option(help="The run directory. Repeat the command to continue it.")],
    model: Annotated[
        str, Option(help="; ".join(map(", ".join, MODELS_BY_PACKAGE.values())) + "; or the name of a plug-in.")
    ] = DEFAULT_MODEL,
    folds: Annotated[str | None, Option(help="Such as 0,1; 'all' is one model on every case. Default: each.")] = None,
    time: Annotated[str | None, Option(help="Training time of each fold, such as 90s, 10m or 1h30m.")] = None,
    steps: Annotated[int | None, Option(help="Training steps of each fold, instead of --time.")] = None,
    splits: SplitsOption = None,
    preset: Annotated[
        str | None, Option(help="paper; for detectors also paper-cada, -ribfrac, -kits19 or -lidc.")
    ] = None,
    plan: Annotated[Path | None, Option(help="A run's plan.json, to repeat it or after editing it.")] = None,
    init: Annotated[Path | None, Option(help="A run or nnU-Net model directory with the initial weights.")] = None,
    new_patients: Annotated[
        bool, Option("--new-patients", help="The model of --init saw none of these patients, even if ids are equal.")
    ] = False,
    settings: SetOption = None,
    device: Annotated[
        str | None,
        Option(help="cpu, cuda:N, or several that train folds in parallel: cuda:0,cuda:1. Default: every GPU."),
    ] = None,
    seed: Annotated[int, Option(help="Seeds the weights and the batches.")] = 0,
    cache: Annotated[Path | None, Option(help="For preprocessed scans. Default: $NNATTN_CACHE, or your cache.")] = None,
    slurm: SlurmOption = None,
) -> None:
    """Check, plan, preprocess, cross-validate and write a report."""
    arguments: dict[str, Any] = dict(locals(), settings=parse_set_options(settings), slurm=parse_slurm_options(slurm))
    scores = nnattn.train(**arguments)
    from nnattn_core.training.launching import detect_launch  # it imports torch

    if not (launch := detect_launch()) or launch.rank == 0:
        print(get_task(model).get_evaluator().format_scores(scores))


@app.command()
@handle_cli_errors()
def register(undo: Annotated[bool, Option("--undo", help="Remove the two files again.")] = False) -> None:
    """Let nnU-Net's own commands find the gated trainer and planners."""
    nnattn.register(undo=undo)
