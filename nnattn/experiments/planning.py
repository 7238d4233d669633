"""The trainings of a benchmark on each data set, all validated before the first one starts."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from nnattn.engine.cross_validation import validate_training_config
from nnattn.experiments.datasets import DatasetSource, assign_directory_names
from nnattn.experiments.runs import NamedRun, parse_data_settings
from nnattn.experiments.transfer import Transfer, plan_transfer
from nnattn.experiments.variants import BenchmarkOptions, ModelVariant
from nnattn.launch.scheduling import resolve_training_config
from nnattn.report.pages import read_histories
from nnattn.tasks import find_dataset_reader
from nnattn_core.data.partitioning import PartitionedDataset
from nnattn_core.errors import InputError, Problems
from nnattn_core.files import compute_digest, read_json, validate_output_path, write_json
from nnattn_core.io.split_files import Split
from nnattn_core.outputs import OutputDirectory
from nnattn_core.runs import Run

QUARTER_SPLITS_FILE = "quarter_splits.json"
SEED_INFIX = "-seed"


@dataclass(frozen=True)
class DatasetExperiment:
    """The `variants` that can read one data set. Their runs are subdirectories of `directory`."""

    source: DatasetSource
    variants: list[ModelVariant]
    dataset: PartitionedDataset[Any]
    options: BenchmarkOptions
    directory: Path
    transfer: Transfer | None

    @property
    def name(self) -> str:
        return self.directory.name

    @property
    def folds(self) -> list[str]:
        available = list(map(str, range(len(self.dataset.splits))))
        return [fold for fold in available if fold in (self.options.config.folds or available)]

    def get_run_directory(self, variant: ModelVariant, seed: int) -> Path:
        """A run of --seeds has its seed in its name. Either option continues a run that the other began."""
        plain = self.directory / variant.directory_name
        seeded = plain.with_name(f"{plain.name}{SEED_INFIX}{seed}")
        is_plain = not self.options.listed_seeds or (Run(plain).exists and NamedRun("", plain).seed == seed)
        return plain if is_plain and not Run(seeded).exists else seeded

    def list_runs(self, variant: ModelVariant) -> list[NamedRun]:
        paths = (self.get_run_directory(variant, seed) for seed in self.options.seeds)
        return [NamedRun(path.name, path) for path in paths]

    def list_other_seeds(self) -> list[int]:
        """Return the seeds of the variants' runs that earlier commands began, and this one does not list."""
        names = "|".join(re.escape(variant.directory_name) for variant in self.variants)
        paths = (path.parent for path in self.directory.glob("*/run.json"))
        seeds = {NamedRun("", path).seed for path in paths if re.fullmatch(rf"({names})({SEED_INFIX}\d+)?", path.name)}
        return sorted(seeds.difference(self.options.seeds))

    def is_scored(self, run_directory: Path) -> bool:
        return all(map(Run(run_directory).has_scored, self.folds))

    def prepare_trainings(self, splits_directory: Path | None = None) -> list[dict[str, Any]]:
        """Return the arguments of each `train`. Write the quarter variants' splits, by default to `directory`.

        They are ordered by seed, so that an interrupted benchmark has every model in its first seeds.
        """
        splits_path = (splits_directory or self.directory) / QUARTER_SPLITS_FILE
        if any(variant.is_quarter for variant in self.variants):
            case_classes = self.variants[0].task.get_comparator().get_case_classes(self.dataset.metadata)
            splits = _build_quarter_splits(self.dataset, case_classes)
            if not (splits_path.exists() and read_json(splits_path) == splits):
                with OutputDirectory(splits_path.parent).guard_writes():
                    write_json(splits_path, splits)
        trained = {variant.trained_variant.directory_name: variant.trained_variant for variant in self.variants}
        return [
            variant.build_arguments(self.options.arguments, self.source)
            | {"out": self.get_run_directory(variant, seed), "seed": seed}
            | ({"splits": splits_path} if variant.is_quarter else {})
            for seed, variant in product(self.options.seeds, trained.values())
        ]

    def validate_trainings(self, problems: Problems) -> None:
        device = None if self.options.uses_slurm else self.options.local_device
        with TemporaryDirectory() as temporary_directory:
            for training in self.prepare_trainings(Path(temporary_directory)):
                with problems.collect_errors():
                    is_planned = training["seed"] == self.options.seeds[0]  # a plan does not depend on the seed
                    validate_training_config(resolve_training_config(training), device if is_planned else None)
        for variant in (variant for variant in self.variants if variant.is_baseline):
            with problems.collect_errors():
                for entry in self.list_runs(variant):
                    entry.run.require_unused_or_run()
                variant.task.get_comparator().validate_reference(self.dataset.metadata)

    def write_baseline_runs(self) -> None:
        for variant in (variant for variant in self.variants if variant.is_baseline):
            for base, entry in zip(self.list_runs(variant.trained_variant), self.list_runs(variant)):
                if not self.is_scored(entry.path) or read_histories(entry.run) != read_histories(base.run):
                    device = str(self.options.local_device)
                    variant.task.get_comparator().write_baseline_run(base.path, self.source.path, entry.path, device)


def plan_experiments(
    sources: Sequence[DatasetSource],
    variants: Sequence[ModelVariant],
    options: BenchmarkOptions,
    out: Path,
    target: Path | None,
) -> list[DatasetExperiment]:
    """Each data set gets the variants whose task can read it. `target` is the data set of --transfer."""
    problems, datasets = Problems(), []
    for source in sources:
        with problems.collect_errors():
            datasets.append(_read_dataset(source, variants, options))
    problems.raise_any()
    for variant in variants:
        if not any(variant in compatible for compatible, _ in datasets):
            cause = f"takes {variant.task.reader.description}, and no data set has them"
            problems.add(f"--models {variant.name}", cause, "leave it out")

    digests = {source.path: dataset.metadata.digest for source, (_, dataset) in zip(sources, datasets)}
    experiments = []
    for source, (compatible, dataset), name in zip(sources, datasets, assign_directory_names(digests, out)):
        transfer = None
        with problems.collect_errors():
            transfer = plan_transfer(dataset.metadata, target, compatible, options, out / name) if target else None
        with problems.collect_errors():
            for input_path in filter(None, (target, *digests)):
                validate_output_path(out / name, input_path)
            experiments.append(DatasetExperiment(source, compatible, dataset, options, out / name, transfer))
            experiments[-1].validate_trainings(problems)
    problems.raise_any()
    return experiments


def _read_dataset(
    source: DatasetSource, variants: Sequence[ModelVariant], options: BenchmarkOptions
) -> tuple[list[ModelVariant], PartitionedDataset[Any]]:
    """Return the compatible variants. A variant's own settings must keep the labels and splits that all share."""
    reader, cache = find_dataset_reader(source.path), options.config.cache_directory
    if not (compatible := [variant for variant in variants if variant.task.reader is reader]):
        cause = f"holds {reader.description}, which none of the --models takes"
        raise InputError(source.path, cause, "add such a model")
    validate_output_path(cache, source.path)
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds patient data
    shared = {**source.settings, **options.settings}
    settings = parse_data_settings(reader, shared)
    dataset = reader.read_dataset(source.path, settings, options.config.splits, cache)
    for variant in compatible:
        if (own_settings := parse_data_settings(reader, shared | variant.settings)) != settings:
            own = reader.read_dataset(source.path, own_settings, options.config.splits, cache)
            digests = set(map(variant.task.get_comparator().compute_label_digest, (own.metadata, dataset.metadata)))
            if len(digests) > 1 or (own.splits, own.patients) != (dataset.splits, dataset.patients):
                cause = "changes the labels, patients or folds, so it cannot be compared with other models"
                raise InputError(f"--models {variant.name}", cause, "give that setting to all models with --set")
    return compatible, dataset


def _build_quarter_splits(dataset: PartitionedDataset[Any], case_classes: Mapping[str, Collection[Any]]) -> list[Split]:
    """Keep every fourth training patient, sorted by their classes so that class frequencies are preserved.

    The validation cases are unchanged. The selection is deterministic, so all variants and later calls share it.
    """
    classes: dict[str, set[Any]] = defaultdict(set)
    for case, class_ids in case_classes.items():
        classes[dataset.patients[case]].update(class_ids)
    splits = []
    for split in dataset.splits:
        patients = {dataset.patients[case] for case in split["train"]}
        # In descending order patients without objects come last, so the first selected patient has objects.
        ordered = sorted(
            patients, key=lambda patient: (sorted(classes[patient]), compute_digest(patient)), reverse=True
        )
        selected = set(ordered[::4])
        train = [case for case in split["train"] if dataset.patients[case] in selected]
        splits.append({"train": sorted(train), "val": sorted(split["val"])})
    return splits
