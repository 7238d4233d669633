"""Writes structure sets as another tool would. It shares no code with nnattn's readers or writers."""

import json
import re

import nibabel
import numpy as np
import pydicom
from pydicom import uid
from skimage.measure import find_contours

from tests.dicom_writer import build_dataset, write_series


def trace_contours(mask, affine):
    """Return the contours of each slice in LPS, by marching squares. A hole is a nested contour."""
    return [
        nibabel.affines.apply_affine(affine, np.column_stack([contour[:-1] - 1, np.full(len(contour) - 1, index)]))
        for index in np.flatnonzero(mask.any((0, 1)))
        for contour in find_contours(np.pad(mask[:, :, index], 1), 0.5)
    ]


def write_structure_set(path, image_paths, contours_by_name, geometric_type="CLOSED_PLANAR", references=True):
    """A contour is an array (N, 3) in LPS, or a pair of its geometric type and such an array."""
    images = [pydicom.dcmread(image_path, stop_before_pixels=True) for image_path in image_paths]
    first, numbered = images[0], list(enumerate(contours_by_name.items(), 11))
    dataset = build_dataset(
        SpecificCharacterSet="ISO_IR 192",
        SOPClassUID=uid.RTStructureSetStorage,
        SOPInstanceUID=uid.generate_uid(entropy_srcs=[first.SeriesInstanceUID, path.name]),
        SeriesInstanceUID=uid.generate_uid(entropy_srcs=[first.SeriesInstanceUID, path.name, "series"]),
        Modality="RTSTRUCT",
        StructureSetLabel="Plan",
        **{keyword: first.get(keyword) for keyword in ("PatientID", "PatientName", "StudyInstanceUID")},
        StructureSetROISequence=[
            build_dataset(ROINumber=number, ROIName=name, ReferencedFrameOfReferenceUID=first.FrameOfReferenceUID)
            for number, (name, _) in numbered
        ],
        ROIContourSequence=[
            build_dataset(
                ReferencedROINumber=number,
                ContourSequence=[create_contour(contour, geometric_type) for contour in contours],
            )
            for number, (_, contours) in reversed(numbered)
        ],
        RTROIObservationsSequence=[build_dataset(ReferencedROINumber=number) for number, _ in numbered],
    )
    if references:
        instances = [
            build_dataset(ReferencedSOPClassUID=image.SOPClassUID, ReferencedSOPInstanceUID=image.SOPInstanceUID)
            for image in images
        ]
        series = build_dataset(SeriesInstanceUID=first.SeriesInstanceUID, ContourImageSequence=instances)
        study = build_dataset(ReferencedSOPInstanceUID=first.StudyInstanceUID, RTReferencedSeriesSequence=[series])
        dataset.ReferencedFrameOfReferenceSequence = [
            build_dataset(FrameOfReferenceUID=first.FrameOfReferenceUID, RTReferencedStudySequence=[study])
        ]
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, implicit_vr=True, enforce_file_format=True)
    return path


def create_contour(contour, geometric_type):
    geometric_type, points = contour if isinstance(contour, tuple) else (geometric_type, contour)
    item = build_dataset(ContourGeometricType=geometric_type, NumberOfContourPoints=len(points))
    text = "\\".join(f"{value:.2f}" for value in np.ravel(points))
    item.add_new("ContourData", "OB", (text + " " * (len(text) % 2)).encode())  # with implicit VRs, it is read as DS
    return item


def write_export(dataset, output_directory, case_ids=None):
    """Write a one-channel nnU-Net or Decathlon `dataset` as a series and a structure set for each case."""
    description = json.loads((dataset / "dataset.json").read_text())
    pairs = [(key, value) if isinstance(value, str) else (value, key) for key, value in description["labels"].items()]
    names = {int(value): name for value, name in pairs if int(value)}
    modality = "CT" if (description.get("channel_names") or description["modality"])["0"] == "CT" else "MR"
    for image_path in sorted(dataset.glob("imagesTr/*.nii.gz")):
        case_id = re.sub(r"(_0000)?\.nii\.gz$", "", image_path.name)
        if case_ids is not None and case_id not in case_ids:
            continue
        image = nibabel.load(image_path)
        labels = np.asanyarray(nibabel.load(dataset / "labelsTr" / f"{case_id}.nii.gz").dataobj)
        affine, directory = np.diag([-1, -1, 1, 1]) @ image.affine, output_directory / case_id
        voxels = np.asanyarray(image.dataobj)
        image_paths = write_series(
            directory / "images", voxels, affine, patient=case_id, study=case_id, series=case_id, Modality=modality
        )
        contours = {name: trace_contours(labels == value, affine) for value, name in names.items()}
        write_structure_set(directory / "structures" / "RS.dcm", image_paths, contours)
    return output_directory
