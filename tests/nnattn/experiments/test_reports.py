"""Replacing the files of a benchmark that nnattn 0.2.0 wrote without checksums."""

import shutil

import pytest

from nnattn import InputError
from nnattn.experiments.reports import write_benchmark
from nnattn_core.files import read_json
from tests.helpers import TESTS_DIRECTORY


@pytest.fixture
def legacy_directory(tmp_path):
    return shutil.copytree(TESTS_DIRECTORY / "nnattn/experiments/benchmark_0_2_0", tmp_path / "out")


def test_unedited_files_are_replaced(legacy_directory):
    write_benchmark(legacy_directory, read_json(legacy_directory / "benchmark.json") | {"budget": "New budget."})
    assert all("New budget." in (legacy_directory / name).read_text() for name in ("benchmark.csv", "benchmark.tex"))


def test_an_edited_file_is_not_replaced(legacy_directory):
    path = legacy_directory / "benchmark.tex"
    path.write_text(edited := path.read_text().replace("Peer", "Baseline"))
    with pytest.raises(InputError, match=r"benchmark\.tex: has no recorded checksum"):
        write_benchmark(legacy_directory, read_json(legacy_directory / "benchmark.json"))
    assert path.read_text() == edited
