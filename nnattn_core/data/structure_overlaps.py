"""The rule for structures that overlap.

A class that lies inside another throughout the data set is nested: the outer class is an nnU-Net region that includes
it, so both stay whole. In any other overlap, the label map gives the shared voxels to the smaller structure.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from nnattn_core.data.objects import ObjectRule
from nnattn_core.data.structure_maps import CaseStructures
from nnattn_core.errors import Problems
from nnattn_core.progress import print_status

MIN_NESTED_FRACTION = 0.95  # of the inner class's voxels, averaged over the cases that draw both classes
MAX_COVERED_FRACTION = 0.5  # of a class's voxels, averaged over its cases, that another may take in a U-Net's labels
MAX_PRINTED_OVERLAPS = 10


class Overlap(NamedTuple):
    """In `case_count` cases, `smaller` takes voxels of `larger`. The fractions are of those of `larger` in a case."""

    larger: str
    smaller: str
    case_count: int
    mean_fraction: float
    max_fraction: float

    def __str__(self) -> str:
        return (
            f"'{self.smaller}' overlaps '{self.larger}' in {self.case_count} case(s), and covers "
            f"{self.mean_fraction:.1%} of it on average and at most {self.max_fraction:.1%}"
        )


def find_regions(
    class_ids: Collection[int], cases: Sequence[CaseStructures], unknown_classes: Sequence[Collection[int]]
) -> dict[int, list[int]]:
    """Return `ObjectRule.values`: for each class that contains others, its own id and theirs."""
    fraction_sums = defaultdict[tuple[int, int], float](float)
    for case in cases:
        for first, second, voxel_count in case.overlaps:
            for inner, outer in ((first, second), (second, first)):
                if inner in class_ids and outer in class_ids:
                    fraction_sums[inner, outer] += voxel_count / case.masks[inner].voxel_count
    unknown_sets = list(map(set, unknown_classes))
    fractions = {
        (inner, outer): total / sum(inner in c.masks and outer not in ids for c, ids in zip(cases, unknown_sets))
        for (inner, outer), total in sorted(fraction_sums.items(), reverse=True)
    }
    members_by_class = {class_id: {class_id} for class_id in class_ids}
    # Of two nearly equal structures, each lies inside the other. Only the better fit is kept.
    for (inner, outer), fraction in sorted(fractions.items(), key=lambda item: -item[1]):
        if fraction >= MIN_NESTED_FRACTION and outer not in members_by_class[inner]:
            for members in members_by_class.values():
                members |= members_by_class[inner] if outer in members else set()
    return {class_id: sorted(members) for class_id, members in members_by_class.items() if len(members) > 1}


def get_members(rule: ObjectRule) -> dict[int, list[int]]:
    return {class_id: rule.get_mask_values(class_id) for class_id in rule.classes}


def measure_overlaps(rule: ObjectRule, cases: Sequence[CaseStructures]) -> list[Overlap]:
    """Return the overlaps that a label map cannot represent, the largest first."""
    members, fractions = get_members(rule), defaultdict[tuple[int, int], list[float]](list)
    for case in cases:
        ranks = {class_id: rank for rank, class_id in enumerate(case.sort_classes(members))}
        for *pair, voxel_count in case.overlaps:
            if ranks.keys() >= set(pair):
                larger, smaller = sorted(pair, key=ranks.__getitem__)
                if smaller not in members[larger]:
                    fractions[larger, smaller].append(voxel_count / case.masks[larger].voxel_count)
    case_counts = Counter(class_id for case in cases for class_id in case.masks)
    overlaps = [
        Overlap(
            rule.classes[larger], rule.classes[smaller], len(values), sum(values) / case_counts[larger], max(values)
        )
        for (larger, smaller), values in fractions.items()
    ]
    return sorted(overlaps, key=lambda overlap: -overlap.mean_fraction)


def report_overlaps(overlaps: Sequence[Overlap]) -> None:
    for overlap in overlaps[:MAX_PRINTED_OVERLAPS]:
        print_status(f"Note: {overlap}. A label map gives those voxels to '{overlap.smaller}'.")
    if (other_count := len(overlaps) - MAX_PRINTED_OVERLAPS) > 0:
        print_status(f"Note: {other_count} other pair(s) of structures overlap less. nnattn.check returns them all.")


def require_separable(location: object, overlaps: Sequence[Overlap]) -> None:
    """Raise `InputError` if a label map would lose most of a class."""
    problems = Problems()
    for overlap in overlaps:
        if overlap.mean_fraction > MAX_COVERED_FRACTION:
            remedy = "choose one of the two or merge them with --set structures, or train a detector"
            problems.add(location, f"{overlap}, which a U-Net's label map cannot represent", remedy)
    problems.raise_any()


def copy_regions(source: ObjectRule, id_map: Mapping[int, int]) -> dict[int, list[int]]:
    """Return the nesting of the classes of `source` as `ObjectRule.values` in the ids that `id_map` gives them."""
    values = {class_id: set(source.get_mask_values(class_id)) for class_id in source.classes if class_id in id_map}
    regions = {id_map[outer]: sorted(id_map[n] for n in values if values[n] <= values[outer]) for outer in values}
    return {class_id: members for class_id, members in regions.items() if len(members) > 1}
