"""What a scan or a label map is read from: a file, or a source that assembles it from several."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

from nnattn_core.files import list_directory
from nnattn_core.geometry import Grid
from nnattn_core.masks import Mask

Notify = Callable[[str], None]


class AssembledSource(ABC):
    """Subclasses are immutable and picklable. `repr` enters cache keys.

    `str` names the source in warnings, which are stored. It has no path of a DICOM file, which may name the patient.
    """

    @property
    @abstractmethod
    def name(self) -> str:
        """A short description, like a file's name."""

    @abstractmethod
    def list_files(self) -> Sequence[Path]:
        """Return every file that the source reads."""


class ScanSource(AssembledSource):
    """A scan that is not one file, such as a DICOM series."""

    @abstractmethod
    def read_volume(self, header_only: bool, notify: Notify) -> tuple[np.ndarray, Grid]:
        """Return the voxels (C, i, j, k) and their grid. With `header_only`, the array is empty."""


class StructureSource(AssembledSource):
    """Named structures of one case, which may overlap: an RTSTRUCT, a SEG, a .seg.nrrd or a directory of masks."""

    @abstractmethod
    def list_names(self) -> list[str]:
        """Return the names of the drawn structures, as the source spells them. No voxel is read."""

    @abstractmethod
    def iterate_masks(self, names: Collection[str], grid: Grid, notify: Notify) -> Iterator[tuple[str, Mask]]:
        """Yield the boolean mask on `grid` of each structure in `names` that has a voxel. A name may repeat."""


class LabelMapSource(AssembledSource):
    """A semantic label map that is not one file."""

    @abstractmethod
    def read_labels(self, grid: Grid | None, notify: Notify) -> tuple[np.ndarray, Grid]:
        """Return the labels (i, j, k) on `grid`, by default on that of the case's scan."""


type Scan = Path | ScanSource
type LabelMap = Path | LabelMapSource


def list_source_files(source: Path | AssembledSource) -> list[Path]:
    """Return the files that `source` is read from, including the detached data of a header."""
    from nnattn_core.io.itk_formats import list_data_files  # the readers import this module

    if isinstance(source, AssembledSource):
        return list(source.list_files())
    return list_directory(source) if source.is_dir() else [source, *list_data_files(source)]


def find_source_directory(source: AssembledSource) -> Path | None:
    directories = {os.path.abspath(parent) for parent in {path.parent for path in source.list_files()}}
    return Path(os.path.commonpath(directories)) if directories else None


def locate_source(source: Path | AssembledSource) -> str:
    """Name `source` with its directory, for errors and the terminal. The result must not be stored."""
    directory = None if isinstance(source, Path) else find_source_directory(source)
    return f"{source} in {directory}" if directory else str(source)
