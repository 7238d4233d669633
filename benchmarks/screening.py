"""Score default prediction against `--exhaustive`, on cases that neither the folds nor the margins have seen.

python benchmarks/screening.py DATASET --model nndetr --steps 300 --out DIRECTORY

The test cases are held out by the data set's fold 1, and five new folds divide the training cases of that fold.
DATASET may be `sparse`: generated scans in which most tiles are empty, and the lesions are 2 to 8 voxels wide.
A repeated command reuses the run and the exhaustive predictions.
"""

import argparse
from pathlib import Path
from time import process_time

import numpy as np

import nnattn
from nnattn_core.data.layouts import DataSettings
from nnattn_core.data.partitioning import partition_dataset
from nnattn_core.data.phantom import Phantom
from nnattn_core.files import read_json, write_json

SPARSE_PHANTOM = Phantom(shape=(80, 80, 80), spacing=(1, 1, 1), sizes=(2, 8), lesions=4, vessels=2)
FOLD_COUNT, VALIDATION_CASE_COUNT = 5, 4
SCORE_KEYS = ("ap_iou_0.1", "ap_iou_0.5", "froc", "sensitivity", "dice")


def train_run(arguments: argparse.Namespace) -> None:
    """Train the folds, and link the test cases' files into `scans/` and `labels/`."""
    dataset, output_directory = Path(arguments.dataset), arguments.out
    if arguments.dataset == "sparse" and not (dataset := output_directory / "sparse").exists():
        SPARSE_PHANTOM.write(dataset, training=100)
    partitioned = partition_dataset(dataset, DataSettings(), None, None)
    split, cases = partitioned.splits[1], {case.id: case.source for case in partitioned.metadata.cases}
    for case in (cases[case_id] for case_id in split["val"][: arguments.test_cases]):
        label = Path(str(case.label))
        label_files = label.parent.glob(f"{case.id}.*")  # an instance mask has a JSON file
        for directory, path in [
            *(("labels", file) for file in label_files),
            *(("scans", file) for file in case.images),
        ]:
            (link := output_directory / directory / path.name).parent.mkdir(parents=True, exist_ok=True)
            if not link.exists():
                link.symlink_to(path.resolve())
    case_ids = np.array(split["train"])
    fold_indices = np.unique([partitioned.patients[case] for case in case_ids], return_inverse=True)[1] % FOLD_COUNT
    splits = [
        {
            "train": case_ids[fold_indices != n].tolist(),
            "val": case_ids[fold_indices == n][:VALIDATION_CASE_COUNT].tolist(),
        }
        for n in range(FOLD_COUNT)
    ]
    write_json(splits_path := output_directory / "splits.json", splits)
    options = {"model": arguments.model, "steps": arguments.steps, "settings": arguments.settings}
    nnattn.train(dataset, out=output_directory / "run", splits=splits_path, folds=range(arguments.folds), **options)


def score_prediction(arguments: argparse.Namespace, name: str) -> dict[str, float]:
    output_directory, start_time = arguments.out, process_time()
    predictions = output_directory / name
    nnattn.predict(output_directory / "run", output_directory / "scans", out=predictions, exhaustive=name != "default")
    seconds = process_time() - start_time
    scores = nnattn.evaluate(predictions, output_directory / "labels", settings=arguments.settings)
    scores |= scores.get("at_threshold", {})
    return {key: scores[key] for key in ("cases", "objects", *SCORE_KEYS) if key in scores} | {"seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--model", default="nndetr")
    parser.add_argument("--steps", type=int, default=300, help="of each fold")
    parser.add_argument("--folds", type=int, default=FOLD_COUNT, help="the size of the ensemble")
    parser.add_argument("--test-cases", type=int, default=20)
    parser.add_argument("--one-box-per-label", action="store_true")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    arguments.settings = {"one_box_per_label": True} if arguments.one_box_per_label else {}
    nnattn.configure_allocator()
    train_run(arguments)
    if not (path := arguments.out / "exhaustive.json").exists():
        write_json(path, score_prediction(arguments, "exhaustive"))
    exhaustive, default = read_json(path), score_prediction(arguments, "default")
    for key, value in exhaustive.items():
        print(f"{key}: {default[key]:.4f} by default, {value:.4f} with --exhaustive ({default[key] - value:+.4f})")


if __name__ == "__main__":
    main()
