"""Matching a model's classes to those of a reference, which may use other class ids."""

from collections.abc import Mapping
from dataclasses import replace

from nnattn_core.data.box_tables import UNNAMED_CLASS
from nnattn_core.data.descriptions import BACKGROUND_NAMES
from nnattn_core.data.names import group_by, normalize_name
from nnattn_core.data.objects import ObjectRule, format_classes
from nnattn_core.errors import InputError, format_truncated_list
from nnattn_core.io.unused import report_unused
from nnattn_core.progress import print_status


def is_unnamed(class_id: int, name: str) -> bool:
    return name in ("", str(class_id))


def has_class_names(classes: Mapping[int, str]) -> bool:
    return any(not is_unnamed(class_id, name) and name != UNNAMED_CLASS for class_id, name in classes.items())


def drop_background_class(rule: ObjectRule) -> ObjectRule:
    """Return a run's rule without a class 0 named `background`, which version 0.2.0 stored for some data sets."""
    if normalize_name(rule.declared.get(0, "")) not in BACKGROUND_NAMES:
        return rule
    classes, skipped = ({n: name for n, name in part.items() if n} for part in (rule.classes, rule.skipped))
    return replace(rule, classes=classes, skipped=skipped)


def match_classes(
    location: object, predicted: Mapping[int, str], reference: Mapping[int, str], semantic: bool = False
) -> dict[int, int]:
    """Map each predicted class id to the reference's class id, where one matches.

    Classes match by name, and by id only if either is unnamed. With `semantic` masks, where 0 is the background,
    unnamed classes numbered from 0 match the mask values from 1.
    """
    all_unnamed = all(is_unnamed(*item) for item in predicted.items())
    if semantic and all_unnamed and 0 in predicted and 0 not in reference:
        return {class_id: class_id + 1 for class_id in predicted if class_id + 1 in reference}
    if len(predicted) == len(reference) == 1 and UNNAMED_CLASS in (*predicted.values(), *reference.values()):
        return dict(zip(predicted, reference))
    predicted_ids, reference_ids = _group_ids_by_name(predicted), _group_ids_by_name(reference)
    pairs: dict[int, int] = {}
    for key in filter(reference_ids.__contains__, filter(None, predicted_ids)):
        if max(len(predicted_ids[key]), len(reference_ids[key])) > 1 and predicted_ids[key] != reference_ids[key]:
            cause = f"has the class '{key}' as {reference_ids[key]}, and the predictions as {predicted_ids[key]}"
            raise InputError(location, cause, "give each class a unique name")
        pairs |= dict(zip(predicted_ids[key], reference_ids[key]))
    unmatched_ids = (predicted.keys() - pairs.keys()) & (reference.keys() - set(pairs.values()))
    return pairs | {n: n for n in unmatched_ids if is_unnamed(n, predicted[n]) or is_unnamed(n, reference[n])}


def _group_ids_by_name(classes: Mapping[int, str]) -> dict[str, list[int]]:
    return group_by(sorted(classes), lambda class_id: normalize_name(classes[class_id]))


def build_mismatch_error(location: object, predicted: Mapping[int, str], reference: Mapping[int, str]) -> InputError:
    cause = f"has the classes {format_classes(reference)}, but the predictions have {format_classes(predicted)}"
    remedy = "give the reference the predictions' class names, or choose classes that both have with --set labels"
    return InputError(location, cause, remedy)


def select_matched_classes(
    location: object,
    predicted: ObjectRule,
    reference: ObjectRule,
    pairs: dict[int, int],
    labels: list[int | str] | None,
) -> ObjectRule:
    """Return the reference's rule with the classes to score: `labels`, or else those that the model was trained on.

    Unmatched classes are reported. If both rules have some, they may be one class under two names, which is an error.
    """
    only_predicted = {n: name for n, name in predicted.classes.items() if n not in pairs}
    only_reference = {n: name for n, name in reference.classes.items() if n not in pairs.values()}
    class_ids = list(reference.select_classes(labels, None).classes) if labels else []
    class_ids = class_ids or [pairs[class_id] for class_id in predicted.classes if class_id in pairs]
    if not class_ids or only_reference.keys() & set(class_ids) or (only_predicted and only_reference and not labels):
        raise build_mismatch_error(location, predicted.classes, reference.declared)
    if not labels:
        report_unused(location, "class(es)", list(only_reference.values()), "the model does not have them")
        report_unused("The predictions", "class(es)", list(only_predicted.values()), f"{location} does not have them")
    if renumbered := [f"{reference.declared[r]} ({p} as {r})" for p, r in pairs.items() if p != r and r in class_ids]:
        print_status(
            f"The predictions' classes are scored under the ids of {location}: {format_truncated_list(renumbered, 20)}"
        )
    return reference.select_classes(class_ids, None)
