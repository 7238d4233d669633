"""ONNX export of detectors."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from nnattn.engine.prediction import GraphWriter
from nnattn.onnx.capture import ExportableModule, Tensors
from nnattn.onnx.directory import Export, get_graph_name
from nnattn.onnx.runtime import OnnxGraph
from nnattn_core.progress import show_progress
from nnattn_core.runs import Run
from nndet_detr.models.network import Network
from nndet_detr.pipeline.detector import Detector
from nndet_detr.planning.plan import count_map_cells

OUTPUT_NAMES = ("scores", "boxes", "shapes", "class_maps")  # the results of `Network.detect`; without masks, two


class ExportableDetector(ExportableModule):
    tie_fraction = 0.05

    def __init__(self, network: Network, detector: Detector) -> None:
        plan = detector.plan
        super().__init__(network, [len(detector.channels), *plan.patch_size])
        self.cell_count = int(count_map_cells(plan.patch_size, plan.strides)[plan.first_level :].sum())
        if not network.fixed_queries:
            self.dynamic_axes = {name: {0: "batch", 1: "found"} for name in ("scores", "boxes", "shapes")}

    def compute_outputs(self, *inputs: Tensor) -> Tensors:
        patches, *queries = inputs
        return dict(zip(OUTPUT_NAMES, self.network.detect(patches, *map(self._clamp_query_count, queries))))

    def _clamp_query_count(self, queries: Tensor) -> Any:
        """Return a symbolic integer whose range lets `torch.export` decide the network's own bounds checks."""
        query_count = queries.clamp(1, self.cell_count).item()
        torch._check(query_count >= 1)
        torch._check(query_count <= self.cell_count)
        return query_count

    def create_example(self, size: int, seed: int) -> Tensors:
        query_input = {} if self.network.fixed_queries else {"queries": torch.tensor(size * self.network.queries)}
        return super().create_example(size, seed) | query_input


def export_detector(source: Run, write_graph: GraphWriter) -> dict[str, Any]:
    detector, folds, shifts = Detector.from_run(source), source.list_trained_folds(), {}
    exportable = ExportableDetector(detector.build_network(), detector)
    with show_progress("Exporting", len(folds)) as advance:
        for fold in folds:
            exportable.network = detector.load_network(fold.weights).eval()
            write_graph(get_graph_name(fold.name), exportable.export_verified_graph(fold.weights))
            shifts[fold.name] = exportable.network.label_shift.tolist()
            advance()
    # `plan.reasons` may contain file names.
    description = replace(detector, plan=replace(detector.plan, reasons={})).to_json()
    return {"folds": list(shifts), "label_shift": shifts, "ranges": source.read_ranges().model_dump(), **description}


class OnnxDetector(nn.Module):
    """One fold of an export, with the interface of a detector network."""

    def __init__(self, export: Export, fold: str, device: torch.device) -> None:
        super().__init__()
        self.graph = OnnxGraph(export.read_graph(get_graph_name(fold)), device)
        self.fixed_queries = "queries" not in self.graph.inputs
        self.label_shift = torch.tensor(export.read()["label_shift"][fold])

    def detect(self, patches: Tensor, queries: int) -> tuple[Tensor, ...]:
        return tuple(self.graph(patches=patches, queries=torch.tensor(queries)).values())
