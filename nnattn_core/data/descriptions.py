"""A data set's description: dataset.json, or nnDetection's dataset.yaml."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter

from nnattn_core.data.names import normalize_integer, normalize_name
from nnattn_core.data.objects import ObjectRule, is_instance_mask
from nnattn_core.errors import InputError, format_truncated_list
from nnattn_core.files import read_json, read_text
from nnattn_core.io.images import read_mask

DESCRIPTION_NAMES = ("dataset.json", "dataset.yaml", "dataset.yml")
BACKGROUND_NAMES = ("background", "bg", "backgrounds", "back_ground")
IGNORE_NAMES = ("ignore", "ignored", "ignore_label")


def read_description(root: Path) -> tuple[Path, dict[str, Any]]:
    """Return the path and content of dataset.json or nnDetection's dataset.yaml. The content is {} without either."""
    path = next((root / name for name in DESCRIPTION_NAMES if (root / name).exists()), None)
    if path is None:
        return root / DESCRIPTION_NAMES[0], {}
    try:
        content = read_json(path) if path.suffix == ".json" else yaml.safe_load(read_text(path))
    except yaml.YAMLError as error:
        raise InputError(path, f"is not valid YAML: {error}", "correct the syntax at that position") from error
    if not isinstance(content, dict):
        raise InputError(path, "is not a mapping of keys to values", "write the channels and labels as keys")
    return path, {str(key).lower(): value for key, value in content.items()}


def get_channel_names(path: Path, description: dict[str, Any]) -> list[str]:
    names: Any = next(
        (description[key] for key in ("channel_names", "modality", "modalities") if key in description), {}
    )
    if isinstance(names, str | list):
        names = dict(enumerate([names] if isinstance(names, str) else names))
    remedy = 'write the channels as {"0": "CT", "1": "PET"}'
    try:
        channels = [names[key] for key in sorted(names, key=int)]
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(path, f"does not number its channels in {names!r:.200}", remedy) from error
    if None in channels:  # it would be normalised as a modality other than CT
        raise InputError(path, f"has no name for channel {channels.index(None)}", remedy)
    return [str(name).strip() for name in channels]


def get_listed_cases(description: dict[str, Any]) -> list[str]:
    """Return the cases that the Decathlon's `training` or nnU-Net's `dataset` lists, as ids or paths."""
    training, dataset = description.get("training"), description.get("dataset")
    entries = training if isinstance(training, list) else list(dataset) if isinstance(dataset, dict) else []
    names = [entry.get("image") or entry.get("label") if isinstance(entry, dict) else entry for entry in entries]
    return [str(name[0] if isinstance(name, list) else name) for name in names if name]


def read_declared_rule(root: Path) -> ObjectRule:
    """Return the classes that the description in `root` declares; none if there is no description."""
    path, description = read_description(root)
    labels = description.get("labels", {})
    try:
        if all(str(key).strip().isdecimal() and isinstance(name, str) for key, name in labels.items()):
            # nnDetection counts its classes from 0. In other layouts 0 is the background, regardless of its name.
            zero_is_class = "modalities" in description or (root / "raw_splitted").is_dir()
            entries = [(name, [int(key)]) for key, name in labels.items()]
        else:
            zero_is_class, validate = False, TypeAdapter(list[int]).validate_python
            entries = [(str(name), validate(v if isinstance(v, list) else [v])) for name, v in labels.items()]
        return _build_rule(path, entries, description.get("regions_class_order", []), zero_is_class)
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        remedy = 'write {"background": 0, "lesion": 1} or {"0": "background", "1": "lesion"}'
        raise InputError(path, f"does not map each label to an integer in {labels!r:.200}", remedy) from error


def _build_rule(path: Path, entries: list[tuple[str, list[int]]], order: list[Any], zero_is_class: bool) -> ObjectRule:
    classes, ignore_values = [], []
    for name, values in entries:
        key = normalize_name(name)
        if min(values) < 0:
            raise InputError(path, f"gives '{name}' the negative value {min(values)}", "number the labels from 0")
        if values == [0] and (key in BACKGROUND_NAMES or not zero_is_class):
            continue
        if key in BACKGROUND_NAMES and not zero_is_class:
            cause = f"gives '{name}' the value {format_truncated_list(values)}"
            raise InputError(path, cause, "give the background 0, also in the masks")
        if key in IGNORE_NAMES:
            ignore_values += values
        else:
            classes.append((normalize_integer(name), values))
    class_ids = [values[0] for _, values in classes]
    if any(len(values) > 1 for _, values in classes):
        class_ids = [int(class_id) for class_id in order]
    if not len(set(class_ids) - set(ignore_values)) == len(class_ids) == len(classes) or len(ignore_values) > 1:
        remedy = "give each label a unique number, and regions a 'regions_class_order'"
        raise InputError(path, "has no distinct id for each label", remedy)
    return ObjectRule(
        {class_id: name for class_id, (name, _) in zip(class_ids, classes)},
        {class_id: values for class_id, (_, values) in zip(class_ids, classes) if values != [class_id]},
        ignore=next(iter(ignore_values), None),
    )


def require_unambiguous_zero(path: Path, rule: ObjectRule, masks: Iterable[Path]) -> None:
    """Raise if `rule` has class 0 among others, and semantic `masks` do not show whether it is stored as value 1."""
    semantic_masks = [mask for mask in masks if not is_instance_mask(mask)]
    if 0 not in rule.declared or len(rule.declared) == 1 or not semantic_masks:
        return
    if not any((read_mask(mask)[0] == max(rule.declared) + 1).any() for mask in semantic_masks):
        cause = f"declares the class 0 ('{rule.declared[0]}'), but 0 is the background of {semantic_masks[0].name}"
        raise InputError(path, cause, "name label 0 'background', and give each class its value in the masks")


def find_region_order(rule: ObjectRule) -> list[int] | None:
    """Return a `regions_class_order` with which a label map can store the regions of `rule`; None if there is none.

    A region is written as one value. That value must belong to exactly the regions that contain this region, and
    every value must belong to the same regions as the value of its smallest region.
    """
    regions = {class_id: set(rule.get_mask_values(class_id)) for class_id in rule.classes}

    def get_regions(value: int) -> set[int]:
        return {class_id for class_id, values in regions.items() if value in values}

    order = []
    for class_id, values in regions.items():
        enclosing = {other for other in regions if values <= regions[other]}
        order += [value for value in (class_id, *sorted(values)) if get_regions(value) == enclosing][:1]
    written = [get_regions(value) for value in order]
    is_complete = all(get_regions(value) in written for values in regions.values() for value in values)
    return order if is_complete and len(set(order)) == len(regions) else None


def require_consistent_region_order(path: Path, rule: ObjectRule) -> None:
    """Raise if `regions_class_order` writes a region as a value of other regions and a valid order exists."""
    order = find_region_order(rule) if rule.values else None
    if order and order != list(rule.classes):
        class_id = next(actual for actual, expected in zip(rule.classes, order) if actual != expected)
        cause = (
            f"has regions_class_order {list(rule.classes)}, which writes '{rule.classes[class_id]}' "
            f"(values {rule.get_mask_values(class_id)}) as {class_id}, a value that belongs to other regions"
        )
        raise InputError(path, cause, f'write "regions_class_order": {order}')


def require_writable_regions(location: Path, rule: ObjectRule) -> None:
    """Raise if regions overlap partially. Boxes can represent such regions, but a label map cannot."""
    if rule.values and find_region_order(rule) is None:
        regions = format_truncated_list(
            [f"{name} {rule.get_mask_values(class_id)}" for class_id, name in rule.classes.items()], 20
        )
        cause = f"has the regions {regions}, which no regions_class_order can write into one label map"
        raise InputError(location, cause, "declare each overlap as a region too, or choose regions with --set labels")
