"""An export directory: the ONNX graphs and their manifest, `export.json`."""

import hashlib
import json
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from nnattn.engine.prediction import TaskExporter
from nnattn_core import __version__
from nnattn_core.disagreement import EXPORT_KEY, read_max_disagreement
from nnattn_core.errors import InputError
from nnattn_core.files import compute_digest, list_directory, read_json, write_bytes, write_json
from nnattn_core.outputs import OutputDirectory, require_outside_runs
from nnattn_core.runs import Run
from nnattn_core.thresholds import RunThresholds

MANIFEST = "export.json"
FORMAT_VERSION = 1
COPY_REMEDY = "copy the entire directory again, unedited, or repeat `nnattn export`"


def get_graph_name(fold: str, earlier_stage: int | None = None) -> str:
    return f"fold_{fold}.onnx" if earlier_stage is None else f"fold_{fold}_stage_{earlier_stage}.onnx"


@dataclass(frozen=True)
class Export(Run):
    """The manifest has the keys of a run.json, so that code that reads a run's plan also accepts an export."""

    @property
    def exists(self) -> bool:
        """Also true if only the graphs were copied, so that `read` reports the missing manifest."""
        return not Run(self.path).exists and (
            (self.path / MANIFEST).exists() or any(self.path.glob(get_graph_name("*")))
        )

    def read(self) -> dict[str, Any]:
        path = self.path / MANIFEST
        if not path.exists():
            raise InputError(self.path, f"is an incomplete export: it has no {MANIFEST}", COPY_REMEDY)
        content = read_json(path)
        format_version = content.get("format_version") if isinstance(content, dict) else None
        if isinstance(format_version, int) and format_version > FORMAT_VERSION:
            cause = f"has format_version {format_version}, and nnattn {__version__} reads {FORMAT_VERSION}"
            raise InputError(path, cause, "upgrade nnattn")
        if format_version is None or content.pop("checksum", None) != compute_digest(content):
            raise InputError(path, "is damaged or was edited: its checksum does not match", COPY_REMEDY)
        return content

    def read_thresholds(self) -> RunThresholds | None:
        stored = self.read().get("score_thresholds")
        return RunThresholds.model_validate(stored) if stored else None

    def read_graph(self, name: str) -> bytes:
        path = self.path / name
        if not path.is_file():
            raise InputError(path, "is missing", COPY_REMEDY)
        if hashlib.sha256(content := path.read_bytes()).hexdigest() != self.read()["sha256"].get(name):
            raise InputError(path, f"is damaged: it does not match its checksum in {MANIFEST}", COPY_REMEDY)
        return content


def write_export(source: Run, exporter: TaskExporter, out: Path) -> list[str]:
    """Return the exported folds. The files appear only on success, export.json last. A partial export is replaced."""
    require_outside_runs(out)
    output = OutputDirectory(out)
    output.require_replaceable([])
    names = [path.name for path in list_directory(out)] if out.exists() else []
    if not all(name.endswith(".onnx") and output.is_replaceable(name) for name in names):
        raise InputError(out, "exists and is not an empty directory", "choose a new or empty directory for --out")
    output.remove_partials()
    stored = source.read() if source.exists else {}
    versions = {"nnattn": __version__} | {name: version(name) for name in ("torch", "nnunetv2", "onnx", "onnxscript")}
    manifest: dict[str, Any] = {"format_version": FORMAT_VERSION, "versions": versions, "sha256": {}}
    manifest |= {
        key: stored[key] for key in ("model", "base_model", "plugins", "channel_suffix", "dicom") if key in stored
    }
    if series := stored.get("request", {}).get("series"):
        manifest["series"] = series
    if pattern := stored.get("request", {}).get("patient_pattern"):
        manifest["request"] = {"patient_pattern": pattern}  # `predict` stores it for `evaluate`
    manifest[EXPORT_KEY] = read_max_disagreement(source)
    if thresholds := source.read_thresholds():
        manifest["score_thresholds"] = thresholds.model_dump()

    def write_graph(name: str, graph: bytes) -> None:
        write_bytes(staging / name, graph)
        manifest["sha256"][name] = hashlib.sha256(graph).hexdigest()

    with output.stage_files(obsolete=names, last=MANIFEST) as staging:
        manifest |= exporter(source, write_graph)
        manifest = json.loads(json.dumps(manifest))  # as it will be read, with string keys
        write_json(staging / MANIFEST, manifest | {"checksum": compute_digest(manifest)})
    return manifest["folds"]
