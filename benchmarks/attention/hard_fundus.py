"""Write a hard version of a two-class fundus data set: no colour, few training images, and 1 positive to 10 negatives.

python benchmarks/attention/hard_fundus.py FUNDUS DIR

Fold 0 is for reporting, and fold 1 for choosing settings. They hold out different images, and train on different
positives.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

from nnattn_classify.data.examples import CollectionSettings
from nnattn_classify.data.partitioning import partition_collection
from nnattn_core.files import write_json
from nnattn_core.io.tables import write_table

TRAINING_POSITIVE_COUNT, NEGATIVES_PER_POSITIVE = 16, 10


def remove_colour(path: Path) -> Image.Image:
    """Grey alone would keep the mean brightness, so each image also gets the same mean and contrast."""
    pixels = np.asarray(Image.open(path).convert("L"), float)
    return Image.fromarray((128 + 40 * (pixels - pixels.mean()) / pixels.std()).clip(0, 255).round().astype(np.uint8))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("output_directory", type=Path)
    arguments = parser.parse_args()
    metadata, out = (
        partition_collection(arguments.dataset, CollectionSettings(), None, None).metadata,
        arguments.output_directory,
    )
    out.mkdir(parents=True)
    cases, generator = metadata.dataset.cases, np.random.default_rng(0)
    names = np.array([f"{index:04d}.png" for index in range(len(cases))])
    for case, name in zip(cases, names):
        remove_colour(case.image).save(out / name)
    write_table(out / "labels.csv", ["image", "label"], [[name, *case.labels] for case, name in zip(cases, names)])

    negatives, positives = (generator.permutation(names[column]).tolist() for column in metadata.targets.T)
    count, negative_count = TRAINING_POSITIVE_COUNT, TRAINING_POSITIVE_COUNT * NEGATIVES_PER_POSITIVE
    held_out = negatives[negative_count:] + positives[2 * count :]
    validation_sets = [name for index, name in enumerate(held_out) if index % 3], held_out[::3]
    folds = [
        {"train": negatives[:negative_count] + positives[fold * count : (fold + 1) * count], "val": validation_set}
        for fold, validation_set in enumerate(validation_sets)
    ]
    write_json(out / "splits_final.json", folds)


if __name__ == "__main__":
    main()
