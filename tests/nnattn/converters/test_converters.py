"""Small files in the layout that each public data set ships in."""

import json
import shutil
import tarfile
import zipfile

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

import nnattn
from nnattn.converters import CONVERTERS
from nnattn_core.io.images import read_mask, read_scan
from tests.helpers import draw_boxes, write_image, write_json

SHAPE = (20, 16, 8)
BOXES = [[2, 3, 1, 6, 7, 3], [6, 3, 1, 9, 6, 3]]  # they touch


def generate_scan(seed):
    return np.random.default_rng(seed).integers(-900, -800, SHAPE).astype(np.int16)


def write_pair(image, label, seed, values=(1, 2), **label_header):
    write_image(image, generate_scan(seed), (0.7, 0.7, 2))
    write_image(label, draw_boxes(SHAPE, BOXES, values), **{"spacing": (0.7, 0.7, 2)} | label_header)


def move_into_zip(directory, archive):
    archive.parent.mkdir(exist_ok=True)
    shutil.make_archive(archive.with_suffix(""), "zip", directory.parent, directory.name)
    shutil.rmtree(directory)


def read_mtimes(directory):
    return {path: path.lstat().st_mtime_ns for path in directory.rglob("*")}


def convert_and_check(name, download, out):
    before = read_mtimes(download)
    dataset = CONVERTERS[name].convert(download, out)
    assert read_mtimes(download) == before
    return nnattn.check(dataset)


def count_objects(summary):
    return {row["label"]: row["objects"] for row in summary["classes"].values() if row["objects"]}


def write_series(directory, voxels, patient, uid, heights, rows=(0, 1, 0), modality="CT"):
    """Slice k is instance k + 1. The files' names say nothing of the order."""
    directory.mkdir(parents=True)
    for k, height in enumerate(heights):
        data = pydicom.Dataset()
        data.SOPClassUID, data.SOPInstanceUID = pydicom.uid.CTImageStorage, f"{uid}.{k + 1}"
        data.Modality, data.PatientID, data.SeriesInstanceUID, data.InstanceNumber = modality, patient, uid, k + 1
        data.ImagePositionPatient, data.ImageOrientationPatient = [-5, 7, height], [1, 0, 0, *rows]
        data.PixelSpacing, data.RescaleIntercept, data.RescaleSlope = [0.8, 0.7], -1024, 1
        data.set_pixel_data(
            np.ascontiguousarray(voxels[:, :, k].T + 1024), "MONOCHROME2", 16, generate_instance_uid=False
        )
        data.save_as(directory / f"1-{k * 5 % 11:03d}.dcm", enforce_file_format=True)


def test_cada_keeps_touching_aneurysms_apart_and_patients_together(tmp_path):
    raw = tmp_path / "cada"
    for seed, case in enumerate(["A001", "A003", "A130_L", "A130_R", "A133", "PA5"]):
        masks = raw / "CADA-Training_MaskImages-NIFTI"
        write_pair(raw / f"images/{case}_orig.nii.gz", masks / f"{case}_labeledMasks.nii.gz", seed)
        write_image(masks / f"{case}_masks.nii.gz", draw_boxes(SHAPE, BOXES, (1, 1)))
    write_image(raw / "test/A144_orig.nii.gz", generate_scan(9))
    summary = convert_and_check("cada", raw, tmp_path / "out")
    assert (summary["cases"], summary["patients"], count_objects(summary)) == (6, 5, {"aneurysm": 12})
    assert (tmp_path / "out/raw_splitted/imagesTr/PA5_0000.nii.gz").samefile(raw / "images/PA5_orig.nii.gz")


def test_ribfrac_is_read_from_its_archives(tmp_path):
    raw, images, labels = tmp_path / "ribfrac", tmp_path / "images/Part1", tmp_path / "labels/Part1"
    for number in (1, 20, 300, 421, 500):
        header = {"spacing": (1, 1, 1)} if number == 20 else {}
        write_pair(images / f"RibFrac{number}-image.nii.gz", labels / f"RibFrac{number}-label.nii.gz", number, **header)
    write_image(images / "RibFrac501-image.nii.gz", generate_scan(0))
    move_into_zip(images, raw / "ribfrac-train-images-1.zip")
    move_into_zip(labels, raw / "ribfrac-train-labels-1.zip")
    summary = convert_and_check("ribfrac", raw, tmp_path / "out")
    assert (summary["cases"], count_objects(summary)) == (5, {"fracture": 10})
    assert not list((tmp_path / "out").rglob("RibFrac501*"))


@pytest.fixture
def kits(tmp_path):
    for number in (0, 1, 15, 99, 100, 208, 209):
        directory = tmp_path / f"kits19/data/case_{number:05d}"
        write_pair(directory / "imaging.nii.gz", directory / "segmentation.nii.gz", number)
    write_image(tmp_path / "kits19/data/case_00210/imaging.nii.gz", generate_scan(210))
    return tmp_path / "kits19"


def test_kits19_has_the_cases_of_the_published_papers(kits, tmp_path):
    summary = convert_and_check("kits19", kits, tmp_path / "out")
    assert list(summary["names"]) == [f"case_{number:05d}" for number in (0, 1, 99, 100, 208, 209)]
    assert count_objects(summary) == {"kidney": 6, "tumor": 6}


def test_a_conversion_lists_every_fault_and_then_continues(kits, tmp_path):
    out, data = tmp_path / "out", kits / "data"
    (data / "case_00000/imaging.nii.gz").unlink()
    (data / "case_00001/imaging.nii.gz").write_text("a failed download")
    write_image(data / "case_00099/segmentation.nii.gz", np.zeros((3, 3, 3), np.uint8))
    with pytest.raises(nnattn.InputError) as caught:
        CONVERTERS["kits19"].convert(kits, out)
    assert len(caught.value.problems) == 3
    assert "get_imaging" in str(caught.value)
    with pytest.raises(nnattn.InputError, match=r"dataset\.json"):
        nnattn.check(out)
    label_mtimes = read_mtimes(out / "labelsTr")
    for number in (0, 1, 99):
        write_pair(data / f"case_{number:05d}/imaging.nii.gz", data / f"case_{number:05d}/segmentation.nii.gz", number)
    assert convert_and_check("kits19", kits, out)["cases"] == 6
    assert label_mtimes.items() < read_mtimes(out / "labelsTr").items()
    shutil.rmtree(data / "case_00209")
    assert convert_and_check("kits19", kits.rename(tmp_path / "moved"), out)["cases"] == 5


def test_a_directory_of_the_released_converter_is_continued(kits, tmp_path):
    write_json(tmp_path / "out/.converter.json", "nifti_sets.kits19")
    assert (CONVERTERS["kits19"].convert(kits, tmp_path / "out") / "dataset.json").exists()


def test_no_directory_of_the_user_is_written_into(kits, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/dataset.json").write_text("{}")
    for out, message in ((kits / "out", "only read"), (tmp_path / "mine", "not a conversion")):
        with pytest.raises(nnattn.InputError, match=message):
            CONVERTERS["kits19"].convert(kits, out)


@pytest.mark.parametrize("name", CONVERTERS)
def test_a_wrong_download_error_names_the_expected_one(name, tmp_path):
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw/all.7z").write_text("packed")
    with pytest.raises(nnattn.InputError, match="unpack it") as caught:
        CONVERTERS[name].convert(tmp_path / "raw", tmp_path / "out")
    assert CONVERTERS[name].download in str(caught.value)


def test_an_archive_cannot_write_outside_and_a_truncated_one_is_named(tmp_path):
    (raw := tmp_path / "raw").mkdir()
    with zipfile.ZipFile(raw / "a.zip", "w") as archive:
        archive.writestr("../../../img0001.nii.gz", "text")
    (raw / "b.zip").write_bytes((raw / "a.zip").read_bytes()[:40])
    with pytest.raises(nnattn.InputError, match=r"(?s)is outside its directory.*b\.zip: cannot be unpacked"):
        CONVERTERS["btcv"].convert(raw, tmp_path / "out")
    assert not list(tmp_path.rglob("*.nii.gz"))


def test_a_decathlon_task_is_unpacked_only_if_it_must_be(dataset, tmp_path):
    (raw := tmp_path / "raw").mkdir()
    (dataset / "imagesTr/._case_00.nii.gz").write_text("resource fork")
    with tarfile.open(raw / "Task001_Blobs.tar", "w") as archive:
        archive.add(dataset, dataset.name)
    assert nnattn.check(CONVERTERS["decathlon"].convert(raw / "Task001_Blobs.tar", tmp_path / "a"))["cases"] == 5
    task = dataset.rename(raw / dataset.name)
    assert CONVERTERS["decathlon"].convert(raw, tmp_path / "b") == task
    assert not list((tmp_path / "b").rglob("*.nii.gz"))
    shutil.copytree(task, raw / "Task002_More")
    with pytest.raises(nnattn.InputError, match="holds 2 tasks"):
        CONVERTERS["decathlon"].convert(raw, tmp_path / "b")


def test_btcv_names_its_organs(tmp_path):
    raw = tmp_path / "RawData"
    for n in (1, 10, 21, 39, 40):
        write_pair(raw / f"Training/img/img{n:04d}.nii.gz", raw / f"Training/label/label{n:04d}.nii.gz", n, (11, 13))
    write_image(raw / "Testing/img/img0061.nii.gz", generate_scan(61))
    move_into_zip(raw, tmp_path / "btcv/RawData.zip")
    assert count_objects(convert_and_check("btcv", tmp_path / "btcv", tmp_path / "out")) == {
        "pancreas": 5,
        "left adrenal gland": 5,
    }


def test_pancreas_labels_follow_the_slices_numbers_and_not_their_headers(tmp_path):
    raw, label = tmp_path / "tcia", draw_boxes(SHAPE, BOXES, (1, 1))
    for number in (1, 2, 3, 4, 82):
        case, rows = f"PANCREAS_{number:04d}", (0, (-1) ** number, 0)
        directory = raw / f"manifest-1/Pancreas-CT/{case}/11-24-2015-Pancreas-18957/Pancreas-99667"
        write_series(
            directory, np.where(label, 90, generate_scan(number)), case, f"1.2.{number}", -np.arange(8.0), rows
        )
    for number in (1, 2, 3, 4, 25, 82):
        write_image(raw / f"TCIA_pancreas_labels-02-05-2017/label{number:04d}.nii.gz", label)
    summary = convert_and_check("pancreas-ct", raw, tmp_path / "out")
    assert (summary["cases"], count_objects(summary)) == (5, {"pancreas": 5})
    for case, y in (("PANCREAS_0001", 7 - 3 * 0.8), ("PANCREAS_0002", 7 + 3 * 0.8)):
        image = sitk.ReadImage(tmp_path / f"out/imagesTr/{case}_0000.nii.gz")
        mask = read_mask(tmp_path / f"out/labelsTr/{case}.nii.gz")[0]
        assert np.array_equal(sitk.GetArrayFromImage(image).T == 90, mask)
        assert mask[image.TransformPhysicalPointToIndex((-5 + 2 * 0.7, y, -1))] == 1


def format_contour(z, low, high, inclusion="TRUE"):
    corners = [(low[0], low[1]), (high[0], low[1]), (high[0], high[1]), (low[0], high[1])] if low != high else [low]
    edges = "".join(f"<edgeMap><xCoord>{x}</xCoord><yCoord>{y}</yCoord></edgeMap>" for x, y in corners)
    return f"<roi><imageZposition>{z} </imageZposition><inclusion>{inclusion}</inclusion>{edges}</roi>"


def format_nodule(rating, *contours):
    rated = f"<characteristics><malignancy>{rating}</malignancy></characteristics>" if rating else ""
    return f"<unblindedReadNodule>{rated}{''.join(contours)}</unblindedReadNodule>"


def write_annotations(path, uid, *readers):
    sessions = "".join(f"<readingSession>{nodules}</readingSession>" for nodules in readers)
    header = f"<ResponseHeader><SeriesInstanceUid>{uid}</SeriesInstanceUid></ResponseHeader>"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'<LidcReadMessage xmlns="http://www.nih.gov">{header}{sessions}</LidcReadMessage>')


@pytest.fixture
def lidc(tmp_path):
    """Patient 1 has two scans, the second with a doubled slice and a missing one."""
    raw, even = tmp_path / "lidc", -2.0 * np.arange(8)
    big = (
        format_contour(-4, (1, 2), (9, 8)),
        format_contour(-4, (4, 4), (5, 5), "FALSE"),
        format_contour(-6, (1, 2), (5, 6)),
    )
    small, lone, dot = (
        format_contour(-12, (12, 1), (15, 5)),
        format_contour(0, (12, 9), (16, 13)),
        format_contour(0, (14, 11), (14, 11)),
    )
    readers = [
        format_nodule(5, *big) + format_nodule(5, small) + format_nodule(5, lone),
        format_nodule(5, small) + format_nodule(4, *big) + format_nodule(None, dot),
        format_nodule(3, format_contour(-4, (7, 6), (11, 11))),
        "",
    ]
    for n, patient in enumerate([1, 1, 2, 3, 4, 5]):
        name, heights = f"LIDC-IDRI-{patient:04d}", [0, -2, -2, -4, -6, -10, -12, -14] if n == 1 else even
        write_series(raw / f"LIDC-IDRI/{name}/study/{n}", generate_scan(n), name, f"1.3.{n}", heights)
        write_annotations(raw / f"tcia-lidc-xml/157/{158 + n}.xml", f"1.3.{n}", *readers)
    write_series(
        raw / "LIDC-IDRI/LIDC-IDRI-0002/study/dx", generate_scan(9), "LIDC-IDRI-0002", "1.4", [0, 1], modality="DX"
    )
    write_annotations(raw / "161-resubmitted-correction-3-9-12.xml", "1.3.3", "", "", "", "")
    move_into_zip(raw / "tcia-lidc-xml", raw / "LIDC-XML-only.zip")
    return raw


def test_lidc_nodules_are_what_two_readers_agree_on(lidc, tmp_path):
    summary, labels = convert_and_check("lidc", lidc, tmp_path / "out"), tmp_path / "out/raw_splitted/labelsTr"
    assert (summary["cases"], summary["patients"], summary["empty_cases"]) == (6, 5, 1)
    assert count_objects(summary) == {"benign": 5, "malignant": 5}
    assert json.loads((labels / "LIDC-IDRI-0002.json").read_text()) == {"instances": {"1": 1, "2": 0}}
    boxes = [[2, 3, 5, 9, 8, 6], [4, 4, 5, 6, 6, 6], [2, 3, 4, 5, 6, 5], [13, 2, 1, 15, 5, 2]]
    for case in ("LIDC-IDRI-0001a", "LIDC-IDRI-0001b"):
        assert np.array_equal(read_mask(labels / f"{case}.nii.gz")[0], draw_boxes(SHAPE, boxes, [1, 0, 1, 2]))
    (voxels,), grid = read_scan([labels.with_name("imagesTr") / "LIDC-IDRI-0001b_0000.nii.gz"])
    assert grid.affine[:3] == pytest.approx(np.array([[0.7, 0, 0, -5], [0, 0.8, 0, 7], [0, 0, 2, -14]]))
    assert np.array_equal(voxels[:, :, 6], generate_scan(1)[:, :, 1])
    assert voxels[:, :, 3] == pytest.approx(generate_scan(1)[:, :, 4:6].mean(2), abs=0.5)


def test_lidc_refuses_missing_slices_and_missing_readings(lidc, tmp_path):
    for name in ("1-000.dcm", "1-005.dcm"):
        (lidc / "LIDC-IDRI/LIDC-IDRI-0002/study/2" / name).unlink()
    write_series(lidc / "LIDC-IDRI/LIDC-IDRI-0009/study/9", generate_scan(9), "LIDC-IDRI-0009", "1.3.9", [0, 1])
    with pytest.raises(nnattn.InputError, match=r"(?s)has no XML file.*z = 0 mm, where its scan has no slice"):
        CONVERTERS["lidc"].convert(lidc, tmp_path / "out")


def test_a_corrected_label_survives_another_conversion(kits, tmp_path):
    out = CONVERTERS["kits19"].convert(kits, tmp_path / "out")
    label = next(out.rglob("labelsTr/case_00000.nii.gz"))
    label.unlink()
    corrected = write_image(label, draw_boxes(SHAPE, BOXES[:1], [1])).read_bytes()
    write_image(next(kits.rglob("case_00000/imaging.nii.gz")), generate_scan(5), (0.7, 0.7, 2))
    with pytest.raises(nnattn.InputError, match=r"case_00000\.nii\.gz: .*would be replaced"):
        CONVERTERS["kits19"].convert(kits, out)
    assert label.read_bytes() == corrected
