"""Detection of the installed nnDetection. Every Hydra program in the environment runs this, so it imports nothing."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path

# Different layouts have the same version number, so a version is identified by the modules that the plug-in needs.
MODULE_FILES_BY_VERSION = {
    "v20": ("ptmodule/module.py", "ptmodule/mixins/prediction/boxes.py"),
    "v01": ("ptmodule/base_module.py", "ptmodule/retinaunet/base.py"),
}
MISSING_HOST_MESSAGE = (
    "The nnattn plug-in needs nnDetection 0.1 or 2.0 in this environment (https://github.com/MIC-DKFZ/nnDetection), "
    "but {}. To train without nnDetection, use `nnattn train`."
)


def find_host_directory() -> Path | None:
    spec = find_spec("nndet")
    return Path(spec.origin).parent if spec and spec.origin else None


def detect_host_version() -> str | None:
    directory = find_host_directory()
    for version, files in MODULE_FILES_BY_VERSION.items():
        if directory and all((directory / name).exists() for name in files):
            return version
    return None


def require_host() -> str:
    version, directory = detect_host_version(), find_host_directory()
    if version is None:
        raise ImportError(
            MISSING_HOST_MESSAGE.format(f"the one in {directory} is neither" if directory else "it is not installed")
        )
    return version
