"""The plug-in inside the real nnU-Net, through that tool's own commands."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import nnunetv2
import numpy as np
import pytest
import torch
from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

import nnattn
from nnattn import registration
from nnattn_core.geometry import Grid
from nnattn_core.io import images
from nnattn_planners import fingerprint
from nnunet_ag import architectures
from nnunet_ag.pipeline.model_directory import ModelDirectory
from nnunet_ag.trainer import nnUNetTrainerAttentionGated
from tests.helpers import draw_boxes, write_blobs, write_json

NAME, TRAINER = "Dataset007_Blobs", "nnUNetTrainerAttentionGated"
# nnU-Net seeds nothing, and by chance a short training learns only the background.
SEED = "import random, numpy, torch; random.seed(0); numpy.random.seed(0); torch.manual_seed(0)"
FIND = "from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name as find; "


class Host:
    """A copy of nnU-Net at the front of PYTHONPATH, so that registering does not modify the installed one."""

    def __init__(self, directory):
        self.directory, self.raw = directory, directory / "raw" / NAME
        shutil.copytree(nnunetv2.__path__[0], directory / "code/nnunetv2", ignore=shutil.ignore_patterns("nnattn_*"))
        self.environment = os.environ | {
            f"nnUNet_{kind}": str(directory / kind) for kind in ("raw", "preprocessed", "results")
        }
        self.environment |= {"PYTHONPATH": str(directory / "code"), "nnUNet_def_n_proc": "1", "nnUNet_n_proc_DA": "0"}
        self.environment["PYTHON_CPU_COUNT"] = "1"  # nnU-Net starts a thread for each core, even on a busy machine
        write_blobs(self.raw, cases=5, values=(1, 2))
        for path in list((self.raw / "imagesTr").iterdir()):
            path.rename(path.with_name(path.name.replace(".nii", "_0000.nii")))
        labels = {"background": 0, "bright": 1, "dark": 2}
        write_json(
            self.raw / "dataset.json",
            {"channel_names": {"0": "MRI"}, "labels": labels, "numTraining": 5, "file_ending": ".nii.gz"},
        )

    def __call__(self, command, *arguments, **variables):
        program = Path(sys.executable).with_name(command)
        process = subprocess.run(
            [program, *map(str, arguments)],
            env=self.environment | variables,
            capture_output=True,
            encoding="utf-8",
            cwd=self.directory,
        )
        assert process.returncode == 0, process.stdout[-2000:] + process.stderr[-4000:]
        return process.stdout


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    host = Host(tmp_path_factory.mktemp("nnunet"))
    host("nnattn", "register")
    options = "-pl", "AttentionGatedPlanner", "-c", "3d_fullres", "-np", 1, "-npfp", 1
    host("nnUNetv2_plan_and_preprocess", "-d", 7, *options)
    return host


def test_the_planner_writes_the_gated_network(host):
    plans = json.loads((host.directory / "preprocessed" / NAME / "nnUNetAttentionGatedPlans.json").read_text())
    names = {name: entry["architecture"]["network_class_name"] for name, entry in plans["configurations"].items()}
    assert names == dict.fromkeys(["2d", "3d_fullres"], "nnunet_ag.networks.AttentionUNet")


def test_the_trainer_gates_plain_plans_and_its_model_needs_no_registration(host):
    directory = host.directory / "preprocessed" / NAME
    plans = json.loads((directory / "nnUNetAttentionGatedPlans.json").read_text()) | {"plans_name": "nnUNetPlans"}
    configuration = plans["configurations"]["3d_fullres"]
    configuration["architecture"]["network_class_name"] = f"{architectures.UNET_MODULE}.PlainConvUNet"
    configuration["architecture"]["arch_kwargs"]["features_per_stage"] = [8, 8, 16]
    configuration |= {
        "num_epochs": 1,
        "num_iterations_per_epoch": 120,
        "num_val_iterations_per_epoch": 1,
        "attention_gates": {"gates": 2},
    }
    write_json(directory / "nnUNetPlans.json", plans)
    seeding = host.directory / "code/sitecustomize.py"
    seeding.write_text(SEED)
    host("nnUNetv2_train", 7, "3d_fullres", 0, "-tr", TRAINER, "-device", "cpu")
    seeding.unlink()
    host("nnattn", "register", "--undo")
    assert not list((host.directory / "code").rglob("nnattn*"))

    model, model_options = (
        host.directory / "results" / NAME / f"{TRAINER}__nnUNetPlans__3d_fullres",
        ["-c", "3d_fullres", "-f", 0, "-tr", TRAINER],
    )
    weights = torch.load(model / "fold_0/checkpoint_final.pth", weights_only=False)["network_weights"]
    assert len(weights["gates.1.psi.weight"]) == 2
    assert weights["gates.1.psi.weight"].any()
    options = *model_options, "-device", "cpu", "-npp", 0, "-nps", 0
    host("nnUNetv2_predict", "-d", 7, "-i", host.raw / "imagesTr", "-o", "nnunet_out", *options)
    host("nnUNetv2_export_model_to_zip", "-d", 7, "-o", "model.zip", *model_options)
    assert any(
        name.endswith("checkpoint_final.pth") for name in zipfile.ZipFile(host.directory / "model.zip").namelist()
    )
    nnattn.predict(model, host.raw / "imagesTr", out=host.directory / "nnattn_out")
    assert nnattn.evaluate(host.directory / "nnattn_out", host.directory / "nnunet_out")["dice"] > 0.95
    assert nnattn.evaluate(host.directory / "nnattn_out", host.raw / "labelsTr")["dice"] > 0.3

    expected = json.loads((model / "fold_0/validation/summary.json").read_text())["foreground_mean"]["Dice"]
    assert nnattn.evaluate(model / "fold_0/validation", host.raw)["dice"] == pytest.approx(expected, abs=1e-5)
    row = nnattn.compare([model, model / "fold_0"], dataset=host.raw, out=host.directory / "comparison")["runs"][0]
    assert row["scores"]["dice"] == pytest.approx(expected, abs=1e-5)
    assert (row["steps"], row["training_cases"]) == (120, 4)
    assert row["parameters"] == architectures.count_parameters(ModelDirectory(model).read().architecture, 1, 3)


def test_the_external_trainer_directory_and_a_registration_without_nnattn(host):
    host("nnattn", "register")
    external = str(Path(architectures.__file__).with_name("external"))
    script = (
        FIND
        + f"""import sys
sys.modules["nnunet_ag"] = None
print(find("nnUNetTrainer_5epochs").__name__)
from nnunetv2.training.nnUNetTrainer import nnattn_registered as stub
print(hasattr(stub, "{TRAINER}"))
del sys.modules["nnunet_ag"], stub.__getattr__
print(find("{TRAINER}").__name__)"""
    )
    lines = host("python", "-c", script, nnUNet_extTrainer=external).splitlines()
    assert (lines[:2], lines[-1]) == (["nnUNetTrainer_5epochs", "False"], TRAINER)


def test_a_read_only_installation_error_names_the_variable(monkeypatch):
    def raise_permission_error(*_):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(registration, "write_text", raise_permission_error)
    with pytest.raises(nnattn.InputError, match=r"export nnUNet_extTrainer=.*external"):
        nnattn.register()


def test_another_version_is_refused_before_training(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(architectures, "version", lambda _: "2.5.1")
    for start in (
        lambda: nnUNetTrainerAttentionGated({}, "2d", 0, {}),
        lambda: nnattn.train(dataset, out=tmp_path / "run", model="unet"),
    ):
        with pytest.raises(nnattn.InputError, match=r"nnunetv2 2\.5\.1: is not supported"):
            start()


def test_ct_is_fingerprinted_and_preprocessed_as_nnunet_does_it(tmp_path, monkeypatch):
    random, raw = np.random.default_rng(0), tmp_path / "raw" / NAME
    for number, spacing in enumerate([(1, 1, 1.5), (0.8, 0.8, 2), (1.3, 1.3, 1)]):
        labels = np.pad(draw_boxes((20, 18, 12), [[2, 3, 2, 12 + number, 9, 8]], [1]), 2)
        scan = np.pad(random.integers(-200, 200, (20, 18, 12), np.int16), 2) + 300 * labels.astype(np.int16)
        for path, array in {f"imagesTr/c{number}_0000": scan, f"labelsTr/c{number}": labels}.items():
            images.write_image(
                raw / f"{path}.nii.gz", array, Grid(scan.shape, np.diag([*spacing, 1.0]) * [-1, -1, 1, 1])
            )
    description = {"channel_names": {"0": "CT"}, "labels": {"background": 0, "a": 1}, "file_ending": ".nii.gz"}
    write_json(raw / "dataset.json", description)
    monkeypatch.setattr(fingerprint, "CT_SAMPLE_COUNT", 3000)
    settings = {"patch_size": [16, 16, 16]}
    nnattn.train(raw, out=tmp_path / "run", model="unet", folds="all", steps=1, settings=settings, device="cpu")
    model = ModelDirectory(tmp_path / "run/nnunet_3d_fullres").read()

    files = [([str(raw / f"imagesTr/c{n}_0000.nii.gz")], str(raw / f"labelsTr/c{n}.nii.gz")) for n in range(3)]
    samples = np.concatenate(
        [DatasetFingerprintExtractor.analyze_case(*case, SimpleITKIO, 1000)[2][0] for case in files]
    )
    actual = model.plans_manager.foreground_intensity_properties_per_channel["0"]
    assert [actual[key] for key in ("mean", "std", "percentile_00_5", "percentile_99_5")] == pytest.approx(
        [samples.mean(), samples.std(), *np.percentile(samples, [0.5, 99.5])], rel=1e-5
    )
    configuration = PlansManager(model.plans).get_configuration("3d_fullres")
    for scans, label in files:
        expected = DefaultPreprocessor(False).run_case(scans, label, model.plans_manager, configuration, model.dataset)
        scan, grid = images.read_scan([Path(scans[0])])
        image, mask, _ = model.preprocess_scan(scan, images.read_mask(Path(label))[0], grid)
        assert np.abs(image - expected[0]).max() < 1e-4
        assert np.mean(mask == expected[1]) > 0.995  # they round ties differently
