"""nnDetection 0.1's planner, with an analytic memory estimate and no anchor search, so that it needs no GPU."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Mapping, Sequence

from nnattn_core.io.pickles import write_pickle
from nnattn_core.io.split_files import read_splits
from nnattn_core.ops.fused_norm import UNFUSED_BITS_PER_ACTIVATION
from nnattn_core.plans import DEFAULT_MEMORY_GB
from nndet_detr.nndetection.translation import get_host_stages
from nndet_detr.nndetection_version import require_host
from nndet_detr.planning.plan import estimate_backbone_memory_gb

try:
    from loguru import logger
    from nndet.planning.architecture.boxes import BoxC002
    from nndet.planning.experiment import PLANNER_REGISTRY
    from nndet.planning.experiment.v001 import D3V001
except ImportError:
    require_host()  # its error names the supported versions
    raise

TRANSFORMER_GB = 1.5


class AnalyticMemoryEstimator:
    """Replaces both the estimator and the network. It assumes the paper's backbone, so the plan fits any model."""

    batch_size: int

    @staticmethod
    def from_config_plan(plan_arch: Mapping[str, Any], **_: Any) -> dict[str, Any]:
        return get_host_stages(plan_arch)

    def estimate(self, target_shape: Sequence[int], network: Mapping[str, Any], **_: Any) -> tuple[int, bool]:
        # The host's torch 1.11 has no Triton, which the fused norm needs.
        gigabytes = estimate_backbone_memory_gb(
            target_shape, self.batch_size, network["strides"], network["channels"], bits=UNFUSED_BITS_PER_ACTIVATION
        )
        return int(gigabytes * 2**30), gigabytes + TRANSFORMER_GB <= DEFAULT_MEMORY_GB


class AnchorFreePlanner(BoxC002):
    def _plan_anchors(self, **_: Any) -> dict[str, Any]:
        return {}


@PLANNER_REGISTRY.register
class NnattnD3V001(D3V001):
    """Its plan and its preprocessed scans carry its own name."""

    def plan_experiment(self, model_name: str, model_cfg: dict[str, Any]) -> list[str]:
        cases = self.data_properties["instance_props_per_patient"]
        convert_splits(self.preprocessed_output_dir, {case: case for case in cases})
        return super().plan_experiment(model_name, model_cfg)

    def create_architecture_planner(self, model_name: str, model_cfg: dict[str, Any], mode: str) -> AnchorFreePlanner:
        plot_directory = self.preprocessed_output_dir / "analysis" / self.get_data_identifier(mode)
        return AnchorFreePlanner(
            self.preprocessed_output_dir, plot_directory, AnalyticMemoryEstimator, AnalyticMemoryEstimator(), model_cfg
        )


def convert_splits(preprocessed_directory: Path, patients: dict[str, str]) -> None:
    """Existing folds are not replaced: models trained on them would be evaluated on their training cases."""
    source, target = preprocessed_directory.parent / "splits_final.json", preprocessed_directory / "splits_final.pkl"
    if not source.exists():
        return
    splits = read_splits(source, patients)
    if not target.exists():
        write_pickle(target, splits)
    elif read_splits(target, patients) != splits:
        write_pickle(preprocessed_directory / "splits_nnattn.pkl", splits)
        logger.warning(
            f"{target} stays in use. For the folds in {source}, train with +augment_cfg.splits=splits_nnattn"
        )
