"""A loaded model gives the command's result for every kind of input, and touches no file until it is saved."""

import gc
import pickle
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from hypothesis import given, settings
from PIL import Image

import nnattn
from nnattn import InputError
from nnattn_core.geometry import RAS_TO_LPS
from nnattn_core.io.images import read_channels
from nnattn_core.io.memory_scans import open_channels
from nnattn_core.io.tables import read_table
from tests.dicom_writer import write_series
from tests.helpers import TESTS_DIRECTORY, generate_grids, write_image
from tests.nnattn.inference.test_output_directories import RUNS, read_files

VOXELS = np.random.default_rng(0).normal(100, 8, (22, 20, 14)).astype(np.int16)
VOXELS[3:9, 4:9, 2:8] += 60
VOXELS[13:19, 11:17, 6:11] -= 60
AFFINE = np.array([[0, -1, 0, 10], [1, 0, 0, -20], [0, 0, 1.25, 30], [0, 0, 0, 1]])
PIXELS = np.random.default_rng(0).integers(0, 255, (40, 32), np.uint8)


@cache
def load_stored_model(name, **options):
    return nnattn.load_model(RUNS / name, tta=False, device="cpu", **options)


def get_values(result):
    return result.detections, np.asarray(result.labels).tolist(), result.findings, result.warnings


def read_column(path, column):
    return [row.cells[column] for row in read_table(path)[1]]


@pytest.fixture
def scan(tmp_path):
    nibabel.save(nibabel.Nifti1Image(VOXELS, AFFINE), path := tmp_path / "a_0000.nii.gz")
    return path


@pytest.mark.parametrize("name", ["nndetr", "unet"])
def test_every_route_gives_the_same_result_and_writes_nothing(name, scan, tmp_path, monkeypatch):
    write_series(tmp_path / "dicom", VOXELS, RAS_TO_LPS @ AFFINE)
    monkeypatch.setenv("NNATTN_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    model, before, floats = load_stored_model(name), set(tmp_path.rglob("*")), VOXELS.astype(np.float32)
    expected = model(scan)
    assert expected.case_id == model(nibabel.load(scan)).case_id == "a" and np.allclose(expected.affine, AFFINE)
    assert expected.detections or expected.findings
    images = [str(scan), tmp_path / "dicom", sitk.ReadImage(scan), nibabel.Nifti1Image(VOXELS, AFFINE)]
    for image in [*images, (floats, AFFINE), [(VOXELS[..., None], AFFINE)], (torch.tensor(floats[None]), AFFINE)]:
        assert get_values(model(image)) == get_values(expected)
    assert np.array_equal(floats, VOXELS) and set(tmp_path.rglob("*")) == before


@settings(max_examples=10)
@given(generate_grids())
def test_images_in_memory_have_the_grid_of_their_file(tmp_path_factory, grid):
    voxels = np.arange(np.prod(grid.shape), dtype=np.int16).reshape(grid.shape)
    geometry = grid.spacing, grid.affine[:3, 3], grid.affine[:3, :3] / grid.spacing
    path = write_image(tmp_path_factory.mktemp("grid") / "a.nii", voxels, *geometry)
    channels = [sitk.ReadImage(path), nibabel.load(path), (voxels, RAS_TO_LPS @ grid.affine), path]
    vector = sitk.Compose(channels[0], channels[0] + 1)
    for image, expected in ((channels, [voxels] * 4), (vector, [voxels, voxels + 1])):
        actual, actual_grid = read_channels(open_channels(image, None, len(expected)), len(expected), pytest.fail)
        assert np.array_equal(actual, expected) and actual_grid.is_close(grid)


@pytest.mark.parametrize(
    ("arguments", "keywords", "match"),
    [
        ((VOXELS,), {}, "without an affine"),
        ((VOXELS, AFFINE.T), {}, "last row"),
        ((VOXELS, np.eye(3)), {}, r"shape \[3, 3\]"),
        ((VOXELS, np.diag([1, 0, 1, 1])), {}, "zero or undefined spacing"),
        ((VOXELS[0], AFFINE), {}, "2 axes"),
        ((VOXELS * np.nan, AFFINE), {}, "NaN"),
        ((VOXELS > 0, AFFINE), {}, "type bool"),
        (([VOXELS, VOXELS], AFFINE), {}, "expected 1 channel"),
        ((VOXELS[None, ..., None][:, 0], AFFINE), {}, "first or last"),
        ((nibabel.Nifti1Image(VOXELS, AFFINE), AFFINE), {}, "its own geometry"),
        ((None,), {}, "NoneType"),
        (("missing.nii.gz",), {}, "does not exist"),
        ((VOXELS, AFFINE), {"case_id": "../a"}, "not a valid file name"),
        ((VOXELS, AFFINE), {"report": "text"}, "only scans"),
    ],
)
def test_invalid_input_is_refused(arguments, keywords, match):
    with pytest.raises(InputError, match=match):
        load_stored_model("nndetr")(*arguments, **keywords)


@pytest.mark.parametrize(
    ("run", "options"),
    [
        (RUNS / "nndetr", {"viewers": True, "nndetection": True}),
        (RUNS / "attention-unet/nnunet_3d_fullres", {"attention": True, "probabilities": True}),
        (TESTS_DIRECTORY / "stored_exports/format_1/attention-unet", {}),
        (RUNS / "ag-sononet", {"attention": True}),
    ],
    ids=["run", "nnunet", "export", "2d"],
)
def test_a_saved_result_equals_the_commands_files(run, options, scan, tmp_path):
    if run.name == "ag-sononet":
        Image.fromarray(PIXELS).save(scan := tmp_path / "a.png")
    paths = nnattn.predict(run, scan, out=tmp_path / "command", tta=False, device="cpu", **options)
    model = nnattn.load_model(copy := shutil.copytree(run, tmp_path / "model"), tta=False, device="cpu", **options)
    shutil.rmtree(copy)
    result = model(scan)
    scan.unlink()
    assert [path.name for path in result.save_outputs(tmp_path / "call")] == [path.name for path in paths]
    assert read_files(tmp_path / "call") == read_files(tmp_path / "command")
    assert [isinstance(network, torch.nn.Module) for network in model.networks] == [True] * bool(options)
    if "probabilities" in options:
        values = np.array(list(result.probabilities))
        assert np.allclose(np.sum(list(result.probabilities.values()), 0), 1, atol=0.01)
        saved = [nibabel.load(tmp_path / f"call/probabilities/a/{value}.nii.gz").get_fdata() for value in values]
        assert (values[np.argmax(saved, 0)] == result.labels).mean() > 0.99


def test_saving_replaces_neither_another_scans_result_nor_a_users_file(scan, tmp_path):
    model, out = load_stored_model("unet"), tmp_path / "out"
    for _ in range(2):
        model(VOXELS, AFFINE, case_id="a").save_outputs(out)
    with pytest.raises(InputError, match="another scan"):
        model(VOXELS + 1, AFFINE, case_id="a").save_outputs(out)
    (out / "scans.csv").write_text("annotated")
    with pytest.raises(InputError, match=r"scans\.csv: was edited"):
        model(scan).save_outputs(out)
    with pytest.raises(InputError, match="is an input"):
        model(nibabel.load(scan), case_id="a_0000").save_outputs(tmp_path)
    with pytest.raises(InputError, match="is part of the run"):
        model(scan).save_outputs(shutil.copytree(RUNS / "unet", tmp_path / "run"))


@pytest.mark.parametrize("name", ["nndetr", "unet", "sononet"])
def test_threads_get_their_own_results_and_share_one_directory(name, tmp_path):
    images = [PIXELS + n if name == "sononet" else (np.roll(VOXELS, n), AFFINE) for n in range(4)]
    model, state = load_stored_model(name), (torch.backends.cudnn.benchmark, torch.get_num_threads())
    with ThreadPoolExecutor(len(images)) as pool:
        results = list(pool.map(model, images))
        list(pool.map(lambda result: result.save_outputs(tmp_path), results))
    for image, result in zip(images, results):
        expected = model(image)
        assert (get_values(result), result.probabilities) == (get_values(expected), expected.probabilities)
    assert read_column(tmp_path / "scans.csv", "case") == sorted({result.case_id for result in results})
    assert len({result.case_id for result in results}) == len(images)
    assert (torch.backends.cudnn.benchmark, torch.get_num_threads()) == state


@pytest.mark.parametrize("name", ["nndetr", "unet", "ag-sononet"])
def test_a_result_draws_itself_and_keeps_no_input_alive(name):
    array = (PIXELS if name == "ag-sononet" else VOXELS).copy()
    result = load_stored_model(name)(array, None if array.ndim == 2 else AFFINE, case_id="<b>")
    reference = weakref.ref(array)
    gc.disable()  # a reference cycle would hold each scan until the collector runs
    try:
        del array
        assert reference() is None
    finally:
        gc.enable()
    page = pickle.loads(pickle.dumps(result))._repr_html_()
    assert "data:image/png" in page and "<b>&lt;b&gt;</b>" in page and len(repr(result)) < 150


def test_a_2d_system_takes_pixels_and_adds_saved_rows(tmp_path):
    model, out = load_stored_model("sononet"), tmp_path / "out"
    for directory, pixels in (("p1", PIXELS), ("p2", PIXELS // 2)):
        (tmp_path / directory).mkdir()
        Image.fromarray(pixels).save(tmp_path / directory / "a.png")
    expected = model(path := tmp_path / "p1/a.png")
    for image in (PIXELS, Image.open(path), sitk.ReadImage(path), nibabel.Nifti1Image(PIXELS.T, np.eye(4))):
        assert model(image).probabilities == expected.probabilities
    for result in (expected, model(PIXELS, case_id="=b"), expected):
        result.save_outputs(out)
    assert read_column(out / "scans.csv", "case") == ["=b", "a.png"] and "'=b" in (out / "scans.csv").read_text()
    with pytest.raises(InputError, match="another input"):
        model(tmp_path / "p2/a.png").save_outputs(out)
    with pytest.raises(InputError, match="another model"):
        load_stored_model("ag-sononet")(PIXELS).save_outputs(out)
    with pytest.raises(InputError, match="does not read it"):
        model(PIXELS, report="text")
