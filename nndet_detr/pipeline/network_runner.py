"""One pass of a network over a batch of patches, with as many queries as their objects need."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch

from nnattn_core.device import create_autocast
from nnattn_core.progress import print_status
from nndet_detr.models.nndetr import NnDetr
from nndet_detr.planning.plan import CELLS_PER_OBJECT, MAX_QUERIES, Plan

CPU_CHUNK_QUERIES = 2048  # summed over patches; with more, the decoder's pairs exceed a CPU's cache
# Maps a batch's features and a query count to the scores, the boxes and, with masks, the shapes.
Decoder = Callable[[list[torch.Tensor], int], tuple[torch.Tensor, ...]]


class DetectionNetwork(Protocol):
    """The part of `Network` that the predictor uses. An exported graph implements it too."""

    @property
    def fixed_queries(self) -> bool: ...

    @property
    def label_shift(self) -> torch.Tensor: ...

    def to(self, device: torch.device, /) -> "DetectionNetwork": ...

    def eval(self) -> "DetectionNetwork": ...

    def detect(self, patches: torch.Tensor, queries: int) -> tuple[torch.Tensor, ...]: ...


class NetworkOutputs(NamedTuple):
    """The results of `Network.detect`. The class maps are large, and stay on the device."""

    scores: np.ndarray
    boxes: np.ndarray
    shapes: np.ndarray | None
    class_maps: torch.Tensor | None


def _decode_in_chunks(network: NnDetr, maps: list[torch.Tensor], queries: int) -> tuple[torch.Tensor, ...]:
    chunk_size = max(1, CPU_CHUNK_QUERIES // queries) if maps[0].is_cpu else len(maps[0])
    chunks = zip(*(level.split(chunk_size) for level in maps))
    return tuple(map(torch.cat, zip(*(network.decode_queries(list(chunk), queries) for chunk in chunks))))


def _double_query_count(queries: int, object_count: int) -> int:
    """Double `queries` until each object has `CELLS_PER_OBJECT`, within `MAX_QUERIES`."""
    while queries < CELLS_PER_OBJECT * object_count and 2 * queries <= MAX_QUERIES:
        queries *= 2
    return queries


def _replace_patches(array: np.ndarray, indices: list[int], values: np.ndarray) -> np.ndarray:
    """Return `array` (B, Q, ...) with `values` at `indices`. The one with fewer queries is padded with zeros."""
    result = np.zeros((len(array), max(array.shape[1], values.shape[1]), *array.shape[2:]), array.dtype)
    result[:, : array.shape[1]] = array
    result[indices, : values.shape[1]] = values
    return result


class NetworkRunner:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.has_warned = plan, False

    @torch.inference_mode()
    def run_network(self, network: DetectionNetwork, patches: torch.Tensor) -> NetworkOutputs:
        """Each patch gets the queries that its own objects need. Those with fewer are padded with scores of 0."""
        with create_autocast(patches.device):
            if isinstance(network, NnDetr) and type(network).detect is NnDetr.detect:
                features, class_maps = network.encode_patches(patches)
                decode: Decoder = partial(_decode_in_chunks, network)
                outputs = decode(features, self.plan.queries)
            else:  # an exported graph, or a subclass's own `detect`, can only be rerun whole
                features, decode = [patches], lambda inputs, queries: network.detect(inputs[0], queries)[:3]
                outputs = network.detect(patches, self.plan.queries)
                outputs, class_maps = outputs[:3], outputs[3] if outputs[3:] else None
            decoder = None if network.fixed_queries else decode
            scores, boxes, *shapes = self._add_queries(outputs, self.plan.queries, decoder, features)
        return NetworkOutputs(scores, boxes, shapes[0] if shapes else None, class_maps)

    def _add_queries(
        self, outputs: Sequence[torch.Tensor], queries: int, decode: Decoder | None, features: list[torch.Tensor]
    ) -> list[np.ndarray]:
        """Return the `outputs` of `queries` queries, after decoding the dense patches' `features` again with more."""
        arrays = [output.cpu().numpy() for output in outputs]
        confident_counts = (arrays[0].max(-1) > 0.5).sum(-1)
        can_grow = decode is not None and arrays[0].shape[1] == queries  # or else every cell is a query
        needed = np.array([_double_query_count(queries, count) if can_grow else queries for count in confident_counts])
        if (confident_counts[needed == queries] == queries).any() and not self.has_warned:
            self.has_warned = True
            print_status(f"Warning: some patches fill all {queries} queries. Train for longer, or with more 'queries'.")
        for query_count in np.unique(needed[needed > queries]).tolist():
            assert decode is not None
            indices = np.flatnonzero(needed == query_count).tolist()
            selected = [part[indices] for part in features]
            results = self._add_queries(decode(selected, query_count), query_count, decode, selected)
            arrays = [_replace_patches(array, indices, result) for array, result in zip(arrays, results)]
        return arrays
