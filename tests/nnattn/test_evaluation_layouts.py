"""Predicting on a data set's own directory and scoring against it gives the same result in every layout."""

import shutil

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

import nnattn
from tests.dicom_export import write_export
from tests.helpers import TESTS_DIRECTORY, strip_base64, write_blobs, write_json

NAMES = {1: "BRIGHT", 3: "Dark"}
CASE = "case_00"
# The paths of the scan and of its label. `{name}` gives a file for each class.
LAYOUTS = {
    "nnU-Net": ("imagesTr/{case}_0000.nii.gz", "labelsTr/{case}.nii.gz"),
    "nnU-Net test set": ("imagesTs/{case}_0000.nii.gz", "labelsTs/{case}.nii.gz"),
    "nnDetection": ("raw_splitted/imagesTr/{case}_0000.nii.gz", "raw_splitted/labelsTr/{case}.nii.gz"),
    "plain": ("images/{case}.nii.gz", "labels/{case}.nii.gz"),
    "case directories": ("{case}/scan.nii.gz", "{case}/segmentation.nii.gz"),
    "structures": ("images/{case}.nii.gz", "labels/{case}/{name}.nii.gz"),
    "TotalSegmentator": ("{case}/mr.nii.gz", "{case}/segmentations/{name}.nii.gz"),
    "Slicer": ("images/{case}.nii.gz", "labels/{case}.seg.nrrd"),
    "boxes": ("images/{case}.nii.gz", "boxes.csv"),
}


def convert_dataset(source, root, layout):
    if layout == "DICOM":
        return write_export(source, root)
    scan, labels = (sitk.ReadImage(source / kind / f"{CASE}.nii.gz") for kind in ("imagesTr", "labelsTr"))
    scan_path, label_path = (root / pattern.format(case=CASE, name="name") for pattern in LAYOUTS[layout])
    for path in (scan_path, label_path):
        path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(scan, scan_path)
    if layout == "boxes":
        regions = ndimage.find_objects(sitk.GetArrayFromImage(labels).T)
        rows = [[CASE, NAMES[n], *np.transpose([(s.start, s.stop) for s in regions[n - 1]]).ravel()] for n in NAMES]
        lines = ["case,label,i_min,j_min,k_min,i_max,j_max,k_max", *(",".join(map(str, row)) for row in rows)]
        label_path.write_text("\n".join(lines))
    elif label_path.name == "name.nii.gz":
        for value, name in NAMES.items():
            sitk.WriteImage(labels == value, label_path.with_name(f"{name}.nii.gz"))
    else:
        for index, (value, name) in enumerate(NAMES.items() if layout == "Slicer" else ()):
            for key, text in {"Name": name, "Layer": 0, "LabelValue": value}.items():
                labels.SetMetaData(f"Segment{index}_{key}", str(text))
        sitk.WriteImage(labels, label_path)
    if layout == "nnDetection":
        write_json(root / "dataset.json", {"modalities": {"0": "MRI"}, "labels": dict(enumerate(NAMES.values()))})
        write_json(label_path.with_name(f"{CASE}.json"), {"instances": {"1": 0, "3": 1}})
    elif layout.startswith("nnU-Net"):
        ids = {"background": 0} | {name: value for value, name in NAMES.items()}
        write_json(root / "dataset.json", {"channel_names": {"0": "MRI"}, "labels": ids})
    return root


def predict_and_score(run, dataset, directory, **options):
    nnattn.predict(run, dataset, out=directory / "predictions", tta=False, device="cpu")
    scores = nnattn.evaluate(directory / "predictions", dataset, **options)
    keys = "dice", "hausdorff_95_mm", "ap_iou_0.5", "froc"
    return {(row["label"].lower(), key): row.get(key) for row in scores["by_class"].values() for key in keys}, scores


@pytest.fixture(scope="module", params=["nndetr", "unet"])
def baseline(request, tmp_path_factory):
    """A stored run, a Decathlon data set, and the scores on it."""
    directory, run = tmp_path_factory.mktemp("baseline"), TESTS_DIRECTORY / "stored_runs/format_1" / request.param
    expected = predict_and_score(run, source := write_blobs(directory / "data", 1), directory)[0]
    assert any(value for (_, key), value in expected.items() if key in ("dice", "froc"))
    return run, source, expected


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_scores_the_same(baseline, tmp_path, layout):
    run, source, expected = baseline
    dataset = convert_dataset(source, tmp_path / "data", layout)
    if (run.name, layout) == ("unet", "boxes"):
        with pytest.raises(nnattn.InputError, match="is not a directory of labels"):
            predict_and_score(run, dataset, tmp_path)
    else:
        assert predict_and_score(run, dataset, tmp_path)[0] == pytest.approx(expected)


def test_a_dicom_tree_scores_the_same_and_its_report_names_no_patient_or_directory(baseline, tmp_path):
    run, source, expected = baseline
    dataset = convert_dataset(source, tmp_path / "Doe_Jane", "DICOM")
    shutil.move(dataset / CASE, dataset / "Roe_Richard")
    (table := tmp_path / "sites.csv").write_text(f"PatientID,site\n{CASE},north")
    options = {"out": tmp_path / "report", "group_by": "site", "group_table": table}
    actual, scores = predict_and_score(run, dataset, tmp_path, **options)
    assert actual == pytest.approx(expected)
    assert list(scores["subgroups"]["site"]) == ["north"]
    text = strip_base64("".join(path.read_text("utf-8") for path in (tmp_path / "report").glob("[!.]*")))
    assert "<figcaption><b>dcm_" in text
    assert not [word for word in ("Doe", "Roe", CASE, "RS.dcm") if word in text]
