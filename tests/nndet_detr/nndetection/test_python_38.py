"""Every module that the nnDetection plug-in imports, directly or not, must run in nnDetection 0.1's environment."""

import ast
import re
import sys
import tomllib

import pytest

from tests.helpers import REPOSITORY_ROOT

ENTRY_POINTS = (
    "hydra_plugins.nnattn_search_path",
    "nnattn_planners.nndetection",
    "nndet_detr.nndetection.v01",
    "nndet_detr.nndetection.v20",
)
# nnDetection's dependencies, and Triton, which is imported on demand and has a fallback.
HOST_PACKAGES = {"hydra", "loguru", "nndet", "numpy", "omegaconf", "scipy", "torch", "triton"}
NEWER_STANDARD_MODULES = {"annotationlib", "compression", "graphlib", "tomllib", "zoneinfo"}
NEWER_CALLS = r"removeprefix|removesuffix|strict=|from collections\.abc"
# These keep to Python 3.8 for other reasons, such as reporting that the interpreter is too old.
OTHER_PYTHON_38_PATHS = ("setup.py", "nnattn/", "tests/", "benchmarks/")


def find_module_path(module):
    """Return the path of `module` relative to the repository, or None if it is not there."""
    stem = module.replace("nnattn_planners", "planners").replace(".", "/")
    return next((path for path in (f"{stem}.py", f"{stem}/__init__.py") if (REPOSITORY_ROOT / path).is_file()), None)


def read_source(path):
    return (REPOSITORY_ROOT / path).read_text("utf-8")


def list_imports(path):
    """Yield every dotted name that the file imports, including those inside functions."""
    for node in ast.walk(ast.parse(read_source(path))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import, which this test does not follow"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def expand_braces(pattern):
    if match := re.search(r"\{(.*?)\}", pattern):
        return [path for option in match[1].split(",") for path in expand_braces(pattern.replace(match[0], option, 1))]
    return [pattern]


@pytest.fixture(scope="module")
def plugin_paths():
    paths, pending = set(), list(ENTRY_POINTS)
    while pending:
        name = pending.pop()
        pending += filter(None, [name.rpartition(".")[0]])  # importing a module runs its package's `__init__.py`
        if (path := find_module_path(name)) and path not in paths:
            paths.add(path)
            pending += list_imports(path)
    assert {"nndet_detr/models/dino.py", "nnattn_core/__init__.py", "nndet_detr/losses/matcher_triton.py"} <= paths
    return paths


def test_the_plug_in_imports_only_what_nndetection_has(plugin_paths):
    available = HOST_PACKAGES | (sys.stdlib_module_names - NEWER_STANDARD_MODULES)
    packages = {(path, name.partition(".")[0]) for path in plugin_paths for name in list_imports(path)}
    assert not {(path, name) for path, name in packages if name not in available and not find_module_path(name)}


def test_the_plug_ins_modules_are_valid_python_3_8(plugin_paths):
    for path in plugin_paths:
        source = read_source(path)
        ast.parse(source, path, feature_version=(3, 8))
        assert not re.search(NEWER_CALLS, source), path
        assert "from __future__ import annotations" in source or not re.search(r"\w\[| \| ", source), path


def test_ruff_targets_python_3_8_for_exactly_the_plug_ins_modules(plugin_paths):
    versions = tomllib.loads(read_source("pyproject.toml"))["tool"]["ruff"]["per-file-target-version"]
    listed_paths = set()
    for pattern in (
        pattern for key, version in versions.items() if version == "py38" for pattern in expand_braces(key)
    ):
        matches = {path.relative_to(REPOSITORY_ROOT).as_posix() for path in REPOSITORY_ROOT.glob(pattern)}
        assert matches, f"{pattern} in pyproject.toml matches no file"
        listed_paths |= matches
    assert {path for path in listed_paths if not path.startswith(OTHER_PYTHON_38_PATHS)} == plugin_paths
