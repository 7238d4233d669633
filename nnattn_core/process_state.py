"""Process-wide state. Commands tune the allocator; Python calls restore what they and our dependencies change.

Some imports are inside functions, since `nnattn --help` loads this module.
"""

from __future__ import annotations

import os
import sys
import warnings
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Callable, Iterator

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h
HOST_COMMAND_PREFIXES = ("nnUNetv2_train", "nnUNetv2_predict", "nndet_")
_is_allocator_configured = False


def configure_allocator() -> None:
    """Tune memory allocation for large tensors, as the commands do. It avoids most page faults on a CPU.

    This sets `THP_MEM_ALLOC_ENABLE=1` unless it is set, and has glibc keep freed memory in the heap. It affects the
    whole process and cannot be undone. Call it before creating any tensor: torch reads the variable only once.
    """
    global _is_allocator_configured
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    _is_allocator_configured = True
    configure_malloc()


def configure_allocator_in_host_command() -> None:
    """Call `configure_allocator` only if this process is a command of nnU-Net or nnDetection."""
    if sys.argv and Path(sys.argv[0]).name.startswith(HOST_COMMAND_PREFIXES):
        configure_allocator()


def configure_malloc(of_any_size: bool = False) -> None:
    """Have glibc keep freed blocks up to 32 MB in the heap. This does nothing unless `configure_allocator` was called.

    `of_any_size` suits training on a CPU, which allocates the same large blocks in every step.
    """
    import ctypes
    import platform

    if _is_allocator_configured and platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 2**25)
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1 if of_any_size else 2**28)
        mallopt(M_MMAP_MAX, 0 if of_any_size else 2**16)


def _restore_environment(saved: dict[str, str]) -> None:
    for name in os.environ.keys() - saved.keys():
        # On macOS, scikit-learn sets these at import so that its OpenMP runtime can coexist with torch's.
        if not (sys.platform == "darwin" and name.startswith("KMP_")):
            del os.environ[name]
    os.environ.update(saved.items() - os.environ.items())


def _restore_value(set_value: Callable[[int], None], get_value: Callable[[], int], saved: int) -> None:
    if get_value() != saved:  # the setters also clear caches and thread pools
        set_value(saved)


@contextmanager
def preserve_rng_state() -> Iterator[None]:
    """Restore the global CPU generators of Python, numpy and torch on exit. It imports neither library."""
    import random

    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        yield


@contextmanager
def preserve_process_state() -> Iterator[None]:
    """Restore `os.environ`, warning filters, logger levels, RNG state, and torch's thread count and cuDNN flags.

    It decorates each public function, because dependencies change these when they are imported or called.
    """
    import logging

    with warnings.catch_warnings(), preserve_rng_state(), ExitStack() as stack:
        stack.callback(_restore_environment, dict(os.environ))
        for logger in [logging.root, *logging.root.manager.loggerDict.values()]:
            if isinstance(logger, logging.Logger):
                stack.callback(_restore_value, logger.setLevel, partial(getattr, logger, "level"), logger.level)
        if torch := sys.modules.get("torch"):
            stack.callback(_restore_value, torch.set_num_threads, torch.get_num_threads, torch.get_num_threads())
            for flag in ("benchmark", "deterministic"):
                stack.callback(setattr, torch.backends.cudnn, flag, getattr(torch.backends.cudnn, flag))
        yield
