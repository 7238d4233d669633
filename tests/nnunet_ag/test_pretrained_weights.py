"""`-pretrained_weights`, through nnU-Net's own trainers and loader."""

import pytest
import torch
from nnunetv2.run.run_training import maybe_load_checkpoint
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import distributed

import nnattn
from nnunet_ag.trainer import nnUNetTrainerAttentionGated
from nnunet_ag.training_log import PRETRAINING_WARNING, read_training_log
from tests.nnunet_ag.pipeline.test_model_directory import DATASET, _nnunet_paths, build_plans  # noqa: F401


def create_trainer(trainer_class, plans, fold=0, dataset=DATASET):
    trainer = trainer_class(plans | {"continue_training": False}, "3d_fullres", fold, dataset, torch.device("cpu"))
    trainer.initialize()
    return trainer


def save_checkpoint(trainer, directory):
    with torch.no_grad():
        for parameter in trainer.network.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    trainer.save_checkpoint(path := str(directory / "pretrained.pth"))
    return path


def assert_loaded(source, network):
    state = network.state_dict()
    assert all(torch.equal(state[key], value) for key, value in source.state_dict().items())


@pytest.mark.parametrize(
    ("trainer_class", "is_gated", "options"),
    [
        (nnUNetTrainerAttentionGated, False, {}),
        (nnUNetTrainerAttentionGated, False, {"gates": 2, "gate_normalisation": "softmax", "gate_finest": True}),
        (nnUNetTrainer, True, {}),
    ],
)
def test_a_gated_network_starts_with_the_plain_networks_outputs(tmp_path, trainer_class, is_gated, options):
    plain = create_trainer(nnUNetTrainer, build_plans())
    gated = create_trainer(trainer_class, build_plans(is_gated, attention_gates=options))
    maybe_load_checkpoint(gated, False, False, save_checkpoint(plain, tmp_path))
    assert len(gated.network.gates) > 0
    assert_loaded(plain.network, gated.network)
    images = torch.randn(1, 1, 16, 16, 16)
    torch.testing.assert_close(gated.network(images), plain.network(images), atol=1e-3, rtol=1e-3)


def test_compiled_and_distributed_networks_are_loaded(tmp_path):
    plain, gated = (create_trainer(kind, build_plans()) for kind in (nnUNetTrainer, nnUNetTrainerAttentionGated))
    path, network = save_checkpoint(plain, tmp_path), gated.network
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        gated.network = torch.nn.parallel.DistributedDataParallel(torch.compile(network, backend="eager"))
    finally:
        distributed.destroy_process_group()  # with a process group, nnU-Net loads onto a GPU
    maybe_load_checkpoint(gated, False, False, path)
    assert_loaded(plain.network, network)


def test_trained_gates_are_loaded_and_an_added_gate_is_the_identity(tmp_path):
    source = create_trainer(nnUNetTrainerAttentionGated, build_plans())
    target = create_trainer(nnUNetTrainerAttentionGated, build_plans(attention_gates={"gate_finest": True}))
    maybe_load_checkpoint(target, False, False, save_checkpoint(source, tmp_path))
    assert_loaded(source.network, target.network)
    assert target.network.gates["1"].psi.weight.any() and not target.network.gates["0"].psi.weight.any()


def test_the_heads_of_other_labels_are_not_loaded(tmp_path):
    plain = create_trainer(nnUNetTrainer, build_plans())
    dataset = DATASET | {"labels": {"background": 0, "dark": 1, "bright": 2}}
    gated = create_trainer(nnUNetTrainerAttentionGated, build_plans(), dataset=dataset)
    initial_head = gated.network.decoder.seg_layers[0].weight.clone()
    maybe_load_checkpoint(gated, False, False, save_checkpoint(plain, tmp_path))
    assert_loaded(plain.network.encoder, gated.network.encoder)
    assert torch.equal(gated.network.decoder.seg_layers[0].weight, initial_head)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features_per_stage": [3, 5, 7]}, "is another network"),
        ({"n_conv_per_stage": [3, 3, 3]}, "is another network"),
        ({"n_conv_per_stage_decoder": [1, 1]}, "is another network"),
        ({"gates": 3}, r"another network.*gates\.1"),
        ({"gate_finest": True}, r"another network.*gates\.0"),
        ({"gate_normalisation": "softmax"}, "has gate_normalisation 'softmax'"),
    ],
)
def test_another_network_is_refused(tmp_path, options, message):
    plans = build_plans(is_gated=any(key.startswith("gate") for key in options))
    plans["configurations"]["3d_fullres"]["architecture"]["arch_kwargs"] |= options
    path = save_checkpoint(create_trainer(nnUNetTrainer, plans), tmp_path)
    with pytest.raises(nnattn.InputError, match=message):
        maybe_load_checkpoint(create_trainer(nnUNetTrainerAttentionGated, build_plans(True)), False, False, path)


@pytest.mark.parametrize(
    ("source_fold", "expected"), [(0, None), (1, PRETRAINING_WARNING), ("all", PRETRAINING_WARNING)]
)
def test_the_log_records_a_checkpoint_of_another_fold(tmp_path, source_fold, expected):
    path = save_checkpoint(create_trainer(nnUNetTrainer, build_plans(), source_fold), tmp_path)
    maybe_load_checkpoint(create_trainer(nnUNetTrainerAttentionGated, build_plans()), False, False, path)
    (directory,) = tmp_path.glob("results/*/nnUNetTrainerAttentionGated*/fold_0")
    assert read_training_log(directory).leakage_warning == expected
