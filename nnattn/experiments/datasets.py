"""The data sets of a benchmark, and the output directory of each."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nnattn.converters import CONVERTERS
from nnattn.experiments.recipes import BenchmarkRecipe, PublishedScores, RecipeDataset
from nnattn.experiments.reports import BENCHMARK_FILES
from nnattn.experiments.runs import read_run_source
from nnattn_core.data.layouts import read_declared_rule
from nnattn_core.errors import InputError, Problems, format_truncated_list
from nnattn_core.files import compute_digest, validate_output_path
from nnattn_core.runs import Run

CONVERTED_DIRECTORY = "converted"


class DatasetSource(NamedTuple):
    """`preset`, `settings` and `published` come from a recipe."""

    path: Path
    preset: str | None = None
    settings: Mapping[str, Any] = {}
    published: PublishedScores | str | None = None


def prepare_sources(
    paths: Sequence[Path], recipe: BenchmarkRecipe | None, out: Path, settings: Mapping[str, Any]
) -> tuple[list[DatasetSource], Path | None]:
    """Return the data sets to train on, and the recipe's transfer target. A recipe's downloads are converted."""
    datasets = [] if recipe is None else list(recipe.datasets) * (len(paths) if recipe.is_repeatable else 1)
    keys = [dataset.converter for dataset in datasets] + ([recipe.transfer] if recipe and recipe.transfer else [])
    if recipe and not len(datasets) <= len(paths) <= len(keys):
        raise InputError("--recipe", f"takes {recipe.usage}, but got {len(paths)} download(s)", "see --list-recipes")
    problems = Problems()
    for index, path in enumerate(paths):
        with problems.collect_errors():
            if not path.exists():
                key = keys[index] if recipe else ""
                remedy = f"download {CONVERTERS[key].download}" if key else "pass the data set's directory"
                raise InputError(path, "does not exist", remedy)
            validate_output_path(out, path)
    problems.raise_any()
    sources, target = list(map(DatasetSource, paths)), None
    if recipe:
        converted = [
            CONVERTERS[key].convert(path, out / CONVERTED_DIRECTORY / key) if key else path
            for key, path in zip(keys, paths)
        ]
        sources = [_build_source(dataset, path, settings) for dataset, path in zip(datasets, converted)]
        target = next(iter(converted[len(datasets) :]), None)
    return list({source.path.resolve(): source for source in sources}.values()), target


def _build_source(dataset: RecipeDataset, path: Path, overrides: Mapping[str, Any]) -> DatasetSource:
    settings = dict(dataset.settings)
    if (pattern := dataset.label_pattern) and "labels" not in overrides:
        classes = read_declared_rule(path).classes
        settings["labels"] = [class_id for class_id, name in classes.items() if re.search(pattern, name, re.IGNORECASE)]
        if not settings["labels"]:
            cause = f"has no label named like '{pattern}', only {format_truncated_list(list(classes.values()), 20)}"
            raise InputError(path, cause, "choose the labels with --set labels")
    return DatasetSource(path, dataset.preset, settings, dataset.published)


def list_directory_names(path: Path) -> list[str]:
    """Return a data set's candidate directory names in order of preference. A table is named after its directory."""
    absolute = Path(os.path.abspath(path))
    directory = absolute.parent if absolute.is_file() else absolute
    qualified = (
        f"{directory.name}-{absolute.stem}" if absolute.is_file() else f"{directory.parent.name}-{directory.name}"
    )
    return list(filter(None, (directory.name, qualified, f"{directory.name}-{compute_digest(path.resolve())[:8]}")))


def assign_directory_names(digests: Mapping[Path, str], out: Path) -> list[str]:
    """A data set keeps the directory that holds its runs, at any position in a later command.

    Otherwise it takes the first name that no other data set uses. A moved or copied one is recognised by its digest.
    """

    def read_digests(name: str) -> dict[Path, str]:
        """Return the existing data sets that the runs in `out / name` were trained on."""
        runs = (Run(path.parent) for path in (out / name).glob("*/run.json"))
        pairs = ((read_run_source(run.path).get("dataset"), run.read().get("data_digest", "")) for run in runs)
        return {Path(path).resolve(): digest for path, digest in pairs if path and Path(path).exists()}

    names = {
        path: next((name for name in list_directory_names(path) if path.resolve() in read_digests(name)), "")
        for path in digests
    }
    for path, digest in digests.items():
        reserved = {name.casefold() for name in (*names.values(), CONVERTED_DIRECTORY, *BENCHMARK_FILES)}
        *preferred, unique = list_directory_names(path)
        unreserved = (name for name in preferred if name.casefold() not in reserved)
        names[path] = names[path] or next((n for n in unreserved if {*read_digests(n).values()} <= {digest}), unique)
    return list(names.values())
