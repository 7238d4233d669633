import numpy as np
import pytest

from nnattn.tasks.segmentation.gate_statistics import SUBDIRECTORY, compute_region_sums, read_gate_statistics
from nnattn_core.runs import Fold
from tests.helpers import write_json


def test_statistics_pool_the_voxels_that_are_neither_ignored_nor_cropped(tmp_path):
    labels, gate_map = np.array([0, 0, 0, 1, 2, 9, 0]), np.array([0.1, 0.1, 0.4, 0.8, 0.6, 0.9, 0])
    write_json(tmp_path / SUBDIRECTORY / "a.json", {"gate1": compute_region_sums(gate_map, labels, 9)})
    write_json(tmp_path / SUBDIRECTORY / "b.json", {"gate1": compute_region_sums(np.full(5, 0.2), np.zeros(5), None)})
    expected = {"attention_share": 1.4 / 3, "voxel_share": 0.2, "foreground_mean": 0.7, "background_mean": 0.2}
    assert read_gate_statistics([Fold(tmp_path, "0")]) == {"gate1": pytest.approx(expected)}
    (tmp_path / SUBDIRECTORY / "a.json").unlink()
    assert read_gate_statistics([Fold(tmp_path, "0")]) == {}
