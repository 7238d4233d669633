"""Refuse an unsupported interpreter with instructions. The package's metadata is in setup.cfg."""

import os
import subprocess
import sys

from setuptools import setup

SUPPORTED_VERSION, NNDETECTION_VERSION = (3, 14), (3, 8)
INSTRUCTIONS = """
nnattn needs Python 3.14, and this is Python {version}.{reason}
Run scripts/setup, which finds or downloads Python 3.14 and installs nnattn into .venv. Or do it yourself:

    uv venv --python 3.14 --seed    # or: python3.14 -m venv .venv
    .venv/bin/pip install .
{plugin}"""
PLUGIN_INSTRUCTIONS = (
    "\nTo install only the nnDetection plug-in here, with no dependencies, set NNATTN_PLUGIN_ONLY=1.\n"
)


def has_nndetection() -> bool:
    """Query the target environment. `-I` ignores the PYTHONPATH through which pip hides it from a build."""
    query = "import importlib.util, sys; sys.exit(importlib.util.find_spec('nndet') is None)"
    return subprocess.run([sys.executable, "-I", "-c", query]).returncode == 0


def validate_interpreter() -> None:
    version, plugin_only = sys.version_info[:2], os.environ.get("NNATTN_PLUGIN_ONLY") == "1"
    if version > SUPPORTED_VERSION:
        reason, plugin = " onnxruntime has no build for it yet.", ""
    elif version in (SUPPORTED_VERSION, NNDETECTION_VERSION) or plugin_only or has_nndetection():
        return
    else:
        reason, plugin = "", PLUGIN_INSTRUCTIONS
    sys.exit(INSTRUCTIONS.format(version=".".join(map(str, version)), reason=reason, plugin=plugin))


if __name__ == "__main__":
    validate_interpreter()
    setup()
