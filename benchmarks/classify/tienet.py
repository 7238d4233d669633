"""TieNet's four modes on generated pairs, scored on a second generated set, and where its attention falls.

python benchmarks/classify/tienet.py --out DIR
"""

import argparse
import json
from pathlib import Path

import numpy as np
from PIL import Image

import nnattn
from nnattn_classify.data.layouts import read_collection
from nnattn_classify.phantom import write_pairs
from nnattn_core.errors import Problems

MODES = ("report", "image+report", "image+generated", "image")


def score_pointing_game(maps: Path, table: Path) -> dict[str, float]:
    """Score the images with one finding. `near` allows a margin of half a map cell (8 pixels) around the box."""
    rows = []
    for case in read_collection(table, Problems()).cases:
        if case.box:
            values = np.asarray(Image.open(next(maps.rglob(f"{Path(case.id).name}.map.tif"))))
            coordinates = np.dstack(np.indices(values.shape)[::-1]) + 0.5
            low, high = np.reshape(case.box, (2, 2))
            inside, near = (
                ((coordinates >= low - margin) & (coordinates <= high + margin)).all(-1) for margin in (0, 8)
            )
            peak = values.argmax()
            rows.append(
                [inside.flat[peak], inside.mean(), near.flat[peak], near.mean(), values[near].sum() / values.sum()]
            )
    names = ("peak inside", "by chance", "peak near", "near by chance", "mass near")
    return dict(zip(names, np.nanmean(rows, 0).round(3).tolist()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--set", default="{}", help="further settings, as JSON")
    parser.add_argument("--modes", nargs="+", default=MODES)
    options = parser.parse_args()
    train_table = write_pairs(options.out / "train", 1500, seed=10)
    test_table = write_pairs(options.out / "test", 400, seed=11)
    for mode in options.modes:
        run, output_directory = options.out / mode, options.out / f"{mode}_predictions"
        settings = {"mode": mode, "size": options.size} | json.loads(options.set)
        nnattn.train(train_table, out=run, model="tienet", folds="all", steps=options.steps, settings=settings)
        inputs = test_table if mode.endswith("report") else test_table.parent / "images"  # images without reports
        nnattn.predict(run, inputs, out=output_directory, attention=mode != "report")
        scores = nnattn.evaluate(output_directory, test_table)
        print(mode, {key: round(value, 3) for key, value in scores.items() if isinstance(value, float)})
        if mode != "report":
            print(mode, score_pointing_game(output_directory, test_table), flush=True)


if __name__ == "__main__":
    main()
