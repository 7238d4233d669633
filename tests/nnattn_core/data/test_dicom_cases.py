"""From a DICOM tree to cases: the choice of series, the pairing of labels, case ids and patients."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import nnattn
from nnattn_core.data.dicom_cases import read_labelled_cases, read_reference_cases
from nnattn_core.data.patients import infer_patients
from nnattn_core.data.prediction_inputs import find_prediction_scans
from nnattn_core.data.series_selection import SeriesChoice
from nnattn_core.errors import InputError, Problems
from nnattn_core.io.dicom.index import index_tree
from nnattn_core.io.images import read_scan
from nnattn_core.io.unused import collect_unused
from tests.dicom_export import write_structure_set
from tests.dicom_writer import write_series

VOXELS = np.random.default_rng(0).integers(0, 200, (8, 8, 3))
CONTOURS = {"lesion": [np.array([[1.5, 1.5, 1], [4.5, 1.5, 1], [4.5, 4.5, 1], [1.5, 4.5, 1]])]}
DESCRIPTIONS = {2: "T1", 3: "T1 post-contrast", 4: "Ax T2_FLAIR", 5: "3-plane Localizer"}


def write_study(directory, patient="P1"):
    """Each series' voxels equal its number."""
    return {
        n: write_series(directory, VOXELS * 0 + n, patient=patient, series=n, Modality="MR", SeriesDescription=text)
        for n, text in DESCRIPTIONS.items()
    }


def read_numbers(channels):
    return read_scan(channels)[0][:, 0, 0, 0].tolist()


def find_scans(inputs, selectors=(), channel_count=None, **options):
    inputs = inputs if isinstance(inputs, list) else [inputs]
    choice = SeriesChoice(selectors, **options)
    return find_prediction_scans(inputs, channel_count or len(selectors) or 1, False, choice=choice)


def read_cases(root, selectors=None):
    result = read_labelled_cases(root, selectors, problems := Problems())
    problems.raise_any()
    return result


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    write_study(directory := tmp_path_factory.mktemp("study"))
    return directory


@pytest.mark.parametrize(
    ("selectors", "expected"),
    [
        (["t1"], [[2]]),
        (["t2 flair"], [[4]]),
        (["T1*contrast"], [[3]]),
        (["3"], [[3]]),
        (["dwi|flair"], [[4]]),
        (["flair", "T1"], [[4, 2]]),
        (["all"], [[2], [3], [4]]),
    ],
)
def test_the_setting_chooses_series(study, selectors, expected):
    assert sorted(map(read_numbers, find_scans(study, selectors).values())) == expected


@pytest.mark.parametrize(
    ("selectors", "message"),
    [((), "3 series that could be"), (["MR"], "3 series that match"), (["9"], "no series"), (["2", "T1"], "several")],
)
def test_an_undecided_study_fails_alone_and_shows_its_series(study, selectors, message):
    (channels,) = find_scans(study, selectors).values()
    with pytest.raises(InputError, match=rf"(?s){message}.*'T1 post-contrast', 8 x 8 x 3.*--set series"):
        read_scan(channels)


def test_inputs_may_be_series_directories_slices_or_a_dicomdir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = [write_series(Path(f"s{n}"), VOXELS * 0 + n, series=n) for n in (1, 2)]
    Path("s1/DICOMDIR").touch()
    assert sorted(map(read_numbers, find_scans([Path("s1"), Path("s2")]).values())) == [[1], [2]]
    for inputs in (paths[0], [Path("s1/DICOMDIR")]):
        assert [len(series.frames) for (series,) in find_scans(inputs).values()] == [3]
    assert list(find_scans(Path(), ["2"])) == ["s2"]


def test_the_modalities_of_a_model_choose_its_channels(tmp_path):
    write_series(tmp_path / "a", VOXELS * 0 + 1, series=1, Modality="PT")
    write_series(tmp_path / "a", VOXELS * 0 + 2, series=2)
    write_study(tmp_path / "b", "P2")
    with collect_unused() as messages:
        assert list(map(read_numbers, find_scans(tmp_path, channel_names=["CT"]).values())) == [[2]]
    assert "5 DICOM series" in messages[0]
    assert list(map(read_numbers, find_scans(tmp_path, (), 2, channel_names=["CT", "PET"]).values())) == [[2, 1]]


def test_channels_of_one_shape_are_resampled_onto_the_first(tmp_path):
    shifted = np.eye(4)
    shifted[0, 3] = 2
    write_series(tmp_path, VOXELS, series=1)
    write_series(tmp_path, VOXELS, shifted, series=2)
    (channels,) = find_scans(tmp_path, ["1", "2"]).values()
    assert np.array_equal(read_scan(channels)[0][1, 2:], VOXELS[:-2])


def test_a_label_chooses_its_series_and_the_setting_overrides_it(tmp_path):
    write_structure_set(tmp_path / "elsewhere/RS", write_study(tmp_path / "images")[3], CONTOURS)
    write_study(tmp_path / "unlabelled", "P2")
    result = read_cases(tmp_path)
    assert ([read_numbers(case.channels) for case in result.cases], result.channels) == ([[3]], ["MR"])
    assert find_scans(tmp_path)[result.cases[0].id] == list(result.cases[0].channels)
    (case,) = read_cases(tmp_path, ["flair", "2"]).cases
    assert (read_numbers(case.channels), case.structures[0].list_names()) == ([4, 2], ["lesion"])
    (scored,) = read_reference_cases(tmp_path, [case.id], Problems()).cases
    assert (scored.id, scored.structures) == (case.id, case.structures)


def test_a_label_without_references_needs_one_series_in_its_frame_of_reference(tmp_path):
    write_structure_set(tmp_path / "RS", write_series(tmp_path, VOXELS), CONTOURS, references=False)
    assert len(read_cases(tmp_path).cases) == 1
    write_series(tmp_path, VOXELS, series=2)
    with pytest.raises(InputError, match="2 series that could be the scan"):
        read_cases(tmp_path)


def test_uids_that_all_patients_share_mix_neither_slices_nor_labels(tmp_path):
    shared = {"SeriesInstanceUID": "2.25.1", "FrameOfReferenceUID": "2.25.2"}
    for n in range(2):
        positions = [[0, 0, k + n / 2] for k in range(3)]
        paths = write_series(tmp_path / str(n), VOXELS * 0 + n, patient=f"P{n}", positions=positions, **shared)
        write_structure_set(tmp_path / f"RS{n}", paths, {f"lesion{n}": CONTOURS["lesion"]}, references=False)
    cases = read_cases(tmp_path).cases
    pairs = [(*read_numbers(case.channels), *(item.names for item in case.structures)) for case in cases]
    assert sorted(pairs) == [(0, ("lesion0",)), (1, ("lesion1",))]


def test_a_label_whose_series_is_absent_is_named(tmp_path, capsys):
    write_structure_set(tmp_path / "RS1", write_series(tmp_path / "a", VOXELS), CONTOURS)
    write_series(tmp_path / "b", VOXELS, series=2)
    shutil.rmtree(tmp_path / "a")
    with pytest.raises(InputError, match=r"(?s)RS1: this RTSTRUCT refers to a series that is absent.*export that"):
        read_cases(tmp_path)
    assert list(find_scans(tmp_path)) == ["b"]
    assert "RS1: this RTSTRUCT refers to a series that is absent" in capsys.readouterr().err


def test_labelled_series_of_two_modalities_need_the_setting(tmp_path):
    for patient, modality in (("P1", "CT"), ("P2", "MR")):
        paths = write_series(tmp_path, VOXELS, patient=patient, Modality=modality)
        write_structure_set(tmp_path / patient, paths, CONTOURS)
    with pytest.raises(InputError, match="several modalities"):
        read_cases(tmp_path)
    result = read_cases(tmp_path, ["CT"])
    assert (len(result.cases), result.channels) == (1, ["CT"])


def test_a_tree_without_labels_is_not_taken_for_classes_of_images(tmp_path):
    for patient in ("P1", "P2"):
        write_series(tmp_path / patient, VOXELS, patient=patient)
    with pytest.raises(InputError, match="no RTSTRUCT or SEG"):
        nnattn.check(tmp_path)


@pytest.mark.parametrize(
    ("directory", "expected"),
    [
        ("p2/CT", "p2_CT"),
        ("case_003", "case_003"),
        ("1.2.840.5", "1.2.840.5"),
        ("Smith/CT", None),
        ("Li/CT", None),
        ("ab12/CT", None),
        ("1957-04-13", None),
    ],
)
def test_a_directory_names_its_case_only_if_it_cannot_name_the_patient(tmp_path, directory, expected):
    write_series(tmp_path / directory, VOXELS, PatientID="AB-012", PatientName="Li^Na")
    digest = index_tree(tmp_path).series[0].id
    assert list(find_scans(tmp_path)) == [expected or digest]
    assert list(find_scans(tmp_path / directory, was_trained_on_dicom=True)) == [digest]


@pytest.mark.parametrize(
    ("directory", "patient_name", "is_kept"),
    [
        ("tilted lesion", "Doe^Jane", True),
        ("Prüfung", "", True),
        ("JDoe", "Doe^Jane", False),
        ("mrnAB012", "Doe^Jane", False),
        ("lesion 1950-03-12", "Doe^Jane", False),
        ("Mueller", "Müller^Jan", False),
        ("Smith/CT", "Anonymous", False),
    ],
)
def test_an_input_or_its_child_keeps_any_name_that_is_not_the_patients(tmp_path, directory, patient_name, is_kept):
    fields = {"PatientID": "AB-012", "PatientName": patient_name, "SpecificCharacterSet": "ISO_IR 192"}
    write_series(tmp_path / directory, VOXELS, **fields)
    assert list(find_scans(tmp_path)) == [directory if is_kept else index_tree(tmp_path).series[0].id]


def test_cases_named_after_their_directories_pair_with_their_labels(tmp_path):
    for name in ("p1", "p2"):
        paths = write_series(tmp_path / name / "CT", VOXELS, patient=f"MRN{name}")
        write_structure_set(tmp_path / "labels" / name, paths, CONTOURS)
    scans = find_scans([tmp_path / "p1/CT", tmp_path / "p2/CT"])
    cases = read_reference_cases(tmp_path, scans, Problems()).cases
    assert {case.id: list(case.channels) for case in cases} == scans
    assert scans.keys() == {"p1_CT", "p2_CT"}


@pytest.mark.parametrize(
    ("template", "patient_id", "pattern"),
    [("CD{study}{n}/PAT1", "MRN{n}", None), ("patient{n}/{study}", "ANON", None), ("{n}x{study}", "", "^(.+)x")],
)
def test_the_scans_of_a_patient_are_grouped_under_no_identifying_name(tmp_path, template, patient_id, pattern):
    for n in range(3):
        for study in "ab":
            directory = tmp_path / template.format(n=n, study=study)
            write_series(directory, VOXELS[..., :2] * 0 + n, patient=n, study=study, PatientID=patient_id.format(n=n))
    scans = {series.id: series for series in index_tree(tmp_path).series}
    patients = infer_patients(tmp_path, list(scans), pattern, image_paths=scans).resolve_ambiguities()
    pairs = {(*read_numbers([scans[case]]), patient) for case, patient in patients.get_patient_by_case().items()}
    assert len(pairs) == len({patient for _, patient in pairs}) == 3
    assert {patient for _, patient in pairs} <= scans.keys()
