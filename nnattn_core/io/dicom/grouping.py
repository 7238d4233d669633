"""Grouping frames into volumes: by SeriesInstanceUID, then by geometry, then by echo, phase or the like."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain

import numpy as np

from nnattn_core.data.names import group_by
from nnattn_core.io.dicom.series import Frame, Series, derive_case_id
from nnattn_core.io.dicom.stacks import compute_directions

GEOMETRY_TOLERANCE = 1e-3  # of direction cosines, and of the pixel spacing in millimetres
POSITION_TOLERANCE_MM = 0.01
MAX_LOCALIZER_SLICES = 15  # in each plane of a localizer that is not marked as one


def group_frames(frames: Iterable[Frame]) -> dict[str, list[Frame]]:
    """Group by SeriesInstanceUID. One that is empty, or that a writer reused in several studies, is qualified."""
    groups = {}
    for uid, group in group_by(frames, lambda frame: frame.header.series_uid).items():
        parts = list(group_by(group, lambda frame: frame.header.study_uid).values())
        if not uid or 2 * len(parts) > len(group):  # ITK gives each slice a study of its own
            parts = list(group_by(group, lambda frame: frame.path.parent).values())
        for part in parts:
            first = min(part, key=lambda frame: frame.sop_instance_uid)
            key = uid if uid and len(parts) == 1 else f"{uid} {first.header.study_uid} {first.sop_instance_uid}"
            groups[key + f" {first.path.absolute()}" * (key in groups)] = part
    return groups


def split_volumes(series_key: str, frames: list[Frame]) -> tuple[list[Series], list[Frame]]:
    """Return the volumes of a series, and the frames that belong to none: reference images and localizers."""
    stacks = _group_by_geometry(frames)
    min_count = MAX_LOCALIZER_SLICES + 1 if len(stacks) > 2 else min(2, max(map(len, stacks)))
    volumes = [volume for stack in stacks if len(stack) >= min_count for volume in _split_repetitions(stack)]
    series = []
    for part, volume in enumerate(volumes, start=int(len(volumes) > 1)):
        positions = _group_by_position(volume)
        first = positions[0][0]
        case_id = derive_case_id(series_key, *([first.sop_instance_uid, first.number, part] if part else []))
        repeats = [(index, frame) for index, group in enumerate(positions) for frame in group[1:]]
        series.append(Series(case_id, [group[0] for group in positions], part, repeats))
    return series, [frame for stack in stacks if len(stack) < min_count for frame in stack]


def _group_by_geometry(frames: list[Frame]) -> list[list[Frame]]:
    geometries = np.array([[*f.header.shape, *f.plane.spacing[:2], *f.plane.orientation] for f in frames])
    stacks, remaining = [], np.lexsort(geometries.T)
    while len(remaining):
        is_equal = np.abs(geometries[remaining] - geometries[remaining[0]]).max(1) <= GEOMETRY_TOLERANCE
        stacks.append([frames[index] for index in remaining[is_equal]])
        remaining = remaining[~is_equal]
    return stacks


def _group_by_position(frames: list[Frame]) -> list[list[Frame]]:
    """Sort along the normal. The frames at one position are sorted by InstanceNumber."""
    depths = np.array([frame.position for frame in frames]) @ compute_directions(frames[0].plane.orientation)[:, 2]
    order = np.argsort(depths)
    is_new = np.diff(depths[order], prepend=-np.inf) > POSITION_TOLERANCE_MM
    groups: list[list[Frame]] = []
    for index, starts_group in zip(order.tolist(), is_new.tolist()):
        if starts_group:
            groups.append([])
        groups[-1].append(frames[index])
    return [sorted(group, key=lambda f: (f.header.instance_number, f.sop_instance_uid, f.number)) for group in groups]


def _split_repetitions(frames: list[Frame]) -> list[list[Frame]]:
    """Split a stack in which most frames share their position with another, as echoes and time points do."""
    groups = _group_by_position(frames)
    shared = [group for group in groups if len(group) > 1]
    if 2 * sum(map(len, shared)) < len(frames):
        return [frames]
    volume_count = max(map(len, groups))
    # The directory counts, since a second export of a series may give its slices new UIDs.
    keys = [[(str(frame.path.parent), *frame.plane.volume_keys) for frame in group] for group in groups]
    columns = []
    for column in range(min(len(key) for group_keys in keys for key in group_keys)):
        values = [{key[column] for key in group_keys} for group_keys in keys]
        if len(set().union(*values)) <= volume_count and 2 * sum(len(item) > 1 for item in values) > len(shared):
            columns.append(column)
    volumes = defaultdict(list)
    for frame, key in zip(chain(*groups), chain(*keys)):
        volumes[tuple(key[column] for column in columns)].append(frame)
    if len(volumes) > 1:
        return [part for key in sorted(volumes) for part in _split_repetitions(volumes[key])]
    is_regular = all(len(group) == volume_count for group in groups)
    return list(map(list, zip(*groups))) if is_regular else [frames]
