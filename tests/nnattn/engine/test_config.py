import inspect
import pickle
from pathlib import Path

import cloudpickle
import pytest
import typer

import nnattn
from nnattn.cli import app
from nnattn.engine.config import TrainingConfig, parse_time
from nnattn.launch.scheduling import resolve_training_config
from tests.helpers import write_json


def build_config(**arguments):
    return resolve_training_config({"dataset": "data", "out": "run"} | arguments)


def test_the_command_the_function_and_the_config_have_the_same_arguments_and_defaults():
    parameters = dict(inspect.signature(nnattn.train).parameters)
    assert parameters.pop("logger").default is None  # a Python object, which no command line can give
    assert {option.name for option in typer.main.get_command(app).commands["train"].params} == parameters.keys()
    defaults = {
        name: parameter.default for name, parameter in parameters.items() if parameter.default is not parameter.empty
    }
    del defaults["slurm"]
    assert build_config(**defaults) == build_config()
    assert parameters.keys() - TrainingConfig.model_fields.keys() == {"time", "steps", "plan", "slurm"}


def test_arguments_are_converted_once():
    config = build_config(out="run\udcff", folds="01, all", time="2m", preset="Paper", splits="")
    assert (config.out, config.folds, config.seconds) == (Path("run\udcff"), ["1", "all"], 120)
    assert (config.preset, config.splits) == ("paper", None)
    assert build_config(init="source").init == Path("source").resolve()


def test_options_override_settings_and_those_override_the_plan_file(tmp_path):
    plan = write_json(tmp_path / "plan.json", {"steps": {"value": 5}, "width": 32, "heads": 2})
    config = build_config(plan=plan, settings={"width": 64, "steps": 6}, steps=7)
    assert config.settings.plan_overrides == {"steps": 7, "width": 64, "heads": 2}
    assert build_config(plan=plan, time=1).settings.steps is None


def test_an_unknown_argument_is_refused():
    with pytest.raises(nnattn.InputError, match="fold: is not a setting"):
        build_config(fold=0)


@pytest.mark.parametrize("model", ["nndetr", "unet", "tienet"])
def test_a_config_survives_the_pickling_of_a_job(model):
    config = build_config(model=model, steps=3)
    copy = pickle.loads(cloudpickle.dumps(config))
    assert (copy.stored_request, copy.settings.plan_overrides) == (config.stored_request, {"steps": 3})


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), ("10m", 600), ("1h30m", 5400), ("1.5 hours", 5400)])
def test_durations(text, seconds):
    assert parse_time(text) == seconds
