"""The data sets that ship as NIfTI files. Their scans and labels are linked, not copied."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from nnattn.converters.downloads import Download
from nnattn.converters.writing import ConvertedCase, SourceCase, write_dataset
from nnattn_core.data.objects import list_mask_values
from nnattn_core.errors import format_truncated_list
from nnattn_core.io.images import read_grid, read_mask, require_same_grid
from nnattn_core.progress import print_status

# nnDetection and the nnU-Net paper exclude these cases.
KITS19_EXCLUDED_CASES = [f"case_{number:05d}" for number in (15, 23, 37, 68, 125, 133)]
BTCV_ORGANS = [
    *("spleen", "right kidney", "left kidney", "gallbladder", "esophagus", "liver", "stomach", "aorta"),
    *("inferior vena cava", "portal and splenic vein", "pancreas", "right adrenal gland", "left adrenal gland"),
]


def convert_cada(download: Download) -> Path:
    """A130_L and A130_R are one patient. The test set's scans are named like the others, and have no masks."""
    scans, labels = download.find_nifti_files(r"/([^/]+)_orig"), download.find_nifti_files(r"/([^/]+)_labeledMasks")
    if unlabelled := sorted(scans.keys() - labels.keys()):
        print_status(f"Skipping the scans without a mask: {format_truncated_list(unlabelled)}")
    paired = _pair_files(download, {case: scans[case] for case in scans.keys() & labels.keys()}, labels, True)
    sources = [replace(source, patient=source.case.split("_")[0]) for source in paired]
    return write_dataset(download, sources, ["aneurysm"], has_instances=True, expected_case_count=109)


def convert_ribfrac(download: Download) -> Path:
    """All types of fracture are one class, so the tables of types are not needed."""
    sources = _pair_files(
        download,
        download.find_nifti_files(r"/(RibFrac\d+)-image"),
        download.find_nifti_files(r"/(RibFrac\d+)-label"),
        True,
    )
    return write_dataset(download, sources, ["fracture"], has_instances=True, expected_case_count=500)


def convert_kits19(download: Download) -> Path:
    scans, labels = (
        {
            case: path
            for case, path in download.find_nifti_files(rf"/(case_\d+)/{kind}").items()
            if case not in KITS19_EXCLUDED_CASES
        }
        for kind in ("imaging", "segmentation")
    )
    return write_dataset(
        download,
        _pair_files(download, scans, labels),
        ["kidney", "tumor"],
        has_instances=False,
        expected_case_count=204,
    )


def convert_btcv(download: Download) -> Path:
    labels = {f"img{number}": path for number, path in download.find_nifti_files(r"/label(\d+)").items()}
    sources = _pair_files(download, download.find_nifti_files(r"/(img\d+)"), labels)
    return write_dataset(download, sources, BTCV_ORGANS, has_instances=False, expected_case_count=30)


def find_decathlon_task(download: Download) -> Path:
    """Return the task's directory, which needs no conversion."""
    labelled = {path.parent.parent for path in download.files if path.parent.name == "labelsTr"}
    tasks = [path.parent for path in download.files if path.name == "dataset.json" and path.parent in labelled]
    if not tasks:
        download.report_missing(download.path, "dataset.json with labelsTr beside it")
    elif len(tasks) > 1:
        cause = f"holds {len(tasks)} tasks: {format_truncated_list([task.name for task in tasks])}"
        download.problems.add(download.path, cause, "give one task's directory or archive")
    download.problems.raise_any()
    return tasks[0]


def _pair_files(
    download: Download, scans: dict[str, Path], labels: dict[str, Path], has_instances: bool = False
) -> list[SourceCase]:
    for paths, other_paths, missing_kind in ((scans, labels, "label"), (labels, scans, "scan")):
        for case in sorted(paths.keys() - other_paths.keys()):
            download.report_missing(paths[case], missing_kind)
    return [
        SourceCase(
            case, case, [scans[case], labels[case]], partial(_read_case, scans[case], labels[case], has_instances)
        )
        for case in sorted(scans.keys() & labels.keys())
    ]


def _read_case(scan: Path, label: Path, has_instances: bool) -> ConvertedCase:
    """These challenges pair scan and label voxel by voxel, unless the headers show the same voxels reordered."""
    grid, label_grid = read_grid(scan), read_grid(label)
    has_same_grid = grid.is_equivalent(label_grid) or grid.has_same_centres(label_grid)
    if not has_same_grid and grid.shape != label_grid.shape:
        require_same_grid(label, label_grid, scan, grid)
    if not has_same_grid:
        print_status(f"Warning: the header of {label} differs from its scan's. Its voxels are put on the scan's grid.")
    elif not has_instances:
        return ConvertedCase(scan, label, grid)
    mask = read_mask(label)[0]
    return ConvertedCase(
        scan,
        label if has_same_grid else mask,
        grid,
        dict.fromkeys(list_mask_values(mask), 0) if has_instances else None,
    )
