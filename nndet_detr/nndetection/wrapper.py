"""The detectors, wrapped in the methods and box format that nnDetection expects of a network."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any, Callable, ClassVar, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nnattn_core import boxes as box
from nnattn_core.errors import InputError
from nnattn_core.plugins import get_plugin
from nnattn_core.training.optimizers import compute_learning_rate_factor, make_optimizer
from nndet_detr.losses.targets import pad_targets
from nndet_detr.losses.total import DetectorLoss, compute_detector_losses, load_planned_loss
from nndet_detr.models import build_network
from nndet_detr.models.backbone import validate_backbone
from nndet_detr.nndetection.translation import (
    PLAN_KEY,
    choose_host_mirror_axes,
    read_stored_plan,
    restore_plan,
    store_plan,
    translate_plan,
)
from nndet_detr.planning.plan import STEPS_PER_EPOCH, Plan

MIN_SCORE = 0.01
PLUGIN = "plugin"  # the `detector` of the one module that runs any user's detector
MODULE_NAMES = {
    "nndetr": "NnattnNnDETR",
    "dino": "NnattnDINO",
    "conditional-detr": "NnattnConditionalDETR",
    "detr": "NnattnDETR",
}


class IndexInstances(nn.Module):
    """A transform of the host's batch. It adds `target_instances`, whose ids follow the order of the patch's boxes."""

    def forward(self, **batch: Any) -> dict[str, Any]:
        # `present_instances` are a patch's positive ids, sorted.
        patches = [
            torch.bucketize(patch.int().contiguous(), F.pad(ids, (1, 0)), out_int32=True)
            for patch, ids in zip(batch["target"], batch["present_instances"])
        ]
        return {**batch, "target_instances": torch.stack(patches).short()}


class HostedNetwork(nn.Module):
    """The methods are version 2.0's. Targets and predictions are lists with an entry for each patch."""

    def __init__(self, plan: Plan, channels: int, classes: int) -> None:
        super().__init__()
        self.plan, self.network = plan, build_network(plan, channels, classes)
        self.network.label_shift.requires_grad_(False)  # the host does not report which patches it mirrored

    @cached_property
    def loss(self) -> DetectorLoss | None:
        return load_planned_loss(self.plan)  # not in `__init__`, since prediction does not need it

    def train_step(self, images: Tensor, targets: Mapping[str, Any], **_: Any) -> dict[str, Tensor]:
        boxes = [box.from_nndetection(patch.reshape(-1, 6)) for patch in targets["target_boxes"]]
        padded = pad_targets(boxes, targets["target_classes"])._replace(instances=targets.get("target_instances"))
        return compute_detector_losses(self.network, images, padded, loss=self.loss)

    def validation_step(self, images: Tensor, targets: Mapping[str, Any], **_: Any) -> tuple[Any, Any]:
        return self.train_step(images, targets), self.inference_step(images)

    @torch.no_grad()
    def inference_step(self, images: Tensor, **_: Any) -> dict[str, list[Tensor]]:
        predictions: dict[str, list[Tensor]] = {"pred_boxes": [], "pred_scores": [], "pred_labels": []}
        for scores, boxes in zip(*self.network.detect(images.float())[:2]):
            # The top detection is always returned, because the host's ensembler fails on a scan without boxes.
            queries, classes = (scores >= scores.max().clamp(max=MIN_SCORE)).nonzero(as_tuple=True)
            predictions["pred_boxes"].append(box.to_nndetection(boxes[queries]))
            predictions["pred_scores"].append(scores[queries, classes])
            predictions["pred_labels"].append(classes)
        return predictions

    def forward(self, images: Tensor) -> dict[str, list[Tensor]]:
        return self.inference_step(images)


class HostedModule:
    """Mixin for the Lightning modules of both versions. It must precede the host's classes in the bases."""

    detector: ClassVar[str]
    model: HostedNetwork
    plan: dict[str, Any]
    trainer: Any
    trainer_cfg: Mapping[str, Any]

    def __init__(self, model_cfg: Any, trainer_cfg: Any, plan: dict[str, Any], **options: Any) -> None:
        # The host saves its plan after this, so later commands build the same network on any device.
        if "nnattn" not in plan["architecture"]:
            resumed, config = self.read_resumed_plan(model_cfg), model_cfg["nnattn"]
            complete_plan = {**plan, "dataset_properties": self.read_dataset_properties(model_cfg, plan)}
            plan["architecture"][PLAN_KEY] = choose_host_mirror_axes(complete_plan)
            if (self.detector == PLUGIN) != bool(config.get("detector")):
                remedy = "give train=nnattn_plugin model_cfg.nnattn.detector=NAME"
                raise InputError("train=nnattn_plugin and model_cfg.nnattn.detector", "require each other", remedy)
            model = get_plugin("detector", config["detector"]).name if self.detector == PLUGIN else self.detector
            detector_plan = (
                translate_plan(model, complete_plan, config)
                if resumed is None
                else restore_plan(model, resumed, config)
            )
            if "backbone" in detector_plan.plugins:
                device = torch.device("cuda" if config["gpus"] else "cpu")
                validate_backbone(detector_plan, plan["architecture"]["in_channels"], device)
            plan["architecture"].update(store_plan(detector_plan))
        super().__init__(model_cfg=model_cfg, trainer_cfg=trainer_cfg, plan=plan, **options)  # type: ignore[call-arg]

    @staticmethod
    def read_resumed_plan(model_cfg: Any) -> Mapping[str, Any] | None:
        """Return the host's plan of the fold that is being resumed, whose directory is the working directory.

        The host passes the task's plan even then, and planning again might not fit the checkpoint.
        """
        raise NotImplementedError

    @staticmethod
    def read_dataset_properties(model_cfg: Any, plan: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the host's analysis of the task, including each case's boxes."""
        return plan["dataset_properties"]

    def on_fit_start(self) -> None:
        from loguru import logger  # a dependency of the host, whose log file it writes

        for name, choice in self.model.plan.to_json().items():
            if name != "mirror_axes":
                logger.info(f"nnattn {name}: {choice['value']} ({choice['reason']})")
        parameters, safe_axes = self.trainer.datamodule.augmentation.params, self.plan["architecture"][PLAN_KEY]
        axes = [axis for axis in parameters["mirror_axes"] if axis in safe_axes and parameters["do_mirror"]]
        parameters.update(mirror_axes=axes, do_mirror=bool(axes))
        logger.info(f"nnattn mirror_axes: {axes} (no class stays on one side along {safe_axes})")

    def build_mask_transforms(self) -> list[nn.Module]:
        return [IndexInstances()] if self.model.plan.mask_channels else []

    @classmethod
    def from_config_plan(cls, model_cfg: Any, plan_arch: Mapping[str, Any], *_: Any, **__: Any) -> HostedNetwork:
        if "nnattn" not in plan_arch:
            remedy = (
                "prepare the task with nnDetection's default config; in version 0.1, planner=NnattnD3V001 works too"
            )
            raise InputError(cls.__name__, "cannot be sized by nnDetection's own planner", remedy)
        plan = read_stored_plan(cls.detector, plan_arch)
        return HostedNetwork(plan, plan_arch["in_channels"], plan_arch["classifier_classes"])

    @property
    def max_epochs(self) -> int:
        return self.trainer_cfg["max_num_epochs"] or self.model.plan.steps // STEPS_PER_EPOCH

    def configure_optimizers(self) -> dict[str, Any]:
        config, plan = self.trainer_cfg, self.model.plan
        plan = replace(
            plan,
            steps=self.max_epochs * config["num_train_batches_per_epoch"],
            learning_rate=config["initial_lr"] or plan.learning_rate,
            weight_decay=plan.weight_decay if config["weight_decay"] is None else config["weight_decay"],
        )
        optimizer = make_optimizer(self.model, plan)
        # LambdaLR omits a lambda from the checkpoint, but would store a partial.
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: compute_learning_rate_factor(plan, step))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def restrict_mirroring(predictor: Any, plan: Mapping[str, Any]) -> None:
    """Remove the test-time transforms of the host's `predictor` that flip an axis not mirrored in training."""
    safe_axes = set(plan["architecture"].get(PLAN_KEY, range(3)))
    predictor.tta_transforms, predictor.tta_inverse_transforms = (
        [transform for transform in transforms if safe_axes.issuperset(getattr(transform, "dims", ()))]
        for transforms in (predictor.tta_transforms, predictor.tta_inverse_transforms)
    )


def register_detectors(module: type, register: Callable[[type], Any]) -> None:
    """The host finds a module by its class's name, so each detector gets a subclass."""
    for detector, name in {**MODULE_NAMES, PLUGIN: "NnattnPlugin"}.items():
        register(type(module)(name, (module,), {"detector": detector, "__module__": module.__module__}))
