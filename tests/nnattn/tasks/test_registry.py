import ast
import subprocess
import sys
from pathlib import Path

import pytest

import nnattn
from nnattn import tasks
from nnattn_classify.plans import PLANS
from nndet_detr.planning.plan import MODELS as DETECTOR_MODELS
from nnunet_ag.pipeline.plan import MODELS as UNET_MODELS

PACKAGE_DIRECTORY = Path(nnattn.__file__).parent


def iterate_nodes_outside(package):
    """Yield the path and each syntax node of every module of nnattn that is not in `package`."""
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        if not path.is_relative_to(PACKAGE_DIRECTORY.parent.joinpath(*package.split("."))):
            yield from ((path, node) for node in ast.walk(ast.parse(path.read_bytes())))


def list_imported_names(node):
    prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
    return [prefix + alias.name for alias in node.names] if isinstance(node, ast.Import | ast.ImportFrom) else []


@pytest.mark.parametrize("package", tasks.MODELS_BY_PACKAGE)
def test_no_module_outside_a_task_imports_from_it(package):
    imports = ((path, name) for path, node in iterate_nodes_outside(package) for name in list_imported_names(node))
    assert [(path.name, name) for path, name in imports if f"{name}.".startswith(f"{package}.")] == []


def test_no_module_outside_the_tasks_compares_with_a_task_name():
    names = {task.name for task in tasks.list_tasks()}
    comparisons = [
        (path, node) for path, node in iterate_nodes_outside("nnattn.tasks") if isinstance(node, ast.Compare)
    ]
    assert comparisons
    assert not [
        (path.name, node.lineno)
        for path, node in comparisons
        if any(isinstance(child, ast.Constant) and child.value in names for child in ast.walk(node))
    ]


def test_the_registry_lists_every_model_of_the_model_packages():
    actual = [set(tasks.list_models(task)) for task in tasks.list_tasks()]
    assert actual == [set(DETECTOR_MODELS), set(UNET_MODELS), set(PLANS)]


@pytest.mark.parametrize("task", tasks.list_tasks(), ids=lambda task: task.name)
def test_every_part_of_a_task_loads(task):
    assert task.parts.keys() >= {"trainer", "predictor", "evaluator", "comparator"}
    assert all(callable(task.load_part(role)) for role in task.parts)


def test_a_lookup_imports_one_task_and_no_torch():
    script = "import sys, nnattn.tasks; nnattn.tasks.get_task('dino'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert {"torch", *tasks.MODELS_BY_PACKAGE}.intersection(modules) == {"nnattn.tasks.detection"}


def test_the_top_level_holds_only_the_verbs_and_fanout():
    modules = {getattr(nnattn, name).__module__.removeprefix("nnattn.") for name in nnattn._MODULES}
    expected = modules - {"inference.model", "engine.results"}  # `load_model` and its types
    assert {path.stem for path in PACKAGE_DIRECTORY.glob("[!_]*.py")} == expected | {"fanout"}
