"""`benchmark --transfer`: scoring runs on another data set of scans, with no tuning."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch

from nnattn.engine.evaluation import SCORES_FILE, CaseScores, TransferPair, TransferScorer
from nnattn.engine.prediction import PredictionOptions
from nnattn.engine.results import PredictionCase
from nnattn.experiments.datasets import list_directory_names
from nnattn.experiments.runs import NamedRun, parse_data_settings
from nnattn.experiments.variants import BenchmarkOptions, ModelVariant
from nnattn.inference.loop import predict_cases
from nnattn.report.pages import read_histories
from nnattn.tasks import find_dataset_reader
from nnattn_core.data.metadata import DatasetMetadata
from nnattn_core.data.names import normalize_name
from nnattn_core.errors import InputError, Problems, format_truncated_list
from nnattn_core.files import compute_digest, list_directory, read_json, validate_output_path, write_json
from nnattn_core.outputs import OutputDirectory

DIGEST_FILE = ".transfer.json"


@dataclass(frozen=True)
class Transfer:
    """`patients` has an element per target case. Each run's predictions go to a subdirectory of `directory`."""

    pair: TransferPair
    patients: list[str]
    directory: Path

    def score_run(self, entry: NamedRun, device: torch.device) -> CaseScores:
        """Predict with the ensemble of the run's folds, as `predict` does. Existing predictions are reused."""
        output_directory, cases = self.directory / entry.name / "predictions", self.pair.target.cases
        paths = [output_directory / entry.task.prediction_name.format(case=case.id) for case in cases]
        self._remove_stale_results(entry, OutputDirectory(output_directory), paths)
        pending = [case for case, path in zip(cases, paths) if not path.exists()]
        if inputs := [PredictionCase(case.id, case.source.images, case.read_scan) for case in pending]:
            predictor = entry.task.get_predictor_type()(entry.run, PredictionOptions(), device)
            predict_cases([predictor], inputs, output_directory, title=f"Transferring {entry.name}")[1].raise_any()
        scorer = cast(TransferScorer, entry.task.get_comparator())
        return scorer.score_transfer(entry.run, paths, self.pair, output_directory.parent / SCORES_FILE)

    def _remove_stale_results(self, entry: NamedRun, output: OutputDirectory, paths: list[Path]) -> None:
        """Results are stale if the run, its folds or the target data set have changed."""
        directory = output.path.parent
        digest = compute_digest(entry.content, list(read_histories(entry.run).values()), self.pair.target.digest)
        if (directory / DIGEST_FILE).exists():
            if read_json(directory / DIGEST_FILE) != digest:
                output.remove_files(path.name for path in output.path.glob(entry.task.prediction_name.format(case="*")))
                OutputDirectory(directory).remove_files([SCORES_FILE])
                if stale := [path for path in (*paths, directory / SCORES_FILE) if path.exists()]:
                    cause = "is from an earlier training, and was edited or has no recorded checksum"
                    raise InputError(stale[0], cause, f"move or delete {directory}")
        elif directory.exists() and list_directory(directory):
            raise InputError(directory, "was not written by nnattn", "move or delete it")
        write_json(directory / DIGEST_FILE, digest)


def plan_transfer(
    source: DatasetMetadata, path: Path, variants: Sequence[ModelVariant], options: BenchmarkOptions, directory: Path
) -> Transfer:
    """Read the target data set at `path`, and raise `InputError` if the `variants` cannot be scored on it."""
    comparators = [variant.task.get_comparator() for variant in variants if not variant.is_baseline]
    reader, cache = variants[0].task.reader, options.config.cache_directory
    if not comparators:
        raise InputError("--transfer", f"does not cover {variants[0].model}", "add a model that has weights")
    if find_dataset_reader(path) is not reader or not all(isinstance(item, TransferScorer) for item in comparators):
        raise InputError("--transfer", "is for 3D scans", "score other models on new data with predict and evaluate")
    validate_output_path(cache, path)
    # These two settings refer to the label ids and case names of the source data set.
    settings = {key: value for key, value in options.settings.items() if key not in ("labels", "patient_pattern")}
    dataset = reader.read_dataset(path, parse_data_settings(reader, settings), None, cache, use_folds=False)
    patients = dataset.get_patient_evidence().resolve_ambiguities().get_patient_by_case()
    problems = Problems()
    pair = _match_datasets(source, dataset.metadata, problems)
    for comparator in comparators:
        with problems.collect_errors():
            comparator.validate_reference(pair.target)
    problems.raise_any()
    output_directory = directory / "transfer" / list_directory_names(path)[0]
    return Transfer(pair, [patients[case.id] for case in pair.target.cases], output_directory)


def _match_datasets(source: DatasetMetadata, target: DatasetMetadata, problems: Problems) -> TransferPair:
    root, source_root = target.dataset.root, source.dataset.root
    source_classes, target_classes = source.dataset.rule.classes, target.dataset.rule.classes
    target_ids = {normalize_name(name): class_id for class_id, name in target_classes.items()}
    source_keys = {class_id: normalize_name(name) for class_id, name in source_classes.items()}
    if not (class_map := {class_id: target_ids[key] for class_id, key in source_keys.items() if key in target_ids}):
        names = (format_truncated_list(list(classes.values()), 20) for classes in (target_classes, source_classes))
        cause = "names the classes {}, and none of those trained on: {}".format(*names)
        problems.add(root, cause, "give a class the same name in both data sets")
    if len(source.dataset.channels) != len(target.dataset.channels):
        cause = f"has {len(target.dataset.channels)} channel(s), and {source_root} has {len(source.dataset.channels)}"
        problems.add(root, cause, "transfer between data sets with the same channels")
    source_digests = {case.content for case in source.cases}
    if leaked := [case.id for case in target.cases if case.content in source_digests]:
        cause = f"holds scans of {source_root}: {format_truncated_list(leaked)}"
        problems.add(root, cause, "transfer to unseen scans only")
    return TransferPair(source, target, class_map)
