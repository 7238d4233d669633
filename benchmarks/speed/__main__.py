"""Time nnattn and its peers with the same threads, and print each speed-up with its accuracy.

python benchmarks/speed [ROW ...] [--detection-data DATASET ...] [--segmentation-data DATASET]
    [--classification-data CSV] [--nndetection PYTHON]

A row that lacks its data or its peer is skipped with the reason. Where the processor has fast bfloat16, the rows with
a network run twice: as the product chooses, and in float32.
"""

import argparse
import os
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from nnattn_core.process_state import configure_allocator

NETWORK_ROWS = ("training", "step", "scan", "ensemble", "epoch", "segmentation", "onnx", "classification")
ROWS = (*NETWORK_ROWS, "growth", "loader", "preprocessing", "export", "startup", "verbs", "calls", "dicom")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"{', '.join(ROWS)}; default: all")
    parser.add_argument("--detection-data", type=Path, nargs="+", default=[], metavar="DATASET")
    parser.add_argument("--segmentation-data", type=Path, metavar="DATASET", help="of many small scans")
    parser.add_argument("--classification-data", type=Path, metavar="CSV", help="of images, each with one label")
    parser.add_argument("--nndetection", type=Path, metavar="PYTHON", help="the interpreter of nnDetection 0.1")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--repeats", type=int, help="rounds; default: each row's own")
    parser.add_argument("--minutes", type=float, default=10, help="how long a peer trains")
    options = vars(parser.parse_args())
    rows = options.pop("rows") or ROWS
    if unknown := set(rows) - set(ROWS):
        parser.error(f"there is no row {min(unknown)}")

    # Child processes inherit the affinity, so peers get the same cores. This must precede torch's import.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options["threads"]])
    os.environ.update(OMP_NUM_THREADS=str(options["threads"]), CUDA_VISIBLE_DEVICES="")
    configure_allocator()
    import torch
    from timing import BenchmarkOptions, Skipped, measure_matmul_gflops

    from nnattn_core.device import get_compute_dtype

    precisions = dict.fromkeys([str(get_compute_dtype(torch.device("cpu"))).removeprefix("torch."), "float32"])
    gflops = measure_matmul_gflops()
    print(f"torch {torch.__version__}, {options['threads']} thread(s), matrix products at {gflops:.0f} GFLOP/s")
    for precision in precisions:
        os.environ["NNATTN_PRECISION"] = precision
        print(f"\nIn {precision}:\n")
        print(f" | Work | Peer | nnattn | Peer's time | Speed-up | Target | Notes |\n{' |---' * 7}|")
        for row in (row for row in rows if precision == "float32" or row in NETWORK_ROWS):
            with TemporaryDirectory() as work:
                os.environ["NNATTN_CACHE"] = f"{work}/cache"
                try:
                    import_module(f"row_{row}").measure_row(BenchmarkOptions(Path(work), **options))
                except Skipped as reason:
                    print(f"Skipped {row}: {reason}")


if __name__ == "__main__":
    main()
