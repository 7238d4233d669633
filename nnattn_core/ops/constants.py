"""Small tensors cached on a device. A host-to-device copy in every step would synchronise with the GPU."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from nnattn_core.ops.fast_paths import is_exporting


def get_constant(values: tuple[Any, ...], device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """The tensor is shared between callers, so it must not be changed."""
    if is_exporting():  # the exporter's fake tensor must not reach the cache
        return torch.tensor(values, dtype=dtype, device=device)
    return _get_cached_tensor(values, device, dtype)


@lru_cache(maxsize=None)  # a CUDA graph holds the addresses, so nothing may be evicted
def _get_cached_tensor(values: tuple[Any, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):  # or a later training step could not use it
        return torch.tensor(values, dtype=dtype, device=device)
