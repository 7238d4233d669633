"""Grouping cases by patient."""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nnattn
from nnattn_core.data.patient_evidence import Evidence, group_cases
from nnattn_core.data.patients import infer_patients, read_evaluation_patients
from nnattn_core.errors import InputError
from tests.helpers import TESTS_DIRECTORY, TINY, write_blobs, write_json

CASES = [f"case_{index:02d}" for index in range(12)]
PAIRS = {frozenset(CASES[index : index + 2]) for index in range(0, 12, 2)}


def get_groups(patient_by_case):
    patients = set(patient_by_case.values())
    return {frozenset(case for case, actual in patient_by_case.items() if actual == patient) for patient in patients}


def read_groups(root, case_ids=CASES, pattern=None, **options):
    return get_groups(infer_patients(root, case_ids, pattern, **options).resolve_ambiguities().get_patient_by_case())


def write_rows(path, header, row="{case},x{patient}", cases=CASES):
    path.parent.mkdir(exist_ok=True)
    rows = [row.format(case=case, patient=index // 2, index=index) for index, case in enumerate(cases)]
    path.write_text("\n".join([header, *rows]))
    return path


def format_names(template, patient_count=6):
    return [template.format(p=p, v=v, letter="ab"[v], eye="LR"[v]) for p in range(patient_count) for v in range(2)]


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("patients.tsv", "case\tpatient", "{case}\t{patient}"),
        ("patient.csv", "Patient ID;File name", "{patient};imagesTr/{case}_0000.nii.gz"),
        ("raw_splitted/patients.csv", "case,patient", "{case},{patient}"),
        ("boxes.csv", "case,i_min,PatientID", "{case},3,{patient}"),
        ("metadata.csv", "Export\nscan,subject,patient_age", "{case}.nrrd,{patient},40"),
        ("Subjects.CSV", ",acquisition,participant_id", "{index},{case},{patient}"),
        ("clinical.csv", "case_id,MRN", "{case},00{patient}"),
    ],
)
def test_any_table_with_a_patient_column_counts(tmp_path, name, header, row):
    write_rows(tmp_path / name, header, row)
    assert read_groups(tmp_path) == PAIRS
    assert Path(name).name in infer_patients(tmp_path, CASES).describe_sources()[0]


@pytest.mark.parametrize("spellings", [("P1", "p1"), ("7", "7.0"), ("007", "7"), ("P-1", "P 01"), ("é1", "e\u03011")])
def test_two_spellings_are_one_patient(tmp_path, spellings):
    (tmp_path / "patients.csv").write_text("case,patient\na,{}\nb,{}\nc,NA\nd,1-11\ne,11-1".format(*spellings))
    assert read_groups(tmp_path, list("abcde")) == set(map(frozenset, ["ab", *"cde"]))


@pytest.mark.parametrize(
    "template",
    [
        "sub-0{p}_ses-{v}",
        "sub-x{p}/ses-{v}/anat",
        "patient00{p}_frame1{v}",
        "p0{p}/{v}.png",
        "images/p1/p100{p}/s{v}/0.jpg",
        "class{v}/Subject {p} ({v}).png",
        "A1{p}_visit{v}",
        "{p}_{eye}.jpeg",
    ],
)
def test_names_and_paths_show_the_patient(tmp_path, template):
    names = format_names(template)
    assert read_groups(tmp_path, names) == {frozenset(names[index : index + 2]) for index in range(0, 12, 2)}


@pytest.mark.parametrize(
    "template",
    ["hippocampus_{p}{v}", "site{p}_00{v}", "1.2.{p}.{v}", "images_00{p}/{p}{v}.png", "c{p}/{v}.png", "pt_{p}{v}"],
)
def test_other_names_neither_join_nor_rename_cases(tmp_path, template):
    names = format_names(template)
    patients = infer_patients(tmp_path, names, class_names=[f"c{index}" for index in range(6)])
    assert patients.resolve_ambiguities().get_patient_by_case() == {name: name for name in names}


@pytest.mark.parametrize("template", ["A1{p}_{v}", "case{p}/{v}.png", "01{p}{letter}", "visit{v}_1{p}", "B-{p}-00{v}"])
def test_an_ambiguous_name_is_resolved_by_a_pattern_or_by_the_users_splits(tmp_path, template):
    names = format_names(template)
    with pytest.raises(InputError, match=r"Are they of one patient\?"):
        read_groups(tmp_path, names)
    assert len(read_groups(tmp_path, names, ".+")) == 12
    patients = infer_patients(tmp_path, names)
    confirmed = patients.resolve_ambiguities([{"train": names[2:], "val": names[:2]}])
    assert len(get_groups(confirmed.get_patient_by_case())) == 6
    with pytest.raises(InputError):
        patients.resolve_ambiguities([{"train": names[1:], "val": names[:1]}])


@pytest.mark.parametrize(
    ("name", "header", "row", "message"),
    [
        ("labels.csv", "image,lesion_id", "{case},{patient}", "Does it name the patient"),
        ("labels.csv", "image,who", "{case},AB1{patient}", "Does it name the patient"),
        ("patients.csv", "scan,patient", "other{index},{patient}x", "no row matches a case"),
        ("patients.xls", "", "", "not a CSV"),
        ("patients.xlsx", "", "", "cannot be read as a workbook"),
        ("patients.csv", "case,patient\ncase_00,y", "{case},{patient}", "a second patient"),
    ],
)
def test_a_table_that_is_not_understood_stops_the_run(tmp_path, name, header, row, message):
    write_rows(tmp_path / name, header, row)
    with pytest.raises(InputError, match=message):
        read_groups(tmp_path)


def test_a_directory_that_the_case_id_omits_shows_the_patient(tmp_path):
    paths = {case: tmp_path / f"images/p{index // 2}/{case}.nii.gz" for index, case in enumerate(CASES)}
    assert read_groups(tmp_path, image_paths=paths) == PAIRS


def test_dataset_json_and_sidecars_name_patients(tmp_path):
    entries = [{"image": f"./imagesTr/{case}.nii.gz", "subject_id": index // 2} for index, case in enumerate(CASES)]
    assert read_groups(write_json(tmp_path / "listed/dataset.json", {"training": entries}).parent) == PAIRS
    for index, case in enumerate(CASES):
        write_json(tmp_path / f"{case}.json", {"PatientID": f"A{index // 2}", "PatientAge": 50})
    assert read_groups(tmp_path, image_paths={case: tmp_path / f"{case}.nii.gz" for case in CASES}) == PAIRS


def test_attributes_are_not_patients_and_a_table_may_not_omit_cases(tmp_path):
    write_rows(tmp_path / "clinical.csv", "case,patient_age,class_id,site", "{case},4{patient},{patient},S0{patient}")
    assert len(read_groups(tmp_path)) == 12
    write_rows(tmp_path / "patients.csv", "case,patient", cases=CASES[:-1])
    with pytest.raises(InputError, match="names no patient for case_11"):
        read_groups(tmp_path)


def test_a_finer_source_does_not_override_a_coarser_one(tmp_path):
    write_rows(tmp_path / "patients.csv", "case,patient", "{case},{index}")
    write_rows(tmp_path / "boxes.csv", "case,subject", "{case},{patient}")
    assert read_groups(tmp_path, pattern=".+") == PAIRS
    assert len(read_groups(tmp_path, duplicates=[CASES[1:3]])) == 5


@given(st.lists(st.dictionaries(st.sampled_from(CASES), st.sampled_from("abcdef")), max_size=4))
def test_cases_that_any_source_joins_have_one_patient(sources):
    patient_by_case = group_cases(CASES, [Evidence("source", ids) for ids in sources])
    for ids in sources:
        assert all(len({patient_by_case[case] for case in group}) == 1 for group in get_groups(ids))


def test_check_reports_its_sources_and_a_splits_file_may_not_divide_a_patient(tmp_path):
    data = write_blobs(tmp_path, 12)
    write_rows(data / "patients.tsv", "case\tsubject", "{case}\t{patient}")
    summary = nnattn.check(data)
    assert summary["patients"] == 6 and "patients.tsv" in summary["patient_sources"][0]
    write_json(data / "splits_final.json", [{"train": CASES[1:], "val": CASES[:1]}])
    with pytest.raises(InputError, match="on both sides"):
        nnattn.check(data)


def test_evaluation_uses_the_pattern_of_the_run(tmp_path):
    data = write_blobs(tmp_path / "data", 2)
    run = shutil.copytree(TESTS_DIRECTORY / "stored_runs/format_1/nndetr", tmp_path / "run")
    stored = json.loads((run / "run.json").read_text())
    write_json(run / "run.json", stored | {"request": stored["request"] | {"patient_pattern": r"case_(\d)"}})
    nnattn.predict(run, data / "imagesTr", out=tmp_path / "out", tta=False, device="cpu")
    assert len(get_groups(read_evaluation_patients(tmp_path / "out", data, CASES[:2]))) == 1


def test_evaluation_rejects_malformed_splits_that_would_resolve_an_ambiguity(tmp_path):
    (tmp_path / "patients.xls").touch()
    write_json(tmp_path / "splits_final.json", {"train": CASES[1:], "val": CASES[:1]})
    with pytest.raises(InputError, match="is not a list of folds"):
        read_evaluation_patients(tmp_path / "out", tmp_path, CASES)


def test_a_run_that_began_before_its_patients_were_read_keeps_its_folds(tmp_path, capsys):
    data, run = write_blobs(tmp_path / "data", 5), tmp_path / "run"
    options = {"out": run, "folds": 0, "steps": 1, "settings": TINY, "device": "cpu"}
    nnattn.train(data, **options)
    write_rows(data / "subjects.csv", "case,subject", "{case},same", CASES[:5])
    with pytest.raises(InputError, match="too few"):
        nnattn.train(data, **options)
    for name in (".nnattn_outputs", "predictions"):  # 0.2.0 wrote no checksums, accepted flags or thresholds
        shutil.rmtree(run / name)
    (run / "score_thresholds.json").unlink()
    write_json(run / "source.json", {"dataset": str(data), "patients": {case: case for case in CASES[:5]}})
    assert nnattn.train(data, **options)["cases"] == 1
    assert "on both sides of a fold" in capsys.readouterr().err
