"""What `nnunet_internals` assumes about nnU-Net, and that no other module assumes it."""

import ast
import inspect
import os
import pkgutil
import re
import sys
import textwrap
from importlib import import_module
from pathlib import Path

import matplotlib
import pytest

from nnattn_planners.gated import AttentionGatedPlanner
from nnunet_ag.pipeline import nnunet_internals
from tests.helpers import REPOSITORY_ROOT

HOST_PACKAGES = ("nnunetv2", "batchgeneratorsv2", "dynamic_network_architectures", "acvl_utils")
SOURCE_DIRECTORIES = ("nnattn", "nnattn_classify", "nnattn_core", "nndet_detr", "nnunet_ag", "planners")
PATH_VARIABLES = {"nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"}
PLANNER_MODULE = "nnunetv2.experiment_planning.experiment_planners.default_experiment_planner"
PLANNER, TRAINER = f"{PLANNER_MODULE}:ExperimentPlanner", f"{nnunet_internals.TRAINER_MODULE}:nnUNetTrainer"
# The leading parameters of each private function.
PARAMETERS = {
    f"{TRAINER}._set_batch_size_and_oversample": ["self"],
    f"{TRAINER}._build_loss": ["self"],
    f"{TRAINER}._get_deep_supervision_scales": ["self"],
    f"{TRAINER}._do_i_compile": ["self"],
    "nnunetv2.preprocessing.preprocessors.default_preprocessor:DefaultPreprocessor._sample_foreground_locations": [
        "seg",
        "classes_or_regions",
    ],
    "batchgeneratorsv2.transforms.noise.gaussian_blur:_build_kernel": ["sigma", "truncate"],
}
# The attributes of `self` in each method that runs without its constructor.
ATTRIBUTES = {
    f"{TRAINER}._set_batch_size_and_oversample": (
        "batch_size configuration_manager is_ddp oversample_foreground_percent"
    ),
    f"{TRAINER}._build_loss": (
        "_do_i_compile _get_deep_supervision_scales configuration_manager enable_deep_supervision is_ddp label_manager"
    ),
    f"{TRAINER}._get_deep_supervision_scales": "configuration_manager enable_deep_supervision",
    f"{TRAINER}.configure_rotation_dummyDA_mirroring_and_inital_patch_size": (
        "configuration_manager inference_allowed_mirroring_axes print_to_log_file"
    ),
    f"{PLANNER}.determine_fullres_target_spacing": "anisotropy_threshold dataset_fingerprint overwrite_target_spacing",
    f"{PLANNER}.determine_normalization_scheme_and_whether_mask_is_used_for_norm": "dataset_fingerprint dataset_json",
}
# The expressions on which a patch, a copied constant or a search of the call stack relies.
EXPRESSIONS = [
    (f"{TRAINER}.__init__", f"self.oversample_foreground_percent = {nnunet_internals.FOREGROUND_FRACTION}"),
    (f"{TRAINER}.initialize", "self.build_network_architecture("),
    (f"{TRAINER}.load_checkpoint", "self.initialize()"),
    (f"{TRAINER}.save_checkpoint", "self.__class__.__name__"),
    (f"{PLANNER}.__init__", "join(nnUNet_raw,"),
    (f"{PLANNER}.__init__", "self.anisotropy_threshold = ANISO_THRESHOLD"),
    (f"{PLANNER}.plan_experiment", "self.determine_transpose()"),
    (f"{PLANNER}.save_plans", "join(nnUNet_preprocessed,"),
    ("nnunetv2.training.logging.nnunet_logger", "matplotlib.use("),
    ("batchgeneratorsv2.transforms.noise.gaussian_blur:blur_dimension", "truncate: float = 6"),
]


def read_source(name):
    return textwrap.dedent(inspect.getsource(pkgutil.resolve_name(name)))


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_private_function_has_the_expected_parameters(name):
    parameters, expected = inspect.signature(pkgutil.resolve_name(name)).parameters, PARAMETERS[name]
    assert list(parameters)[: len(expected)] == expected, f"{name} has other parameters"
    required = {key for key, parameter in parameters.items() if parameter.default is parameter.empty}
    assert required <= set(expected), f"{name} has new required parameters"


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_a_method_that_runs_without_its_constructor_uses_the_expected_attributes(name):
    nodes = [node for node in ast.walk(ast.parse(read_source(name))) if isinstance(node, ast.Attribute)]
    actual = {node.attr for node in nodes if ast.unparse(node.value) == "self"}
    assert actual == set(ATTRIBUTES[name].split()), f"{name} uses other attributes"


@pytest.mark.parametrize(("name", "expression"), EXPRESSIONS)
def test_a_function_contains_the_expected_expression(name, expression):
    assert expression in read_source(name), f"{name} no longer contains {expression!r}"


@pytest.fixture(scope="module")
def private_names():
    paths = [path for name in HOST_PACKAGES for path in Path(import_module(name).__path__[0]).rglob("*.py")]
    pattern = re.compile(r"(?:def |class |self\.|^)(_[A-Za-z]\w*)", re.MULTILINE)
    return {name for path in paths for name in pattern.findall(path.read_text("utf-8"))}


def find_internal_uses(source, private_names):
    """Return the host's private names, skipped constructors and patches in `source`. Overrides are allowed."""
    nodes = list(ast.walk(ast.parse(source)))
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    defined |= {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith(HOST_PACKAGES)]
    host_names = {alias.asname or alias.name for node in imports for alias in node.names}
    uses = {node.attr for node in nodes if isinstance(node, ast.Attribute)} & private_names - defined
    uses |= {alias.name for node in imports for alias in node.names} & private_names
    uses |= {node.value for node in nodes if isinstance(node, ast.Constant)} & PATH_VARIABLES
    uses |= {node.arg for node in nodes if isinstance(node, ast.keyword)} & PATH_VARIABLES
    if host_names:
        uses |= set(re.findall(r"unittest\.mock|__new__|__class__ =", source))
    for node in nodes:
        if isinstance(node, ast.ClassDef) and {ast.unparse(base).split(".")[0] for base in node.bases} & host_names:
            code = ast.unparse(node)
            if "def __init__" in code and "super().__init__" not in code:
                uses.add(f"{node.name}.__init__")
    return uses


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("trainer._build_loss()", {"_build_loss"}),
        ("from batchgeneratorsv2.x import _build_kernel as build", {"_build_kernel"}),
        ("os.environ['nnUNet_raw'] = 'a'", {"nnUNet_raw"}),
        ("from nnunetv2 import A\nfrom unittest.mock import patch", {"unittest.mock"}),
        ("from nnunetv2 import A\nclass B(A):\n def __init__(self): pass", {"B.__init__"}),
        ("from nnunetv2 import A\nclass B(A):\n def _build_loss(self): return super()._build_loss()", set()),
    ],
)
def test_each_kind_of_internal_use_is_detected(source, expected, private_names):
    assert find_internal_uses(source, private_names) == expected


def test_only_one_module_uses_nnunets_internals(private_names):
    paths = [path for name in SOURCE_DIRECTORIES for path in (REPOSITORY_ROOT / name).rglob("*.py")]
    uses_by_file = {
        path: uses for path in paths if (uses := find_internal_uses(path.read_text("utf-8"), private_names))
    }
    own_uses = uses_by_file.pop(REPOSITORY_ROOT / "nnunet_ag/pipeline/nnunet_internals.py")
    assert not uses_by_file, "move these to nnunet_internals.py"
    assert own_uses & private_names == {re.split("[.:]", name)[-1] for name in PARAMETERS}


@pytest.mark.parametrize("is_failing", [False, True])
def test_planning_leaves_nothing_patched(is_failing):
    module, environment = import_module(PLANNER_MODULE), dict(os.environ)
    module_variables = dict(vars(module))
    dataset = {"channel_names": {"0": "MRI"}, "labels": {"background": 0, "a": 1}, "numTraining": 5}
    dataset |= {"file_ending": ".nii.gz", "overwrite_image_reader_writer": "SimpleITKIO"}
    fingerprint = {
        "spacings": [[1.0, 1.0, 1.0]],
        "shapes_after_crop": [[16, 1, 16]],
        "median_relative_size_after_cropping": 1,
    }
    if is_failing:
        with pytest.raises(KeyError, match="foreground_intensity"):
            nnunet_internals.run_planner(AttentionGatedPlanner, dataset, fingerprint, None, None, 8)
    else:
        fingerprint["foreground_intensity_properties_per_channel"] = {}
        planner, plans = nnunet_internals.run_planner(AttentionGatedPlanner, dataset, fingerprint, None, None, 8)
        assert plans["transpose_forward"] == [1, 0, 2] and "determine_transpose" not in vars(planner)
    assert os.environ == environment
    assert all(value is module_variables[name] for name, value in vars(module).items())


def test_importing_the_trainer_keeps_the_matplotlib_backend(monkeypatch):
    imported_class, backends = nnunet_internals.import_trainer_class(), []
    for name in ("nnunetv2.training.logging.nnunet_logger", nnunet_internals.TRAINER_MODULE):
        monkeypatch.setattr(name, sys.modules[name])  # restores the parent package's attribute
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(matplotlib, "use", backends.append)
    assert nnunet_internals.import_trainer_class() is not imported_class
    assert not backends and matplotlib.use == backends.append
