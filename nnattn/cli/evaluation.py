"""The commands evaluate, compare and benchmark."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import nnattn
from nnattn.cli.common import DeviceOption, SetOption, SplitsOption, app, handle_cli_errors, parse_set_options
from nnattn.cli.training import SlurmOption, parse_slurm_options
from nnattn.experiments.recipes import RECIPES, describe_recipes

CacheOption = Annotated[Path | None, Option(help="As for train.")]


@app.command()
@handle_cli_errors()
def evaluate(
    predictions: Annotated[
        Path,
        Argument(help="The --out of predict, a directory of <case>_boxes.pkl or label maps, or a table of detections."),
    ],
    reference: Annotated[Path, Argument(help="A data set as for train, a directory of labels, or a table of boxes.")],
    out: Annotated[Path | None, Option(help="Directory for report.html, metrics.json and matches.csv.")] = None,
    group_by: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="A column, such as site or sex, whose subgroups are scored; may be repeated."),
    ] = None,
    group_table: Annotated[
        Path | None,
        Option(help="A CSV or xlsx file with that column, by case or patient. Default: the reference's table."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    convention: Annotated[
        str, Option(help="exact; nndetection for its larger boxes and limit of 100; luna16 for that challenge's rules.")
    ] = "exact",
    settings: SetOption = None,
) -> None:
    """Score predictions against a reference."""
    from nnattn.engine.evaluation import EvaluationRequest
    from nnattn.evaluation import run_evaluation

    request = EvaluationRequest(predictions, reference, convention, parse_set_options(settings), out)
    evaluator, scores = run_evaluation(request, group_by or (), group_table)
    print(json.dumps(scores, indent=1) if as_json else evaluator.format_scores(scores))


@app.command()
@handle_cli_errors()
def compare(
    runs: Annotated[
        list[Path], Argument(help="Two or more runs, or models of nnU-Net or nnDetection, with the same folds.")
    ],
    out: Annotated[Path, Option(help="Directory for comparison.html, .csv, .tex, .pdf and .json.")],
    dataset: Annotated[
        Path | None, Option(help="The data set with the labels, if no run records its path or it has moved.")
    ] = None,
    settings: SetOption = None,
    cache: CacheOption = None,
) -> None:
    """Test whether one model scores significantly higher than another. Runs that differ only in seed are pooled."""
    from nnattn.experiments.reports import format_comparison

    result = nnattn.compare(runs, out=out, dataset=dataset, settings=parse_set_options(settings), cache=cache)
    print(format_comparison(result))


def _print_recipes(is_requested: bool) -> None:
    if is_requested:
        print(describe_recipes())
        raise Exit


@app.command()
@handle_cli_errors()
def benchmark(
    datasets: Annotated[list[Path], Argument(help="Data sets, as for train; with --recipe, its downloads.")],
    out: Annotated[Path, Option(help="Directory for the runs and benchmark.html. Repeat the command to continue.")],
    models: Annotated[
        str | None,
        Option(
            help="Such as unet,attention-unet:gates=2. Those of train, widened-unet or unet-components; each may end "
            "in -quarter, and then in its own :KEY=VALUE settings."
        ),
    ] = None,
    seeds: Annotated[str | None, Option(help="Such as 0,1,2: train each model once for each seed.")] = None,
    recipe: Annotated[str | None, Option(help=f"A paper's experiment: {', '.join(RECIPES)}.")] = None,
    list_recipes: Annotated[
        bool,
        Option("--list-recipes", callback=_print_recipes, is_eager=True, help="List the recipes and their downloads."),
    ] = False,
    transfer: Annotated[Path | None, Option(help="Another data set to score the runs on, with no tuning.")] = None,
    folds: Annotated[str | None, Option(help="Such as 0,1. Default: each.")] = None,
    time: Annotated[str | None, Option(help="Training time of each fold of each model, such as 10m.")] = None,
    steps: Annotated[int | None, Option(help="Training steps of each fold of each model, instead of --time.")] = None,
    splits: SplitsOption = None,
    preset: Annotated[str | None, Option(help="For the models that have it; none disables a recipe's preset.")] = None,
    settings: SetOption = None,
    device: DeviceOption = None,
    seed: Annotated[int | None, Option(help="One seed, instead of --seeds. Default: 0.")] = None,
    cache: CacheOption = None,
    slurm: SlurmOption = None,
) -> None:
    """Cross-validate several models on shared splits, and write one table and figure."""
    arguments = {name: value for name, value in locals().items() if name != "list_recipes" and value is not None}
    from nnattn.experiments.reports import format_benchmark

    arguments |= {"settings": parse_set_options(settings), "slurm": parse_slurm_options(slurm)}
    print(format_benchmark(nnattn.benchmark(**arguments)))
