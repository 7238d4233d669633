"""The protocols that a task implements. Methods with a body are defaults, which a subclass inherits."""

from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    import torch
    from pydantic import BaseModel

    from nnattn.engine.aggregation import RunScorer
    from nnattn.engine.config import PlanSettings, TrainingConfig
    from nnattn.engine.evaluation import TaskComparator, TaskEvaluator
    from nnattn.engine.leakage import PretrainedSource
    from nnattn.engine.prediction import TaskExporter, TaskPredictor
    from nnattn_core.data.partitioning import PartitionedDataset
    from nnattn_core.io.split_files import Split
    from nnattn_core.plans import Budget
    from nnattn_core.runs import Fold, Run
    from nnattn_core.training.loop import StepModule
    from nnattn_core.training.validation import Validator


class Task(Protocol):
    """One kind of model. Its `parts` are imported on first use, so a verb loads only what it needs."""

    name: str
    reader: "DatasetReader"
    parts: Mapping[str, str]  # "module:name" in the task's package, for each role that a method below loads
    prediction_name: str  # the file with a case's prediction, such as "{case}.json"; all cases may share one
    baseline_models: tuple[str, ...] = ()  # models whose runs have scores but no weights
    conventions: tuple[str, ...] = ()  # values of `evaluate --convention` that select this task

    def is_external_model(self, path: Path) -> bool:
        """Return whether `path` is a model that another tool trained and this task can open."""
        return False

    def can_evaluate(self, predictions: Path) -> bool:
        """Return whether `predictions` are this task's. The registry's first task also gets unidentified input."""
        return False

    def get_base_model(self, model: str) -> str:
        """Return the built-in model whose rules and settings apply to `model`, which may be a plug-in."""
        return model

    def get_settings_type(self, model: str) -> "type[PlanSettings]": ...

    def load_part(self, role: str) -> Any:
        return resolve_name(f"{type(self).__module__}.{self.parts[role]}")

    def get_trainer_type(self) -> "type[TaskTrainer]":
        return self.load_part("trainer")

    def get_predictor_type(self) -> "type[TaskPredictor]":
        return self.load_part("predictor")

    def get_exporter(self) -> "TaskExporter | None":
        return self.load_part("exporter") if "exporter" in self.parts else None

    def get_evaluator(self) -> "TaskEvaluator":
        return self.load_part("evaluator")()

    def get_comparator(self) -> "TaskComparator":
        return self.load_part("comparator")()


class DatasetReader(Protocol):
    """Reads one family of data layouts. Tasks that take the same data share one reader."""

    description: str
    settings_type: "type[BaseModel]"

    def can_identify(self, path: Path) -> bool:
        """Return whether `path` is in one of this reader's layouts, without reading its cases."""
        return False

    def read_dataset(
        self, path: Path, settings: Any, splits: Path | None, cache: Path | None, use_folds: bool = True
    ) -> "PartitionedDataset[Any]":
        """Validate every case.

        The result's `metadata` has a `digest`, a `record` of entries for run.json, and a `dataset` with `root`,
        `cases` and `channels`.
        """

    def compute_case_digests(self, metadata: Any) -> Mapping[str, Collection[str]]:
        """Return the digests by which the leakage check recognises each case in another data set."""

    def summarise_dataset(self, dataset: "PartitionedDataset[Any]") -> dict[str, Any]:
        """Return the reader's own entries in the result of `nnattn.check`."""

    def format_summary(self, summary: Mapping[str, Any]) -> tuple[list[str], str]:
        """Return the lines that describe those entries, and where the folds come from if no file gives them."""


class Stage(NamedTuple):
    """One network of a fold. `weights` exists once it is trained. Only a cascade's stages have a `name`."""

    weights: Path
    checkpoint: Path
    name: str = ""


class TrainingComponents(NamedTuple):
    """`save` replaces the default, which writes safetensors to `Stage.weights`. `history` is added to history.json."""

    module: "StepModule"
    batches: "torch.utils.data.Dataset"
    save: "Callable[[torch.nn.Module], None] | None" = None
    probe: "Callable[[torch.nn.Module], Any] | None" = None
    history: Mapping[str, Any] = {}
    validator: "Validator | None" = None  # scores held-out data during the training


class TaskTrainer(Protocol):
    """Builds what the engine fits, saves and validates. Every rank makes each call, unless noted otherwise."""

    source: "PretrainedSource | None" = None  # the model of --init
    has_schedule: bool = False  # whether the step count is known; if not, a CPU trains for a default time

    def __init__(self, config: "TrainingConfig", device: "torch.device") -> None:
        """Raise `InputError` for options that can be refused before the data set is read."""

    def validate_dataset(self, metadata: Any) -> None:
        """Raise `InputError` if the model cannot be trained on this data set."""
        return

    def choose_default_folds(self, dataset: "PartitionedDataset[Any]") -> list[str] | None:
        """Return the folds to train without --folds. None selects all, or those of `source` if others would leak."""
        return None

    def plan_model(self, metadata: Any, budget: "Budget") -> Any:
        """Rank 0 only. Return a dataclass with a `plan` field and a `to_json` method, which is the `model` below."""

    def build_trial(self, model: Any, metadata: Any) -> tuple[TrainingComponents, int]:
        """Return the components whose step is timed for --time, and the number of stages that divide that time."""

    def serialise_model(self, model: Any, metadata: Any) -> dict[str, Any]:
        """Return the planned model's entries in run.json."""
        return model.to_json()

    def open_run(self, run: "Run", dataset: "PartitionedDataset[Any]") -> str:
        """Read the planned model from `run`. Return a description of a batch, such as "4 images"."""

    def prepare_data(self) -> None:
        return

    def select_training_cases(self, fold: "Fold", case_ids: list[str]) -> list[str]:
        return case_ids

    def list_stages(self, fold: "Fold") -> list[Stage]:
        return [Stage(fold.weights, fold.checkpoint)]

    def build_components(self, fold: "Fold", split: "Split", stage: Stage) -> TrainingComponents: ...

    def finish_training(self, fold: "Fold") -> None:
        """Rank 0 only, once all stages are saved."""
        return

    def prepare_validation(self, fold: "Fold", split: "Split") -> None:
        """Rank 0 only, before any case is predicted."""
        return

    def predict_cases(self, fold: "Fold", case_ids: list[str]) -> Iterator[Any]:
        """Yield once for each case of this rank's shard: after writing its file, or with a row for a shared file."""

    def finish_validation(self, fold: "Fold", results: list[Any]) -> None:
        """Rank 0 only, with what all ranks yielded."""
        return

    def create_scorer(self, run: "Run", dataset: "PartitionedDataset[Any]") -> "RunScorer":
        """Rank 0 only."""
