"""nnattn replaces only files that it wrote and that are unchanged, and never reads its outputs as inputs."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import nnattn
from nnattn_core import files
from nnattn_core.data.prediction_inputs import find_prediction_scans
from nnattn_core.errors import InputError
from nnattn_core.io.tables import read_table
from nnattn_core.outputs import OutputDirectory, exclude_outputs
from nnattn_core.outputs.record import RECORD_NAME, OutputRecord
from tests.dicom_writer import write_series
from tests.helpers import TESTS_DIRECTORY, TINY, write_blobs, write_image

RUNS = TESTS_DIRECTORY / "stored_runs/format_1"
TABLES = ("detections.csv", "findings.csv", "scans.csv")


def predict_with_stored_run(model, inputs, out, **options):
    return nnattn.predict(RUNS / model, inputs, out=out, device="cpu", tta=False, **options)


def write_scan(path, seed=0):
    return write_image(path, np.random.default_rng(seed).normal(100, 30, (16, 16, 12)).astype(np.int16))


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and RECORD_NAME not in path.parts)
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def write_staged_text(directory, text, names=("a.txt",), inputs=(), **options):
    with OutputDirectory(directory, inputs).stage_files(**options) as staging:
        for name in names:
            files.write_text(staging / name, text)


def convert_to_release_0_2_0(directory):
    """That release wrote no record, and fewer keys and columns."""
    shutil.rmtree(directory / RECORD_NAME)
    (directory / "findings.csv").unlink()
    (directory / "scans.csv").unlink()
    if (table := directory / "detections.csv").exists():
        table.write_text("".join(line.rsplit(",", 4)[0] + "\n" for line in table.read_text().splitlines()))
        content = json.loads((directory / "a.json").read_text())
        content["detections"] = [dict(list(entry.items())[:7]) for entry in content["detections"]]
        files.write_json(directory / "a.json", dict(list(content.items())[:5]))


def assert_refused(directory, match, function, *arguments, **options):
    before = read_files(directory)
    with pytest.raises(InputError, match=match):
        function(*arguments, **options)
    assert read_files(directory) == before


def test_an_unchanged_output_is_replaced_also_in_a_copied_directory(tmp_path):
    write_staged_text(tmp_path / "out", "old", ["a.txt", "maps/a/1.txt"])
    copy = shutil.copytree(tmp_path / "out", tmp_path / "copy", copy_function=shutil.copyfile)
    write_staged_text(copy, "new", obsolete=["maps/a/1.txt"])
    assert read_files(copy) == {"a.txt": b"new"}


@pytest.mark.parametrize("obstacle", ["edited", "not written by", "an input", "symlink", "needs a directory"])
def test_one_conflict_prevents_all_staged_files(tmp_path, obstacle):
    write_staged_text(tmp_path, "old", ["a.txt", *["maps/b.txt"] * (obstacle in ("edited", "an input"))])
    path = tmp_path / ("maps" if obstacle == "needs a directory" else "maps/b.txt")
    path.parent.mkdir(exist_ok=True)
    if obstacle == "symlink":
        path.symlink_to(tmp_path / "missing")
    elif obstacle != "an input":
        path.write_text("own")
    inputs, match = [path] * (obstacle == "an input"), obstacle.replace("symlink", "not written by")
    assert_refused(tmp_path, match, write_staged_text, tmp_path, "new", ["a.txt", "maps/b.txt"], inputs)
    write_staged_text(tmp_path, "new", inputs=inputs, obsolete=["maps/b.txt"])
    assert os.path.lexists(path)


@pytest.mark.parametrize("rename_count", range(4))
def test_a_command_killed_at_any_rename_can_be_repeated(tmp_path, monkeypatch, rename_count):
    write_staged_text(tmp_path, "old", ["a.txt", "b.txt"])
    rename, remaining = Path.replace, iter(range(rename_count))

    def rename_or_stop(source, destination):
        if next(remaining, None) is None:
            raise KeyboardInterrupt
        return rename(source, destination)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", rename_or_stop)
        write_staged_text(tmp_path, "killed", ["a.txt", "b.txt"])
    write_staged_text(tmp_path, "new", ["a.txt", "b.txt"])
    assert read_files(tmp_path) == {"a.txt": b"new", "b.txt": b"new"}


def test_only_our_abandoned_temporary_files_are_removed(tmp_path):
    staging = tmp_path / RECORD_NAME / files.make_partial_name()
    staging.mkdir(parents=True)
    (tmp_path / ".partial-notes").touch()
    for path in (staging, tmp_path / ".partial-notes"):
        os.utime(path, (0, 0))
    OutputDirectory(tmp_path).remove_partials()
    assert not staging.exists() and (tmp_path / ".partial-notes").exists()


def test_a_unet_preserves_scans_and_corrections_in_its_output_directory(tmp_path):
    scan, out = write_scan(tmp_path / "a.nii.gz"), tmp_path / "out"
    predict_with_stored_run("attention-unet", scan, out, attention=True)
    assert exclude_outputs([scan, *out.rglob("*.nii.gz")]) == [scan]
    assert_refused(out, "contains no scan", predict_with_stored_run, "attention-unet", out, out)
    user_scan = write_scan(out / "b.nii.gz", 1)
    for inputs in (user_scan, out):
        assert_refused(out, "b.nii.gz: is an input", predict_with_stored_run, "attention-unet", inputs, out)
    assert [path.name for path in predict_with_stored_run("attention-unet", out, tmp_path / "other")] == ["b.nii.gz"]
    write_image(out / "a.nii.gz", np.ones((16, 16, 12), np.uint8))
    assert_refused(out, "a.nii.gz: was edited", predict_with_stored_run, "attention-unet", scan, out)


def test_a_detector_preserves_other_tools_files_and_edited_viewer_files(tmp_path):
    scan, out = write_scan(tmp_path / "a.nii.gz"), tmp_path / "out"
    user_labels = write_scan(out / "itksnap/a.nii.gz")
    (out / "a.json").write_text('{"detections": []}')
    (out / "notes.json").write_text("not JSON")
    assert_refused(out, "a.json: was not written", predict_with_stored_run, "nndetr", scan, out)
    (out / "a.json").unlink()
    predict_with_stored_run("nndetr", scan, out)
    assert_refused(out, "a.nii.gz: was not written", predict_with_stored_run, "nndetr", scan, out, viewers=True)
    user_labels.unlink()
    predict_with_stored_run("nndetr", scan, out, viewers=True, nndetection=True)
    (out / "slicer/a.mrk.json").write_text("{}")
    assert_refused(out, "mrk.json: was edited", predict_with_stored_run, "nndetr", scan, out, viewers=True)
    predict_with_stored_run("nndetr", scan, out)
    assert set(read_files(out)) == {"a.json", *TABLES, "notes.json", "slicer/a.mrk.json"}


def test_a_result_is_not_replaced_for_an_unreadable_scan_or_another_scan_with_its_id(tmp_path):
    scan, out = write_scan(tmp_path / "p1/CT.nii.gz"), tmp_path / "out"
    predict_with_stored_run("nndetr", scan, out)
    assert_refused(
        out, "another scan", predict_with_stored_run, "nndetr", write_scan(tmp_path / "p2/CT.nii.gz", 1), out
    )
    moved = write_scan(tmp_path / "moved/CT.nrrd")
    assert predict_with_stored_run("nndetr", moved, out) == [out / "CT.json"]
    moved.write_bytes(b"corrupt")
    before = read_files(out)
    with pytest.raises(InputError, match="cannot be read"):
        predict_with_stored_run("nndetr", moved, out)
    assert [name for name, content in read_files(out).items() if content != before[name]] == ["scans.csv"]
    assert "cannot be read" in (out / "scans.csv").read_text()


def test_dicom_series_of_one_name_are_named_after_their_directories(tmp_path):
    series = [tmp_path / patient / "CT" for patient in ("p1", "p2")]
    for directory in series:
        write_series(directory, np.ones((8, 8, 3), np.int16), np.eye(4), patient=str(series.index(directory)))
    scans = find_prediction_scans(series, 1, False)
    assert {case: scan.directory for case, (scan,) in scans.items()} == {"p1_CT": series[0], "p2_CT": series[1]}


@pytest.mark.parametrize("name", ["", "predictions", "fold_0/predictions", "fold_3"])
def test_the_directories_of_a_run_are_refused_as_output(tmp_path, name):
    run, scan = shutil.copytree(RUNS / "nndetr", tmp_path / "run"), write_scan(tmp_path / "a.nii.gz")
    assert_refused(run, "is part of the run", predict_with_stored_run, "nndetr", scan, run / name)
    assert exclude_outputs([scan, write_scan(run / "fold_0/predictions/b.nii.gz")]) == [scan]


@pytest.mark.parametrize(("model", "name"), [("nndetr", "a.json"), ("unet", "a.nii.gz")])
def test_a_directory_without_a_record_keeps_its_edits(tmp_path, model, name):
    scan, out = write_scan(tmp_path / "a.nii.gz"), tmp_path / "out"
    predict_with_stored_run(model, scan, out)
    convert_to_release_0_2_0(out)
    edited = shutil.copytree(out, tmp_path / "edited")
    assert exclude_outputs(list(out.glob("*.nii.gz"))) == []
    predict_with_stored_run(model, write_scan(tmp_path / "b.nii.gz", 1), out)
    assert [row.cells["case"] for row in read_table(out / "scans.csv")[1]] == ["a", "b"]
    predict_with_stored_run(model, scan, out)
    assert OutputRecord(out).is_unchanged(name)
    if model == "unet":
        write_image(edited / name, np.ones((16, 16, 12), np.uint8))
    else:
        content = json.loads((edited / name).read_text())
        files.write_json(edited / name, content | {"detections": content["detections"][1:]})
    before = read_files(edited)
    with pytest.raises(InputError, match="may hold edits"):
        predict_with_stored_run(model, scan, edited)
    assert read_files(edited)[name] == before[name]


def test_a_killed_prediction_of_0_2_0_is_repeated(tmp_path):
    scan, out = write_scan(tmp_path / "a.nii.gz"), tmp_path / "out"
    predict_with_stored_run("nndetr", scan, out)
    expected = read_files(out)
    convert_to_release_0_2_0(out)
    (out / "detections.csv").unlink()
    predict_with_stored_run("nndetr", scan, out)
    assert read_files(out) == expected


def test_train_and_compare_preserve_edited_results(tmp_path):
    data, run, out = write_blobs(tmp_path / "data", 5), tmp_path / "run", tmp_path / "comparison"
    options = {"out": run, "folds": 0, "steps": 1, "settings": TINY, "device": "cpu"}
    nnattn.train(data, **options)
    nnattn.compare([run, run], out=out)
    (out / "comparison.csv").write_text("annotated")
    assert_refused(out, "comparison.csv: was edited", nnattn.compare, [run, run], out=out)
    (prediction,) = (run / "predictions").glob("*.json")
    prediction.write_text("corrected")
    assert_refused(run, f"{prediction.name}: was edited", nnattn.train, data, **options)
    shutil.rmtree(run / RECORD_NAME)
    assert_refused(run, f"{prediction.name}: was not written", nnattn.train, data, **options)
    shutil.rmtree(run / "predictions")
    (run / "score_thresholds.json").unlink()
    assert nnattn.train(data, **options)["cases"] == 1
