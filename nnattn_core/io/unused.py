"""Reporting the files, rows and columns that a reader does not use, so that none is silently dropped."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING

from nnattn_core.errors import format_truncated_list
from nnattn_core.files import list_directory
from nnattn_core.progress import print_status

if TYPE_CHECKING:
    from nnattn_core.io.tables import Row

SYSTEM_FILES = {"thumbs.db", "desktop.ini", "__macosx"}
MAX_LISTED_NAMES = 10
_collected: ContextVar[list[str] | None] = ContextVar("unused_inputs", default=None)


@contextmanager
def collect_unused() -> Iterator[list[str]]:
    """Yield a list that receives each message that this thread reports inside the block."""
    messages: list[str] = []
    token = _collected.set(messages)
    try:
        yield messages
    finally:
        _collected.reset(token)


def report_unused(location: object, kind: str, names: Sequence[object], reason: str = "") -> None:
    """Print `Not used: <location>: <count> <kind>: <names> (<reason>)`, unless `names` is empty."""
    if not names:
        return
    message = f"{location}: {len(names)} {kind}: {format_truncated_list(names, MAX_LISTED_NAMES)}" + (
        f" ({reason})" if reason else ""
    )
    if (messages := _collected.get()) is not None:
        if message in messages:  # several readers may open one table
            return
        messages.append(message)
    print_status(f"Not used: {message}")


def report_unused_columns(path: Path, rows: "Sequence[Row]", used_columns: Collection[str], reason: str = "") -> None:
    """Report the columns of a table that contain a value and are not among `used_columns`."""
    columns = [name for name in (rows[0].cells if rows else ()) if name not in used_columns]
    filled_columns = [name or "(unnamed)" for name in columns if any(row.cells[name] for row in rows)]
    report_unused(path, "column(s)", filled_columns, reason)


def list_entries(directory: Path) -> list[Path]:
    """Return the sorted entries of `directory`, without hidden ones and those that a file manager or Excel creates."""
    paths = list_directory(directory)
    return [path for path in paths if path.name.lower() not in SYSTEM_FILES and not path.name.startswith("~$")]


def report_unused_files(root: Path, used_paths: Iterable[Path], reason: str = "") -> None:
    """Report the entries below `root` that are not among `used_paths`.

    A directory with no used entry is reported as one path and is not traversed. Nor is a used directory.
    """
    used = {Path(os.path.abspath(path)) for path in used_paths}
    ancestors = {ancestor for parent in {path.parent for path in used} for ancestor in (parent, *parent.parents)}

    def iterate_unused(directory: Path) -> Iterator[Path]:
        for path in list_entries(directory):
            if (absolute_path := Path(os.path.abspath(path))) not in used:
                yield from iterate_unused(path) if absolute_path in ancestors and path.is_dir() else [path]

    names = [path.relative_to(root).as_posix() + "/" * path.is_dir() for path in iterate_unused(root)]
    report_unused(root, "file(s)", names, reason)
