"""An RTSTRUCT or a SEG as a source of named structures."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from nnattn_core.errors import InputError
from nnattn_core.files import compute_digest
from nnattn_core.geometry import Grid
from nnattn_core.io.dicom import rtstruct_reader, seg_reader
from nnattn_core.io.dicom.files import read_dataset
from nnattn_core.io.dicom.slice_stacks import SliceStack, resample_mask
from nnattn_core.io.image_checks import translate_read_errors
from nnattn_core.io.sources import Notify, StructureSource
from nnattn_core.masks import Mask

if TYPE_CHECKING:
    from nnattn_core.io.dicom.series import Series

READERS_BY_MODALITY = {"RTSTRUCT": rtstruct_reader, "SEG": seg_reader}
MAX_OUTSIDE_FRACTION = 0.05  # of a structure's points; a larger part outside the scan is reported
EXPORT_REMEDY = "copy the file again, or export it again from the program in which it was drawn"
_translate_errors = partial(translate_read_errors, format_name="DICOM structures", remedy=EXPORT_REMEDY)


@dataclass(frozen=True)
class DicomStructures(StructureSource):
    """`unused_names` are the ROIs that have only points or open contours. The UIDs are those that the file refers to.

    With `series`, the structures are first placed on its own slices, which may differ from those of any grid.
    `str` and `name` contain no path, since an export names its directories after the patients.
    """

    path: Path
    modality: str
    uid: str
    names: tuple[str, ...]
    unused_names: tuple[str, ...]
    series_uids: frozenset[str] = field(repr=False)
    instance_uids: frozenset[str] = field(repr=False)
    frame_of_reference_uids: frozenset[str] = field(repr=False)
    series: "Series | None" = None

    def __str__(self) -> str:
        return f"{self.name} of {self.series}" if self.series else self.name

    @property
    def name(self) -> str:
        return f"{self.modality} {compute_digest(self.uid)[:8]}"

    def bind_series(self, series: "Series") -> "DicomStructures":
        return replace(self, series=series)

    def list_files(self) -> Sequence[Path]:
        return [self.path]

    def list_names(self) -> list[str]:
        return list(self.names)

    def iterate_masks(self, names: Collection[str], grid: Grid, notify: Notify) -> Iterator[tuple[str, Mask]]:
        target, has_reported_grid = SliceStack.from_grid(grid), False
        scan = SliceStack.from_series(self.series) if self.series else target

        def warn(cause: str) -> None:
            notify(f"Warning: {self}: {cause}.")

        with _translate_errors(self.path):
            dataset = read_dataset(self.path, stop_before_pixels=False)
            for name, mask, stack, points in READERS_BY_MODALITY[self.modality].iterate_masks(
                dataset, names, scan, warn
            ):
                if mask is None or (resampled := resample_mask(mask, stack, target)) is None:
                    remedy = "export the whole series that it was drawn on, or leave this structure out"
                    raise InputError(self.path, f"the structure '{name}' lies outside its scan ({grid})", remedy)
                if (outside_fraction := target.compute_outside_fraction(points)) > MAX_OUTSIDE_FRACTION:
                    warn(f"about {outside_fraction:.0%} of '{name}' lies outside its scan, and is cut off")
                if not has_reported_grid and not target.has_voxels_of(stack):
                    notify(f"Note: {self} is on another grid than its scan, and is resampled by nearest neighbour.")
                    has_reported_grid = True
                yield name, resampled


def open_structures(path: Path) -> DicomStructures:
    """Read the names and the references of an RTSTRUCT or a SEG. No contour or frame is decoded."""
    with _translate_errors(path):
        header = read_dataset(path, stop_before_pixels=True)
        if (
            "SegmentSequence" not in header
            and "StructureSetROISequence" not in header
            and header.get("Modality") != "RTSTRUCT"
        ):
            raise ValueError(f"it describes no segment or ROI; Modality is {header.get('Modality')}")
        modality = "SEG" if "SegmentSequence" in header else "RTSTRUCT"
        reader = READERS_BY_MODALITY[modality]
        names, unused_names = map(tuple, reader.list_names(header))
        series_uids, instance_uids, frame_uids = map(frozenset, reader.collect_references(header))
        uid = str(header.get("SOPInstanceUID") or "")
        return DicomStructures(path, modality, uid, names, unused_names, series_uids, instance_uids, frame_uids)
