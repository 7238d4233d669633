"""Count the held-out scans, and the scans of other data sets, that get a warning.

python benchmarks/flags.py scans DATASET DATASET ...
python benchmarks/flags.py images TABLE TABLE ...
python benchmarks/flags.py folds RUN SCANS [OTHER_SCANS ...]

`scans` and `images` need no network. Each fold's training cases give the ranges, against which its held-out cases and
all cases of the other data sets are checked. `folds` measures the disagreement of a run's folds on each directory. No
fold may have trained on SCANS, as with the `run` and `scans` that benchmarks/screening.py writes.
"""

import argparse
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import nnattn
from nnattn.inference import open_model
from nnattn_classify.data.decoding import decode_image
from nnattn_classify.data.examples import CollectionSettings
from nnattn_classify.data.metadata import REDUCED_SIZE
from nnattn_classify.data.partitioning import partition_collection
from nnattn_classify.data.ranges import ImageRanges
from nnattn_core.data.layouts import DataSettings
from nnattn_core.data.partitioning import partition_dataset
from nnattn_core.disagreement import describe_disagreement, read_max_disagreement
from nnattn_core.runs import get_cache_directory

Check = Callable[[Any], list[str]]  # returns the kinds of a case's deviations


def print_rates(cases: Mapping[str, Mapping[str, Any]], checks: Mapping[str, list[tuple[Check, list[str]]]]) -> None:
    """`cases` is by data set and case id. `checks` has each fold's check and held-out case ids, by data set."""
    print("| Trained on | Checked | Flagged | By kind |\n|---|---|---|---|")
    for source, folds in checks.items():
        for target, by_id in cases.items():
            results = [check(by_id[n]) for check, held_out in folds for n in (held_out if target == source else by_id)]
            flagged_count, counts = sum(map(bool, results)), Counter(kind for kinds in results for kind in kinds)
            rate = f"{flagged_count} of {len(results)}, {flagged_count / len(results):.1%}"
            kinds = ", ".join(f"{kind} {count}" for kind, count in counts.most_common())
            print(f"| {source} | {'held out' if target == source else target} | {rate} | {kinds} |")


def measure_scans(paths: Iterable[Path]) -> None:
    def build_check(ranges: Any) -> Check:
        return lambda case: [
            kind for kind, texts in ranges.describe_by_kind(case.grid, case.intensities).items() if texts
        ]

    cases, checks = {}, {}
    for path in paths:
        dataset = partition_dataset(path, DataSettings(), None, get_cache_directory(None))
        cases[path.name] = by_id = {case.id: case for case in dataset.metadata.cases}
        checks[path.name] = [
            (build_check(replace(dataset.metadata, cases=[by_id[n] for n in split["train"]]).ranges), split["val"])
            for split in dataset.splits
        ]
    print_rates(cases, checks)


def measure_images(paths: Iterable[Path]) -> None:
    def build_check(ranges: ImageRanges) -> Check:
        return lambda image: [text.removeprefix("its ").partition(",")[0] for text in ranges.describe_deviations(image)]

    cases, checks = {}, {}
    for path in paths:
        dataset = partition_collection(path, CollectionSettings(), None, get_cache_directory(None))
        metadata, name = dataset.metadata, path.parent.name
        cases[name] = {case.id: decode_image(case.image, REDUCED_SIZE) for case in metadata.dataset.cases if case.image}
        images = (
            [metadata.image_metadata[n] for n in metadata.get_indices(split["train"])] for split in dataset.splits
        )
        checks[name] = [
            (build_check(ImageRanges.from_images(n)), split["val"]) for n, split in zip(images, dataset.splits)
        ]
    print_rates(cases, checks)


def measure_folds(run: Path, directories: Iterable[Path], max_count: int) -> None:
    model, limit = nnattn.load_model(run), read_max_disagreement(open_model(run)[0])
    print(f"Limit: {limit}")
    for directory in directories:
        values = [model(path).fold_disagreement for path in sorted(directory.glob("[!.]*"))[:max_count]]
        flagged_count = sum(bool(describe_disagreement(value, limit)) for value in values)
        summary = f"median {np.median(values):.2f}, maximum {max(values):.2f}"
        print(f"{directory}: {flagged_count} of {len(values)} flagged; {summary}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kind", choices=["scans", "images", "folds"])
    parser.add_argument("paths", type=Path, nargs="+")
    parser.add_argument("--max-count", type=int, default=100, help="of each directory's scans, for `folds`")
    arguments = parser.parse_args()
    if arguments.kind == "folds":
        measure_folds(arguments.paths[0], arguments.paths[1:], arguments.max_count)
    else:
        (measure_scans if arguments.kind == "scans" else measure_images)(arguments.paths)


if __name__ == "__main__":
    main()
