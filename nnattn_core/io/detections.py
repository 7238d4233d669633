"""Detection files: `<case>.json`, `masks/<case>.nii.gz`, `detections.csv`, and nnDetection's `<case>_boxes.pkl`."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from nnattn_core import boxes as box
from nnattn_core.boxes import Detections
from nnattn_core.data.box_tables import VOXEL_CORNERS
from nnattn_core.data.names import normalize_name
from nnattn_core.data.objects import ObjectRule
from nnattn_core.errors import InputError
from nnattn_core.files import list_directory, read_json, write_json
from nnattn_core.geometry import Grid
from nnattn_core.io.images import write_image
from nnattn_core.io.pickles import read_pickle, write_pickle
from nnattn_core.io.tables import read_table, write_table
from nnattn_core.measurements import draw_masks, measure_mask
from nnattn_core.thresholds import SCORE_DECIMALS, Thresholds

OPTIONAL_KEYS = ("detection_id", "accepted", "volume_ml", "diameter_mm")
TABLE_COLUMNS = (
    *("case", "class_id", "label", "score", *VOXEL_CORNERS),
    *("center_x_mm", "center_y_mm", "center_z_mm", "size_i_mm", "size_j_mm", "size_k_mm"),
    *OPTIONAL_KEYS,
)
SCORE_COLUMNS = ("score", "probability", "confidence")
PICKLE_SUFFIX = "_boxes.pkl"
REVERSED_AXES = [2, 1, 0, 5, 4, 3]  # nnDetection's axis order is the reverse of the image file's
Triple = tuple[FiniteFloat, FiniteFloat, FiniteFloat]


class _Detection(BaseModel, coerce_numbers_to_str=True):
    class_id: Annotated[int, Field(ge=0, lt=2**31)]
    label: str = ""
    score: FiniteFloat
    voxel_min: Triple
    voxel_max: Triple
    detection_id: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    accepted: bool | None = None


class _File(BaseModel):
    detections: list[_Detection]
    thresholds: dict[int, FiniteFloat] | None = None
    threshold_source: str | None = None
    has_mask_file: bool = False


@dataclass(frozen=True)
class Prediction:
    """One case's detections. Files from other tools may lack the scan's `grid` and the training `rule`.

    If `has_class_indices`, the classes are not ids but zero-based indices into the dataset's classes.
    `accepted` (N,) says which detections reach the `thresholds` of their classes. The image at `mask_path`, which may
    be missing, has the `detection_ids` (N,) of those as its values.
    """

    case: str
    detections: Detections
    labels: dict[int, str]
    grid: Grid | None
    rule: ObjectRule | None
    has_class_indices: bool = False
    accepted: np.ndarray | None = None
    detection_ids: np.ndarray | None = None
    thresholds: dict[int, float] | None = None
    threshold_source: str | None = None
    mask_path: Path | None = None


def get_mask_name(case: str) -> str:
    return f"masks/{case}.nii.gz"


def write_prediction(
    directory: Path,
    case: str,
    detections: Detections,
    grid: Grid,
    rule: ObjectRule,
    thresholds: Thresholds | None = None,
) -> None:
    """Without `thresholds`, there are no `accepted` flags and no mask file."""
    detections = detections.sort_by_score()
    content = describe_detections(case, detections, grid, rule)
    if thresholds:
        write_accepted_prediction(directory, case, content, detections.masks, grid, rule, thresholds)
    else:
        write_json(directory / f"{case}.json", content)


def describe_detections(case: str, detections: Detections, grid: Grid, rule: ObjectRule) -> dict[str, Any]:
    """Return the part of `<case>.json` that depends on no threshold, for `detections` by descending score."""
    centres, sizes = grid.to_world(box.get_centres(detections.boxes)), box.get_sizes(detections.boxes) * grid.spacing
    entries = [
        {
            "class_id": class_id,
            "label": rule.classes[class_id],
            "score": round(float(score), SCORE_DECIMALS),
            "voxel_min": bounds[:3].round(3).tolist(),
            "voxel_max": bounds[3:].round(3).tolist(),
            "center_mm": centre.round(4).tolist(),
            "size_mm": size.round(4).tolist(),
        }
        for class_id, score, bounds, centre, size in zip(
            detections.classes.tolist(), detections.scores, detections.boxes, centres, sizes
        )
    ]
    for index, entry in enumerate(entries):
        entry["detection_id"] = index + 1
        if detections.masks is not None:
            entry |= measure_mask(detections.masks[index].values, grid)
    return {"case": case, "frame": "LPS", "detections": entries, "grid": grid.to_json(), "objects": asdict(rule)}


def write_accepted_prediction(
    directory: Path,
    case: str,
    content: dict[str, Any],
    masks: np.ndarray | None,
    grid: Grid,
    rule: ObjectRule,
    thresholds: Thresholds,
) -> None:
    write_detection_files(directory, case, *apply_thresholds(content, masks, grid, rule, thresholds), grid)


def apply_thresholds(
    content: dict[str, Any], masks: np.ndarray | None, grid: Grid, rule: ObjectRule, thresholds: Thresholds
) -> tuple[dict[str, Any], np.ndarray | None]:
    """Complete the `content` of `describe_detections`, and return it with the image of its accepted `masks`."""
    entries = {
        number: entry | {"detection_id": number, "accepted": entry["score"] >= thresholds.by_class[entry["class_id"]]}
        for number, entry in enumerate(content["detections"], 1)
    }
    labels = None
    if masks is not None:
        accepted = {number: masks[number - 1] for number, entry in entries.items() if entry["accepted"]}
        # Of nnU-Net's nested regions, the inner one has fewer mask values.
        depths = {number: -len(rule.get_mask_values(entries[number]["class_id"])) for number in accepted}
        labels, visible_values = draw_masks(grid.shape, accepted, depths)
        for number, values in visible_values.items():
            if not np.array_equal(values, accepted[number].values):
                entries[number] |= measure_mask(values, grid)
    additions = {
        "thresholds": thresholds.by_class,
        "threshold_source": thresholds.source,
        "has_mask_file": masks is not None,
    }
    return content | {"detections": list(entries.values())} | additions, labels


def write_detection_files(
    directory: Path, case: str, content: dict[str, Any], labels: np.ndarray | None, grid: Grid
) -> None:
    if labels is not None:
        write_image(directory / get_mask_name(case), labels, grid)
    write_json(directory / f"{case}.json", content)


def is_prediction(content: Any) -> bool:
    return isinstance(content, dict) and "detections" in content


def list_json_files(directory: Path) -> dict[str, Path]:
    return {
        path.stem: path for path in list_directory(directory) if path.suffix.lower() == ".json" and not path.is_dir()
    }


def contains_detections(path: Path) -> bool:
    """Return whether `path` is a table with a score column, or a directory with any detection file."""
    if not path.is_dir():
        with suppress(InputError):  # such as a 2D system's table, which has no `case` column
            return any(column in SCORE_COLUMNS for column in read_table(path)[0])
        return False
    for json_path in list_json_files(path).values():
        with suppress(InputError):
            if is_prediction(read_json(json_path)):
                return True
    return bool(list_pickle_files(path))


def read_prediction(path: Path) -> Prediction:
    return parse_prediction(path, read_json(path))


def parse_prediction(path: Path, content: Any) -> Prediction:
    try:
        file = _File.model_validate(content)
        grid = Grid.from_json(content["grid"]) if "grid" in content else None
        rule = ObjectRule.from_json(content["objects"]) if "objects" in content else None
    except ValidationError as error:
        first_error = error.errors()[0]
        cause = f"is not a prediction ({'.'.join(map(str, first_error['loc']))}: {first_error['msg']})"
        raise InputError(path, cause, "give each detection class_id, score, voxel_min and voxel_max") from error
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(path, "has a damaged 'grid' or 'objects' entry", "predict the case again") from error
    entries = file.detections
    boxes = np.array([[*d.voxel_min, *d.voxel_max] for d in entries]).reshape(-1, 6)
    if (box.get_sizes(boxes) < 0).any():
        raise InputError(path, "has a voxel_max below its voxel_min", "swap the two")
    labels: dict[int, str] = {}
    for entry in entries:
        if entry.label and normalize_name(labels.setdefault(entry.class_id, entry.label)) != normalize_name(
            entry.label
        ):
            cause = f"gives class_id {entry.class_id} the labels '{labels[entry.class_id]}' and '{entry.label}'"
            raise InputError(path, cause, "give each class_id one label")
    detections = Detections(boxes, np.array([d.class_id for d in entries], int), np.array([d.score for d in entries]))
    accepted = _collect_key(path, entries, "accepted", bool, file.thresholds is not None or file.has_mask_file)
    detection_ids = _collect_key(path, entries, "detection_id", int, file.has_mask_file)
    if detection_ids is not None and len(set(detection_ids)) < len(entries):
        raise InputError(path, "gives two detections the same detection_id", "give each detection its own")
    return Prediction(
        *(path.stem, detections, {d.class_id: str(d.class_id) for d in entries} | labels, grid, rule),
        accepted=accepted,
        detection_ids=detection_ids,
        thresholds=file.thresholds,
        threshold_source=file.threshold_source,
        mask_path=path.parent / get_mask_name(path.stem) if file.has_mask_file else None,
    )


def _collect_key(path: Path, entries: list[_Detection], key: str, dtype: type, is_required: bool) -> np.ndarray | None:
    """Return the optional `key` of all entries, or None if none has it and it is not required."""
    values = [value for entry in entries if (value := getattr(entry, key)) is not None]
    if not values and not is_required:
        return None
    if len(values) < len(entries):
        raise InputError(path, f"has {len(entries) - len(values)} detection(s) without '{key}'", "give it for each one")
    return np.array(values, dtype)


def write_detection_table(directory: Path, paths: Iterable[Path] | None = None) -> None:
    """Write `detections.csv` for the prediction files among `paths`, by default all in `directory`."""
    contents = (
        (path.stem, read_json(path)) for path in (list_json_files(directory).values() if paths is None else paths)
    )
    rows = (
        [
            *(case, d["class_id"], d["label"], d["score"], *d["voxel_min"], *d["voxel_max"]),
            *(*d["center_mm"], *d["size_mm"], *(json.dumps(d[key]) if key in d else "" for key in OPTIONAL_KEYS)),
        ]
        for case, content in contents
        if is_prediction(content) and "grid" in content
        for d in content["detections"]
    )
    write_table(directory / "detections.csv", TABLE_COLUMNS, rows)


def list_pickle_files(directory: Path) -> dict[str, Path]:
    return {
        path.name.removesuffix(PICKLE_SUFFIX): path
        for path in list_directory(directory)
        if path.name.endswith(PICKLE_SUFFIX)
    }


def write_pickled_prediction(directory: Path, case: str, detections: Detections, grid: Grid, rule: ObjectRule) -> None:
    content = {
        "pred_boxes": box.to_nndetection(detections.boxes[:, REVERSED_AXES]).astype(np.float32),
        "pred_scores": detections.scores.astype(np.float32),
        "pred_labels": np.searchsorted(list(rule.declared), detections.classes).astype(np.float32),
        "restore": True,
        "original_size_of_raw_data": np.array(grid.shape[::-1]),
        "itk_origin": tuple(grid.affine[:3, 3].tolist()),
        "itk_spacing": tuple(grid.spacing.tolist()),
        "itk_direction": tuple((grid.affine[:3, :3] / grid.spacing).ravel().tolist()),
        "objects": asdict(rule),
    }
    write_pickle(directory / f"{case}{PICKLE_SUFFIX}", content)


def read_pickled_prediction(path: Path) -> Prediction:
    content = read_pickle(path)
    try:
        scores, labels = (np.array(content[key], float).ravel() for key in ("pred_scores", "pred_labels"))
        boxes = np.array(content["pred_boxes"], float).reshape(len(scores), 6)
        if not np.isfinite(np.column_stack([boxes, scores, labels])).all() or (labels % 1).any() or (labels < 0).any():
            raise ValueError("a number is not finite, or a label is not a non-negative integer")
        grid = _read_itk_grid(content) if "itk_spacing" in content else None
        rule = ObjectRule.from_json(content["objects"]) if "objects" in content else None
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        remedy = "give a directory such as val_predictions, whose files hold pred_boxes, pred_scores and pred_labels"
        raise InputError(path, f"is not a 3D box prediction ({error})", remedy) from error
    if not content.get("restore", True):
        remedy = "give val_predictions or test_predictions, not val_predictions_preprocessed"
        raise InputError(path, "has its boxes on the preprocessed grid, not on the scan's", remedy)
    detections = Detections(box.from_nndetection(boxes)[:, REVERSED_AXES], labels.astype(int), scores)
    return Prediction(path.name.removesuffix(PICKLE_SUFFIX), detections, {}, grid, rule, has_class_indices=True)


def _read_itk_grid(content: dict) -> Grid:
    affine = np.eye(4)
    affine[:3, :3] = np.reshape(content["itk_direction"], (3, 3)) * content["itk_spacing"]
    affine[:3, 3] = content["itk_origin"]
    return Grid(tuple(int(length) for length in content["original_size_of_raw_data"][::-1]), affine)
