"""Deciding whether label files are read by value or by name, and the classes of those that have no description."""

from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path

from nnattn_core import __version__
from nnattn_core.data.dataset_files import read_mask_classes
from nnattn_core.data.label_files import Label
from nnattn_core.data.label_maps import require_consistent_segment_names, to_label_map_rule
from nnattn_core.data.names import normalize_name
from nnattn_core.data.objects import ObjectRule, StructureRule, get_instance_path, is_instance_mask, require_declared
from nnattn_core.data.settings import ClassSettings
from nnattn_core.data.structure_names import WILDCARD, format_selection, match_keys
from nnattn_core.errors import InputError, Problems, format_truncated_list
from nnattn_core.files import compute_digest, read_json, write_json
from nnattn_core.io.caching import load_cached, read_file_stamps
from nnattn_core.io.image_checks import inspect_in_threads
from nnattn_core.io.sources import StructureSource
from nnattn_core.io.structure_files import SlicerSegmentation, open_slicer_segmentation
from nnattn_core.io.unused import report_unused
from nnattn_core.progress import print_status

MAX_INFERRED_CLASSES = 200  # more values suggest an image; TotalSegmentator's label maps have 117


def find_structure_sources(
    labels: Mapping[str, Label], declared: ObjectRule, settings: ClassSettings, predicted: ObjectRule | None = None
) -> dict[str, list[StructureSource]]:
    """Return the cases that are read by name. `predicted` is given for a reference, and has no class if none is known.

    3D Slicer's files are read by value while that agrees with the `declared` classes.
    """
    sources = {case: list(label) for case, label in labels.items() if not isinstance(label, Path)}
    segmentations = {
        case: segmentation
        for case, label in labels.items()
        if isinstance(label, Path) and (segmentation := open_slicer_segmentation(label)) and not is_instance_mask(label)
    }
    items, is_requested = segmentations.values(), settings.structures or settings.undrawn
    is_model_named = predicted and len(items) == len(labels) and _matches_model(items, declared, predicted)
    if sources or (items and (is_requested or is_model_named or _requires_names(items, declared, predicted is None))):
        sources |= {case: [segmentation] for case, segmentation in segmentations.items()}
        others = [label for case, label in labels.items() if isinstance(label, Path) and case not in sources]
        if others and (settings.structures or not declared.classes or any(map(is_instance_mask, others))):
            cause = f"has no names of structures, like {len(others) - 1} other file(s), but {len(sources)} case(s) have"
            remedy = "store all labels one way, or declare all classes in dataset.json and leave out --set structures"
            raise InputError(others[0], cause, remedy)
        return dict(sorted(sources.items()))
    report_unused_settings(settings, ("structures", "undrawn"), "these labels are not named structures")
    if len({frozenset(map(normalize_name, item.list_names())) for item in segmentations.values()}) > 1:
        print_status(
            "Note: the segmentations are read by value, so a class without a segment counts as absent in that case. "
            f"With {format_selection({WILDCARD: []})} they are read by name, and it is unknown."
        )
    return {}


def report_unused_settings(settings: ClassSettings, keys: Collection[str], reason: str) -> None:
    report_unused("--set", "setting(s)", [key for key in keys if getattr(settings, key)], reason)


def _matches_model(segmentations: Collection[SlicerSegmentation], declared: ObjectRule, model: ObjectRule) -> bool:
    """Return whether a segment has the name of a class of `model`, unless the description and the model use values."""
    keys = {normalize_name(name) for item in segmentations for name in item.list_names()}
    names = [] if declared.classes else [*model.classes.values()]
    if isinstance(model, StructureRule):
        names = [*model.classes.values(), *(alias for aliases in model.aliases.values() for alias in aliases)]
    return any(match_keys(name, keys) for name in names)


def _requires_names(segmentations: Collection[SlicerSegmentation], declared: ObjectRule, is_training: bool) -> bool:
    if any(item.has_layers for item in segmentations):
        return True
    return not all(_agrees_by_value(item, declared) for item in segmentations) if declared.classes else is_training


def _agrees_by_value(segmentation: SlicerSegmentation, declared: ObjectRule) -> bool:
    path, rule = segmentation.path, to_label_map_rule(declared)
    problems = Problems()
    with problems.collect_errors():
        require_consistent_segment_names(path, declared)
        if any(segment.value not in rule.declared for segment in segmentation.segments):  # it may have no voxel
            require_declared(path, read_mask_classes(path), rule)
    return not problems.items


def infer_rule(root: Path, masks: list[Path], cache: Path | None, problems: Problems) -> ObjectRule:
    """Return a class for each value in semantic `masks`, or for each class in the sidecars of instance masks."""
    values_by_mask = dict(inspect_in_threads(partial(_read_classes_cached, cache=cache), masks, problems))
    class_ids = sorted({value for values in values_by_mask.values() for value in values})
    remedy = 'declare the classes in dataset.json: {"labels": {"background": 0, "lesion": 1}}'
    if len(class_ids) > MAX_INFERRED_CLASSES:
        path = max(values_by_mask, key=lambda path: len(values_by_mask[path]))
        cause = f"has {len(values_by_mask[path])} values, and all labels have {len(class_ids)}, too many for classes"
        raise InputError(path, cause, f"check that it is a label, not an image, or {remedy}")
    is_instance = {is_instance_mask(path): path for path in values_by_mask}
    if len(is_instance) > 1:
        cause = f"has no JSON file of instances, but {is_instance[True].name} has one"
        raise InputError(is_instance[False], cause, f"add it, or {remedy}")
    if class_ids == [1, 255] and not any({1, 255} <= set(values) for values in values_by_mask.values()):
        path = next(path for path, values in values_by_mask.items() if 255 in values)
        raise InputError(path, "contains 255, but other masks contain 1", f"save it as 0/1, not 0/255, or {remedy}")
    print_status(
        f"Note: {root} does not name its classes, so each of these values is one: "
        f"{format_truncated_list(class_ids, 20)}. To name them, {remedy}."
    )
    return ObjectRule({class_id: str(class_id) for class_id in class_ids or [1]})


def _read_classes_cached(mask: Path, cache: Path | None) -> tuple[Path, list[int]]:
    if cache is None:
        return mask, read_mask_classes(mask)
    path = cache / "values" / f"{compute_digest(__version__, read_file_stamps([mask, get_instance_path(mask)]))}.json"
    if (values := load_cached(path, read_json)) is None:
        write_json(path, values := read_mask_classes(mask))
    return mask, values
