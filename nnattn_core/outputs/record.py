"""The record of an output directory: the checksum of each file that nnattn wrote there.

The record is a hidden directory with one entry for each output file. Processes that write different files therefore
share no entry, and need no file lock, which some cluster file systems lack.
"""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unicodedata import normalize

from nnattn_core.files import compute_digest, make_partial_name

RECORD_NAME = ".nnattn_outputs"
PROPERTIES_KEY = "/properties"  # no relative path starts with a slash


def compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class OutputRecord:
    """A `name` is a POSIX path relative to `directory`."""

    directory: Path

    @property
    def path(self) -> Path:
        return self.directory / RECORD_NAME

    def read_entry(self, name: str) -> dict[str, Any]:
        """Return {} for a missing or corrupt entry, so that its file counts as the user's."""
        try:
            entry = json.loads(self._get_entry_path(name).read_bytes())
        except (FileNotFoundError, NotADirectoryError, PermissionError, ValueError):  # fmt: skip
            return {}
        return entry if isinstance(entry, dict) else {}

    def write_entry(self, name: str, entry: dict[str, Any]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        partial = self.path / make_partial_name()  # not `write_atomically`, whose commit function may be the caller
        with partial.open("w") as file:
            json.dump({"name": name, **entry}, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self._get_entry_path(name))

    def remove_entry(self, name: str) -> None:
        self._get_entry_path(name).unlink(missing_ok=True)

    def is_unchanged(self, name: str) -> bool:
        """Return whether `name` is a regular file that nnattn wrote, with the content that it wrote."""
        path = self.directory / name
        if not self.read_entry(name) or not path.is_file() or path.is_symlink():
            return False
        # The entry is read after the file, which a concurrent command replaces only after its entry.
        return compute_checksum(path) in self.read_entry(name).get("checksums", ())

    def read_properties(self) -> dict[str, Any]:
        """Return what is stored about the directory as a whole, such as the run's `patient_pattern`."""
        return self.read_entry(PROPERTIES_KEY)

    def update_properties(self, **properties: Any) -> None:
        self.write_entry(PROPERTIES_KEY, self.read_properties() | properties)

    def _get_entry_path(self, name: str) -> Path:
        # Hidden like its directory, for tools that filter by file name. A copy through macOS decomposes accents.
        return self.path / f".{compute_digest(normalize('NFC', name))}"
