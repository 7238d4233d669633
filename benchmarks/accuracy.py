"""Train fold 0 with default settings through the command line; print its AP and Dice, the times and peak memory.

python benchmarks/accuracy.py DATASET --time 5m --out RUN [--set KEY=VALUE]
python benchmarks/accuracy.py phantom --time 10m --out RUN

`phantom` makes 100 scans of 64 x 80 x 80 whose lesions span 2 to 40 voxels, in RUN_phantom.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from pathlib import Path

from nnattn_core.data.phantom import Phantom

WIDE_PHANTOM = Phantom(shape=(64, 80, 80), spacing=(1, 1, 1), sizes=(2, 40), lesions=10, vessels=4)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--out", type=Path, required=True)
    args, options = parser.parse_known_args()
    if args.dataset == "phantom":
        args.dataset = f"{args.out}_phantom"
        WIDE_PHANTOM.write(Path(args.dataset), training=100)
    start = time.perf_counter()
    command = [sys.executable, "-m", "nnattn", "train", args.dataset, "--out", args.out, "--folds", "0", *options]
    subprocess.run(command, check=True)
    history = json.loads((args.out / "fold_0/history.json").read_text())
    print(f"Training {history['seconds']:.0f} s, whole command {time.perf_counter() - start:.0f} s,", end=" ")
    print(f"peak memory {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20:.1f} GB")
