"""A fold of an nnU-Net v2 model directory."""

from functools import cached_property
from pathlib import Path, PureWindowsPath

from nnattn.tasks.hosts.fold import LEAKAGE_REMEDY, HostFold
from nnattn_core.data.dataset_files import find_masks
from nnattn_core.data.descriptions import read_declared_rule
from nnattn_core.data.objects import ObjectRule
from nnattn_core.errors import InputError
from nnattn_core.files import read_json
from nnattn_core.io.scan_files import get_stem
from nnunet_ag.training_log import TrainingLog, read_training_log

BUFFER_SUFFIXES = (".running_mean", ".running_var", ".num_batches_tracked")


class NnunetFold(HostFold):
    """nnU-Net keeps its splits with the preprocessed data, so the log and summary.json identify the held-out cases."""

    tool, task_model, prefix, predictions_name = "nnU-Net", "unet", "fold_", "validation"
    marker_patterns = ("checkpoint_*.pth", "training_log_*.txt")
    validation_command = "its `nnUNetv2_train` command with --val"

    @staticmethod
    def list_predictions(directory: Path) -> dict[str, Path]:
        return find_masks(directory, recursive=False)

    @property
    def splits_path(self) -> Path:
        return self.path.parent / "splits_final.json"

    @cached_property
    def rule(self) -> ObjectRule | None:
        rule = read_declared_rule(self.path.parent)
        return rule if rule.classes else None

    @cached_property
    def log(self) -> TrainingLog:
        return read_training_log(self.path)

    @cached_property
    def held_out_cases(self) -> set[str]:
        """summary.json ranks last, since it also lists the files that a training on other splits left behind."""
        if self.split:
            return set(self.split["val"])
        if len(self.log.predicted_cases) == self.log.validation_count:
            return self.log.predicted_cases
        if not (path := self.predictions / "summary.json").exists():
            return set()
        try:
            names = [PureWindowsPath(row["prediction_file"]).name for row in read_json(path)["metric_per_case"]]
        except (KeyError, TypeError) as error:
            raise InputError(path, "is not nnU-Net's summary", f"run {self.validation_command}") from error
        return {get_stem(Path(name)) for name in names} | self.log.predicted_cases

    @property
    def is_finished(self) -> bool:
        if self.log.is_validated or (self.predictions / "summary.json").exists():
            return self.predictions.is_dir()
        return len(self.paths) >= (self.log.validation_count or 1)

    def require_held_out_predictions(self) -> None:
        if warning := self.log.leakage_warning:
            raise InputError(self.path, f"trained on cases that it predicts; its log has '{warning}'", LEAKAGE_REMEDY)
        super().require_held_out_predictions()
        if self.log.validation_count not in (None, len(self.paths)):
            cause = f"predicts {len(self.paths)} case(s), but the fold's log has {self.log.validation_count} held out"
            raise InputError(self.predictions, cause, f"move the directory away, and run {self.validation_command}")

    def list_metadata_files(self) -> list[Path]:
        return [self.path.parent / "dataset.json"]

    def list_notes(self) -> list[str]:
        return ["nnU-Net's validation predictions are scored as it wrote them, without its post-processing."]

    def read_cost(self) -> dict[str, float | None]:
        settings = read_json(path) if (path := self.path / "debug.json").exists() else {}
        factors = [str(settings.get(key)) for key in ("num_epochs", "num_iterations_per_epoch")]
        is_known, seconds = all(map(str.isdecimal, factors)), self.log.epoch_seconds
        return {
            "steps": int(factors[0]) * int(factors[1]) if is_known else None,
            "seconds_per_fold": sum(seconds) if seconds and factors[0] == str(len(seconds)) else None,
            "training_cases": len(self.split["train"]) if self.split else self.log.training_count,
        }

    def count_parameters(self) -> int | None:
        """Count the checkpoint's, since a trainer may build another network than the plans'. Aliases count once."""
        from nnattn_core.io.checkpoints import read_tensors  # imports torch

        try:
            weights = read_tensors(self.path / "checkpoint_final.pth").get("network_weights", {})
        except InputError:  # absent, or with objects of a custom trainer; the scores do not need it
            return None
        counts = {
            value.data_ptr(): value.numel() for key, value in weights.items() if not key.endswith(BUFFER_SUFFIXES)
        }
        return sum(counts.values()) or None
