"""Atomic writes, and reading of small text files."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import time
import uuid
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Callable, Container, Iterator
from unicodedata import normalize

from nnattn_core.errors import InputError

PARTIAL_PREFIX = ".partial-"
ABANDONED_SECONDS = 600
MAX_FILE_BYTES = 2**27
# Moves a complete temporary file to its destination. `OutputDirectory.guard_writes` substitutes one that checks first.
commit_function: ContextVar[Callable[[Path, Path], None]] = ContextVar("commit_function", default=os.replace)


def make_partial_name() -> str:
    return f"{PARTIAL_PREFIX}{uuid.uuid4().hex}"


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path, which is renamed to `path` only if the block raises no exception."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(make_partial_name() + "".join(path.suffixes[-2:]))
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        commit_function.get()(temporary_path, path)
    except OSError as error:
        raise OSError(
            error.errno, error.strerror or str(error), str(path)
        ) from error  # a full disk's error names no file
    finally:
        temporary_path.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes | memoryview) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))  # a path that is not UTF-8 holds surrogates


def remove_partials(directory: Path, recursive: bool = True) -> None:
    """Remove the temporary files of killed processes. Files modified in the last `ABANDONED_SECONDS` may be in use."""
    for path in directory.glob(f"{'**/' * recursive}{PARTIAL_PREFIX}*"):
        if not re.match(r"[0-9a-f]{32}", path.name[len(PARTIAL_PREFIX) :]):
            continue  # not from `make_partial_name`
        with suppress(FileNotFoundError):
            modification_time = max(entry.stat().st_mtime for entry in (path, *path.glob("**/*")))
            if time.time() - modification_time > ABANDONED_SECONDS:
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def validate_file_size(path: Path) -> None:
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        cause = f"has {size / 2**20:,.0f} MB, over the limit of {MAX_FILE_BYTES >> 20} MB for tables and settings"
        raise InputError(path, cause, "check that it is the right file, or split the data set")


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def read_text(path: Path) -> str:
    try:
        validate_file_size(path)
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(path, "is not UTF-8 text", "save it as UTF-8 (in Excel: 'CSV UTF-8')") from error
    except OSError as error:
        raise InputError(path, f"cannot be read ({error.strerror})", "check the path and its permissions") from error


def read_json(path: Path) -> Any:
    def reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        content = dict(pairs)
        if duplicate_keys := [key for key, value in pairs if value is not content[key] and value != content[key]]:
            raise InputError(path, f"gives the key '{duplicate_keys[0]}' twice with different values", "keep one")
        return content

    try:
        return json.loads(read_text(path), object_pairs_hook=reject_duplicate_keys)
    except json.JSONDecodeError as error:
        cause = f"is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}"
        raise InputError(path, cause, "correct the file at that position") from error
    except (RecursionError, ValueError) as error:
        raise InputError(
            path, "is nested too deeply, or holds an integer with too many digits", "correct the file"
        ) from error


def list_directory(directory: Path) -> list[Path]:
    """Return the sorted entries of `directory`, without hidden ones such as `._scan.nii.gz`."""
    paths = (path for path in directory.iterdir() if not path.name.startswith("."))
    return sorted(paths, key=lambda path: path.name)  # comparing paths is several times slower


def match_unicode_form(name: str, known_names: Container[str]) -> str:
    """Return the Unicode normal form of `name` that is in `known_names`. macOS stores NFD, and keyboards give NFC."""
    return next((form for form in (name, normalize("NFC", name), normalize("NFD", name)) if form in known_names), name)


def compute_digest(*parts: object) -> str:
    """Return a truncated SHA-256 of JSON-like content."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:24]


def validate_output_path(output: Path, source: Path) -> None:
    if output.resolve().is_relative_to(source.resolve()):
        raise InputError(
            output, f"lies inside the data set {source}, which is only read", "choose a directory outside it"
        )
