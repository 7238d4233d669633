"""Train on a phantom whose dark lesions are undrawn in most cases, and print each class's held-out scores.

python benchmarks/partial_labels.py OUT [--models attention-unet,nndetr] [--seed 0]

Each model trains three times, for the same steps: with the undrawn class as background, with it as unknown, and with
every case fully drawn. The held-out cases are always fully drawn.
"""

import argparse
from pathlib import Path

import numpy as np
import SimpleITK as sitk

import nnattn
from nnattn_core.data.phantom import Phantom
from nnattn_core.files import write_json

PHANTOM = Phantom(shape=(16, 24, 24), spacing=(1, 1, 1), sizes=(4, 8), lesions=4, vessels=1)
TRAINING_COUNT, HELD_OUT_COUNT, DRAWN_COUNT = 40, 20, 8
STEPS = 400
LABEL_BY_NAME = {"bright": 1, "dark": 2}
METRICS = {"attention-unet": ("dice", "dice_where_present", "recall", "spurious"), "nndetr": ("ap_iou_0.1", "dice")}
SETTINGS = {"attention-unet": {"channels": [8, 16, 32], "batch_size": 2}, "nndetr": {"batch_size": 2}}


def write_dataset(directory: Path, drawn_count: int, seed: int) -> Path:
    """Write a mask for each structure. Only the first `drawn_count` training cases have one for `dark`."""
    case_ids = [f"phantom_{index:03d}" for index in range(TRAINING_COUNT + HELD_OUT_COUNT)]
    for index, case_id in enumerate(case_ids):
        image, labels = PHANTOM.generate_scan(np.random.default_rng([seed, index]))
        names = ["bright"] if drawn_count <= index < TRAINING_COUNT else LABEL_BY_NAME
        masks = {f"labels/{case_id}/{name}": (labels == LABEL_BY_NAME[name]).astype(np.uint8) for name in names}
        for name, array in (masks | {f"images/{case_id}": image}).items():
            (path := directory / f"{name}.nii.gz").parent.mkdir(parents=True, exist_ok=True)
            sitk.WriteImage(sitk.GetImageFromArray(array), path)
    write_json(
        directory / "splits_final.json", [{"train": case_ids[:TRAINING_COUNT], "val": case_ids[TRAINING_COUNT:]}]
    )
    return directory


def measure_model(model: str, output_directory: Path, partial: Path, complete: Path, seed: int) -> list[str]:
    """Return a Markdown row for each treatment of the undrawn class, and each class."""
    rows = []
    treatments = {"background": (partial, {"undrawn": "absent"}), "unknown": (partial, {}), "drawn": (complete, {})}
    for name, (dataset, settings) in treatments.items():
        scores = nnattn.train(
            dataset,
            out=output_directory / f"{model}_{name}",
            model=model,
            folds=0,
            steps=STEPS,
            settings=SETTINGS[model] | settings,
            seed=seed,
            cache=output_directory / "cache",
        )
        for entry in scores["by_class"].values():
            if "present" in entry:  # `dice` includes a 0 for each case with a prediction but no such lesion
                entry["dice_where_present"] = entry["dice"] * (1 + entry["spurious"] / entry["present"])
            cells = [f"{metric} {entry[metric]:.3g}" for metric in METRICS[model]]
            rows.append(f"| {' | '.join([model, name, entry['label'], *cells])} |")
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path, help="a new directory")
    parser.add_argument("--models", default=",".join(SETTINGS))
    parser.add_argument("--seed", type=int, default=0, help="of the phantom and of the training")
    args = parser.parse_args()
    args.out.mkdir(parents=True)
    partial = write_dataset(args.out / "partial", DRAWN_COUNT, args.seed)
    complete = write_dataset(args.out / "complete", TRAINING_COUNT, args.seed)
    tables = [measure_model(model, args.out, partial, complete, args.seed) for model in args.models.split(",")]
    print("\n".join(row for rows in tables for row in rows))
