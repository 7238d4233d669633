"""`nnattn export`."""

from pathlib import Path

from nnattn.inference import open_model
from nnattn.onnx.directory import Export, write_export
from nnattn_core.errors import InputError
from nnattn_core.process_state import preserve_process_state
from nnattn_core.progress import print_status


@preserve_process_state()
def export(run: str | Path, *, out: str | Path) -> Path:
    """Export each trained fold of a run to ONNX, with the preprocessing parameters. Return `out`.

    `run` may be an nnU-Net v2 model directory. `out` must be new or empty, and `predict` accepts it as its `run`.
    """
    (source, task), out = open_model(Path(run)), Path(out)
    if isinstance(source, Export):
        raise InputError(source.path, "is an export already", "copy the directory, or give the run")
    if (exporter := task.get_exporter()) is None:
        cause = f"is a {task.name} model, and those cannot be exported"
        raise InputError(source.path, cause, "copy the run itself, which predicts on any machine")
    fold_names = write_export(source, exporter, out)
    print_status(f"Exported fold {', '.join(fold_names)} into {out}")
    return out
