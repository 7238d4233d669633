"""The leakage check of --init, on manifests that are stored or inferred."""

import pytest

from nnattn.engine.leakage import LeakageGuard, build_manifest, read_manifest
from nnattn.tasks.nnunet_source import NnunetSource
from nnattn_core.data.layouts import DataSettings
from nnattn_core.data.partitioning import partition_dataset
from nnattn_core.data.patients import infer_patients
from nnattn_core.errors import InputError
from tests.helpers import write_blobs, write_json

CASES = [f"case_{index:02d}" for index in range(12)]


def test_leakage_is_detected_by_patient_id_and_by_content_digest(tmp_path):
    source = infer_patients(tmp_path, ["sub-01_ses-1", "sub-02_ses-1"])
    build_manifest(["sub-01_ses-1"], source, {"sub-01_ses-1": ["voxels"]}).write(tmp_path / "fold_0")
    manifest, cases = read_manifest(tmp_path / "fold_0"), ["sub-01_ses-2", "sub-02_ses-2", "sub-09_a", "sub-09_b"]
    patients, digests = infer_patients(tmp_path, cases), {"sub-09_a": ["voxels"]}
    assert LeakageGuard(patients, digests).find_leaked_cases(manifest, cases) == [cases[0], *cases[2:]]
    assert LeakageGuard(patients, digests, new_patients=True).find_leaked_cases(manifest, cases) == cases[2:]


@pytest.mark.parametrize(
    ("fold", "validated", "training_count", "safe_cases"),
    [
        ("all", {"all": CASES[:5]}, 5, []),
        ("all", {}, 5, []),
        ("0", {}, 5, []),
        ("0", {"0": CASES[3:5]}, 5, CASES[3:5]),
        ("0", {"0": CASES[8:]}, 12, []),
        ("0", {"0": ["liver_1"]}, 12, CASES[:5]),
    ],
)
def test_a_copied_nnunet_directory_has_its_manifest_inferred_from_its_files(
    tmp_path, fold, validated, training_count, safe_cases
):
    data, model = write_blobs(tmp_path / "data", 5), tmp_path / "model"
    write_json(data / "splits_final.json", [{"train": CASES[1:5], "val": CASES[:1]}])
    write_json(model / "dataset.json", {"numTraining": training_count, "file_ending": ".nii.gz"})
    write_json(model / "dataset_fingerprint.json", {"spacings": [[1.25, 1, 1]], "shapes_after_crop": [[19, 29, 33]]})
    for name, cases in validated.items():
        for case in cases:
            write_json(model / f"fold_{name}/validation/{case}.nii.gz", "")
    dataset = partition_dataset(data, DataSettings(), None, None)
    manifest = NnunetSource(model, [fold], None).infer_manifest(fold, dataset.metadata)
    guard = LeakageGuard(dataset.get_patient_evidence(), {})
    guard.require_unseen(model, "0", manifest, safe_cases)
    for case in sorted(set(CASES[:5]).difference(safe_cases)):
        with pytest.raises(InputError, match="trained on"):
            guard.require_unseen(model, "0", manifest, [case])
