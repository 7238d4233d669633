"""Convert public data sets from the layouts in which they are distributed."""

import pkgutil
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Converter:
    """`function` is imported on first use. `marker` identifies the converter in its output's .converter.json.

    `files` is a regular expression for the ends of the paths to unpack. `download` describes what to fetch.
    """

    function: str
    marker: str
    files: str
    download: str

    def convert(self, download: str | Path, out: str | Path) -> Path:
        """Return the converted data set. `download` is only read, and a repeated call resumes."""
        from nnattn.converters.downloads import open_download

        with open_download(Path(download), Path(out), self.marker, self.files, self.download) as unpacked:
            return pkgutil.resolve_name(f"{__name__}.{self.function}")(unpacked)


CONVERTERS = {
    "cada": Converter(
        "nifti_sets:convert_cada",
        "nifti_sets.cada",
        r"_(orig|labeledMasks)\.nii(\.gz)?",
        "the training images and mask images from cada.grand-challenge.org: "
        "A001_orig.nii.gz, A001_labeledMasks.nii.gz and so on",
    ),
    "ribfrac": Converter(
        "nifti_sets:convert_ribfrac",
        "nifti_sets.ribfrac",
        r"/RibFrac([1-9]\d?|[1-4]\d\d|500)-(image|label)\.nii(\.gz)?",
        "the images and labels of both training parts and the validation set from ribfrac.grand-challenge.org: "
        "RibFrac1-image.nii.gz, RibFrac1-label.nii.gz and so on",
    ),
    "kits19": Converter(
        "nifti_sets:convert_kits19",
        "nifti_sets.kits19",
        r"/case_00([01]\d|20)\d/(imaging|segmentation)\.nii(\.gz)?",
        "a clone of github.com/neheller/kits19, after `python -m starter_code.get_imaging` in it: "
        "data/case_00000/imaging.nii.gz, segmentation.nii.gz and so on",
    ),
    "lidc": Converter(
        "tcia:convert_lidc",
        "lidc.lidc",
        r"\.(dcm|xml)",
        "TCIA's collection LIDC-IDRI: the DICOM images, and the radiologists' annotations in LIDC-XML-only.zip",
    ),
    "decathlon": Converter(
        "nifti_sets:find_decathlon_task",
        "nifti_sets.decathlon",
        r"/(dataset\.json|(images|labels)Tr/[^/]+)",
        "one task from medicaldecathlon.com, such as Task03_Liver.tar: dataset.json, imagesTr and labelsTr",
    ),
    "btcv": Converter(
        "nifti_sets:convert_btcv",
        "nifti_sets.btcv",
        r"/(img|label)00([0-3]\d|40)\.nii(\.gz)?",
        "the abdomen's RawData.zip of Beyond the Cranial Vault, synapse.org project syn3193805: "
        "Training/img/img0001.nii.gz, Training/label/label0001.nii.gz and so on",
    ),
    "pancreas-ct": Converter(
        "tcia:convert_pancreas_ct",
        "pancreas_ct.pancreas_ct",
        r"(\.dcm|/label\d{4}\.nii(\.gz)?)",
        "TCIA's collection Pancreas-CT: the DICOM images, and the labels in TCIA_pancreas_labels-02-05-2017.zip",
    ),
}
