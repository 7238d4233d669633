"""Compare the Dice of one U-Net on a data set's NIfTI files and on the same cases as DICOM with structure sets.

python -m benchmarks.dicom_agreement DATASET --out DIRECTORY [--run RUN] [--steps 200] [--test-cases 10]

DATASET has one channel and nnU-Net's layout. The structure sets are traced by scikit-image. A fold is trained on the
DICOM tree of the training cases, with no setting. That run, or else RUN, predicts and scores the test cases in both
formats. The exit status is 1 if the Dice of a class differs by more than the tolerance.
"""

import argparse
import sys
from pathlib import Path

import nnattn
from nnattn_core.files import read_json, write_json
from tests.dicom_export import write_export

TOLERANCE = 0.005


def link_cases(dataset: Path, directory: Path, case_ids: list[str]) -> Path:
    """Create a data set of links to the NIfTI files of `case_ids`."""
    names = [
        f"{kind}/{case_id}{suffix}.nii.gz"
        for case_id in case_ids
        for kind, suffix in (("imagesTr", "_0000"), ("labelsTr", ""))
    ]
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        if not (directory / name).exists():
            (directory / name).symlink_to((dataset / name).resolve())
    write_json(directory / "dataset.json", read_json(dataset / "dataset.json") | {"numTraining": len(case_ids)})
    return directory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--run", type=Path, help="a trained U-Net to compare with, in place of the new run")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--test-cases", type=int, default=10)
    parser.add_argument("--training-cases", type=int, help="default: all other cases")
    arguments = parser.parse_args()
    dataset, directory = arguments.dataset, arguments.out
    case_ids = sorted(path.name.removesuffix(".nii.gz") for path in dataset.glob("labelsTr/[!.]*.nii.gz"))
    test_ids, training_ids = (
        case_ids[: arguments.test_cases],
        case_ids[arguments.test_cases :][: arguments.training_cases],
    )
    for name, selected_ids in (("training", training_ids), ("test", test_ids)):
        if not (directory / name).exists():
            write_export(dataset, directory / name, selected_ids)
    nnattn.train(directory / "training", out=directory / "run", model="unet", folds=0, steps=arguments.steps)

    nifti, scores = link_cases(dataset, directory / "nifti", test_ids), {}
    for name, scans, reference in (("NIfTI", nifti / "imagesTr", nifti), ("DICOM", *[directory / "test"] * 2)):
        predictions = directory / f"predictions_{name}"
        nnattn.predict(arguments.run or directory / "run", scans, out=predictions, tta=False)
        metrics = nnattn.evaluate(predictions, reference)
        scores[name] = {"mean": metrics["dice"]} | {
            entry["label"]: entry["dice"] for entry in metrics["by_class"].values()
        }
    write_json(directory / "agreement.json", scores)
    differences = {name: scores["DICOM"][name] - dice for name, dice in scores["NIfTI"].items()}
    print("| Class | NIfTI | DICOM | Difference |\n|---|---|---|---|")
    for name, difference in differences.items():
        print(f"| {name} | {scores['NIfTI'][name]:.4f} | {scores['DICOM'][name]:.4f} | {difference:+.4f} |")
    sys.exit(max(map(abs, differences.values())) > TOLERANCE)


if __name__ == "__main__":
    main()
