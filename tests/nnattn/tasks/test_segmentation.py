"""U-Nets through `nnattn train`, `predict` and `evaluate`."""

import json
import os
import shutil

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from hypothesis import given
from nnunetv2.imageio.reader_writer_registry import recursive_find_reader_writer_by_name
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

import nnattn
from nnattn.tasks.segmentation.comparison import SegmentationComparator
from nnattn_core.io import images
from nnattn_core.runs import Run
from nnattn_core.training import loop
from nnattn_core.training.history import read_rows
from nnattn_planners import gated
from nnunet_ag.pipeline.model import READERS, ModelSpec
from nnunet_ag.pipeline.trainer_adapter import BatchDataset
from tests.helpers import generate_grids, write_blobs, write_image, write_json

SMALL_PATCH = {"patch_size": [16, 16, 16]}
TINY_NETWORK = SMALL_PATCH | {"channels": [2, 4, 4]}  # for tests in which it need not learn
MODEL_DIRECTORY = "nnunet_3d_fullres"


def train_small_unet(dataset, out, model="attention-unet", settings=None, **options):
    options = {"folds": 0, "steps": 2, "device": "cpu"} | options
    return nnattn.train(
        dataset, out=out, model=model, settings=SMALL_PATCH if settings is None else settings, **options
    )


def read_json(path):
    return json.loads(path.read_text())


def read_voxels(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


def edit_json(path, change):
    content = read_json(path)
    change(content)
    write_json(path, content)


def predict_with_nnunet(directory, scan, out, tta=True):
    predictor = nnUNetPredictor(use_mirroring=tta, device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(directory), None)
    predictor.predict_from_files_sequential([[str(scan)]], [str(out)])
    return read_voxels(out.with_suffix(".nii.gz"))


@pytest.fixture(scope="module")
def segmented(tmp_path_factory):
    """A data set and a gated run trained on it."""
    directory = tmp_path_factory.mktemp("segmented")
    data = write_blobs(directory / "data", cases=10, names=("=bright", "<script>$\\dark$"))
    train_small_unet(data, directory / "run", steps=200)
    return data, directory / "run"


def test_it_learns_and_reports(segmented):
    data, run = segmented
    scores, page = read_json(run / "metrics.json"), (run / "report.html").read_text(encoding="utf-8")
    assert scores["dice"] > 0.9
    assert list(scores["by_class"]) == ["1", "3"]
    assert "Attention maps during training" in page
    assert "<script>" not in page
    spread = [np.std(snapshot["maps"]["gate1"]) for snapshot in read_json(run / "fold_0/history.json")["snapshots"]]
    assert spread[0] == 0 < spread[1] < spread[-1]
    gate = scores["attention"]["gate1"]
    assert gate["foreground_mean"] > gate["background_mean"] and gate["attention_share"] > gate["voxel_share"] > 0
    assert f"<td>{gate['attention_share']:.3g}</td>" in page
    assert SegmentationComparator().read_attention(Run(run), ["0"]) == scores["attention"]
    assert (
        str(data)
        not in (run / MODEL_DIRECTORY / "plans.json").read_text() + (run / MODEL_DIRECTORY / "dataset.json").read_text()
    )


def test_labels_and_maps_are_on_each_scans_grid(segmented, tmp_path):
    data, run = segmented
    scan, labels = (sitk.ReadImage(data / kind / "case_00.nii.gz") for kind in ("imagesTr", "labelsTr"))
    (tmp_path / "labels").mkdir()
    for name in ("LPS", "SRA"):
        sitk.WriteImage(sitk.DICOMOrient(scan, name), tmp_path / f"{name}.nrrd")
        sitk.WriteImage(sitk.DICOMOrient(labels, name), tmp_path / f"labels/{name}.nii.gz")
    nnattn.predict(run, tmp_path, out=tmp_path / "out", attention=True)
    assert nnattn.evaluate(tmp_path / "out", tmp_path / "labels")["dice"] > 0.9
    lps_map, sra_map = (sitk.ReadImage(tmp_path / f"out/attention/{name}/gate1.nii.gz") for name in ("LPS", "SRA"))
    reoriented = sitk.DICOMOrient(sra_map, "LPS")
    assert reoriented.GetOrigin() == pytest.approx(scan.GetOrigin(), abs=1e-4)
    assert np.allclose(values := sitk.GetArrayFromImage(lps_map), sitk.GetArrayFromImage(reoriented), atol=1e-5)
    assert 0 < values.min() < values.max() < 1


@pytest.mark.parametrize(("reader", "tta"), [("SimpleITKIOWithReorient", False), ("SimpleITKIO", True)])
def test_nnunets_predictor_loads_the_model_directory_and_agrees(segmented, tmp_path, reader, tta):
    data, run = segmented
    directory = shutil.copytree(run / MODEL_DIRECTORY, tmp_path / "model")
    edit_json(directory / "plans.json", lambda plans: plans.update(image_reader_writer=reader))
    scan = write_image(
        tmp_path / "a.nii.gz",
        read_voxels(data / "imagesTr/case_01.nii.gz"),
        (1.4, 0.9, 1.1),
        direction=np.eye(3)[[1, 2, 0]],
    )
    expected = np.array([0, 1, 3])[predict_with_nnunet(directory, scan, tmp_path / "nnunet_out", tta)]
    (path,) = nnattn.predict(directory, scan, out=tmp_path / "out", tta=tta)
    assert np.mean(read_voxels(path) == expected) > 0.999 > np.mean(expected == 0)


@given(generate_grids(tilt=0.2))
def test_scans_have_the_axes_of_each_nnunet_reader(tmp_path_factory, grid):
    path, array = (
        tmp_path_factory.getbasetemp() / "read.nii.gz",
        np.arange(np.prod(grid.shape), dtype=np.int16).reshape(grid.shape),
    )
    images.write_image(path, array, grid)
    for reader in READERS:
        model = ModelSpec({"image_reader_writer": reader}, {}, "", ())
        expected, properties = recursive_find_reader_writer_by_name(reader)().read_images([str(path)])
        assert np.array_equal(model.to_reader_axes(array[None], grid), expected)
        assert model.get_reader_spacing(grid) == pytest.approx(properties["spacing"], rel=1e-5)
        assert np.array_equal(model.to_file_axes(expected, grid)[0], array)


def test_gates_added_to_a_trained_unet_first_change_nothing(segmented, tmp_path):
    data, scan = segmented[0], segmented[0] / "imagesTr/case_00.nii.gz"
    plain = train_small_unet(data, tmp_path / "plain", "unet", steps=60)
    foreign = shutil.copytree(tmp_path / "plain" / MODEL_DIRECTORY, tmp_path / "elsewhere/model")
    for name, source in {"gated": tmp_path / "plain", "foreign": foreign}.items():
        assert (
            train_small_unet(data, tmp_path / name, settings={}, init=source, steps=0, folds=None)["by_case"]
            == plain["by_case"]
        )
    assert plain["dice"] > 0.3
    assert nnattn.predict(tmp_path / "gated", scan, out=tmp_path / "out", attention=True, tta=False)
    with pytest.raises(nnattn.InputError, match="no fold 1"):
        train_small_unet(data, tmp_path / "other", settings={}, init=tmp_path / "plain", folds=1)
    first = read_json(tmp_path / "plain/splits_final.json")[0]
    swapped = write_json(tmp_path / "swapped.json", [{"train": first["val"], "val": first["train"]}])
    with pytest.raises(nnattn.InputError, match="was trained on case_"):
        train_small_unet(data, tmp_path / "other", settings={}, init=tmp_path / "plain", splits=swapped)
    # With more cases the folds change, and nothing in a foreign model says which of them it has seen.
    larger_dataset = write_blobs(tmp_path / "grown", cases=12)
    (foreign / "fold_0/trained_on.json").unlink()
    with pytest.raises(nnattn.InputError, match="does not show whether"):
        train_small_unet(larger_dataset, tmp_path / "other", settings={}, init=foreign)


def test_an_interrupted_run_and_a_run_from_its_plan_match_an_uninterrupted_run(dataset, tmp_path, monkeypatch):
    train_small_unet(dataset, tmp_path / "uninterrupted", settings=TINY_NETWORK, steps=5)
    train_small_unet(dataset, tmp_path / "again", steps=None, settings={}, plan=tmp_path / "uninterrupted/plan.json")
    original, loaded_steps = BatchDataset.__getitem__, []

    def fail_at_fourth_batch(self, step):
        loaded_steps.append(step)
        if loaded_steps == [0, 1, 2, 3]:
            raise OSError
        return original(self, step)

    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(BatchDataset, "__getitem__", fail_at_fourth_batch)
    with pytest.raises(OSError):
        train_small_unet(dataset, tmp_path / "interrupted", settings=TINY_NETWORK, steps=5)
    train_small_unet(dataset, tmp_path / "interrupted", settings=TINY_NETWORK, steps=5)
    assert loaded_steps[4:] == [3, 4]
    first, *others = (
        torch.load(tmp_path / run / MODEL_DIRECTORY / "fold_0/checkpoint_final.pth")["network_weights"]
        for run in ("uninterrupted", "again", "interrupted")
    )
    assert all(torch.equal(first[name], other[name]) for other in others for name in first)


@pytest.mark.parametrize(
    ("options", "network"),
    [
        ({"settings": {"configuration": "2d", "gates": 2}, "steps": None, "time": "1s"}, "AttentionUNet"),
        (
            {"settings": TINY_NETWORK | {"architecture": "resenc-m", "gate_normalisation": "softmax"}},
            "AttentionResEncUNet",
        ),
        ({"settings": TINY_NETWORK | {"widened": True, "optimizer": "sgd"}, "model": "unet"}, "PlainConvUNet"),
        ({"settings": {"patch_size": [16, 16, 32], "channels": [4, 4, 8, 8, 8]}, "preset": "paper"}, "PaperUNet"),
    ],
)
def test_each_kind_of_network_trains_and_matches_nnunets_predictor(dataset, tmp_path, options, network):
    train_small_unet(dataset, tmp_path / "run", **options)
    (directory,) = (tmp_path / "run").glob("nnunet_*")
    (configuration,) = read_json(directory / "plans.json")["configurations"].values()
    assert configuration["architecture"]["network_class_name"].endswith(f".{network}")
    (prediction_path,) = (tmp_path / "run/predictions").glob("*.nii.gz")
    expected = predict_with_nnunet(directory, dataset / "imagesTr" / prediction_path.name, tmp_path / "nnunet_out")
    assert np.mean(read_voxels(prediction_path) == np.array([0, 1, 3])[expected]) > 0.95


def test_a_cascade(dataset, tmp_path, monkeypatch):
    # nnU-Net plans a cascade only where the scans outgrow its memory.
    estimate = gated.GatedPlannerMixin.static_estimate_VRAM_usage
    monkeypatch.setattr(
        gated.GatedPlannerMixin, "static_estimate_VRAM_usage", staticmethod(lambda *a: 1200 * estimate(*a))
    )
    assert train_small_unet(dataset, tmp_path / "run", settings={"configuration": "3d_cascade_fullres"})["cases"] == 1
    assert sorted(path.name for path in (tmp_path / "run").glob("nnunet_*")) == [
        "nnunet_3d_cascade_fullres",
        "nnunet_3d_lowres",
    ]
    rows = read_rows(tmp_path / "run/fold_0/history.csv")
    assert [(row["step"], row["stage"]) for row in rows] == [(1, 1), (2, 1), (3, 2), (4, 2)]
    assert "val_dice" in rows[-1] and rows[2]["seconds"] > rows[1]["seconds"]
    (path,) = nnattn.predict(tmp_path / "run", dataset / "imagesTr/case_00.nii.gz", out=tmp_path / "out", tta=False)
    assert read_voxels(path).shape == (18, 28, 32)


def test_regions_and_the_ignore_label(dataset, tmp_path):
    for path in (dataset / "labelsTr").iterdir():
        labels = sitk.ReadImage(path)
        labels[:, :, 17:] = 4
        sitk.WriteImage(labels, path)
    labels = {"background": 0, "both": [1, 3], "dark": 3, "ignore": 4}
    write_json(
        dataset / "dataset.json", {"channel_names": {"0": "MRI"}, "labels": labels, "regions_class_order": [1, 3]}
    )
    scores = train_small_unet(dataset, tmp_path / "run", steps=200)
    assert [row["label"] for row in scores["by_class"].values()] == ["both", "dark"]
    assert scores["dice"] > 0.7


def test_instances_become_classes_and_boxes_are_refused(dataset, tmp_path):
    for path in list((dataset / "labelsTr").iterdir()):
        write_json(path.with_name(path.name.replace(".nii.gz", ".json")), {"instances": {"1": 0, "3": 0}})
    write_json(dataset / "dataset.json", {"modalities": {"0": "MRI"}, "labels": {"0": "blob"}})
    assert train_small_unet(dataset, tmp_path / "run", settings=TINY_NETWORK)["by_class"]["1"]["present"] == 1
    shutil.rmtree(dataset / "labelsTr")
    (dataset / "boxes.csv").write_text("case,i_min,j_min,k_min,i_max,j_max,k_max\ncase_00,1,1,1,4,4,4\n")
    with pytest.raises(nnattn.InputError, match="no masks"):
        train_small_unet(dataset, tmp_path / "boxes")


def test_a_model_directory_runs_no_code(segmented, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    scan, directory = (
        segmented[0] / "imagesTr/case_00.nii.gz",
        shutil.copytree(segmented[1] / MODEL_DIRECTORY, tmp_path / "model"),
    )
    checkpoint = torch.load(path := directory / "fold_0/checkpoint_final.pth")
    torch.save(checkpoint | {"logging": [np.float32(1), np.ones(2)]}, path)
    assert nnattn.predict(directory, scan, out=tmp_path / "out", tta=False)
    edit_json(
        directory / "plans.json",
        lambda p: p["configurations"]["3d_fullres"]["architecture"]["arch_kwargs"].update(
            nonlin="os.mkdir", nonlin_kwargs={"path": str(tmp_path / "made")}
        ),
    )
    with pytest.raises(nnattn.InputError, match=r"names os\.mkdir"):
        nnattn.predict(directory, scan, out=tmp_path / "out")
    torch.save(checkpoint | {"logging": Trap()}, path)
    with pytest.raises(nnattn.InputError, match="more than tensors"):
        nnattn.predict(directory, scan, out=tmp_path / "out")
    assert not (tmp_path / "made").exists()


def test_odd_scans_are_predicted_and_labels_are_never_overwritten(segmented, tmp_path):
    data, run = segmented
    write_image(tmp_path / "zeros.nii.gz", np.zeros((9, 9, 9), np.int16))
    write_image(tmp_path / "slice.nii.gz", np.full((20, 30, 1), 7, np.int16))
    assert [read_voxels(path).shape for path in nnattn.predict(run, tmp_path, out=tmp_path / "out")] == [
        (1, 30, 20),
        (9, 9, 9),
    ]
    with pytest.raises(nnattn.InputError, match="was not written by nnattn"):
        nnattn.predict(run, data / "imagesTr", out=data / "labelsTr")


def test_a_changed_mask_is_noticed_even_inside_its_box(dataset, tmp_path):
    train_small_unet(dataset, tmp_path / "run", settings=TINY_NETWORK)
    labels = sitk.ReadImage(path := dataset / "labelsTr/case_00.nii.gz")
    labels[np.argwhere(read_voxels(path))[0][::-1].tolist()] = 0
    sitk.WriteImage(labels, path)
    with pytest.raises(nnattn.InputError, match="other scans or labels"):
        train_small_unet(dataset, tmp_path / "run", settings=TINY_NETWORK)
