"""Run every verb on a GPU, and time nnattn against its peers on CT-sized scans that this script generates.

python benchmarks/gpu.py [ROW ...]

Needs `pip install '.[benchmark]'`, and about 10 GB in the temporary directory.
"""

import argparse
import os
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

# `steps` is last, since an error of CUDA in it would affect the rest of this process.
DEFAULT_ROWS = ("verbs", "detection", "segmentation", "epoch", "steps")
ROWS = (*DEFAULT_ROWS, "detectors")


def run_stage(name: str, function: Callable[[], object], failed_names: list[str]) -> None:
    """An exception is printed and recorded in `failed_names`, so that the other stages still run."""
    start_time = perf_counter()
    try:
        function()
    except Exception:
        traceback.print_exc()
        failed_names.append(name)
    print(
        f"{name}: {'failed' if name in failed_names else 'done'} after {perf_counter() - start_time:.0f} s", flush=True
    )


def main() -> None:
    start_time = perf_counter()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"{', '.join(ROWS)}; default: all but the last")
    parser.add_argument("--device", default="cuda", help="cpu runs the same code at small sizes, as a trial")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"there is no row {min(unknown)}")
    rows = [row for row in ROWS if row in (arguments.rows or DEFAULT_ROWS)]

    sys.path[:0] = [str(Path(__file__).with_name(name)) for name in ("gpu_rows", "speed")]
    from nnattn_core.process_state import configure_allocator

    configure_allocator()
    import torch
    from workspace import Workspace

    from nnattn_core.device import choose_device, get_compute_dtype
    from nnattn_core.progress import get_cpu_count

    device, failed_names = choose_device(arguments.device), list[str]()
    with TemporaryDirectory() as directory:
        os.environ["NNATTN_CACHE"] = f"{directory}/cache"
        workspace = Workspace(Path(directory), device)

        def run_row(row: str) -> None:
            run_stage(row, lambda: import_module(f"measure_{row}").measure_row(workspace), failed_names)

        # No figure of the table comes from these two, so on a GPU they run together.
        with ThreadPoolExecutor(2 if workspace.on_gpu else 1) as pool:
            if {"detection", "segmentation", "epoch"} & set(rows):
                pool.submit(run_stage, "data", partial(workspace.write_datasets, "epoch" in rows), failed_names)
            if "verbs" in rows:
                pool.submit(run_row, rows.pop(0))
        for row in rows:
            run_row(row)

    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    print(f"\n{name}, {get_cpu_count()} cores, torch {torch.__version__}, {get_compute_dtype(device)}\n")
    print(workspace.table.format_markdown(), *sorted(workspace.fallback_notices), sep="\n\n")
    print(f"\n{perf_counter() - start_time:.0f} s in all")
    if failed_names:
        sys.exit(f"Failed: {', '.join(failed_names)}")


if __name__ == "__main__":
    main()
