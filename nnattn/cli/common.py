"""The Typer application, shared options and error handling."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from nnattn_core.assignments import parse_assignments
from nnattn_core.errors import InputError, Problem

app = typer.Typer(
    help="Detect, segment or classify in medical images: from a data set to a report.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
DatasetArgument = Annotated[
    Path,
    Argument(help="Scans with masks or a box table, DICOM with structure sets, or labelled 2D images."),
]
SetOption = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="A setting; may be repeated.")]
DeviceOption = Annotated[str | None, Option(help="cpu, cuda or cuda:N. Default: a GPU if there is one.")]
SplitsOption = Annotated[Path | None, Option(help="Folds, as in splits_final.json or splits_final.pkl.")]


def _format_problems(problems: list[Problem]) -> str:
    """Group them by remedy, so that one error in many files does not hide the others."""
    lines_by_remedy = defaultdict(list)
    for problem in problems:
        lines_by_remedy[problem.remedy].append(f"Error: {problem.where}: {problem.cause}")
    blocks = ["\n".join([*lines, f"  Remedy: {remedy}"]) for remedy, lines in lines_by_remedy.items()]
    return "\n\n".join(blocks + [f"{len(problems)} problems"] * (len(problems) > 1))


@contextmanager
def handle_cli_errors() -> Iterator[None]:
    """Print input and file system errors without a traceback, and exit with status 2."""
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a path that is not UTF-8 holds surrogates
    try:
        yield
    except InputError as error:
        print(_format_problems(error.problems), file=sys.stderr)
        raise typer.Exit(2) from error
    except KeyboardInterrupt:
        print("Stopped. Repeat the command to continue.", file=sys.stderr)
        raise typer.Exit(130) from None
    except OSError as error:
        remedy = "check the path, its permissions and the free space, then repeat the command"
        print(f"Error: {error}\n  Remedy: {remedy}", file=sys.stderr)
        raise typer.Exit(2) from error


def parse_set_options(pairs: list[str] | None) -> dict[str, Any]:
    return parse_assignments(pairs or [], "--set ")
