"""Model directories as other trainers and older versions of nnU-Net write them."""

import json
from pathlib import Path

import nibabel
import pytest
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.training.nnUNetTrainer.variants.data_augmentation.nnUNetTrainerNoMirroring import nnUNetTrainerNoMirroring
from nnunetv2.training.nnUNetTrainer.variants.network_architecture.nnUNetTrainerBN import nnUNetTrainerBN

import nnattn
from nnunet_ag.architectures import GATE_OPTIONS, UNET_MODULE
from nnunet_ag.pipeline.model_directory import ModelDirectory
from nnunet_ag.trainer import nnUNetTrainerAttentionGated
from tests.helpers import TESTS_DIRECTORY, write_blobs, write_json

STORED_MODEL_DIRECTORY = TESTS_DIRECTORY / "stored_runs/format_1/attention-unet/nnunet_3d_fullres"
DATASET = {
    "channel_names": {"0": "MRI"},
    "labels": {"background": 0, "bright": 1, "dark": 2},
    "file_ending": ".nii.gz",
}
OLD_SIGNATURE_TRAINER = """
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

class OldSignatureTrainer(nnUNetTrainer):
    @staticmethod
    def build_network_architecture(name, options, imports, inputs, outputs, enable_deep_supervision=True):
        options = options | {"features_per_stage": [3, 5, 7]}
        return get_network_from_plans(name, options, imports, inputs, outputs, deep_supervision=enable_deep_supervision)
"""

pytestmark = pytest.mark.filterwarnings("ignore:(Detected old nnU-Net|Network class|Trainer .* uses the old)")


@pytest.fixture(autouse=True)
def _nnunet_paths(tmp_path, monkeypatch):
    for kind in ("raw", "preprocessed", "results"):
        monkeypatch.setenv(f"nnUNet_{kind}", str(tmp_path / kind))
    write_json(tmp_path / "preprocessed/Dataset001_nnattn/nnattnPlans_3d_fullres/case.b2nd", {})


@pytest.fixture
def scan(tmp_path):
    return write_blobs(tmp_path / "data", cases=5, values=(1, 2)) / "imagesTr/case_00.nii.gz"


def build_plans(is_gated=False, **entries):
    plans = json.loads((STORED_MODEL_DIRECTORY / "plans.json").read_text())
    configuration = plans["configurations"]["3d_fullres"]
    configuration |= entries
    if not is_gated:
        configuration["architecture"]["network_class_name"] = f"{UNET_MODULE}.PlainConvUNet"
        for option in GATE_OPTIONS:
            del configuration["architecture"]["arch_kwargs"][option]
    return plans


def build_trainer(trainer_class, plans, fold=0):
    return trainer_class(plans | {"continue_training": False}, "3d_fullres", fold, DATASET, torch.device("cpu"))


def save_fold(trainer_class, plans, fold=0):
    """Write what the real trainer writes for a fold, with random weights in place of a training."""
    trainer = build_trainer(trainer_class, plans, fold)
    torch.manual_seed(fold)
    trainer.initialize()
    for name, parameter in trainer.network.named_parameters():
        parameter.data += torch.randn_like(parameter) * (1 if "psi" in name else 0.05)
    trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
    directory = Path(trainer.output_folder_base)
    write_json(directory / "plans.json", trainer.plans_manager.plans)
    write_json(directory / "dataset.json", DATASET)
    trainer.save_checkpoint(str(directory / f"fold_{fold}/checkpoint_final.pth"))
    return directory, trainer


def load_network(directory, fold="0"):
    return ModelDirectory(directory).load_into(ModelDirectory(directory).read().build_network(), fold).eval()


def assert_same_logits(actual_network, expected_network):
    patch = torch.randn(1, 1, 16, 16, 16, generator=torch.Generator().manual_seed(0))
    expected_network.decoder.deep_supervision = False
    with torch.no_grad():
        torch.testing.assert_close(actual_network.eval()(patch), expected_network.eval()(patch), atol=1e-3, rtol=1e-3)


def load_with_nnunet(directory):
    predictor = nnUNetPredictor(device=torch.device("cpu"))
    predictor.initialize_from_trained_model_folder(str(directory), [0])
    return predictor.network


def test_a_directory_of_another_nnunet_trainer_predicts(scan, tmp_path):
    directory, trainer = save_fold(nnUNetTrainerNoMirroring, build_plans())
    assert ModelDirectory(directory).read().mirror_axes == ()
    assert_same_logits(load_network(directory), trainer.network)
    (path,) = nnattn.predict(directory, scan, out=tmp_path / "out", device="cpu")
    assert nibabel.load(path).shape == nibabel.load(scan).shape


def test_old_plans_with_a_residual_encoder_predict(scan, tmp_path):
    plans = build_plans(
        UNet_class_name="ResidualEncoderUNet",
        UNet_base_num_features=4,
        unet_max_num_features=8,
        n_conv_per_stage_encoder=[1, 2, 1],
        n_conv_per_stage_decoder=[1, 1],
        num_pool_per_axis=[2, 2, 2],
        pool_op_kernel_sizes=[[1, 1, 1], [2, 2, 2], [2, 2, 2]],
        conv_kernel_sizes=[[3, 3, 3]] * 3,
    )
    del plans["configurations"]["3d_fullres"]["architecture"]
    plans["foreground_intensity_properties_by_modality"] = plans.pop("foreground_intensity_properties_per_channel")
    directory, _ = save_fold(nnUNetTrainer, plans)
    assert_same_logits(load_network(directory), load_with_nnunet(directory))
    assert nnattn.predict(directory, scan, out=tmp_path / "out", device="cpu", tta=False)[0].exists()
    assert type(save_fold(nnUNetTrainerAttentionGated, plans)[1].network).__name__ == "AttentionResEncUNet"


def test_a_trainer_with_the_old_signature_builds_a_custom_network(scan, tmp_path, monkeypatch):
    (tmp_path / "external").mkdir()
    (tmp_path / "external/old_signature.py").write_text(OLD_SIGNATURE_TRAINER)
    monkeypatch.setenv("nnUNet_extTrainer", str(tmp_path / "external"))
    exec(OLD_SIGNATURE_TRAINER, namespace := {})
    directory, trainer = save_fold(namespace["OldSignatureTrainer"], build_plans())
    assert_same_logits(load_network(directory), trainer.network)
    with pytest.raises(nnattn.InputError, match="its trainer is OldSignatureTrainer"):
        ModelDirectory(directory).require_planned_weights()


def test_init_keeps_the_batch_norm_of_its_trainer(scan, tmp_path):
    directory, trainer = save_fold(nnUNetTrainerBN, build_plans())
    ModelDirectory(directory).require_planned_weights()
    nnattn.train(scan.parents[1], out=tmp_path / "run", model="attention-unet", init=directory, folds="all", steps=0)
    assert_same_logits(load_network(tmp_path / "run/nnunet_3d_fullres", "all"), trainer.network)
    with pytest.raises(nnattn.InputError, match="encoder that a detector cannot take"):
        nnattn.train(scan.parents[1], out=tmp_path / "detector", init=directory, folds="all", steps=1)
    assert not (tmp_path / "detector/run.json").exists()


def test_an_nnunet_trainer_takes_attention_gates_and_its_predictor_agrees():
    plans = build_plans(is_gated=True, attention_gates={"gates": 2, "gate_normalisation": "softmax"})
    directory, trainer = save_fold(nnUNetTrainerNoMirroring, plans)
    gate = trainer.network.gates["1"]
    assert (gate.psi.out_channels, gate.normalisation) == (2, "softmax")
    assert_same_logits(load_with_nnunet(directory), trainer.network)


@pytest.mark.parametrize("trainer_class", [nnUNetTrainer, nnUNetTrainerAttentionGated])
def test_other_gates_than_the_stored_folds_are_refused(trainer_class):
    def build_softmax_plans():
        return build_plans(is_gated=True, attention_gates={"gate_normalisation": "softmax"})

    directory, _ = save_fold(trainer_class, build_plans(is_gated=True))
    save_fold(trainer_class, build_plans(is_gated=True, attention_gates={"gates": 1}), 1)  # the default, spelled out
    with pytest.raises(nnattn.InputError, match="holds fold_0, fold_1 with the gate options"):
        save_fold(trainer_class, build_softmax_plans(), 2)
    (directory / "fold_1/checkpoint_final.pth").unlink()
    with pytest.raises(nnattn.InputError, match="holds fold_0"):
        trainer = build_trainer(trainer_class, build_softmax_plans())
        trainer.load_checkpoint(str(directory / "fold_0/checkpoint_final.pth"))
    assert save_fold(trainer_class, build_softmax_plans())[1].network.gates["1"].normalisation == "softmax"


def test_each_fold_predicts_through_the_gates_that_it_learned(tmp_path):
    directory, first = save_fold(nnUNetTrainerAttentionGated, build_plans())
    (directory / "plans.json").unlink()  # earlier versions did not compare the gates
    plans = build_plans(attention_gates={"gate_normalisation": "softmax"})
    second = save_fold(nnUNetTrainerAttentionGated, plans, 1)[1]
    assert_same_logits(load_network(directory, "0"), first.network)
    assert_same_logits(load_network(directory, "1"), second.network)


def test_a_mixins_save_checkpoint_runs_and_the_checkpoint_names_the_base_trainer():
    class CountingTrainer(nnUNetTrainer):
        save_count = 0

        def save_checkpoint(self, filename):
            self.save_count += 1
            super().save_checkpoint(filename)

    class CombinedTrainer(nnUNetTrainerAttentionGated, CountingTrainer):
        pass

    directory, trainer = save_fold(CombinedTrainer, build_plans())
    assert trainer.save_count == 1 and type(trainer) is CombinedTrainer
    assert ModelDirectory(directory).read().trainer == "nnUNetTrainer"


@pytest.mark.parametrize(("class_name", "is_mirrored"), [("kidney_left", False), ("bright lesion", True)])
def test_the_gated_trainer_does_not_mirror_a_class_with_laterality(class_name, is_mirrored):
    plans, dataset = build_plans(), DATASET | {"labels": {"background": 0, class_name: 1}}
    trainer = nnUNetTrainerAttentionGated(
        plans | {"continue_training": False}, "3d_fullres", 0, dataset, torch.device("cpu")
    )
    mirror_axes = trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()[3]
    assert mirror_axes == trainer.inference_allowed_mirroring_axes == ((0, 1, 2) if is_mirrored else None)
