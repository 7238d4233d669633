"""Reading cache entries. An entry that a full disk or an interrupted copy left corrupt is computed again."""

from collections.abc import Callable, Iterable
from pathlib import Path

from nnattn_core.io.sources import AssembledSource, list_source_files
from nnattn_core.progress import print_status


def load_cached[Entry](path: Path, load: Callable[[Path], Entry]) -> Entry | None:
    """Return `load(path)`, or None if the entry is absent or corrupt."""
    if not path.exists():
        return None
    try:
        return load(path)
    except MemoryError:
        raise
    except Exception:  # numpy, zipfile, json and blosc2 each have their own exception types
        print_status(f"The cache entry {path} is corrupt, and is computed again.")
        return None


def read_file_stamps(sources: Iterable[Path | AssembledSource]) -> list[tuple[Path, int, int, int]]:
    """Return the part of a cache key that changes when a file of `sources` does."""
    files = [file for source in sources for file in list_source_files(source) if file.exists()]
    return [(file.resolve(), (s := file.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for file in files]
