"""A scan's probability maps, compressed slice by slice: as float32, 100 classes of 512 x 512 x 300 take 31 GB."""

import threading
import weakref
from collections.abc import Iterator, Mapping
from tempfile import SpooledTemporaryFile

import numpy as np
import torch
from isal import isal_zlib
from torch import Tensor

from nnattn_core.errors import InputError
from nnattn_core.geometry import Grid
from nnunet_ag.pipeline.model import ModelSpec

LEVEL_COUNT = 10_000  # a class is then exactly 0 in most of a scan
IN_MEMORY_BYTES = 2**29  # of compressed slices; more go into a temporary file


def quantise_probabilities(logits: Tensor, has_regions: bool) -> Tensor:
    """Return the probabilities of `logits` (H, W, n) in units of 1 / `LEVEL_COUNT`. They decode to the same labels."""
    if has_regions:
        probabilities = logits.sigmoid()
        levels = (LEVEL_COUNT * probabilities).round_()
        return levels.add_((probabilities > 0.5) & (levels == LEVEL_COUNT // 2)).short()
    # Each class is rounded down, and the label gets the remainder. So the sum is 1, and the label has no tie.
    levels = logits.softmax(-1).mul_(LEVEL_COUNT).ceil_().sub_(1).clamp_(min=0)
    remainders = LEVEL_COUNT - levels.sum(-1, keepdim=True)
    return levels.scatter_add_(-1, logits.argmax(-1, keepdim=True), remainders).short()


class ProbabilityMaps(Mapping[int, np.ndarray]):
    """Maps each label value of the data set to its float32 probabilities (i, j, k), which each access decompresses.

    `crop_slices` is the region that preprocessing kept, along the network's axes. The rest is background.
    """

    def __init__(self, model: ModelSpec, grid: Grid, crop_slices: tuple[slice, ...]) -> None:
        self._model, self._grid, self._crop_slices = model, grid, crop_slices
        # For each label: the slice index, file offset and byte count of each slice that is not all 0.
        self._chunks: dict[int, list[tuple[int, int, int]]] = {label: [] for label in model.probability_labels}
        if len(self._chunks) < len(model.probability_labels):
            cause = f"names each map by its label, but regions_class_order repeats one: {model.probability_labels}"
            raise InputError("--probabilities", cause, "omit it")
        self._background_voxels: tuple[np.ndarray, ...] = (np.zeros(0, int),) * 3
        self._file, self._lock = SpooledTemporaryFile(IN_MEMORY_BYTES), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add_slice(self, index: int, logits: Tensor) -> None:
        """Store the `logits` (H, W, n) of the cropped region's slice `index`."""
        levels = quantise_probabilities(logits, self._model.label_manager.has_regions)
        heads, labels = torch.nonzero(levels.flatten(0, 1).amax(0))[:, 0], list(self._chunks)
        for head, plane in zip(heads.tolist(), levels.movedim(-1, 0)[heads].contiguous().cpu().numpy()):
            content = isal_zlib.compress(plane.tobytes(), 1)
            self._chunks[labels[head]].append((index, self._file.tell(), len(content)))
            self._file.write(content)

    def assign_background(self, mask: np.ndarray) -> None:
        """Make the voxels of `mask` (i, j, k) certain background, as post-processing has done in the labels."""
        self._background_voxels = np.nonzero(mask.T)[::-1]

    def __getitem__(self, label: int) -> np.ndarray:
        chunks, model = self._chunks[label], self._model
        values = np.zeros(self._grid.shape, np.float32, "F")
        view = model.to_reader_axes(values[None], self._grid)[0].transpose(model.plans_manager.transpose_forward)
        region = view[self._crop_slices]
        if label == 0:
            values.fill(1)
            region.fill(0)
        for index, offset, byte_count in chunks:
            with self._lock:
                self._file.seek(offset)
                content = self._file.read(byte_count)
            levels = np.frombuffer(isal_zlib.decompress(content), np.int16).reshape(region.shape[1:])
            region[index] = levels / np.float32(LEVEL_COUNT)
        values[self._background_voxels] = label == 0
        return values

    def __contains__(self, label: object) -> bool:
        return label in self._chunks

    def __iter__(self) -> Iterator[int]:
        return iter(self._chunks)

    def __len__(self) -> int:
        return len(self._chunks)

    def __repr__(self) -> str:
        return f"ProbabilityMaps({len(self)} labels, shape={self._grid.shape})"
