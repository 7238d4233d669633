"""docs/extending.md runs as written, with its package installed beside nnattn. It needs only `docs/` and `tests/`."""

import csv
import json
import pickle
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import nnattn
from nnattn.cli import app
from nnattn_classify.phantom import write_pairs
from nnattn_core import plugins
from nnattn_core.runs import Run
from nnattn_core.training.loop import fit
from nndet_detr.models import Network
from nndet_detr.models.backbone import Backbone
from nndet_detr.models.heads import SetPrediction, decode_boxes
from nndet_detr.pipeline.detector import Detector
from nndet_detr.pipeline.fitting import build_step_module
from nnunet_ag.networks import AttentionUNet
from nnunet_ag.pipeline.model import ModelSpec
from nnunet_ag.pipeline.model_directory import ModelDirectory
from nnunet_ag.trainer import nnUNetTrainerAttentionGated
from tests.helpers import REPOSITORY_ROOT, TINY, write_blobs

PAGE = (REPOSITORY_ROOT / "docs/extending.md").read_text("utf-8")
BLOCKS = re.findall(r"^```(\w+)\n(?:# (my-models/\S+)\n)?(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
SCRIPTS = [source for language, name, source in BLOCKS if language == "python" and not name]
RUN, SCAN = "study/DATASET/nndetr_backbone-squeeze", "SCANS/case_00.nii.gz"
SHORT_OPTIONS = f"--steps 2 --folds 0 --device cpu --set patch_size={TINY['patch_size']}".replace(", ", ",")


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    """The page's files, after its commands."""
    directory = tmp_path_factory.mktemp("extending")
    with chdir(directory), pytest.MonkeyPatch.context() as patch:
        write_blobs(Path("DATASET"), cases=5)
        for name in ("SCANS", "my-models"):
            Path(name).mkdir()
        shutil.copy("DATASET/imagesTr/case_00.nii.gz", "SCANS")
        for _, name, source in BLOCKS:
            if name:
                Path(name).write_text(source)
        install, *commands = next(source for language, _, source in BLOCKS if language == "sh").splitlines()
        offline_options = ["--no-index", "--no-build-isolation", "--no-cache-dir", "--quiet", "--target", "site"]
        subprocess.run([sys.executable, "-m", *install.split(), *offline_options], check=True)
        patch.syspath_prepend(directory / "site")
        for command in commands:
            words = shlex.split(command.replace("--time 30m", SHORT_OPTIONS))[1:]
            result = CliRunner().invoke(app, words, catch_exceptions=False)
            assert result.exit_code == 0, result.output
    sys.modules.pop("my_models")
    return directory


@pytest.fixture(autouse=True)
def _enter_study(study_directory, monkeypatch):
    monkeypatch.chdir(study_directory)
    yield
    plugins.added_plugins.clear()
    sys.modules.pop("my_models", None)


def run_script(kind, monkeypatch):
    """Run the page's script that adds a plug-in of `kind` for two steps, and return its run.json."""
    train, contents = nnattn.train, []

    def train_two_steps(dataset, **options):
        train(dataset, **options | {"time": None, "steps": 2, "device": "cpu"})
        contents.append(json.loads(Path(options["out"], "run.json").read_text()))

    monkeypatch.setattr(nnattn, "train", train_two_steps)
    exec(next(script for script in SCRIPTS if f'add_plugin("{kind}"' in script), {"__name__": "script"})
    return contents[0]


def test_the_backbone_has_a_row_in_the_table_and_a_record_in_its_run():
    rows = list(csv.DictReader(Path("study/benchmark.csv").read_text("utf-8-sig").splitlines()))
    assert [row["model"] for row in rows] == ["nndetr", "nndetr:backbone=squeeze"]
    assert rows[0]["parameters"] != rows[1]["parameters"]
    record = json.loads(Path(RUN, "run.json").read_text())["plugins"]["backbone"]
    assert (record["name"], record["distribution"], record["version"]) == ("squeeze", "my-models", "1.0")
    plain_run = json.loads(Path("study/DATASET/nndetr/run.json").read_text())
    assert not {"plugins", "base_model"} & plain_run.keys() and "loss" not in plain_run["plan"]


def test_without_the_package_only_the_network_is_refused(tmp_path):
    with pytest.raises(nnattn.InputError, match=r"install my-models==1\.0"):
        nnattn.predict(RUN, "SCANS", out=tmp_path / "predictions")
    nnattn.compare([RUN, "study/DATASET/nndetr"], out=tmp_path / "comparison")
    assert "my_models" not in sys.modules


def test_a_run_without_its_record_does_not_get_a_built_in_backbone(tmp_path):
    path = shutil.copytree(RUN, tmp_path / "run") / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"plugins": {}}))
    with pytest.raises(nnattn.InputError, match="no record of the backbone squeeze"):
        nnattn.load_model(path.parent)


def test_a_backbone_with_other_map_shapes_is_refused_before_the_run_exists(tmp_path):
    def build_unstrided_backbone(input_channels, channels, kernels, strides):
        return Backbone(input_channels, channels, kernels, [[1, 1, 1]] * len(strides))

    nnattn.add_plugin("backbone", "unstrided", build_unstrided_backbone)
    with pytest.raises(nnattn.InputError, match="return a list of maps with the shapes"):
        nnattn.train("DATASET", out=tmp_path / "run", steps=1, settings={"backbone": "unstrided"}, device="cpu")
    assert not (tmp_path / "run/run.json").exists()


def test_a_loss_changes_the_training_and_is_not_needed_to_predict(monkeypatch):
    assert run_script("loss", monkeypatch)["plan"]["loss"]["value"] == "sparse"
    assert "sparsity" in Path("sparse/fold_0/history.csv").read_text()
    assert build_step_module(Detector.from_run(Run(Path("sparse"))), [0]).pad_batch is None  # no CUDA graph
    plugins.added_plugins.clear()
    assert nnattn.load_model("sparse", device="cpu").networks


def test_a_detector_has_its_parents_rules(monkeypatch):
    content = run_script("detector", monkeypatch)
    assert (content["model"], content["base_model"]) == ("gelu-detr", "nndetr")
    assert type(nnattn.load_model("gelu", device="cpu").networks[0]).__name__ == "GeluDetr"
    plugins.added_plugins.clear()
    with pytest.raises(nnattn.InputError, match=r"add_plugin\('detector', 'gelu-detr', GeluDetr\)"):
        nnattn.load_model("gelu")


class PooledDetector(Network):
    def __init__(self, plan, channels, classes):
        super().__init__(plan, channels)
        self.head = torch.nn.Linear(plan.channels[-1], plan.queries * (classes + 6))

    def predict_sets(self, patches, queries):
        pooled = self.run_backbone(patches)[-1].float().mean((2, 3, 4))
        outputs = self.head(pooled).unflatten(1, (self.queries, -1))[None]
        return SetPrediction(outputs[..., 6:], decode_boxes(outputs[..., :6], patches))


def test_a_new_architecture_trains_and_initialises_another_run():
    nnattn.add_plugin("detector", "pooled", PooledDetector)
    for options in ({"out": "pooled"}, {"out": "continued", "init": "pooled"}):
        scores = nnattn.train("DATASET", model="pooled", settings={"queries": 8}, steps=2, folds=0, **options)
        assert "ap_iou_0.1" in scores
    assert isinstance(nnattn.load_model("continued", device="cpu").networks[0], PooledDetector)


class UserUNet(AttentionUNet):
    pass


def test_the_gated_trainer_takes_a_subclass_and_predict_opens_it_only_as_a_plug_in(tmp_path, monkeypatch):
    source = REPOSITORY_ROOT / "tests/stored_runs/format_1/attention-unet/nnunet_3d_fullres"
    plans, dataset = (json.loads((source / name).read_text()) for name in ("plans.json", "dataset.json"))
    configuration = plans["configurations"]["3d_fullres"]
    configuration["architecture"]["network_class_name"] = f"{__name__}.UserUNet"
    configuration["attention_gates"] = {"gates": 3}
    for kind in ("preprocessed", "results"):
        monkeypatch.setenv(f"nnUNet_{kind}", str(tmp_path))
    trainer = nnUNetTrainerAttentionGated(
        plans | {"continue_training": False}, "3d_fullres", 0, dataset, torch.device("cpu")
    )
    network = trainer.build_network_architecture(trainer.plans_manager, trainer.configuration_manager, 1, 3)
    assert isinstance(network, UserUNet) and {gate.psi.out_channels for gate in network.gates.values()} == {3}

    spec = ModelSpec(trainer.plans_manager.plans, dataset, "3d_fullres", ())
    (tmp_path / "model/fold_0").mkdir(parents=True)
    ModelDirectory(tmp_path / "model").write(spec, "0", network)
    with pytest.raises(nnattn.InputError, match="UserUNet, which is not on nnattn's allowlist"):
        nnattn.load_model(tmp_path / "model")
    nnattn.add_plugin("unet", "user", UserUNet)
    assert isinstance(nnattn.load_model(tmp_path / "model", device="cpu").networks[0], UserUNet)


def test_a_unet_and_a_trainer_and_an_export_that_needs_neither(monkeypatch):
    content = run_script("unet", monkeypatch)
    assert content["plugins"].keys() == {"unet", "unet_trainer"} and content["plan"]["gates"]["value"] == 1
    del plugins.added_plugins["unet_trainer", "cross-entropy"]
    model = nnattn.load_model("clipped", device="cpu")
    assert type(model.networks[0]).__name__ == "ClippedUNet"
    nnattn.export("clipped", out="exported")
    plugins.added_plugins.clear()
    for path in ("clipped", f"clipped/{content['model_folder']}"):
        with pytest.raises(nnattn.InputError, match="unet clipped-unet"):
            nnattn.load_model(path)
    assert np.mean(nnattn.load_model("exported")(SCAN).labels == model(SCAN).labels) > 0.99


def test_a_trainers_loss_and_transforms_are_used_and_reach_a_spawned_worker(tmp_path, monkeypatch):
    class ConstantTrainer(nnUNetTrainerAttentionGated):
        def _build_loss(self):
            return lambda outputs, _: 0 * sum(output.sum() for output in outputs) + 7

        @staticmethod
        def get_training_transforms(*arguments, **options):
            transforms = nnUNetTrainerAttentionGated.get_training_transforms(*arguments, **options)
            return lambda **sample: transforms(**sample) | {"image": torch.ones(1, *arguments[0])}

    def fit_unpickled_batches(module, batches, *arguments):
        images, targets = pickle.loads(pickle.dumps(batches))[0]
        assert (images == 1).all() and module.loss_function(module.network, images, targets)["segmentation"] == 7
        return fit(module, batches, *arguments)

    monkeypatch.setattr("nnattn.engine.cross_validation.fit", fit_unpickled_batches)
    nnattn.add_plugin("unet_trainer", "constant", ConstantTrainer)
    options = {"model": "attention-unet", "settings": {"trainer": "constant"}, "device": "cpu"}
    assert "dice" in nnattn.train("DATASET", out=tmp_path / "run", steps=1, folds=0, **options)


def test_a_trainer_with_an_override_that_is_never_called_is_refused(tmp_path):
    class StepTrainer(nnUNetTrainerAttentionGated):
        def train_step(self, batch):
            return super().train_step(batch)

    nnattn.add_plugin("unet_trainer", "step", StepTrainer)
    with pytest.raises(nnattn.InputError, match="overrides train_step, which"):
        nnattn.train("DATASET", out=tmp_path / "run", model="attention-unet", settings={"trainer": "step"})


def test_a_timm_model(monkeypatch):
    write_pairs(Path("TABLE").resolve(), 40, 32)
    assert run_script("timm_model", monkeypatch)["plan"]["weights"]["value"] == "none"
    assert len(nnattn.load_model("shallow", device="cpu").networks[0].backbone.network.layer1) == 1
    plugins.added_plugins.clear()
    with pytest.raises(nnattn.InputError, match="timm_model shallow-resnet"):
        nnattn.load_model("shallow")
