"""The protocols behind `evaluate`, `compare` and `benchmark`. Methods with a body are defaults."""

from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from nnattn.report.summaries import format_estimate, format_metrics, format_table
from nnattn_core import boxes as box
from nnattn_core.data.metadata import DatasetMetadata
from nnattn_core.errors import InputError, format_truncated_list
from nnattn_core.geometry import Grid
from nnattn_core.io.sources import Scan
from nnattn_core.metrics.statistics import Scorer
from nnattn_core.progress import print_status
from nnattn_core.runs import Run

DEFAULT_CONVENTION = "exact"
SCORES_FILE = "case_scores.json"  # a task's cache of per-case scores, next to a `predictions` directory
TRUE_POSITIVE, FALSE_NEGATIVE, FALSE_POSITIVE = "true_positive", "false_negative", "false_positive"
PICTURE_COUNT = 6  # in one row of a report
ATTENTION_TITLES = {
    "attention_share": "Share of attention on the foreground",
    "voxel_share": "Foreground's share of voxels",
    "foreground_mean": "Mean on the foreground",
    "background_mean": "Mean on the background",
}

type AttentionStatistics = Mapping[str, Mapping[str, float]]  # for each gate, the keys of `ATTENTION_TITLES`


class EvaluationRequest(NamedTuple):
    """`convention` is `DEFAULT_CONVENTION` or one of `Task.conventions`. Without `out`, only scores are needed."""

    predictions: Path
    reference: Path
    convention: str
    settings: Mapping[str, Any] | None
    out: Path | None


class Match(NamedTuple):
    """A row of matches.csv. Size and position are the reference's, except for a false positive."""

    case: str
    outcome: str
    class_id: int | None
    label: str
    score: float | None
    size_mm: float | None = None
    size_voxels: float | None = None
    center_x_mm: float | None = None
    center_y_mm: float | None = None
    center_z_mm: float | None = None
    iou: float | None = None
    volume_ml: float | None = None
    detection_id: int | None = None


class Panel(NamedTuple):
    """A captioned image of an example case. `image` is a data URI."""

    title: str
    note: str
    image: str | None = None


class CaseRanking(NamedTuple):
    """A table with the worst case first, and the `panels` of its first rows."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    panels: Sequence[Panel] = ()


class ScoredCases(NamedTuple):
    """The results of `evaluate`. `patients` has the patient of each case.

    `summarise_cases` takes such a mapping for any of the cases, and returns their scores. The other functions take the
    scores of all cases. `build_figures` returns the variables of `template`, which defaults to the evaluator's.
    """

    patients: Mapping[str, str]
    summarise_cases: Callable[[Mapping[str, str]], dict[str, Any]]
    iterate_matches: Callable[[dict[str, Any]], Iterable[Match]] = lambda scores: ()
    build_figures: Callable[[dict[str, Any]], dict[str, Any]] = lambda scores: {}
    template: Path | None = None
    scans: Mapping[str, Scan] = {}  # whose DICOM identifiers a table of subgroups may use


class TaskEvaluator(Protocol):
    """Scores prediction files, and presents scores. These hold `cases`, each metric, and `intervals` by metric."""

    metric_titles: Mapping[str, str]  # the first is the primary metric, on which runs are compared
    optional_metric_titles: Mapping[str, str] = {}  # those that only some predictions have, such as Dice of masks
    loss_titles: Mapping[str, str] = {"loss": "Total"}  # the terms of history.json that the report plots
    report_template: Path | None = None  # extends report/scores.html
    case_noun: str = "scan"

    def score_predictions(self, request: EvaluationRequest) -> ScoredCases: ...

    def get_metric_titles(self, keys: Container[str]) -> dict[str, str]:
        """Return `metric_titles`, and those of the optional metrics that are among `keys`."""
        return {**self.metric_titles, **{k: title for k, title in self.optional_metric_titles.items() if k in keys}}

    def format_details(self, scores: Mapping[str, Any]) -> list[str]:
        """Return the lines that the terminal shows for at least one case."""
        return [f"{scores['cases']} cases (95% intervals)", format_metrics(scores, self.metric_titles)]

    def format_scores(self, scores: Mapping[str, Any]) -> str:
        lines = self.format_details(scores) if scores["cases"] else ["No case was held out, so there are no scores."]
        for column, groups in scores.get("subgroups", {}).items():
            metric, title = next(item for item in self.metric_titles.items() if item[0] in scores)
            rows = [
                [value, row["cases"], row["patients"], format_estimate(row[metric], row["intervals"].get(metric))]
                for value, row in groups.items()
            ]
            lines += ["", format_table([[column, "cases", "patients", title], *rows], left_columns=(0, 3))]
        return "\n".join(lines)

    def write_report(self, run: Run, dataset: Any, scores: dict[str, Any], **context: Any) -> None:
        """Write metrics.json and report.html. `dataset` has `root`, `cases` and `channels`."""
        from nnattn.report.pages import write_run_report  # imports matplotlib

        write_run_report(run, scores, self, dataset=dataset, **context)


class ScoringOptions(NamedTuple):
    """The same for all compared runs. `request` has the `scoring_settings`. Empty `class_ids` selects all."""

    request: Mapping[str, Any]
    convention: str = DEFAULT_CONVENTION
    class_ids: Sequence[int] = ()


class CaseScores(NamedTuple):
    """One run's results, with an element per case in each sequence."""

    compute_metrics: Scorer  # from case weights to the pooled metrics, with those of `to_class_metrics`
    values: np.ndarray  # for the signed-rank test: independent of other cases, and NaN where undefined
    example_scores: np.ndarray  # selects the example cases: defined for all, and with few ties
    predictions: Sequence[Any]


class DerivedModel(NamedTuple):
    """A name in `benchmark --models` that trains `base_model` with fixed `settings`."""

    base_model: str
    settings: Mapping[str, Any] = {}


class TaskComparator(Protocol):
    """Scores runs case by case. `metadata` comes from the task's reader."""

    case_metric_title: str  # describes `CaseScores.values`
    example_legend: str = ""
    class_metrics: Sequence[str] = ()  # those that `CaseScores` gives for each class, besides the primary one
    derived_models: Mapping[str, DerivedModel] = {}  # includes `Task.baseline_models`
    models_by_setting: Mapping[str, Collection[str]] = {}  # settings that affect only some of the task's models
    scoring_settings: Collection[str] = ()  # those that affect scores; the first run's apply to all

    def score_cases(self, run: Run, paths: Mapping[str, Path], metadata: Any, options: ScoringOptions) -> CaseScores:
        """Score the cases of `paths`, which holds the prediction file of each, in that order."""

    def list_class_names(self, metadata: Any, class_ids: Sequence[int]) -> list[str]:
        """Return the classes whose primary metric `CaseScores.compute_metrics` gives, in its order."""
        return []

    def get_metric_range(self, key: str) -> tuple[float, float]:
        """Return the limits of a metric, to which its intervals over seeds are clipped."""
        return 0, np.inf if key.endswith("_mm") else 1

    def read_attention(self, run: Run, folds: Sequence[str]) -> AttentionStatistics:
        return {}

    def count_parameters(self, run: Run) -> int:
        return run.read()["parameters"]

    def compute_label_digest(self, metadata: Any) -> str:
        """Return a digest that is equal for data settings that yield the same labels."""
        return metadata.digest

    def build_panels(
        self, metadata: Any, case_id: str, predictions: Mapping[str, Any], scores: Mapping[str, float]
    ) -> list[Panel]:
        """Show one case. `predictions` and `scores` (of `CaseScores.example_scores`) are keyed by run name."""
        return [Panel(name, f"score {score:.3f}") for name, score in scores.items()]

    def list_presets(self, model: str) -> Collection[str]:
        return ()

    def get_case_classes(self, metadata: Any) -> Mapping[str, Collection[Any]]:
        """Return the classes in each case, by which a subset of the training patients is stratified."""
        return {}

    def list_dataset_notes(self, name: str, metadata: Any) -> list[str]:
        """Return the notes that a benchmark's table needs on the data set `name`."""
        return []

    def validate_reference(self, metadata: Any) -> None:
        """Raise `InputError` if a baseline or a transferred run cannot be scored on these labels."""
        return

    def write_baseline_run(self, base_run: Path, dataset: Path, out: Path, device: str) -> None:
        """Derive the run of one of `Task.baseline_models` from that of its `base_model`."""
        raise TypeError(f"{type(self).__name__} must override write_baseline_run, since its task has baseline_models")


class TransferPair(NamedTuple):
    """Two data sets of scans. `class_map` holds the `target` id of each `source` class with the same name."""

    source: DatasetMetadata
    target: DatasetMetadata
    class_map: dict[int, int]


@runtime_checkable
class TransferScorer(Protocol):
    def score_transfer(self, run: Run, paths: list[Path], pair: TransferPair, cache_path: Path) -> CaseScores:
        """`paths` holds a prediction for each target case. `cache_path` is removed when they become stale."""


def require_predictions(reference: Path, cases: Collection[str], predicted: Collection[str]) -> None:
    if missing := [case for case in cases if case not in predicted]:
        cause = f"has {len(missing)} case(s) with no prediction file: {format_truncated_list(missing)}"
        raise InputError(reference, cause, "predict them too, or pass a reference with only the cases to score")


def report_unlabelled_cases(cases: Collection[str], predicted: Collection[str]) -> None:
    if unlabelled := sorted(set(predicted) - set(cases)):
        print_status(f"Not scored, for lack of a label file: {format_truncated_list(unlabelled)}")


def report_missing_description(reference: Path) -> None:
    print_status(f"{reference} has no dataset.json in or beside it, so its labels are read with the model's class ids.")


def measure_boxes(boxes: np.ndarray, grid: Grid | None) -> list[list[Any]]:
    """Return the fields of `Match` from `size_mm` to `center_z_mm` for each box. Millimetres need the `grid`."""
    sizes = box.get_sizes(boxes)
    if grid is None:
        return [[None, size, None, None, None] for size in sizes.max(1).round(3).tolist()]
    columns = (sizes * grid.spacing).max(1), sizes.max(1), grid.to_world(box.get_centres(boxes))
    return np.column_stack(columns).round(4).tolist()
