"""Find the files of a download in its directories and archives."""

import os
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from nnattn_core.errors import InputError, Problems
from nnattn_core.files import (
    list_directory,
    read_json,
    remove_partials,
    validate_output_path,
    write_atomically,
    write_json,
)
from nnattn_core.locks import lock_directory
from nnattn_core.progress import print_status

ARCHIVE = re.compile(r"\.(zip|tar|tar\.gz|tgz)$", re.IGNORECASE)
UNSUPPORTED_ARCHIVE = re.compile(r"\.(7z|rar|z01|zip\.001)$", re.IGNORECASE)
MAX_NESTING_DEPTH = 2  # of archives inside archives
COMPARED_PATH_PARTS = 4  # trailing path components that identify a file as already unpacked


@dataclass(frozen=True)
class Download:
    """`files` are in the download or were unpacked into the output directory. `description` names the download."""

    path: Path
    output_directory: Path
    files: list[Path]
    description: str
    problems: Problems

    def find_nifti_files(self, pattern: str) -> dict[str, Path]:
        """Return the NIfTI files whose paths end in `pattern`, keyed by its first group. Copies count once."""
        path_by_name: dict[str, Path] = {}
        for path in self.files:
            if match := re.search(pattern + r"\.nii(\.gz)?$", path.as_posix()):
                first = path_by_name.setdefault(match[1], path)
                if first.suffix == path.suffix and first.stat().st_size != path.stat().st_size:
                    self.problems.add(path, f"differs from {first}, which has the same name", "keep one of the two")
        return path_by_name

    def report_missing(self, path: Path, content_name: str) -> None:
        self.problems.add(path, f"has no {content_name}", f"fetch {self.description}")


@contextmanager
def open_download(path: Path, output_directory: Path, marker: str, files: str, description: str) -> Iterator[Download]:
    """Lock `output_directory` and unpack into it the archive members that match the pattern `files`."""
    if not path.exists():
        raise InputError(path, "does not exist", f"fetch {description}")
    validate_output_path(output_directory, path)
    marker_path = output_directory / ".converter.json"
    if output_directory.exists() and not (
        read_json(marker_path) == marker
        if marker_path.exists()
        else output_directory.is_dir() and not list_directory(output_directory)
    ):
        raise InputError(
            output_directory, "exists and is not a conversion of this kind", "choose a new or empty directory"
        )
    output_directory.mkdir(parents=True, exist_ok=True)
    with lock_directory(output_directory):
        write_json(marker_path, marker)
        remove_partials(output_directory)
        problems = Problems()
        matching_files = _collect_files(
            path.absolute(), output_directory.absolute() / "unpacked", re.compile(f"(?:{files})$"), problems
        )
        download = Download(path, output_directory, matching_files, description, problems)
        if not matching_files:
            download.report_missing(path, "file of this data set")
            problems.raise_any()
        yield download


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _walk_files(root: Path) -> Iterator[Path]:
    seen = set()
    for directory, subdirectories, names in os.walk(root, followlinks=True):
        seen.add(os.path.realpath(directory))
        subdirectories[:] = sorted(
            n for n in subdirectories if not _is_hidden(n) and os.path.realpath(Path(directory, n)) not in seen
        )
        yield from (Path(directory, name) for name in sorted(names) if not _is_hidden(name))


def _collect_files(root: Path, destination: Path, pattern: re.Pattern[str], problems: Problems) -> list[Path]:
    files = list(_walk_files(root)) if root.is_dir() else [root]
    unpacked_suffixes = {path.parts[-n:] for path in files for n in range(1, COMPARED_PATH_PARTS + 1)}

    def is_needed(member: PurePosixPath) -> bool:
        is_match = pattern.search(f"/{member}") or ARCHIVE.search(member.name)
        return (
            bool(is_match)
            and member.parts[-COMPARED_PATH_PARTS:] not in unpacked_suffixes
            and not any(map(_is_hidden, member.parts))
        )

    archives = [path for path in files if ARCHIVE.search(path.name)]
    for _ in range(MAX_NESTING_DEPTH):
        extracted = []
        for archive in archives:
            with problems.collect_errors():
                # The size distinguishes archives with the same name, including versions of one archive.
                extracted += _unpack_archive(
                    archive, destination / f"{ARCHIVE.sub('', archive.name)}-{archive.stat().st_size}", is_needed
                )
        files += extracted
        archives = [path for path in extracted if ARCHIVE.search(path.name)]
    matching_files = [path for path in files if pattern.search(path.as_posix())]
    for path in [] if matching_files else files:
        if UNSUPPORTED_ARCHIVE.search(path.name):
            problems.add(path, "is packed, and not as one zip or tar file", "unpack it, and repeat the command")
    return matching_files


@contextmanager
def _open_members(archive: Path) -> Iterator[list[tuple[str, int, Callable[[], Any]]]]:
    """Yield each regular file's name, size and opener. Links and devices are never unpacked."""
    try:
        if archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                yield [(m.filename, m.file_size, partial(zipped.open, m)) for m in zipped.infolist() if not m.is_dir()]
        else:
            with tarfile.open(archive) as tarred:
                yield [(m.name, m.size, partial(tarred.extractfile, m)) for m in tarred if m.isfile()]
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, RuntimeError) as error:
        reason = str(error).splitlines()[0].rstrip(":")
        remedy = "fetch it again if it is incomplete; otherwise unpack it with another tool and move it away"
        raise InputError(archive, f"cannot be unpacked ({reason})", remedy) from error


def _unpack_archive(archive: Path, destination: Path, is_needed: Callable[[PurePosixPath], bool]) -> list[Path]:
    with _open_members(archive) as members:
        targets = {}
        for name, size, opener in members:
            member = PurePosixPath(name.replace("\\", "/"))
            if member.is_absolute() or ".." in member.parts or not (destination / member).is_relative_to(destination):
                raise InputError(archive, f"holds {name!r}, which is outside its directory", "fetch it from its source")
            if is_needed(member):
                targets[destination / member] = size, opener
        if missing := {target: source for target, source in targets.items() if not target.exists()}:
            size, free = (sum(size for size, _ in missing.values()), shutil.disk_usage(destination.parents[1]).free)
            if size > free:
                cause = (
                    f"unpacks to {size / 2**30:,.1f} GB, and {destination.parents[1]} has {free / 2**30:,.1f} GB free"
                )
                raise InputError(archive, cause, "free disk space, or choose a directory on a larger disk")
            print_status(f"Unpacking {archive.name}")
        for target, (_, opener) in missing.items():
            with write_atomically(target) as partial_path, opener() as source, partial_path.open("wb") as file:
                shutil.copyfileobj(source, file)
    return list(targets)
