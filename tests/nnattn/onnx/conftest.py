import gc
from functools import cache

import pytest
from torch.onnx._internal.exporter._registration import ONNXRegistry


@pytest.fixture(scope="module")
def reduced_capture_overhead():
    """torch rebuilds its constant operator registry for each export, and garbage collection rescans all modules."""
    gc.freeze()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(cache(ONNXRegistry.from_torchlib)))
        yield
    gc.unfreeze()
