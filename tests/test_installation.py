"""The installation's scripts and metadata. `.ci/run` performs the installation itself."""

import configparser
import os
import runpy
import shutil
import subprocess
import sys

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.helpers import REPOSITORY_ROOT

# In place of the venv module, which takes seconds to install pip.
FAST_VENV = "import os, sys; os.makedirs(d := sys.argv[1] + '/bin'); os.symlink(sys.executable, d + '/python')"


def read_metadata():
    metadata = configparser.ConfigParser()
    metadata.read(REPOSITORY_ROOT / "setup.cfg")
    return metadata


def read_requirements():
    metadata = read_metadata()
    entries = [metadata["options"]["install_requires"], *metadata["options.extras_require"].values()]
    return [[Requirement(line) for line in entry.strip().splitlines()] for entry in entries]


def test_each_dependency_has_a_tested_version_within_its_range():
    lines = [
        line for line in (REPOSITORY_ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#")
    ]
    versions = {canonicalize_name(name): version for name, version in (line.split("==") for line in lines)}
    for requirements in read_requirements():
        for requirement in requirements:
            assert versions[canonicalize_name(requirement.name)] in requirement.specifier, requirement


def test_each_source_directory_is_a_listed_package():
    options = read_metadata()["options"]
    directories = dict(line.split(" = ") for line in options["package_dir"].strip().splitlines())
    expected = {
        ".".join([package, *path.parent.relative_to(REPOSITORY_ROOT / directory).parts])
        for package, directory in directories.items()
        for path in (REPOSITORY_ROOT / directory).rglob("*.py")
    }
    assert expected <= set(options["packages"].split())


def test_nndetections_python_gets_no_dependency():
    assert not [entry for entry in read_requirements()[0] if entry.marker.evaluate({"python_version": "3.8"})]


@pytest.mark.parametrize(
    ("minor", "has_nndetection", "message"),
    [(8, False, None), (10, True, None), (14, False, None), (12, False, "PLUGIN_ONLY"), (15, True, "onnxruntime")],
)
def test_setup_refuses_an_unsupported_python_with_instructions(monkeypatch, minor, has_nndetection, message):
    validate_interpreter = runpy.run_path(REPOSITORY_ROOT / "setup.py")["validate_interpreter"]
    monkeypatch.setitem(validate_interpreter.__globals__, "has_nndetection", lambda: has_nndetection)
    monkeypatch.delenv("NNATTN_PLUGIN_ONLY", raising=False)
    refusal = None
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", (3, minor, 0))
        try:
            validate_interpreter()
        except SystemExit as error:
            refusal = str(error)
    assert refusal is None if message is None else message in refusal and "scripts/setup" in refusal


def write_program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.fixture
def run_setup(tmp_path):
    """Run scripts/setup in a copy whose `python3` is another version, and whose `pip install` installs nothing."""
    shutil.copytree(REPOSITORY_ROOT / "scripts", tmp_path / "scripts")
    (tmp_path / ".python-version").write_text("{}.{}\n".format(*sys.version_info))
    (tmp_path / "pip.py").write_text("import sys; print(*sys.argv[1:])")  # found first, in the working directory
    (tmp_path / "venv.py").write_text(FAST_VENV)
    write_program(tmp_path / "bin/python3", "exit 1")
    write_program(tmp_path / "bin/python{}.{}".format(*sys.version_info), f'exec "{sys.executable}" "$@"')
    environment = {name: value for name, value in os.environ.items() if name not in ("NNATTN_VENV", "PYTHON")}
    environment["PATH"] = f"{tmp_path / 'bin'}{os.pathsep}{environment['PATH']}"
    return lambda **variables: subprocess.run(
        [tmp_path / "scripts/setup"], env=environment | variables, capture_output=True, text=True
    )


@pytest.mark.skipif(os.name != "posix", reason="the scripts need bash")
def test_setup_moves_a_stale_environment_aside_and_keeps_a_current_one(run_setup, tmp_path):
    write_program(tmp_path / ".venv/bin/python", "exit 1")
    for _ in range(2):
        result = run_setup()
        assert result.returncode == 0 and "--constraint constraints.txt" in result.stdout, result.stderr
        (backup,) = tmp_path.glob(".venv.old-*")
        assert (backup / "bin/python").read_text().endswith("exit 1\n")


@pytest.mark.skipif(os.name != "posix", reason="the scripts need bash")
def test_setup_refuses_a_named_environment_or_interpreter_of_another_version(run_setup, tmp_path):
    write_program(tmp_path / "user_venv/bin/python", "exit 1")
    for variables in ({"NNATTN_VENV": "user_venv"}, {"PYTHON": "python3"}):
        result = run_setup(**variables)
        assert result.returncode == 2 and "is not" in result.stderr
    assert os.listdir(tmp_path / "user_venv") == ["bin"] and not (tmp_path / ".venv").exists()
