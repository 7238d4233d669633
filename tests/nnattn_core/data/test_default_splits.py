from pathlib import Path

import pytest
from nnunetv2.utilities.crossval_split import generate_crossval_split

from nnattn_core.data.splits import choose_splits


@pytest.mark.parametrize("case_count", [5, 6, 9, 23, 260, 1001])
def test_default_splits_equal_those_of_nnunet(case_count):
    names = sorted(f"case{index}" for index in range(case_count))
    assert choose_splits(Path(), dict(zip(names, names)), None) == generate_crossval_split(names)
