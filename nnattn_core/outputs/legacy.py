"""Output directories of nnattn 0.2.0, which have no record. Their files are identified by content."""

import csv
import filecmp
import json
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from nnattn_core.errors import InputError
from nnattn_core.outputs.record import OutputRecord, compute_checksum

LABELS_FILE = "nnattn_labels.json"
DETECTION_TABLE = "detections.csv"
PREDICTION_KEYS = ["case", "frame", "detections", "grid", "objects"]
DETECTION_KEYS = ["class_id", "label", "score", "voxel_min", "voxel_max", "center_mm", "size_mm"]
# A file that each command wrote, and how its content starts.
MARKERS = {
    ".nnattn": b"",
    LABELS_FILE: b"{",
    DETECTION_TABLE: b"case,class_id,label,score,i_min,",
    "comparison.json": b'{\n "nnattn":',
    "benchmark.json": b'{\n "nnattn":',
}
DERIVED_IMAGE = re.compile(r"attention/.+(/gate[^/]*\.nii\.gz|\.map\.tif|\.overlay\.png)")
READ_ERRORS = (OSError, ValueError, LookupError, TypeError, AttributeError, csv.Error, InputError)


def is_legacy_directory(directory: Path) -> bool:
    record = OutputRecord(directory)
    if record.path.is_dir():
        return bool(record.read_properties().get("legacy"))
    return any(_has_prefix(directory / name, prefix) for name, prefix in MARKERS.items())


def has_legacy_detections(directory: Path) -> bool:
    """A detector that was killed left its `<case>.json` without the table that marks its directory."""
    is_recorded = OutputRecord(directory).path.is_dir()
    return not is_recorded and any(_has_prefix(path, b'{\n "case": "') for path in directory.glob("*.json"))


def _has_prefix(path: Path, prefix: bytes) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(prefix)) == prefix
    return False


def list_verified_files(directory: Path) -> set[str]:
    """Return the names of a detector's files that other files prove to be unchanged."""
    names: set[str] = set()
    with suppress(*READ_ERRORS):
        names |= _verify_detections(directory)
    for descriptions in directory.glob("itksnap/*.txt"):
        with suppress(*READ_ERRORS):
            names |= _verify_viewer_files(directory, descriptions.stem)
    return names


def _verify_detections(directory: Path) -> set[str]:
    """`detections.csv` repeats every value of each `<case>.json`, so an edit to either makes the two disagree."""
    rows_by_case = defaultdict(list)
    with (directory / DETECTION_TABLE).open(encoding="utf-8", newline="") as file:
        for case, *cells in list(csv.reader(file))[1:]:
            rows_by_case[case.removeprefix("'")].append([cell.removeprefix("'") for cell in cells])
    names = set()
    for path in directory.glob("*.json"):
        with suppress(*READ_ERRORS):
            content = json.loads(path.read_bytes())
            has_original_keys = list(content) == PREDICTION_KEYS
            if has_original_keys and list(map(_format_row, content["detections"])) == rows_by_case.get(path.stem, []):
                names.add(path.name)
    return names | ({DETECTION_TABLE} if all(f"{case}.json" in names for case in rows_by_case) else set())


def _format_row(detection: dict[str, Any]) -> list[str]:
    return [str(cell) for value in detection.values() for cell in (value if isinstance(value, list) else [value])]


def _verify_viewer_files(directory: Path, case: str) -> set[str]:
    """The ITK-SNAP label descriptions hold the checksums of the other two files, and repeat the markups' names."""
    markups, image, descriptions = f"slicer/{case}.mrk.json", f"itksnap/{case}.nii.gz", f"itksnap/{case}.txt"
    text = (directory / descriptions).read_text("utf-8")
    names = {name for name in (markups, image) if compute_checksum(directory / name)[:24] in text}
    expected = ["Clear Label", *(roi["name"] for roi in json.loads((directory / markups).read_bytes())["markups"])]
    return names | ({descriptions} if markups in names and re.findall(r'"(.*)"', text) == expected else set())


def is_legacy_image(directory: Path, name: str) -> bool:
    """Return whether the image `name` in a legacy `directory` is an attention map or a predicted label map."""
    if DERIVED_IMAGE.fullmatch(name):
        return True
    with suppress(*READ_ERRORS):
        if name.startswith("itksnap/") and name.endswith(".nii.gz"):
            return name in _verify_viewer_files(directory, Path(name).name.removesuffix(".nii.gz"))
        if "/" not in name and name.endswith(".nii.gz"):
            classes = json.loads((directory / LABELS_FILE).read_bytes())["objects"]["classes"]
            voxels = _read_voxels(directory / name)
            return voxels is not None and bool(np.isin(voxels, [0, *map(int, classes)]).all())
    return False


def has_same_content(path: Path, replacement: Path) -> bool:
    """Return whether `path` and `replacement` have equal content. NIfTI files are compared by their voxels.

    A detection file is compared by the keys that nnattn 0.2.0 wrote.
    """
    if filecmp.cmp(path, replacement, shallow=False):
        return True
    if path.suffix == ".json":
        with suppress(*READ_ERRORS):
            content = json.loads(replacement.read_bytes())
            content["detections"] = [{key: entry[key] for key in DETECTION_KEYS} for entry in content["detections"]]
            return json.loads(path.read_bytes()) == {key: content[key] for key in PREDICTION_KEYS}
    if not path.name.endswith(".nii.gz"):
        return False
    old, new = _read_voxels(path), _read_voxels(replacement)
    return old is not None and new is not None and old.shape == new.shape and np.allclose(old, new, rtol=0, atol=1e-4)


def _read_voxels(path: Path) -> np.ndarray | None:
    import nibabel  # only legacy directories need it

    try:
        return np.asanyarray(nibabel.Nifti1Image.from_filename(path).dataobj)
    except Exception:  # nibabel, gzip and zlib each have their own errors for a corrupt file
        return None
