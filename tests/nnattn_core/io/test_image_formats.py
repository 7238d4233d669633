"""3D files: their values, their geometry, their integrity, and the outputs that overlay them."""

import bz2
import gzip
import os
import zlib
from itertools import product

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from nnattn_core.errors import InputError
from nnattn_core.geometry import RAS_TO_LPS, Grid
from nnattn_core.io.images import read_mask, read_scan, write_image
from tests.helpers import write_image as write_itk_image

VOXELS = np.random.default_rng(0).integers(0, 900, (6, 5, 4)).astype(np.int16)
LARGE_VOXELS = np.random.default_rng(1).integers(0, 900, (64, 64, 40)).astype(np.int16)  # beyond a 128 KiB buffer
AFFINE = np.array([[0, -0.7, 0, 30], [0.7, 0, 0, -40], [0, 0, -2.5, 50], [0, 0, 0, 1]])
SHIFTED_AFFINE = nibabel.affines.from_matvec(np.eye(3), [12, -8, 20]) @ AFFINE
NRRD_HEADER = "NRRD0004\ntype: short\ndimension: 3\nsizes: {} {} {}\nendian: little\n"
META_HEADER = "NDims = 3\nDimSize = {} {} {}\nElementType = MET_SHORT\n"


def write_nifti(path, sform=AFFINE, sform_code=1, qform_code=1, array=VOXELS, **fields):
    image = nibabel.Nifti1Image(array, None)
    image.header.set_qform(AFFINE, 1)
    image.header.set_sform(sform, 1)
    for name, value in {"sform_code": sform_code, "qform_code": qform_code, **fields}.items():
        image.header[name] = value
    nibabel.save(image, path)
    return path


def read_itk_affine(path):
    image = sitk.ReadImage(path, imageIO="NrrdImageIO" if path.suffix == ".nrrd" else "NiftiImageIO")  # skips probing
    return nibabel.affines.from_matvec(np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing(), image.GetOrigin())


@pytest.mark.parametrize("sform", [AFFINE, SHIFTED_AFFINE, np.eye(4)], ids=["equal", "shifted", "identity"])
def test_an_output_overlays_its_scan_in_itk_and_nibabel(tmp_path, sform):
    output_path = tmp_path / "output.nii.gz"
    for sform_code, qform_code, units in product((0, 1, 2, 4), (0, 1, 2), (0, 1, 3, 58)):
        path = write_nifti(tmp_path / "a.nii", sform, sform_code, qform_code, xyzt_units=units, descrip=b"private")
        _, grid = read_scan([path])
        write_image(output_path, (VOXELS > 400).astype(np.uint8), grid)
        itk_affine = read_itk_affine(path)
        assert read_itk_affine(output_path) == pytest.approx(itk_affine)
        assert nibabel.load(output_path).affine == pytest.approx(nibabel.load(path).affine)
        assert grid.spacing == pytest.approx(np.multiply([0.7, 0.7, 2.5], {1: 1e3, 3: 1e-3}.get(units, 1)))
        assert grid.get_itk_grid().is_close(Grid(VOXELS.shape, itk_affine))
        assert b"private" not in gzip.decompress(output_path.read_bytes())


def test_a_negative_pixdim_and_a_skewed_sform_survive_in_the_output(tmp_path):
    path = write_nifti(tmp_path / "a.nii", sform_code=0, pixdim=[1, -0.7, 0.7, 2.5, 1, 1, 1, 1])
    write_image(tmp_path / "output.nii", VOXELS, read_scan([path])[1])
    assert read_itk_affine(tmp_path / "output.nii") == pytest.approx(read_itk_affine(path))

    skewed = AFFINE + np.eye(4, k=2) * [0, 0, 0.2, 0]
    write_image(tmp_path / "output.nii", VOXELS, read_scan([write_nifti(path, skewed, 2, 0)])[1])
    assert nibabel.load(tmp_path / "output.nii").affine == pytest.approx(skewed)
    assert read_itk_affine(tmp_path / "output.nii")[:3, 3] == pytest.approx([-30, 40, 50])


def test_differing_forms_are_reported_and_a_label_may_follow_either(tmp_path):
    warnings = []
    _, grid = read_scan([write_nifti(tmp_path / "a.nii", SHIFTED_AFFINE, 2)], notify=warnings.append)
    assert "sform" in warnings[0]
    assert grid.affine == pytest.approx(RAS_TO_LPS @ SHIFTED_AFFINE)
    for affine in (AFFINE, SHIFTED_AFFINE):
        nibabel.save(nibabel.Nifti1Image(VOXELS, affine), tmp_path / "label.nii")
        assert np.array_equal(read_mask(tmp_path / "label.nii", Grid.from_json(grid.to_json()))[0], VOXELS)


@pytest.mark.parametrize(
    ("fields", "scale"),
    [
        ('space: left-posterior-superior\nspace directions: (1,0,0) (0,2,0) (0,0,3)\nspace units: "cm" "cm" "cm"', 10),
        ('spacings: 1 2 3\nunits: "µm" "microns" "um"', 1e-3),
        ("spacings: 1 2 3", 1),
    ],
)
def test_nrrd_units_are_converted_and_the_output_overlays_the_scan(tmp_path, fields, scale):
    path = tmp_path / "a.nrrd"
    path.write_bytes(f"{NRRD_HEADER.format(*VOXELS.shape)}{fields}\nencoding: raw\n\n".encode() + VOXELS.T.tobytes())
    _, grid = read_scan([path])
    assert grid.spacing == pytest.approx([scale, 2 * scale, 3 * scale])
    write_image(tmp_path / "output.nii", VOXELS, grid)
    assert read_itk_affine(tmp_path / "output.nii") == pytest.approx(read_itk_affine(path))


def test_an_unknown_nrrd_unit_is_refused(tmp_path):
    fields = 'space dimension: 3\nspace directions: (1,0,0) (0,1,0) (0,0,1)\nspace units: "ft" "ft" "ft"\nencoding: raw'
    (tmp_path / "a.nrrd").write_bytes(f"{NRRD_HEADER.format(*VOXELS.shape)}{fields}\n\n".encode() + VOXELS.tobytes())
    with pytest.raises(InputError, match=r"units.*ft"):
        read_scan([tmp_path / "a.nrrd"])


def build_compressed_file(suffix, corrupt):
    """With `corrupt`, four bytes are inserted into the voxels under the original checksum."""
    shape, compress, trailer_bytes = LARGE_VOXELS.shape, gzip.compress, 8
    header, payload = "", LARGE_VOXELS.T.tobytes()
    if suffix == ".nii.gz":
        payload = nibabel.Nifti1Image(LARGE_VOXELS, AFFINE).to_bytes()
    elif suffix == ".mgz":
        payload = nibabel.MGHImage(LARGE_VOXELS, AFFINE).to_bytes()
    elif suffix == ".nrrd":
        header = NRRD_HEADER.format(*shape) + "encoding: gzip\n\n"
    else:
        header = META_HEADER.format(*shape) + "CompressedData = True\nElementDataFile = LOCAL\n"
        compress, trailer_bytes = zlib.compress, 4
    stream = compress(payload)
    if corrupt:
        stream = compress(payload[:9000] + bytes(4) + payload[9000:])[:-trailer_bytes] + stream[-trailer_bytes:]
    return header.replace("ElementD", f"CompressedDataSize = {len(stream)}\nElementD").encode() + stream


@pytest.mark.parametrize("suffix", [".nii.gz", ".mgz", ".nrrd", ".mha"])
def test_a_wrong_checksum_is_refused(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    path.write_bytes(build_compressed_file(suffix, corrupt=False))
    assert np.array_equal(read_scan([path])[0][0], LARGE_VOXELS)
    path.write_bytes(build_compressed_file(suffix, corrupt=True))
    with pytest.raises(InputError, match="cannot be read"):
        read_scan([path])


def test_nifti_compression_follows_the_content(tmp_path):
    content = nibabel.Nifti1Image(VOXELS, AFFINE).to_bytes()
    for name, stored in (("a.nii.gz", content), ("b.nii", gzip.compress(content))):
        (tmp_path / name).write_bytes(stored)
        assert np.array_equal(read_scan([tmp_path / name])[0][0], VOXELS)


def test_mgz_has_the_grid_of_its_nifti_copy(tmp_path):
    nibabel.save(nibabel.MGHImage(VOXELS, AFFINE), tmp_path / "a.mgz")
    assert read_scan([tmp_path / "a.mgz"])[1].is_close(read_scan([write_nifti(tmp_path / "a.nii")])[1])


@pytest.mark.parametrize("detached", [False, True])
def test_nrrd_with_bzip2_is_read(tmp_path, detached):
    header = (NRRD_HEADER.format(*VOXELS.shape) + "spacings: 1 2 3\nencoding: bzip2\n").encode()
    path, stream = tmp_path / ("a.nhdr" if detached else "a.nrrd"), bz2.compress(VOXELS.T.tobytes())
    path.write_bytes(header + (b"data file: a.raw.bz2\n" if detached else b"\n" + stream))
    (tmp_path / "a.raw.bz2").write_bytes(stream)
    array, grid = read_scan([path])
    assert np.array_equal(array[0], VOXELS)
    assert grid.spacing.tolist() == [1, 2, 3]


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd"])
def test_upper_case_suffixes_and_names_that_are_not_utf8_are_read(tmp_path, suffix):
    path = write_itk_image(tmp_path / f"scans/a{suffix}", VOXELS)
    path = path.rename(path.with_name(f"A{suffix.upper()}"))
    assert np.array_equal(read_scan([path])[0][0], VOXELS)
    name = os.fsdecode(b"caf\xe9")
    path = path.parent.rename(tmp_path / name) / path.name
    assert np.array_equal(read_scan([path.rename(path.with_name(name + suffix))])[0][0], VOXELS)


@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("a.mhd", META_HEADER + "ElementDataFile = a.raw\n"),
        ("a.mhd", META_HEADER + "CompressedData = True\nElementDataFile = a.zraw\n"),
        ("a.nhdr", NRRD_HEADER + "encoding: raw\ndata file: a.raw\n"),
        ("a.nhdr", NRRD_HEADER + "encoding: gzip\ndata file: a.gz\n"),
    ],
)
def test_a_detached_header_that_claims_too_much_is_refused_before_reading(tmp_path, name, header):
    for data_name, compress in (("a.raw", bytes), ("a.zraw", zlib.compress), ("a.gz", gzip.compress)):
        (tmp_path / data_name).write_bytes(compress(bytes(240)))
    (tmp_path / name).write_text(header.format(1200, 1200, 1200))
    with pytest.raises(InputError, match="240 bytes, not 3,456,000,000"):
        read_scan([tmp_path / name])


@pytest.mark.parametrize("data_files", ["s%d.raw 0 3 1", "LIST\ns0.raw\ns1.raw\ns2.raw\ns3.raw"])
def test_a_header_may_name_one_file_for_each_slice(tmp_path, data_files):
    for index, plane in enumerate(VOXELS.T):
        (tmp_path / f"s{index}.raw").write_bytes(plane.tobytes())
    (tmp_path / "a.mhd").write_text(META_HEADER.format(*VOXELS.shape) + f"ElementDataFile = {data_files}\n")
    (tmp_path / "a.nhdr").write_text(NRRD_HEADER.format(*VOXELS.shape) + f"encoding: raw\ndata file: {data_files}\n")
    for name in ("a.mhd", "a.nhdr"):
        assert np.array_equal(read_scan([tmp_path / name])[0][0], VOXELS)
    (tmp_path / "s2.raw").unlink()
    with pytest.raises(InputError, match=r"s2\.raw"):
        read_scan([tmp_path / "a.mhd"])
