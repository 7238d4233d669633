import pickle
import runpy
import subprocess
import sys
import threading

import pytest

from nnattn import InputError, add_plugin, tasks
from nnattn.launch.job_plugins import JobPlugins
from nnattn_core import plugins
from nnattn_core.plugins import get_plugin, load_recorded_plugin

SOURCE = """
WIDTH = 8
def compute_width():
    return WIDTH
def build():
    return compute_width()
"""


@pytest.fixture(autouse=True)
def _clear_registry():
    yield
    plugins.added_plugins.clear()


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Return a function that makes its packages, each `(distribution, version, name, source)`, the only ones."""
    search_path, modules = list(sys.path), set()

    def install_packages(*packages, group="backbones"):
        directory = tmp_path / str(len(list(tmp_path.iterdir())))
        for distribution, version, name, source in packages:
            (metadata := directory / f"{distribution}-{version}.dist-info").mkdir(parents=True)
            (metadata / "METADATA").write_text(f"Name: {distribution}\nVersion: {version}\n")
            (metadata / "entry_points.txt").write_text(f"[nnattn.{group}]\n{name} = {distribution}:build\n")
            (directory / f"{distribution}.py").write_text(source)
            modules.add(distribution)
        for module in modules:
            sys.modules.pop(module, None)
        monkeypatch.setattr(sys, "path", [str(directory), *search_path])

    yield install_packages
    for module in modules:
        sys.modules.pop(module, None)


def build():
    return 1


def test_the_built_in_names_are_those_of_the_tasks():
    derived_models = [model for task in tasks.list_tasks() for model in task.get_comparator().derived_models]
    assert set(plugins.BUILT_IN_MODELS) == {*tasks.list_models(), *derived_models}


@pytest.mark.parametrize("source", ["import absent_module", "raise SystemExit(1)", "def broken(", "build = 3"])
def test_a_broken_plug_in_affects_only_its_own_name(install, source):
    install(("first", "1", "good", SOURCE), ("second", "2", "bad", source), group="detectors")
    assert {"good", "bad"} <= set(tasks.list_models(tasks.get_task("bad")))
    assert not {"first", "second"} & sys.modules.keys()
    assert get_plugin("detector", "good").target() == 8
    with pytest.raises(InputError, match="bad of the package second 2"):
        _ = get_plugin("detector", "bad").target


def test_a_name_clash_is_an_error_but_a_record_selects_its_package(install):
    install(("first", "1", "mine", SOURCE))
    record = get_plugin("backbone", "mine").record
    with pytest.raises(InputError, match="same name as first:build"):
        add_plugin("backbone", "mine", build)
    install(("first", "1", "mine", SOURCE), ("second", "1", "mine", SOURCE.replace("8", "9")))
    with pytest.raises(InputError, match=r"(?s)(?=.*package first)(?=.*package second)"):
        get_plugin("backbone", "mine")
    assert load_recorded_plugin("backbone", record)() == 8


@pytest.mark.parametrize(
    ("kind", "name", "target", "message"),
    [
        ("detector", "unet", build, "a built-in one"),
        ("backbone", "plain", build, "a built-in one"),
        ("unet", "mine", build, "same name as"),
        ("detector", "mine", get_plugin, "same name as"),
        ("optimizer", "mine", build, "choose from detector"),
        ("loss", "mine", 3, "instance of int"),
        *(("loss", name, build, "invalid name") for name in ("Mine", "a:b", "../a", "a-quarter", "null", "", "1")),
    ],
)
def test_add_plugin_refuses_invalid_arguments(kind, name, target, message):
    add_plugin("detector", "mine", build)
    add_plugin("detector", "mine", build)  # as when a notebook's cell runs again
    with pytest.raises(InputError, match=message):
        add_plugin(kind, name, target)


def test_another_package_with_the_same_name_is_neither_imported_nor_used(install):
    install(("first", "1.5", "mine", SOURCE))
    record = get_plugin("backbone", "mine").record
    install(("second", "1", "mine", SOURCE))
    with pytest.raises(InputError, match=r"(?s)second 1 offers another mine.*install first==1\.5"):
        load_recorded_plugin("backbone", record)
    assert "second" not in sys.modules


def test_a_record_imports_no_module_that_it_names(install):
    install(("first", "1", "other", SOURCE))
    for distribution in ("first", None):
        with pytest.raises(InputError, match="is not available"):
            load_recorded_plugin("backbone", {"name": "first", "distribution": distribution, "object": "first:build"})
    assert "first" not in sys.modules


@pytest.mark.parametrize("edit", [("8", "9"), ("return WIDTH", "return -WIDTH"), ("compute_width()\n", "0\n")])
def test_changed_code_is_refused_and_changed_comments_are_not(install, monkeypatch, edit):
    install(("first", "1", "mine", SOURCE))
    record = get_plugin("backbone", "mine").record
    install(("first", "2", "mine", SOURCE.replace("():\n", '():  # comment\n    """Docstring."""\n\n') + "OTHER = 1"))
    assert load_recorded_plugin("backbone", record)() == 8
    install(("first", "1", "mine", SOURCE.replace(*edit)))
    with pytest.raises(InputError, match="had other code in training"):
        load_recorded_plugin("backbone", record)
    monkeypatch.setenv(plugins.ALLOW_CHANGES_VARIABLE, "1")
    assert load_recorded_plugin("backbone", record)() != 8


def test_a_scripts_code_may_move_into_a_package(install):
    install(("script", "1", "other", SOURCE))
    add_plugin("backbone", "mine", get_plugin("backbone", "other").target)
    record = plugins.added_plugins.pop(("backbone", "mine")).record
    install(("first", "1", "mine", SOURCE))
    assert load_recorded_plugin("backbone", record)() == 8
    install(("first", "1", "mine", SOURCE.replace("8", "9")))
    with pytest.raises(InputError, match="offers another mine"):
        load_recorded_plugin("backbone", record)


def test_a_job_gets_the_plug_ins_of_a_script(tmp_path):
    (script := tmp_path / "script.py").write_text(f"{SOURCE}import nnattn\nnnattn.add_plugin('loss', 'mine', build)")
    runpy.run_path(str(script), run_name="__main__")
    lock = threading.Lock()
    add_plugin("loss", "locked", lambda: lock)
    with pytest.raises(InputError, match=r"locked of .* cannot be sent to a job"):
        JobPlugins.collect(["locked"])
    payload = pickle.dumps((JobPlugins.collect(["mine"]), get_plugin("loss", "mine").record))
    script.unlink()
    job = (
        "import pickle, sys; from nnattn_core.plugins import load_recorded_plugin as load;"
        "plugins, record = pickle.load(sys.stdin.buffer); plugins.install(); print(load('loss', record)())"
    )
    assert subprocess.run([sys.executable, "-c", job], input=payload, capture_output=True).stdout.strip() == b"8"
