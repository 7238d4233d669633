"""Output directories. nnattn replaces only unchanged files that it wrote, and never reads its outputs as inputs."""

import filecmp
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from nnattn_core.errors import InputError, Problems, format_truncated_list
from nnattn_core.files import commit_function, make_partial_name, read_json, remove_partials
from nnattn_core.outputs.legacy import (
    DETECTION_TABLE,
    LABELS_FILE,
    has_legacy_detections,
    has_same_content,
    is_legacy_directory,
    is_legacy_image,
    list_verified_files,
)
from nnattn_core.outputs.record import OutputRecord, compute_checksum
from nnattn_core.progress import print_status
from nnattn_core.thresholds import THRESHOLDS_NAME

REMEDY = "move or delete it, or choose another --out"
RUN_SUBDIRECTORY = re.compile(r"fold_(\d+|all)|predictions|jobs|nnunet_.+")
# The files of a run that each call of `train` rewrites.
SUMMARY_NAMES = (
    "source.json",
    "metrics.json",
    "report.html",
    *(f"predictions/{name}" for name in (DETECTION_TABLE, LABELS_FILE, "predictions.csv", "boxes.csv", "reports.csv")),
)


class OutputDirectory:
    """A `name` is a POSIX path relative to `path`. No file in `inputs` is replaced or removed.

    The constructor writes nothing. Threads and processes may write different names concurrently.
    """

    def __init__(self, path: Path, inputs: Iterable[Path] = ()) -> None:
        self.path, self.record = path, OutputRecord(path)
        self.inputs = {os.path.realpath(input_path) for input_path in inputs}
        self.is_legacy = is_legacy_directory(path) or has_legacy_detections(path)
        self.verified_names = list_verified_files(path) if self.is_legacy and not self.record.path.exists() else set()

    def is_replaceable(self, name: str) -> bool:
        """Return whether `name` is an unchanged output of nnattn, and not one of `inputs`."""
        return not self._is_input(name) and (name in self.verified_names or self.record.is_unchanged(name))

    def require_replaceable(self, names: Iterable[str]) -> None:
        """Raise `InputError` for all `names` that a user's file occupies. Call it before any long work."""
        existing = next(path for path in (self.path, *self.path.absolute().parents) if os.path.lexists(path))
        if not existing.is_dir():
            raise InputError(existing, "is a file, not a directory", "give --out a directory")
        if not os.access(existing, os.W_OK | os.X_OK):
            raise InputError(existing, "is not writable", "change its permissions, or choose another --out")
        problems = Problems()
        for name in names:
            with problems.collect_errors():
                self._require_free(name, None)
        problems.raise_any()

    @contextmanager
    def stage_files(self, obsolete: Iterable[str] = (), last: str | None = None, **metadata: Any) -> Iterator[Path]:
        """Yield a staging directory, and call `commit_files` on it if the block succeeds."""
        with self.create_staging_directory() as staging:
            yield staging
            self.commit_files(staging, obsolete, last, **metadata)

    @contextmanager
    def create_staging_directory(self) -> Iterator[Path]:
        """Yield a hidden directory inside `path`, which is removed afterwards."""
        self.create()
        staging = self.record.path / make_partial_name()
        staging.mkdir()
        try:
            yield staging
        except OSError as error:  # name the destination, not the staging directory
            filename = str(error.filename or staging).replace(str(staging), str(self.path))
            raise OSError(error.errno, error.strerror or str(error), filename) from error
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def commit_files(
        self, staging: Path, obsolete: Iterable[str] = (), last: str | None = None, **metadata: Any
    ) -> None:
        """Move the files in `staging` to the same names in `path`, or none of them if one conflicts.

        The file `last` moves after the others. Each of the `obsolete` names that is not rewritten is removed if it
        is replaceable, and is otherwise unchanged. `metadata` is stored in each file's entry, except that its key
        `summary`, which may be large, is stored only for `last`.
        """
        names = [path.relative_to(staging).as_posix() for path in staging.rglob("*") if path.is_file()]
        for name in names:
            self._require_free(name, staging / name)
        shared_metadata = {key: value for key, value in metadata.items() if key != "summary"}
        for name in sorted(names, key=lambda name: (name == last, name)):
            self._move_file(staging / name, name, metadata if name == last else shared_metadata)
        self.remove_files(set(obsolete).difference(names))

    @contextmanager
    def guard_writes(self, **metadata: Any) -> Iterator[None]:
        """Check and record each file below `path` that this thread writes through `write_atomically`."""
        root, outer_commit = self.path.absolute(), commit_function.get()

        def move_guarded_file(source: Path, destination: Path) -> None:
            if not destination.absolute().is_relative_to(root):
                return outer_commit(source, destination)
            name = destination.absolute().relative_to(root).as_posix()
            self._require_free(name, source)
            return self._move_file(source, name, metadata)

        self.create()
        token = commit_function.set(move_guarded_file)
        try:
            yield
        finally:
            commit_function.reset(token)

    def create(self) -> None:
        """Create the directory and its record. The record of a legacy directory starts with its verified files."""
        self.record.path.mkdir(parents=True, exist_ok=True)
        if self.is_legacy and not self.record.read_properties().get("legacy"):
            self.adopt_files(self.verified_names)
            self.record.update_properties(legacy=True)
        self.verified_names = set()

    def adopt_files(self, names: Iterable[str]) -> None:
        for name in names:
            self.record.write_entry(name, {"checksums": [compute_checksum(self.path / name)]})

    def remove_files(self, names: Iterable[str]) -> None:
        """Remove those of `names` that are replaceable, and the subdirectories that this leaves empty."""
        for name in filter(self.is_replaceable, names):
            (self.path / name).unlink(missing_ok=True)
            self.record.remove_entry(name)
            with suppress(OSError):
                for parent in Path(name).parents[:-2]:  # other workers may be writing into the top-level one
                    (self.path / parent).rmdir()

    def remove_partials(self) -> None:
        """Remove the temporary files and staging directories of killed processes."""
        remove_partials(self.path, recursive=False)
        remove_partials(self.record.path, recursive=False)

    def _is_input(self, name: str) -> bool:
        return os.path.realpath(self.path / name) in self.inputs

    def _require_free(self, name: str, replacement: Path | None) -> None:
        path = self.path / name
        for parent in (self.path / parent for parent in Path(name).parents[:-1]):
            if os.path.lexists(parent) and not parent.is_dir():
                raise InputError(parent, "is a file, but the output needs a directory of that name", REMEDY)
        if not os.path.lexists(path) or self.is_replaceable(name):
            return
        if self._is_input(name):
            raise InputError(path, "is an input of this command, and would be replaced", "choose another --out")
        if self.record.read_entry(name):
            raise InputError(path, "was edited since nnattn wrote it, and would be replaced", REMEDY)
        if not self.is_legacy or path.is_symlink() or not path.is_file():
            raise InputError(path, "was not written by nnattn, and would be replaced", REMEDY)
        # A legacy file has no checksum, so it is replaced only by the same content.
        if replacement is not None and not has_same_content(path, replacement):
            cause = "has no recorded checksum and differs from the new result, so it may hold edits that would be lost"
            raise InputError(path, cause, REMEDY)

    def _move_file(self, source: Path, name: str, metadata: dict[str, Any]) -> None:
        """Write the entry first, with the old and the new checksum, so that it is valid if the process is killed."""
        destination = self.path / name
        checksums = [compute_checksum(path) for path in (source, destination) if path.exists()]
        self.record.write_entry(name, {"checksums": list(dict.fromkeys(checksums)), **metadata})
        destination.parent.mkdir(parents=True, exist_ok=True)
        if source.stat().st_dev != destination.parent.stat().st_dev:  # a subdirectory links to another file system
            source = Path(shutil.move(source, destination.with_name(make_partial_name())))
        source.replace(destination)


def exclude_outputs(paths: Iterable[Path]) -> list[Path]:
    """Return `paths` without the files that nnattn wrote as results, and print which those are."""

    @cache
    def find_output_directories(directory: Path) -> list[tuple[OutputRecord, bool]]:
        record, is_legacy = OutputRecord(directory), is_legacy_directory(directory)
        outer = find_output_directories(directory.parent) if directory != directory.parent else []
        return [(record, is_legacy), *outer] if is_legacy or record.path.is_dir() else outer

    resolve_directory, find_run = cache(Path.resolve), cache(find_enclosing_run)

    def is_output(path: Path) -> bool:
        path = path.resolve() if path.is_symlink() else resolve_directory(path.parent) / path.name
        for record, is_legacy in find_output_directories(path.parent):
            name = path.relative_to(record.directory).as_posix()
            if entry := record.read_entry(name):
                return not entry.get("is_dataset") and record.is_unchanged(name)
            if is_legacy and is_legacy_image(record.directory, name):
                return True
        return find_run(path.parent) not in (None, path.parent)  # a fold's predictions have no entries

    inputs: list[Path] = []
    outputs: list[Path] = []
    for path in paths:
        (outputs if is_output(path) else inputs).append(path)
    if outputs:
        print_status(
            f"Skipping {len(outputs)} file(s) that nnattn wrote as results: {format_truncated_list(outputs, 3)}"
        )
    return inputs


def find_enclosing_run(path: Path) -> Path | None:
    """Return the run or nnU-Net model directory that manages `path`. `RUN/my_results` is not managed by RUN."""
    path = path.resolve()
    for directory in (path, *path.parents):
        if directory != path and not RUN_SUBDIRECTORY.fullmatch(path.relative_to(directory).parts[0]):
            continue
        is_model_directory = (directory / "plans.json").is_file() and any(directory.glob("fold_*"))
        if _is_run(directory) or (is_model_directory and not _is_run(directory.parent)):
            return directory
    return None


def _is_run(directory: Path) -> bool:
    """A detector's result for a case named `run` is also a run.json."""
    with suppress(InputError):
        return isinstance(content := read_json(directory / "run.json"), dict) and "format_version" in content
    return False


def require_outside_runs(output_directory: Path) -> None:
    """Refuse a directory that `train` writes, since results there would be scored as out-of-fold predictions."""
    if run_directory := find_enclosing_run(output_directory):
        cause = f"is part of the run {run_directory}, which only training writes"
        raise InputError(output_directory, cause, "choose an --out outside that run")


def open_run_results(run_directory: Path) -> OutputDirectory:
    """Return the run as an output directory, or raise `InputError` if a result was edited. Hold the run's lock.

    A run of nnattn 0.2.0 has no record, and must still be continued. Its summaries are taken as unchanged, and so are
    those pooled predictions that equal a fold's.
    """
    output = OutputDirectory(run_directory)
    fold_files = list(run_directory.glob("fold_*/predictions/[!.]*"))
    if not output.record.read_properties().get("is_run"):
        pooled = ((path, run_directory / "predictions" / path.name) for path in fold_files)
        copies = [copy for path, copy in pooled if copy.is_file() and filecmp.cmp(path, copy, shallow=False)]
        names = [*SUMMARY_NAMES, *(f"predictions/{path.name}" for path in copies)]
        output.adopt_files(name for name in names if (run_directory / name).is_file())
        output.record.update_properties(is_run=True)
    masks = (f"masks/{path.stem}.nii.gz" for path in run_directory.glob("fold_*/masks/[!.]*.npz"))
    pooled_names = (f"predictions/{name}" for name in (*(path.name for path in fold_files), *masks))
    output.require_replaceable({*SUMMARY_NAMES, THRESHOLDS_NAME, *pooled_names})
    return output
