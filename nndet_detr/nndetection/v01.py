"""The module for nnDetection 0.1: Retina U-Net's steps, sweep and predictor, without its segmentation."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Sequence

import torch
from loguru import logger
from nndet.io.load import load_pickle
from nndet.io.transforms import Compose
from nndet.ptmodule import MODULE_REGISTRY
from nndet.ptmodule.retinaunet.base import RetinaUNetModule
from nndet.utils.tensor import to_numpy
from omegaconf import OmegaConf

from nnattn_core import boxes as box
from nndet_detr.nndetection.wrapper import HostedModule, register_detectors, restrict_mirroring


class Unmirror:
    """Inverse mirroring of boxes. nnDetection's own inverse shifts them by one voxel along each flipped axis."""

    def __init__(self, axes: Sequence[int], shape: Sequence[int]) -> None:
        self.axes, self.shape = axes, shape

    def __call__(self, pred_boxes: list[torch.Tensor], **others: Any) -> dict[str, Any]:
        exact = (box.mirror_boxes(box.from_nndetection(to_numpy(boxes)), self.axes, self.shape) for boxes in pred_boxes)
        return {"pred_boxes": [torch.from_numpy(box.to_nndetection(boxes)) for boxes in exact], **others}


class Module(HostedModule, RetinaUNetModule):
    def __init__(self, model_cfg: Any, trainer_cfg: Any, plan: dict[str, Any], **options: Any) -> None:
        super().__init__(model_cfg, trainer_cfg, plan, **options)
        # The host's first two transforms give the boxes. Its third would overwrite the instance ids with classes.
        self.pre_trafo: Any = Compose(*self.pre_trafo.transforms[:2], *self.build_mask_transforms())

    @staticmethod
    def read_resumed_plan(model_cfg: Any) -> dict[str, Any] | None:
        return load_pickle(Path("plan.pkl")) if model_cfg["nnattn"]["mode"].lower() == "resume" else None

    def configure_callbacks(self) -> list[Any]:
        return []  # no weight averaging

    def _build_targets(self, batch: dict[str, Any]) -> dict[str, Any]:
        batch = self.pre_trafo(**batch)
        return {**batch, "target_boxes": batch["boxes"], "target_classes": batch["classes"]}

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> dict[str, Any]:
        losses = self.model.train_step(batch["data"], self._build_targets(batch))
        return {"loss": sum(losses.values()), **{name: loss.item() for name, loss in losses.items()}}

    def validation_step(self, batch: dict[str, Any], batch_idx: int) -> dict[str, float]:
        targets = self._build_targets(batch)
        losses, predictions = to_numpy(self.model.validation_step(batch["data"], targets))
        boxes, classes = to_numpy([targets["target_boxes"], targets["target_classes"]])
        self.box_evaluator.run_online_evaluation(
            predictions["pred_boxes"],
            predictions["pred_labels"],
            predictions["pred_scores"],
            gt_boxes=boxes,
            gt_classes=classes,
        )
        return {"loss": sum(losses.values()), **losses}

    def evaluation_end(self) -> None:
        scores, _ = self.box_evaluator.finish_online_evaluation()
        self.box_evaluator.reset()
        logger.info(
            f"Validation patches: mAP {scores[self.eval_score_key]:.3f}, AP@0.1 {scores['AP_IoU_0.10_MaxDet_100']:.3f}"
        )
        self.log_dict(scores)

    @classmethod
    def get_predictor(
        cls, plan: dict[str, Any], models: Sequence[Any], num_tta_transforms: int | None = None, **options: Any
    ) -> Any:
        # The ensembler's default limit, 1,000 boxes over all folds and mirrorings, is reached at 25 objects per scan.
        max_objects = max(
            len(case["boxes"]) for case in plan["dataset_properties"]["instance_props_per_patient"].values()
        )
        detections_per_model = max(100, 2 * max_objects)
        limits = {
            "model_topk": max(1000, 10 * detections_per_model),
            "model_detections_per_image": detections_per_model,
            "ensemble_topk": max(1000, 2 * max_objects * 8 * len(models)),
        }
        options.setdefault("device", "cuda:0" if torch.cuda.is_available() else "cpu")
        plan = {**plan, "inference_plan": {**plan.get("inference_plan", {}), **limits}}
        predictor = super().get_predictor(plan, models, num_tta_transforms, **options)
        restrict_mirroring(predictor, plan)
        predictor.tta_inverse_transforms = [
            Unmirror(getattr(transform, "dims", ()), plan["patch_size"]) for transform in predictor.tta_transforms
        ]
        return predictor


register_detectors(Module, MODULE_REGISTRY.register)
OmegaConf.register_new_resolver("nnattn_gpus", lambda: int(torch.cuda.is_available()))
OmegaConf.register_new_resolver("nnattn_precision", lambda gpus: 16 if gpus else 32)
