"""The syntax of --models."""

import re

import pytest

from nnattn import InputError
from nnattn.experiments.datasets import DatasetSource
from nnattn.experiments.variants import parse_variants


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("UNet, attention-unet:gates=2,", {"unet": {}, "attention-unet_gates-2": {"gates": 2}}),
        ("dino-quarter:width=64:dropout=0.1", {"dino-quarter_dropout-0.1_width-64": {"width": 64, "dropout": 0.1}}),
        (
            "dino:width=64,dropout=0.1,dino: dropout = 0.10:width=64",
            {"dino_dropout-0.1_width-64": {"width": 64, "dropout": 0.1}},
        ),
    ],
)
def test_settings_are_parsed_and_name_the_directory(text, expected):
    assert {variant.directory_name: variant.settings for variant in parse_variants(text)} == expected


def test_commas_in_lists_do_not_separate_models():
    variants = parse_variants("unet:patch_size=16,32,32:learning_rate=1e-3,dino:strides=[[1,1,1],[2,2,2]],detr")
    expected = [{"patch_size": [16, 32, 32], "learning_rate": 0.001}, {"strides": [[1, 1, 1], [2, 2, 2]]}, {}]
    assert [variant.settings for variant in variants] == expected


def test_any_value_gives_a_safe_and_distinct_directory_name():
    values = ["../a", "..\\a", "a", "A", "a.", "c:/a", "é" * 300, "x" * 300, "x" * 301]
    names = [variant.directory_name for variant in parse_variants([f"unet:configuration={text}" for text in values])]
    assert len({name.lower() for name in names}) == len(values)
    assert all(re.fullmatch(r"unet_[a-z0-9._-]{1,80}[a-z0-9]", name) for name in names)


def test_own_settings_override_the_shared_ones_and_reach_a_baselines_unet(tmp_path):
    (variant,) = parse_variants("unet-components:steps=5:widened=true:preset=paper")
    shared = {"time": "1m", "settings": {"widened": False, "batch_size": 3}}
    arguments = variant.trained_variant.build_arguments(shared, DatasetSource(tmp_path))
    assert (arguments["model"], arguments["time"], arguments["preset"]) == ("unet", None, "paper")
    assert arguments["settings"] == {"batch_size": 3, "steps": 5, "widened": True}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("attention-unet:gates", "has no '='"),
        ("attention-unet:gates=many", "cannot be 'many'"),
        ("attention-unet:gates=1:gates=2", "given twice"),
        ("attention-unet:gates=1,unett", "unett: is not a known model"),
        ("unet:seed=1", "is not a setting of this model"),
        ("nndetr:preset=paper", "cannot be 'paper'"),
    ],
)
def test_invalid_settings_are_refused(text, message):
    with pytest.raises(InputError, match=message):
        parse_variants(text)
