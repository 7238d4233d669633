"""Extract the gates' attention maps from a network."""

import re
import string
import threading
from functools import partial
from typing import Any

import numpy as np
import torch
from acvl_utils.cropping_and_padding.bounding_boxes import crop_and_pad_nd
from nnunetv2.utilities.label_handling.label_handling import convert_labelmap_to_one_hot
from torch import Tensor, nn

from nnunet_ag.gates import GridGate
from nnunet_ag.pipeline.model import ModelSpec


def run_with_maps(network: nn.Module, images: Tensor) -> tuple[Any, dict[str, Tensor]]:
    """Return the output and each gate's map (B, 1, ...) on its skip's grid, finest first. Sigmoids are in (0, 1)."""
    gates = {name: module for name, module in network.named_modules() if isinstance(module, GridGate)}
    gate_outputs: dict[str, Tensor] = {}  # by name, since `torch.export` wraps the modules in proxies
    thread_id = threading.get_ident()

    def store_maps(name: str, _gate: nn.Module, _inputs: Any, maps: Tensor) -> None:
        if threading.get_ident() == thread_id:  # other threads may run the same network
            gate_outputs[name] = maps

    hooks = [gate.register_forward_hook(partial(store_maps, name)) for name, gate in gates.items()]
    try:
        output = network(images)
    finally:
        for hook in hooks:
            hook.remove()
    maps = {}
    for name, gate in gates.items():
        level, scale = re.findall(r"\d+", name)[0], 2 if gate.neutral and gate.normalisation == "sigmoid" else 1
        for letter, gate_map in zip(string.ascii_lowercase, gate_outputs[name].split(1, 1)):
            maps[f"gate{level}{letter if gate_outputs[name].shape[1] > 1 else ''}"] = gate_map / scale
    return output, maps


class AttentionProbe:
    """A fixed foreground patch whose attention maps are recorded at intervals during training."""

    def __init__(self, model: ModelSpec, image: Any, mask: Any, coarse: Any, properties: dict[str, Any]) -> None:
        size = model.configuration.patch_size
        self.is_2d, size = len(size) == 2, np.array([1, *size][-3:])
        locations = max(properties["class_locations"].values(), key=len)
        centre = np.median(locations, 0)[1:].astype(int) if len(locations) else np.array(image.shape[1:]) // 2
        margin = np.array(image.shape[1:]) - size
        start = np.where(margin > 0, (centre - size // 2).clip(0, np.abs(margin)), margin // 2)
        bounds = np.column_stack([start, start + size]).tolist()
        patch, labels = crop_and_pad_nd(image, bounds, 0), crop_and_pad_nd(mask, bounds, 0)[0]
        if coarse is not None:
            coarse_one_hot = convert_labelmap_to_one_hot(
                crop_and_pad_nd(coarse, bounds, 0), model.label_manager.foreground_labels
            )
            patch = np.concatenate([patch, coarse_one_hot], dtype=np.float32)
        labels = np.where(np.isin(labels, model.label_manager.foreground_labels), labels, 0)
        depth = int((labels > 0).sum((1, 2)).argmax())
        self.patch, self.relative_depth = torch.from_numpy(patch)[None], (depth + 0.5) / size[0]
        spacing = model.configuration.spacing
        self.background = {
            "image": _round_values(patch[0, depth]),
            "labels": labels[depth].tolist(),
            "aspect": spacing[-2] / spacing[-1],
        }

    @torch.no_grad()
    def __call__(self, network: nn.Module) -> dict[str, list[list[float]]]:
        patch = self.patch.to(next(network.parameters()).device)
        maps = run_with_maps(network.eval(), patch[:, :, 0] if self.is_2d else patch)[1]
        network.train()
        planes = {
            name: m[0, 0] if self.is_2d else m[0, 0, int(self.relative_depth * m.shape[2])] for name, m in maps.items()
        }
        return {name: _round_values(plane.float().cpu().numpy()) for name, plane in planes.items()}


def _round_values(plane: np.ndarray) -> list[list[float]]:
    return [[float(f"{value:.3g}") for value in row] for row in plane.tolist()]
