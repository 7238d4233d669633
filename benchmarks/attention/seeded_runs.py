"""Training one model on fold 0 with several seeds, for the scripts that then score its explanations."""

import argparse
from pathlib import Path

import nnattn
from nnattn_core.process_state import configure_allocator
from nnattn_core.runs import Run


def parse_arguments(description: str, path_names: list[str], default_steps: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    for name in path_names:
        parser.add_argument(name, type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=default_steps)
    parser.add_argument("--seeds", default="0,1,2")
    return parser.parse_args()


def train_seeds(dataset: Path, model: str, arguments: argparse.Namespace) -> tuple[list[Run], dict[str, float]]:
    """Return each seed's run, and the scores as means over the seeds."""
    configure_allocator()
    options = {"models": [model], "folds": 0, "steps": arguments.steps, "seeds": arguments.seeds}
    [row] = nnattn.benchmark([dataset], out=arguments.out, **options)["groups"][0]["runs"]
    return [Run(arguments.out / entry["run"]) for entry in row["by_seed"]], row["scores"]
