"""The checks and the error handling that all image readers share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from nnattn_core.errors import InputError, Problems
from nnattn_core.geometry import Grid
from nnattn_core.progress import map_cases

MAX_VOXELS = 2**31  # over all channels of a file; a whole-body CT of 512 x 512 x 2000 has a quarter of that
CHUNK_BYTES = 2**20


@contextmanager
def translate_read_errors(
    path: object, format_name: str = "an image", remedy: str = "copy or export the file again"
) -> Iterator[None]:
    """Convert any exception into `InputError`, since each format's library has its own types for a corrupt file."""
    try:
        yield
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(path, "needs more memory than is free", "crop it, or use a larger machine") from error
    except Exception as error:
        text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)  # without the path
        reason = (text.strip() or type(error).__name__).splitlines()[-1].strip()[:300]
        raise InputError(path, f"cannot be read as {format_name} ({reason})", remedy) from error


def inspect_in_threads[Item, Result](
    inspect: Callable[[Item], Result], items: Sequence[Item], problems: Problems
) -> list[Result]:
    """Return `inspect(item)` for the valid `items`, and add the errors of the others to `problems`, in order."""

    def try_inspect(item: Item) -> Result | InputError:
        try:
            return inspect(item)
        except InputError as error:
            return error

    results = map_cases("Checking", try_inspect, items)
    problems.items += [problem for result in results if isinstance(result, InputError) for problem in result.problems]
    return [result for result in results if not isinstance(result, InputError)]


def build_checked_grid(path: object, shape: Sequence[int], affine: np.ndarray) -> Grid:
    """`shape` has three spatial axes, and may have a fourth for the channels."""
    if not 3 <= len(shape) <= 4:
        raise InputError(path, f"has {len(shape)} axes", "give a 3D scan, or a 4D one with channels last")
    if min(shape) < 1 or np.prod(shape, dtype=float) > MAX_VOXELS:
        cause = f"has shape {list(map(int, shape))}, outside the limit of 1 to {MAX_VOXELS:,} voxels"
        raise InputError(path, cause, "export it again if the header is corrupt; otherwise crop it")
    if not is_invertible(affine):
        raise InputError(path, "has a zero or undefined spacing or direction", "correct the header")
    return Grid(tuple(int(n) for n in shape[:3]), affine)


def is_invertible(affine: np.ndarray) -> bool:
    return bool(np.isfinite(affine).all() and np.linalg.matrix_rank(affine[:3, :3]) == 3)


def require_byte_count(path: Path, actual: int, expected: int) -> None:
    """Call this before a library allocates what the header claims."""
    if actual < expected:
        cause = f"is shorter than its header says: {actual:,} bytes, not {expected:,}"
        raise InputError(path, cause, "copy or export the file again")
