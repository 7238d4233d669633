"""The index of a DICOM tree: grouping by UID, the objects that are set aside, and the cache."""

import gzip
import shutil
from pathlib import Path

import numpy as np
import pydicom
import pytest
from pydicom import uid

from nnattn_core.errors import InputError
from nnattn_core.io.dicom import headers, index
from nnattn_core.io.dicom.index import index_tree, use_index_cache
from nnattn_core.io.images import read_scan
from tests.dicom_writer import BIRTH_DATE, derive_uid, write_object, write_series

VOXELS = np.random.default_rng(0).integers(-1000, 2000, (6, 5, 4))


def read_volumes(tree):
    return {series.uid: read_scan([series])[0][0] for series in tree.series}


def test_series_are_grouped_by_uid_and_not_by_directory(tmp_path):
    paths = [path for n in (1, 2) for path in write_series(tmp_path / "flat", VOXELS + n, series=n)]
    expected_ids = [series.id for series in index_tree(tmp_path).series]
    for number, path in enumerate(paths):
        (directory := tmp_path / "a" / str(number % 3)).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, directory / f"{number}.0")
    (tmp_path / "a/0/0.0").write_bytes(paths[0].read_bytes()[:-9])  # the intact copy is preferred
    tree = index_tree(tmp_path)
    volumes = read_volumes(tree)
    assert all(np.array_equal(volumes[derive_uid("P1", 1, "series", n)], VOXELS + n) for n in (1, 2))
    assert len(tree.set_aside["duplicate(s) of another file"]) == 8
    assert [series.id for series in index_tree(tmp_path / "a").series] == expected_ids


def test_a_cd_with_a_dicomdir_is_read(tmp_path):
    disc = Path(pydicom.__file__).parent / "data/test_files/dicomdirtests"
    for name in ("77654033", "98892001"):
        shutil.copytree(disc / name, tmp_path / name)
    shutil.copy(disc / "DICOMDIR", tmp_path)
    tree = index_tree(tmp_path)
    assert sorted(len(series.frames) for series in tree.series) == [4, 5]
    assert tree.set_aside["index file(s)"] == [tmp_path / "DICOMDIR"]
    assert len(tree.set_aside["localizer(s)"]) == 2


def test_a_reference_image_inside_a_series_is_set_aside(tmp_path):
    write_series(tmp_path, VOXELS)
    (extra,) = write_series(tmp_path / "x", VOXELS[..., :1], np.eye(4)[[0, 2, 1, 3]], SOPInstanceUID="2.25.3")
    tree = index_tree(tmp_path)
    assert [len(series.frames) for series in tree.series] == [4]
    assert [extra] in tree.set_aside.values()


@pytest.mark.parametrize("keyword", ["EchoTime", "AcquisitionNumber", "InstanceNumber"])
def test_the_volumes_of_one_series_are_its_parts(tmp_path, keyword):
    for part in (2, 1):
        write_series(tmp_path, VOXELS * part, series=part, SeriesInstanceUID="2.25.1", **{keyword: 10 * part})
    parts = {series.part: read_scan([series])[0][0] for series in index_tree(tmp_path).series}
    assert parts.keys() == {1, 2}
    assert all(np.array_equal(voxels, VOXELS * part) for part, voxels in parts.items())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_damaged_file_fails_only_its_own_series(tmp_path):
    first, second = (write_series(tmp_path, VOXELS, series=n) for n in (1, 2))
    content = first[0].read_bytes()
    first[0].write_bytes(content[: content.index(b"MONOCHROME2")])
    (tmp_path / "other.dcm").write_text("no signature")
    tree = index_tree(tmp_path)
    series = {item.frames[-1].path: item for item in tree.series}
    assert tree.damaged_paths == [tmp_path / "other.dcm"]
    assert np.array_equal(read_scan([series[second[-1]]])[0][0], VOXELS)
    with pytest.raises(InputError, match=f"{first[0].name}: is a damaged slice"):
        read_scan([series[first[-1]]])


def test_a_header_that_claims_an_enormous_size_is_refused(tmp_path):
    write_series(tmp_path, VOXELS[..., :1], Rows=40_000, Columns=40_000)
    with pytest.raises(InputError, match="shorter than its header says"):
        read_scan([tmp_path])


def test_the_index_is_remembered_until_a_file_changes(tmp_path, monkeypatch):
    root, parsed, parse_header = tmp_path / "Jane Roe", [], headers.parse_header
    paths = write_series(root, VOXELS, patient="MRN40417", SeriesDescription="for Roe")
    monkeypatch.setattr(headers, "parse_header", lambda path: parsed.append(path) or parse_header(path))
    with use_index_cache(tmp_path / "cache"):
        expected = read_volumes(index_tree(root))
        np.testing.assert_equal(read_volumes(index_tree(root)), expected)
        assert len(parsed) == 4
        write_object(paths[0], uid.BasicTextSRStorage, Modality="SR")
        assert len(index_tree(root).series[0].frames) == 3
        assert parsed[4:] == [str(paths[0])]
        (entry,) = (tmp_path / "cache/dicom").iterdir()
        stored = gzip.decompress(entry.read_bytes()).decode()
        assert next(iter(expected)) in stored
        assert not any(text in stored for text in ("Roe", "Secret", "MRN40417", BIRTH_DATE, paths[1].name))
        entry.write_bytes(entry.read_bytes()[:-20])
        assert len(index_tree(root).series[0].frames) == 3


def test_processes_give_the_same_index(tmp_path, monkeypatch):
    write_series(tmp_path, VOXELS)
    expected = index_tree(tmp_path, use_cache=False).series[0].frames
    for name, value in (("BATCH_SIZE", 1), ("MIN_FILES_PER_PROCESS", 2), ("get_cpu_count", lambda: 2)):
        monkeypatch.setattr(index, name, value)
    assert index_tree(tmp_path, use_cache=False).series[0].frames == expected
