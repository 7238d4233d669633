"""`nnattn register`."""

from pathlib import Path

import nnunetv2

import nnunet_ag
from nnattn_core.errors import InputError
from nnattn_core.files import write_text
from nnattn_core.process_state import preserve_process_state
from nnattn_core.progress import print_status
from nnunet_ag.architectures import require_supported_nnunet

# A wheel must not ship these stubs: next to an editable nnU-Net they would form a namespace package that shadows it.
SOURCES = {"training/nnUNetTrainer": "nnunet_ag.trainer", "experiment_planning": "nnattn_planners.gated"}
# nnU-Net imports the stub on every class lookup, so it imports nnattn only when one of our names is requested.
STUB = '''"""Written by `nnattn register`, and removed by `nnattn register --undo`. Without nnattn it does nothing."""

from importlib import import_module, util


def __getattr__(name):
    if "AttentionGated" in name and util.find_spec("nnunet_ag"):
        return getattr(import_module("{source}"), name)
    raise AttributeError(name)
'''


@preserve_process_state()
def register(*, undo: bool = False) -> list[Path]:
    """Register the gated trainer and planners with nnU-Net's commands, by writing stubs into its installed package.

    `undo` removes the stubs. Return the files written or removed.
    """
    root = Path(nnunetv2.__path__[0])
    stubs = {root / subdirectory / "nnattn_registered.py": source for subdirectory, source in SOURCES.items()}
    try:
        if undo:
            for path in stubs:
                for stub_file in (path, *path.parent.glob(f"__pycache__/{path.stem}.*")):
                    stub_file.unlink(missing_ok=True)
        else:
            require_supported_nnunet()
            for path, source in stubs.items():
                write_text(path, STUB.format(source=source))
                path.chmod(0o644)  # regardless of umask: an unreadable stub would break other users' class lookups
    except OSError as error:
        directory = Path(nnunet_ag.__file__).with_name("external")
        remedy = (
            f"ask its owner to run this command, or load the trainer with\n    export nnUNet_extTrainer='{directory}'"
        )
        raise InputError(root, f"cannot be changed ({error.strerror})", remedy) from error
    print_status(f"{'Removed from' if undo else 'Registered with'} the nnU-Net in {root}")
    return list(stubs)
