"""At most eight of our files are on the stack between the command and a network's forward pass."""

import inspect

import pytest
from torch.nn.modules.module import register_module_forward_pre_hook
from typer.testing import CliRunner

from nnattn.cli import app
from nnattn_classify.phantom import write_pairs
from nnattn_core.training import loop

PACKAGES = "nnattn", "nnattn_planners", "nnattn_classify", "nndet_detr", "nnunet_ag", "nnattn_core"
SETTINGS = {
    "dino": ["patch_size=16,24,24", "batch_size=2", "encoder_layers=1"],
    "attention-unet": ["patch_size=16,16,16", "channels=8,16,16"],
    "ag-sononet": ["size=32", "width=4"],
}


class ForwardPassError(Exception):
    """Ends the command at the first forward pass of a training step. Its argument is the modules on the stack."""


def raise_in_training_step(module, _inputs):
    names = {frame.frame.f_globals["__name__"] for frame in inspect.stack(0)}
    if loop.__name__ in names and type(module).__module__ != loop.__name__:
        raise ForwardPassError({name for name in names if name.partition(".")[0] in PACKAGES})


@pytest.mark.parametrize(("command", "model"), [*(("train", model) for model in SETTINGS), ("benchmark", "ag-sononet")])
def test_at_most_eight_files_are_on_the_stack_of_a_training_step(dataset, tmp_path, command, model):
    if model == "ag-sononet":
        write_pairs(dataset := tmp_path / "pairs", 60, size=32)
    arguments = [command, dataset, "--out", tmp_path / "out", "--model" if command == "train" else "--models", model]
    arguments += ["--steps=1", "--folds=0", "--device=cpu", *(f"--set={pair}" for pair in SETTINGS[model])]
    with register_module_forward_pre_hook(raise_in_training_step), pytest.raises(ForwardPassError) as caught:
        CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    modules = caught.value.args[0] | {"nnattn.__main__"}  # CliRunner stands in for that
    assert "nnattn.engine.cross_validation" in modules
    assert len(modules) <= 8, modules
