"""What the SEG, the RTSTRUCT and the SR of one scan share: its patient and study, references and codes."""

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

import highdicom
from highdicom.coding_schemes import CodingSchemeIdentificationItem
from pydicom import Dataset, uid
from pydicom.sr.coding import Code
from pydicom.valuerep import format_number_as_ds

from nnattn_core import __version__
from nnattn_core.files import compute_digest
from nnattn_core.io.dicom.files import translate_dicom_errors
from nnattn_core.io.dicom.findings import format_name
from nnattn_core.io.dicom.sequences import build_item
from nnattn_core.io.dicom.slice_stacks import SliceStack

if TYPE_CHECKING:
    from nnattn_core.io.dicom.series import Series

PRODUCT_NAME = "nnattn"
NOTICE = "Made by an algorithm, for research use only"
PRIVATE_SCHEME = "99NNATTN"
UTF_8 = "ISO_IR 192"
SERIES_NUMBERS = {"SEG": 9001, "RTSTRUCT": 9002, "SR": 9003}
ALGORITHM_FAMILY = Code("123110", "DCM", "Artificial Intelligence")


class ResultContext:
    """The source of one scan's results. A UID that an anonymiser removed is replaced by one derived from the series."""

    def __init__(self, series: "Series", model_name: str, class_names: Iterable[str]) -> None:
        self.series, self.stack = series, SliceStack.from_series(series)
        self.algorithm_name = format_name(f"{PRODUCT_NAME} {model_name}")
        self.series_uid = series.uid or derive_uid(series.id, "series")
        self.study_uid = series.study_uid or derive_uid(series.id, "study")
        self.frame_of_reference_uid = series.frame_of_reference_uid or derive_uid(series.id, "frame of reference")
        self._tracking_seed = uid.generate_uid(None)
        with translate_dicom_errors(series.frames[0].path):
            self.header = series.read_header()
            # highdicom looks up the patient and study modules by the SOP class, which may be private or absent.
            self.header.SOPClassUID, self.header.SOPInstanceUID = uid.CTImageStorage, self.series_uid
        # The source's own character set keeps the patient's name equal byte for byte, which a PACS may require.
        is_ascii = all(text.isascii() for text in (model_name, *class_names))
        self.character_set = self.header.get("SpecificCharacterSet") if is_ascii else UTF_8

    def create_instance(
        self, sop_class_uid: str, modality: str, transfer_syntax: str = uid.ExplicitVRLittleEndian
    ) -> Dataset:
        """Return the header of a new series in the source's study."""
        instance = highdicom.SOPClass(
            study_instance_uid=derive_uid(self.study_uid),  # replaced below; an anonymised UID may be invalid
            series_instance_uid=uid.generate_uid(None),
            series_number=SERIES_NUMBERS[modality],
            sop_instance_uid=uid.generate_uid(None),
            sop_class_uid=sop_class_uid,
            instance_number=1,
            modality=modality,
            transfer_syntax_uid=transfer_syntax,
            manufacturer=PRODUCT_NAME,
            manufacturer_model_name=self.algorithm_name,
            software_versions=__version__,
            device_serial_number="0",
            content_qualification="RESEARCH",
            coding_schemes=[CodingSchemeIdentificationItem(PRIVATE_SCHEME, name="Class names of an nnattn model")],
            series_description=f"{PRODUCT_NAME} {modality}, automatic, for research use only",
        )
        if self.character_set:
            instance.SpecificCharacterSet = self.character_set
        with translate_dicom_errors(self.series.frames[0].path):
            instance.copy_patient_and_study_information(self.header)
            for element in instance.iterall():  # decodes nested text by the source's character set
                if element.VR == "PN" and element.VM == 1:
                    element.value = element.value.decode()
        has_method = instance.get("DeidentificationMethod") or instance.get("DeidentificationMethodCodeSequence")
        if instance.get("PatientIdentityRemoved") == "YES" and not has_method:  # required, but anonymisers empty it
            instance.DeidentificationMethod = "Not stated in the source series"
        instance.StudyInstanceUID = self.study_uid
        instance.SeriesDate, instance.SeriesTime = instance.InstanceCreationDate, instance.InstanceCreationTime
        return instance

    def add_frame_of_reference(self, instance: Dataset) -> None:
        instance.FrameOfReferenceUID = self.frame_of_reference_uid
        instance.PositionReferenceIndicator = self.header.get("PositionReferenceIndicator")

    def build_instance_reference(self, slice_index: int) -> Dataset:
        frame = self.series.frames[slice_index]
        return build_item(
            ReferencedSOPClassUID=frame.sop_class_uid or uid.SecondaryCaptureImageStorage,
            ReferencedSOPInstanceUID=frame.sop_instance_uid or derive_uid(self.series.id, frame.path.name),
        )

    def build_frame_reference(self, slice_index: int) -> Dataset:
        reference = self.build_instance_reference(slice_index)
        if number := self.series.frames[slice_index].number:
            reference.ReferencedFrameNumber = number
        return reference

    @cached_property
    def instance_references(self) -> list[Dataset]:
        """One reference for each file of the series."""
        slice_indices = {frame.path: index for index, frame in enumerate(self.series.frames)}
        return [self.build_instance_reference(index) for index in slice_indices.values()]

    def get_tracking_uid(self, name: str) -> str:
        """Return the UID that identifies a segment or a finding in all three files."""
        return derive_uid(self._tracking_seed, name)


def derive_uid(*parts: str) -> str:
    return f"2.25.{int(compute_digest(*parts), 16)}"


def build_class_code(class_name: str) -> Code:
    """A class name is the user's free text, so its code is private."""
    return Code(compute_digest(class_name)[:16].upper(), PRIVATE_SCHEME, format_name(class_name))


def format_decimals(values: Iterable[float]) -> list[str]:
    """Return DS values, which have at most 16 characters."""
    return [format_number_as_ds(round(float(value), 9) + 0.0) for value in values]
