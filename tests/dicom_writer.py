"""Writing arrays as DICOM series, with pydicom alone. UIDs derive from names, so equal calls give equal files."""

import imagecodecs
import numpy as np
import pydicom
from pydicom import uid

ENCODERS = {
    uid.JPEGLosslessSV1: lambda plane: imagecodecs.jpeg8_encode(plane, lossless=True, bitspersample=16),
    uid.JPEGLSLossless: imagecodecs.jpegls_encode,
    uid.JPEG2000Lossless: lambda plane: imagecodecs.jpeg2k_encode(plane, codecformat="j2k", reversible=True),
}
SOP_CLASSES = {"CT": uid.CTImageStorage, "MR": uid.MRImageStorage, "PT": uid.PositronEmissionTomographyImageStorage}
ENHANCED_SOP_CLASSES = {"CT": uid.EnhancedCTImageStorage, "MR": uid.EnhancedMRImageStorage}
BIRTH_DATE = "19570413"


def derive_uid(*names):
    return uid.generate_uid(entropy_srcs=["/".join(map(str, names))])


def build_dataset(**elements):
    dataset = pydicom.Dataset()
    dataset.update(elements)
    return dataset


def write_object(path, sop_class, pixels=None, syntax=uid.ExplicitVRLittleEndian, **elements):
    """`pixels` is ([frames,] rows, columns). An element that is None is omitted."""
    dataset = pydicom.Dataset()
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    if pixels is not None:
        dataset.set_pixel_data(np.ascontiguousarray(pixels), "MONOCHROME2", 16)
    dataset.SOPClassUID, dataset.SOPInstanceUID = sop_class, derive_uid(path.name)
    elements = {"PatientID": "p7", "SeriesInstanceUID": "2.25.9", **elements}
    dataset.update({keyword: value for keyword, value in elements.items() if value is not None})
    if syntax == uid.RLELossless:
        dataset.compress(syntax, generate_instance_uid=False)
    elif syntax in ENCODERS:
        planes = np.ascontiguousarray(pixels).reshape(-1, *pixels.shape[-2:])
        dataset.PixelData = pydicom.encaps.encapsulate([bytes(ENCODERS[syntax](plane)) for plane in planes])
        dataset["PixelData"].VR = "OB"
    dataset.file_meta.TransferSyntaxUID = syntax
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def format_decimals(values):
    return [f"{value:.8g}" for value in np.ravel(values)]


def write_series(
    directory,
    voxels,
    affine=None,
    *,
    patient="P1",
    study="1",
    series="1",
    positions=None,
    enhanced=False,
    syntax=uid.ExplicitVRLittleEndian,
    **elements,
):
    """Write `voxels` (i, j, k), rounded to integers, and return the files in the order of k.

    `affine` maps indices to LPS. `positions` (k, 3) replaces its origin and third axis. With `enhanced`, one file holds
    the frames in a shuffled order, each with its own intercept. `elements` are further DICOM attributes by keyword.
    """
    voxels, affine = np.rint(voxels).astype(np.int32), np.eye(4) if affine is None else np.asarray(affine, float)
    spacing, count = np.linalg.norm(affine[:3, :3], axis=0), voxels.shape[2]
    positions = affine[:3, 3] + np.outer(range(count), affine[:3, 2]) if positions is None else positions
    intercept, modality = min(int(voxels.min()), -1024), elements.get("Modality", "CT")
    orientation = {"ImageOrientationPatient": format_decimals((affine[:3, :2] / spacing[:2]).T)}
    measures = {"PixelSpacing": format_decimals(spacing[1::-1]), "SliceThickness": format_decimals(spacing[2])}
    common = {
        "Modality": modality,
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "PatientID": patient,
        "PatientName": f"Secret^{patient}",
        "PatientBirthDate": BIRTH_DATE,
        "PatientSex": "F",
        "StudyID": "1",
        "StudyDate": "20240229",
        "StudyTime": "101500",
        "AccessionNumber": "ACC70413",
        "ReferringPhysicianName": "",
        "StudyInstanceUID": derive_uid(patient, study),
        "FrameOfReferenceUID": derive_uid(patient, study, "frame of reference"),
        "SeriesInstanceUID": derive_uid(patient, study, "series", series),
        "SeriesNumber": int(series) if str(series).isdecimal() else 1,
    }
    prefix = f"IM{common['SeriesInstanceUID'][-6:]}_"
    if enhanced:
        order = np.random.default_rng(0).permutation(count).tolist()
        groups = [
            build_dataset(
                PlanePositionSequence=[build_dataset(ImagePositionPatient=format_decimals(positions[k]))],
                PixelValueTransformationSequence=[build_dataset(RescaleSlope=1, RescaleIntercept=intercept - k)],
            )
            for k in order
        ]
        shared = build_dataset(
            PlaneOrientationSequence=[build_dataset(**orientation)], PixelMeasuresSequence=[build_dataset(**measures)]
        )
        pixels = np.stack([voxels[:, :, k].T - intercept + k for k in order]).astype(np.uint16)
        common |= {"SharedFunctionalGroupsSequence": [shared], "PerFrameFunctionalGroupsSequence": groups}
        common |= {"SOPInstanceUID": derive_uid(patient, study, series, "frames"), "InstanceNumber": 1}
        return [write_object(directory / prefix, ENHANCED_SOP_CLASSES[modality], pixels, syntax, **common | elements)]
    common |= {**orientation, **measures, "RescaleSlope": 1, "RescaleIntercept": intercept}
    paths = []
    for k, position in enumerate(positions):
        own = {"SOPInstanceUID": derive_uid(patient, study, series, k), "InstanceNumber": k + 1}
        own["ImagePositionPatient"] = format_decimals(position)
        pixels, path = (voxels[:, :, k].T - intercept).astype(np.uint16), directory / f"{prefix}{count - k}"
        paths.append(write_object(path, SOP_CLASSES[modality], pixels, syntax, **common | own | elements))
    return paths
