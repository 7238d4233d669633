"""The index of a tree of DICOM files. Series are grouped by their UIDs, in whichever directories their files lie."""

import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from itertools import batched, chain
from pathlib import Path
from typing import TYPE_CHECKING

from isal import igzip

from nnattn_core.errors import InputError
from nnattn_core.files import compute_digest, write_bytes
from nnattn_core.io.caching import load_cached
from nnattn_core.io.dicom.files import may_be_dicom
from nnattn_core.io.dicom.grouping import group_frames, split_volumes
from nnattn_core.io.dicom.series import Frame, Series
from nnattn_core.io.scan_files import walk_files
from nnattn_core.io.unused import list_entries, report_unused
from nnattn_core.progress import get_cpu_count, print_status, show_progress
from nnattn_core.runs import get_cache_directory

if TYPE_CHECKING:
    from nnattn_core.io.dicom.headers import Header

INDEX_FORMAT = 1  # enters the cache key: increment it when `Header` or its parsing changes
BATCH_SIZE = 250
MIN_FILES_PER_PROCESS = 2500  # fewer are parsed in less time than a process takes to start
MAX_PROCESSES = 8
DIGITS = re.compile(r"\d+")
_cache_override: ContextVar[Path | None] = ContextVar("index_cache", default=None)


@dataclass(frozen=True)
class DicomTree:
    """`label_paths` are RTSTRUCT and SEG files. `damaged_paths` are corrupt files that belong to no known series.

    `set_aside` lists the other objects by their kind. `paths` are all DICOM files.
    """

    series: list[Series] = field(default_factory=list)
    label_paths: list[Path] = field(default_factory=list)
    damaged_paths: list[Path] = field(default_factory=list)
    set_aside: dict[str, list[Path]] = field(default_factory=dict)
    paths: list[Path] = field(default_factory=list)

    def report_set_aside(self, root: Path) -> None:
        for kind, paths in sorted(self.set_aside.items()):
            report_unused(root, f"DICOM {kind}", [os.path.relpath(path, root) for path in sorted(paths)])


@contextmanager
def use_index_cache(cache: Path | None) -> Iterator[None]:
    """Store indices in `cache` instead of the default cache, as `--cache` asks."""
    token = _cache_override.set(cache)
    try:
        yield
    finally:
        _cache_override.reset(token)


def index_tree(*roots: Path, use_cache: bool = True) -> DicomTree:
    """Index the files in and below `roots`. With `use_cache`, only new and changed files are opened."""
    found = chain.from_iterable(walk_files(root) if root.is_dir() else [root] for root in roots)
    paths = list(dict.fromkeys(filter(may_be_dicom, found)))
    name = compute_digest(INDEX_FORMAT, [os.path.realpath(root) for root in roots])
    cache_path = get_cache_directory(_cache_override.get()) / "dicom" / f"{name}.json.gz"
    return _build_tree(_read_headers(paths, cache_path if use_cache else None)) if paths else DicomTree()


def open_series(path: Path) -> Series:
    """Return the one series of a multi-frame file, or of the files directly in a directory. Nothing is written."""
    entries = [entry for entry in list_entries(path) if entry.is_file()] if path.is_dir() else [path]
    tree = _build_tree(_read_headers(list(filter(may_be_dicom, entries)), None))
    if len(tree.series) > 1:
        cause = f"contains more than one DICOM series: {len(tree.series)} volumes"
        raise InputError(path, cause, "give each its own directory, or choose with --set series=...")
    if not tree.series:
        cause = "is damaged" if tree.damaged_paths else "contains no greyscale DICOM slices with positions"
        raise InputError(next(iter(tree.damaged_paths), path), cause, "give a complete CT, MR or PET series")
    labels = {"structure set(s) or segmentation(s)": tree.label_paths}
    replace(tree, set_aside=tree.set_aside | labels).report_set_aside(path)
    return tree.series[0]


def _compute_file_key(path: Path) -> str:
    """The key changes with the file, and does not reveal its path, which may hold the patient's name."""
    stamp = None
    with suppress(OSError):  # reported when the file is opened
        stamp = ((status := path.stat()).st_size, status.st_mtime_ns, status.st_ctime_ns)
    return hashlib.blake2b(ascii((os.path.abspath(path), stamp)).encode(), digest_size=12).hexdigest()


def _read_headers(paths: list[Path], cache_path: Path | None) -> dict[Path, "Header"]:
    from nnattn_core.io.dicom.headers import DAMAGED, NOT_DICOM, Header

    def load_index(path: Path) -> dict[str, Header]:
        return {key: Header.from_json(row) for key, row in json.loads(igzip.decompress(path.read_bytes())).items()}

    keys = list(map(_compute_file_key, paths))
    stored = (load_cached(cache_path, load_index) if cache_path else None) or {}
    pending = {key: str(path) for key, path in zip(keys, paths) if key not in stored}
    parsed = {key: header for key, header in zip(pending, _parse_files(list(pending.values()))) if header}
    headers = {key: stored[key] for key in keys if key in stored} | parsed
    if cache_path and parsed and any(header.kind != NOT_DICOM for header in headers.values()):
        try:
            cache_path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_bytes(cache_path, igzip.compress(json.dumps(headers, separators=(",", ":")).encode()))
        except OSError as error:
            print_status(f"The DICOM index is not remembered, since {cache_path.parent} fails: {error.strerror}.")
    return {path: headers.get(key) or Header(DAMAGED) for key, path in zip(keys, paths)}


def _parse_files(paths: list[str]) -> list["Header | None"]:
    from nnattn_core.io.dicom.headers import parse_headers

    if len(paths) <= BATCH_SIZE:
        return parse_headers(paths)
    batches = batched(paths, BATCH_SIZE)  # noqa: B911 (Python 3.12 has no `strict`)
    results: Iterable[list[Header | None]] = map(parse_headers, batches)
    if (process_count := min(get_cpu_count(), MAX_PROCESSES, len(paths) // MIN_FILES_PER_PROCESS)) > 1:
        # Unlike multiprocessing, joblib does not run the caller's script again in each process.
        from joblib import Parallel, delayed

        results = Parallel(process_count, return_as="generator")(map(delayed(parse_headers), batches))
    headers = []
    with show_progress("Indexing DICOM files", len(paths)) as advance:
        for header in chain.from_iterable(results):
            headers.append(header)
            advance()
    return headers


def _build_tree(headers: dict[Path, "Header"]) -> DicomTree:
    from nnattn_core.io.dicom.headers import DAMAGED, LABEL, NO_GEOMETRY, NOT_DICOM, SLICE

    paths_by_kind: dict[str, list[Path]] = defaultdict(list)
    all_frames: list[Frame] = []
    instances: set[object] = set()
    # Of an instance's copies, a truncated one is smaller than an intact one in its encoding.
    for path, header in sorted(headers.items(), key=lambda item: (item[1].kind == DAMAGED, -item[1].file_size)):
        # Some anonymisers give all slices one SOPInstanceUID, so the position counts too.
        instance = (header.study_uid, header.series_uid, header.sop_instance_uid)
        copy_key = (*instance, *(header.planes[0].position if header.planes else ()))
        if header.sop_instance_uid and header.kind in (SLICE, DAMAGED) and copy_key in instances:
            paths_by_kind["duplicate(s) of another file"].append(path)
            continue
        if header.kind != SLICE:
            paths_by_kind[header.kind].append(path)
            continue
        instances |= {instance, copy_key}
        numbers: Sequence[int | None] = range(1, len(header.planes) + 1) if len(header.planes) > 1 else [None]
        all_frames += [Frame(path, number, header) for number in numbers]
    series: list[Series] = []
    for key, frames in group_frames(all_frames).items():
        volumes, other_frames = split_volumes(key, frames)
        series += volumes
        paths_by_kind["image(s) in other planes, such as localizers"] += {frame.path for frame in other_frames}
    other_files = paths_by_kind.pop(NOT_DICOM, [])
    suspects = [*paths_by_kind.pop(DAMAGED, []), *paths_by_kind[NO_GEOMETRY], *other_files]
    owners = _find_owners(suspects, headers, series)
    damaged_paths = [path for path in suspects if headers[path].kind == DAMAGED and path not in owners]
    paths_by_kind[NO_GEOMETRY] = [path for path in paths_by_kind[NO_GEOMETRY] if path not in owners]
    damaged_by_series = defaultdict(list)
    for path, owner in owners.items():
        damaged_by_series[owner].append(path)
    series = [replace(item, damaged_paths=damaged_by_series[item]) for item in series]
    label_paths = sorted(paths_by_kind.pop(LABEL, []))
    dicom_paths = [path for path, header in headers.items() if header.kind != NOT_DICOM or path in owners]
    return DicomTree(sorted(series, key=lambda item: item.id), label_paths, damaged_paths, paths_by_kind, dicom_paths)


def _find_owners(paths: list[Path], headers: dict[Path, "Header"], series: list[Series]) -> dict[Path, Series]:
    """Return the series of each of `paths` that is a damaged slice, by its UID or by the slices in its directory."""
    from nnattn_core.io.dicom.headers import DAMAGED, NO_GEOMETRY

    if not paths:
        return {}
    series_by_class = {(item.uid, item.frames[0].sop_class_uid): item for item in series if item.uid}
    directories = {path.parent for path in paths}
    series_by_directory: dict[Path, set[Series]] = defaultdict(set)
    name_patterns = set()
    for item in series:
        for frame in item.frames:
            if (directory := frame.path.parent) in directories:
                series_by_directory[directory].add(item)
                name_patterns.add((directory, DIGITS.sub("0", frame.path.name)))
    owners = {}
    for path in paths:
        header, neighbours = headers[path], series_by_directory[path.parent]
        # An emptied or overwritten slice has no signature, but is named like the others.
        is_slice = header.kind == DAMAGED or (path.parent, DIGITS.sub("0", path.name)) in name_patterns
        if owner := series_by_class.get((header.series_uid, header.sop_class_uid)):
            owners[path] = owner
        elif is_slice and len(neighbours) == 1 and header.kind != NO_GEOMETRY:
            (owners[path],) = neighbours
    return owners
