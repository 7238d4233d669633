"""How long `nnattn --help` takes, and whether it imports torch."""

import re

import numpy as np
from timing import BenchmarkOptions, run_command

LIMIT_SECONDS = 0.3


def measure_row(setting: BenchmarkOptions) -> None:
    seconds = [run_command("nnattn", "--help").seconds for _ in range(setting.repeats or 10)]
    imports = run_command("nnattn", "--help", PYTHONPROFILEIMPORTTIME=1).output
    loads_torch = re.search(r"\| +torch$", imports, re.MULTILINE)
    verdict = f"{LIMIT_SECONDS} s" + (", **missed**" if loads_torch or np.median(seconds) > LIMIT_SECONDS else "")
    time = f"{np.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"
    print(
        "", "`nnattn --help`", "", time, "", "", verdict, f"{'Imports' if loads_torch else 'No'} torch", "", sep=" | "
    )
