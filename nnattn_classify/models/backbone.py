"""A timm feature extractor, truncated at the plan's `stride`."""

import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from nnattn_classify.plans import BackbonePlan
from nnattn_core.errors import InputError
from nnattn_core.io.checkpoints import read_tensors
from nnattn_core.plugins import load_recorded_plugin

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "`torch.jit")  # timm's deprecation warning is not actionable for users
    import timm


class Backbone(nn.Module):
    """Takes images in [0, 1]. With `load_pretrained=False`, no weights are read or downloaded."""

    mean: Tensor
    spread: Tensor

    def __init__(self, plan: BackbonePlan, load_pretrained: bool, frozen: bool = False) -> None:
        super().__init__()
        options: dict[str, Any] = {"features_only": True, "in_chans": plan.channels}
        self.frozen, options["out_indices"] = frozen, [_find_stage_index(plan, options)]
        if load_pretrained and plan.weights != "none":
            self.network = _create_pretrained(plan, options)
        else:
            self.network = _create_model(plan, **options)
        if isinstance(self.network, timm.models.EfficientNetFeatures | timm.models.MobileNetV3Features):
            self.network.blocks = self.network.blocks[: self.network.feature_info.get("stage")[0]]  # timm keeps all
        self.network.requires_grad_(not frozen)
        self.channels: int = self.network.feature_info.channels()[0]
        for name, key in (("mean", "mean"), ("spread", "std")):
            values = torch.tensor(self.network.pretrained_cfg[key]).view(-1, 1, 1)
            self.register_buffer(name, values if len(values) == plan.channels else values.mean(0, keepdim=True))

    def train(self, mode: bool = True) -> "Backbone":
        return super().train(mode and not self.frozen)

    def forward(self, images: Tensor) -> Tensor:
        return self.network((images - self.mean) / self.spread)[0]


def _create_model(plan: BackbonePlan, pretrained: bool = False, **options: Any) -> Any:
    if "timm_model" in plan.plugins:
        return load_recorded_plugin("timm_model", plan.plugins["timm_model"])(pretrained=pretrained, **options)
    return timm.create_model(plan.backbone, pretrained=pretrained, **options)


def _find_stage_index(plan: BackbonePlan, options: dict[str, Any]) -> int:
    location, remedy = f"The backbone {plan.backbone}", "choose a convolutional one, such as resnet50.a1_in1k"
    if "timm_model" in plan.plugins:
        if timm.is_model(plan.backbone) and timm.model_entrypoint(plan.backbone).__module__.startswith("timm."):
            raise InputError(location, "is both a plug-in and a model of timm", "rename the plug-in")
    elif not timm.is_model(plan.backbone):  # also rejects a URL or path in an untrusted run.json
        raise InputError(location, "is not a model of timm", remedy)
    try:
        with torch.device("meta"):
            network: Any = _create_model(plan, **options)
    except RuntimeError as error:
        raise InputError(location, f"gives no feature maps ({error})", remedy) from error
    strides = network.feature_info.reduction()
    if any(hasattr(module, "img_size") for module in network.modules()):
        raise InputError(location, "takes images of one size only", remedy)
    if plan.stride not in strides:
        raise InputError(location, f"has no features at stride {plan.stride}", f"set stride to one of {strides}")
    return max(index for index, stride in enumerate(strides) if stride == plan.stride)


def _create_pretrained(plan: BackbonePlan, options: dict[str, Any]) -> Any:
    if plan.weights == "pretrained":
        location, cause = f"The weights of {plan.backbone}", "could not be downloaded from Hugging Face"
        remedy = "go online once, give a copy with --set weights=FILE, or train without: --set weights=none"
    else:
        location, cause = plan.weights, f"does not contain the weights of {plan.backbone}"
        remedy = "give that model's model.safetensors or .pth file, or name its model with --set backbone"
        if not Path(plan.weights).is_file():
            raise InputError(location, "does not exist", "set weights to a file, to pretrained or to none")
    try:
        if plan.weights != "pretrained":  # timm's loader would execute code in a pickle
            state = (load_file if plan.weights.endswith(".safetensors") else read_tensors)(Path(plan.weights))
            options = options | {"pretrained_cfg_overlay": {"state_dict": state.get("state_dict", state)}}
        return _create_model(plan, pretrained=True, **options)
    except Exception as error:  # the hub, safetensors and torch raise different exception types
        raise InputError(location, f"{cause} ({' '.join(str(error).split())[:160]})", remedy) from error
