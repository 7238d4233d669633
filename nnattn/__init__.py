"""Attention models for medical scans. Each command is the function of the same name here.

`load_model` returns a trained model as a function of images in memory, and `add_plugin` adds your own model.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from nnattn_core import __version__
from nnattn_core.errors import InputError
from nnattn_core.plugins import add_plugin
from nnattn_core.process_state import configure_allocator, preserve_process_state

if TYPE_CHECKING:
    from nnattn.benchmarking import benchmark
    from nnattn.checking import check
    from nnattn.comparison import compare
    from nnattn.demonstration import demo
    from nnattn.engine.results import Result
    from nnattn.evaluation import evaluate
    from nnattn.exporting import export
    from nnattn.inference.model import Model, load_model
    from nnattn.prediction import predict
    from nnattn.registration import register
    from nnattn.training import train

__all__ = [
    "InputError",
    "Model",
    "Result",
    "__version__",
    "add_plugin",
    "benchmark",
    "check",
    "compare",
    "configure_allocator",
    "demo",
    "evaluate",
    "export",
    "load_model",
    "predict",
    "register",
    "train",
]
_MODULES = {
    "Model": "inference.model",
    "Result": "engine.results",
    "benchmark": "benchmarking",
    "check": "checking",
    "compare": "comparison",
    "demo": "demonstration",
    "evaluate": "evaluation",
    "export": "exporting",
    "load_model": "inference.model",
    "predict": "prediction",
    "register": "registration",
    "train": "training",
}


def _import_member(name: str) -> object:
    # Verbs load on first use, because torch and nnU-Net take seconds to import.
    if name not in _MODULES:
        raise AttributeError(f"module 'nnattn' has no attribute '{name}'")
    with preserve_process_state():  # some dependencies write to os.environ when imported
        return getattr(import_module(f"nnattn.{_MODULES[name]}"), name)


def __dir__() -> "list[str]":
    return __all__


if not TYPE_CHECKING:  # a type checker would accept any misspelt name
    __getattr__ = _import_member
