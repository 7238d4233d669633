"""Reading and writing weights and checkpoints, which hold only tensors and plain data."""

import io
import pickle
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from nnattn_core.errors import InputError
from nnattn_core.files import write_bytes


class _IgnoredObject:
    """Replaces the numpy scalars in the log of an nnU-Net checkpoint, which are not needed."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def read_tensors(path: Path, remedy: str = "copy it again; a file that would run code is not loaded") -> dict[str, Any]:
    try:
        numpy_globals = [
            name for name in torch.serialization.get_unsafe_globals_in_checkpoint(path) if name.startswith("numpy.")
        ]
        with torch.serialization.safe_globals([(_IgnoredObject, name) for name in numpy_globals]):
            return torch.load(path, "cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, ValueError, EOFError, OSError) as error:
        raise InputError(path, "is damaged, or holds more than tensors and plain data", remedy) from error


def write_tensors(path: Path, content: dict[str, Any]) -> None:
    buffer = io.BytesIO()  # torch.save to a file would report a full disk as a RuntimeError
    torch.save(content, buffer)
    write_bytes(path, buffer.getbuffer())


def load_weights[Network: torch.nn.Module](network: Network, path: Path) -> Network:
    try:
        network.load_state_dict(load_file(path))
    except (SafetensorError, RuntimeError) as error:
        cause = "is damaged, or does not match the plan in run.json"
        raise InputError(path, cause, "copy the run again, unedited") from error
    return network


def write_weights(path: Path, network: torch.nn.Module) -> None:
    write_bytes(path, save({name: value.cpu().contiguous() for name, value in network.state_dict().items()}))
