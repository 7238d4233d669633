"""Finding scan files, and deriving their case ids."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from nnattn_core.files import list_directory
from nnattn_core.io.itk_formats import list_data_files
from nnattn_core.io.sources import Scan
from nnattn_core.io.unused import list_entries

EXTENSION = re.compile(r"\.(nii\.gz|nii|nrrd|nhdr|mha|mhd|mgz|mgh)$", re.IGNORECASE)
FORMATS = ".nii.gz, .nii, .nrrd, .nhdr, .mha, .mhd or .mgz"
CHANNEL_SUFFIX = re.compile(r"(.+)_(00\d\d)")
FIRST_CHANNEL = "0000"
UNDECODABLE_BYTE = re.compile("[\udc80-\udcff]")


def is_image(path: Path) -> bool:
    return EXTENSION.search(path.name) is not None


def encode_invalid_bytes(name: str) -> str:
    """Return a file name as valid text: a byte that is not UTF-8 becomes `%E9`, as in a URL."""
    return UNDECODABLE_BYTE.sub(lambda match: f"%{ord(match[0]) & 0xFF:02X}", name)


def get_stem(path: Scan) -> str:
    return encode_invalid_bytes(EXTENSION.sub("", path.name))


def list_images(directory: Path) -> list[Path]:
    return [path for path in list_directory(directory) if is_image(path)]


def walk_directories(root: Path, is_excluded: Callable[[Path], bool] = lambda _: False) -> Iterator[Path]:
    """Yield `root` and the directories below it, breadth first. One that is reached again by a link is skipped."""
    return (directory for directory, _ in _walk_tree(root, is_excluded))


def walk_files(root: Path) -> Iterator[Path]:
    return (path for _, paths in _walk_tree(root, lambda _: False) for path in paths)


def _walk_tree(root: Path, is_excluded: Callable[[Path], bool]) -> Iterator[tuple[Path, list[Path]]]:
    """Yield each directory with its entries that are not directories."""
    queue, visited = [root], set()
    for directory in queue:
        if (resolved := directory.resolve()) not in visited:
            visited.add(resolved)
            with os.scandir(directory) as entries:  # it knows an entry's type without a call of stat
                names = {entry.name for entry in entries if entry.is_symlink() or entry.is_dir()}
            paths = list_entries(directory)
            children = dict.fromkeys(path for path in paths if path.name in names and os.path.isdir(path))
            yield directory, [path for path in paths if path not in children]
            queue += [path for path in children if os.access(path, os.R_OK | os.X_OK) and not is_excluded(path)]


def find_images(root: Path, is_excluded: Callable[[Path], bool] = lambda _: False) -> list[Path]:
    return [path for directory in walk_directories(root, is_excluded) for path in list_images(directory)]


def add_detached_data(paths: Iterable[Path]) -> list[Path]:
    """Return `paths`, and the files in which the .mhd and .nhdr headers among them keep their voxels."""
    return [file for path in paths for file in (path, *list_data_files(path))]


def has_channel_suffix(name: str) -> bool:
    return CHANNEL_SUFFIX.fullmatch(name) is not None


def get_channel_suffix(case_id: str, path: Scan) -> str | None:
    """Return the channel number that the name of `path` has and `case_id` has not."""
    match = CHANNEL_SUFFIX.fullmatch(get_stem(path))
    return match[2] if match and _normalize_unicode(case_id).endswith(_normalize_unicode(match[1])) else None


def _normalize_unicode(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def group_channels(
    paths: Iterable[Path], known_ids: Iterable[str] = (), channels: int | None = None, first: str = FIRST_CHANNEL
) -> dict[str, list[Path]]:
    """Return each case's files in channel order.

    A suffix such as `_0001` is a channel number, unless `known_ids` have such suffixes, or `channels` is 1 and the
    suffix is neither `_0000` nor `first`.
    """
    numbered = {_normalize_unicode(suffix[1]) for name in known_ids if (suffix := CHANNEL_SUFFIX.fullmatch(name))}
    cases: dict[str, list[Path]] = defaultdict(list)
    spellings: dict[str, str] = {}
    for path in sorted(paths, key=lambda path: _normalize_unicode(get_stem(path))):
        name = get_stem(path)
        if (suffix := CHANNEL_SUFFIX.fullmatch(name)) and (prefix := _normalize_unicode(suffix[1])) not in numbered:
            is_channel = channels != 1 or suffix[2] in (FIRST_CHANNEL, first) or prefix in spellings
            name = suffix[1] if is_channel else name
        cases[spellings.setdefault(_normalize_unicode(name), name)].append(path)
    return dict(cases)


def split_repeated_ids(cases: dict[str, list[Path]], root: Path) -> dict[str, list[Path]]:
    """Split cases whose file names repeat below `root`: `p1/ct.nii` and `p2/ct.nii` become `p1_ct` and `p2_ct`.

    The channels of one case stay together, even in different directories.
    """
    qualified = defaultdict(list)
    for case_id, paths in cases.items():
        is_repeated = len({_normalize_unicode(get_stem(path)) for path in paths}) < len(paths)
        for path in paths:
            qualified[join_id(path.parent.relative_to(root), case_id) if is_repeated else case_id].append(path)
    return dict(qualified)


def join_id(directory: Path, name: str) -> str:
    return encode_invalid_bytes("_".join([*directory.parts, name]))
