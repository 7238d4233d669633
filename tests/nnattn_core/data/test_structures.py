"""Named structures and the layouts without a description, from the files to the scores."""

import json
import shutil
from dataclasses import asdict

import numpy as np
import pytest
import SimpleITK as sitk

import nnattn
from nnattn.checking import format_dataset_summary
from nnattn.cli.common import parse_set_options
from nnattn_core.data.layouts import DataSettings
from nnattn_core.data.metadata import inspect_dataset
from nnattn_core.data.prediction_inputs import find_prediction_scans
from nnattn_core.data.references import RULE_FILE, locate_reference
from nnattn_core.io import structure_files
from nnattn_core.io.detections import write_prediction
from nnattn_core.io.images import read_mask
from tests.dicom_export import trace_contours, write_structure_set
from tests.dicom_writer import write_series
from tests.helpers import build_detections, draw_boxes, write_image, write_json

SHAPE = (24, 20, 16)
BODY, PTV, GTV = [1, 1, 1, 23, 19, 15], [2, 2, 2, 12, 12, 12], [4, 4, 4, 8, 8, 8]
CORD = [9, 2, 2, 11, 14, 12]  # cuts PTV into two parts
LIVER = [14, 4, 4, 20, 10, 10]


def build_mask(bounds):
    return draw_boxes(SHAPE, [bounds] if bounds else [], [1]).astype(np.uint8)


def write_scan(path, index, offset=0):
    write_image(path, (np.random.default_rng(index).normal(offset, 20, SHAPE) + 90 * build_mask(GTV)).astype(np.int16))


def write_slicer_file(path, structures):
    """Each segment has its own layer, and the extent is cropped."""
    layers = np.stack([build_mask(bounds) * 3 for bounds in structures.values()], -1)[1:-1, 1:, 1:]
    image = sitk.GetImageFromArray(np.ascontiguousarray(layers.transpose(2, 1, 0, 3)), isVector=True)
    image.SetOrigin([1, 1, 1])
    for index, name in enumerate(structures):
        for key, value in {"Name": name, "Layer": index, "LabelValue": 3}.items():
            image.SetMetaData(f"Segment{index}_{key}", str(value))
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(image, path)


def write_dataset(root, structures, overrides=None, layout="labels"):
    """`overrides` has the structures of the cases that differ."""
    for index in range(5):
        case, drawn = f"s{index}", (overrides or {}).get(index, structures)
        write_scan(root / (f"{case}/ct.nii.gz" if layout == "cases" else f"images/{case}.nii.gz"), index)
        if layout == "slicer":
            write_slicer_file(root / f"labels/{case}.seg.nrrd", drawn)
            continue
        for name, bounds in drawn.items():
            directory = root / (f"{case}/segmentations" if layout == "cases" else f"labels/{case}")
            write_image(directory / f"{name}.nii.gz", build_mask(bounds))
    return root


def inspect(root, cache=None, **settings):
    return inspect_dataset(root, DataSettings(**settings), cache)


def list_objects(metadata, index=0):
    objects, classes = metadata.cases[index].objects, metadata.dataset.rule.classes
    return sorted((classes[n], bounds) for n, bounds in zip(objects.classes, objects.boxes.astype(int).tolist()))


def write_label_maps(directory, rule, structures):
    """Write the label maps of a perfect U-Net. Later `structures` cover earlier ones."""
    ids = {name: class_id for class_id, name in rule.classes.items()}
    labels = draw_boxes(SHAPE, structures.values(), [ids[name] for name in structures]).astype(np.uint8)
    for index in range(5):
        write_image(directory / f"s{index}.nii.gz", labels)
    return write_json(directory / RULE_FILE, {"objects": asdict(rule)}).parent


@pytest.mark.parametrize("layout", ["labels", "cases", "slicer"])
def test_overlapping_structures_stay_whole_and_perfect_predictions_score_1(tmp_path, layout):
    drawn = {"PTV": PTV, "cord": CORD, "GTV": GTV}
    root = write_dataset(tmp_path / "data", drawn | {"BODY": BODY}, layout=layout)
    metadata, summary = inspect(root), nnattn.check(root)
    rule = metadata.dataset.rule
    assert list_objects(metadata) == sorted(drawn.items())
    assert (rule.classes, rule.values, rule.skipped) == ({2: "cord", 3: "GTV", 4: "PTV"}, {4: [3, 4]}, {1: "BODY"})
    assert summary["overlaps"] == [
        {"larger": "PTV", "smaller": "cord", "case_count": 5, "mean_fraction": pytest.approx(0.2), "max_fraction": 0.2}
    ]
    assert len(summary["unused"]) == 1 and "BODY (an outline" in summary["unused"][0]
    assert list(find_prediction_scans([root], 1, False)) == list(summary["names"]) == [f"s{n}" for n in range(5)]

    scores = nnattn.evaluate(write_label_maps(tmp_path / "maps", rule, drawn), root)
    assert [row["dice"] for row in scores["by_class"].values()] == [1, 1, 1]
    assert scores["by_case"]["s0"]["4"]["reference_voxels"] == 800
    for case in metadata.cases:
        detections = build_detections([CORD, GTV, PTV], [0.9, 0.8, 0.7], [2, 3, 4])
        write_prediction(tmp_path / "boxes", case.id, detections, case.grid, rule)
    scores = nnattn.evaluate(tmp_path / "boxes", root)
    assert (scores["objects"], scores["ap_iou_0.5"]) == (15, 1)


def test_the_setting_merges_and_picks_and_the_predictions_remember_it(tmp_path):
    overrides = {1: {"Liver": LIVER, "gtv-1": GTV}, 2: {"Leber": LIVER, "GTV 2": GTV, "ring": PTV}}
    root = write_dataset(tmp_path / "data", {"liver": LIVER, "GTV_1": GTV}, overrides)
    settings = parse_set_options(["structures=tumour=GTV-*,liver=leber|hepar"])
    summary = nnattn.check(root, settings=settings)
    assert summary["classes"] == {1: {"label": "tumour", "objects": 5}, 2: {"label": "liver", "objects": 5}}
    assert summary["structures"]["liver"] == {
        "spellings": ["liver", "Liver"],
        "class_ids": [2],
        "cases": ["s0", "s1", "s3", "s4"],
        "empty_cases": [],
    }
    assert all(text in " ".join(summary["unused"]) for text in ("name(s): hepar", "structure(s): ring"))
    rows = [line.split() for line in format_dataset_summary(root, summary).splitlines()]
    assert ["liver", "2", "liver", "4", "all", "but", "s2", "Liver"] in rows
    assert ["ring", "not", "used", "1", "only", "s2"] in rows

    rule = inspect(root, **settings).dataset.rule
    scores = nnattn.evaluate(write_label_maps(tmp_path / "maps", rule, {"tumour": GTV, "liver": LIVER}), root)
    assert [(row["dice"], row["present"]) for row in scores["by_class"].values()] == [(1, 5), (1, 5)]
    with pytest.raises(nnattn.InputError, match=r"names spleen, which no case draws\. The cases have GTV_1, GTV 2"):
        nnattn.check(root, settings={"structures": ["liver", "spleen"]})


def test_an_undrawn_structure_is_unknown_and_an_empty_one_is_absent(tmp_path):
    drawn = {"gtv": GTV, "liver": LIVER}
    root = write_dataset(tmp_path / "data", drawn, {1: {"gtv": GTV}, 2: drawn | {"liver": None}})
    metadata, summary = inspect(root), nnattn.check(root)
    assert [case.source.unknown_classes for case in metadata.cases] == [(), (2,), (), (), ()]
    assert (summary["unknown_classes"], summary["structures"]["liver"]["empty_cases"]) == ({"s1": [2]}, ["s2"])
    assert metadata.cases[1].label_digest != metadata.cases[2].label_digest
    assert locate_reference(root, summary["names"], metadata.dataset.rule).unknown_classes == {"s1": (2,)}
    absent = inspect(root, undrawn="absent")
    assert absent.cases[1].label_digest == metadata.cases[2].label_digest
    assert not locate_reference(root, summary["names"], absent.dataset.rule).unknown_classes


def test_a_model_of_another_data_set_is_scored_by_name(tmp_path):
    root = write_dataset(
        tmp_path / "data", {"Body": BODY, "background": PTV, "Spinal-Cord": CORD, "liver": LIVER}, layout="cases"
    )
    rule = inspect(write_dataset(tmp_path / "source", {"spinal cord": CORD, "kidney": GTV})).dataset.rule
    predictions = write_label_maps(tmp_path / "maps", rule, {"spinal cord": CORD})
    (predictions / "s0.nii.gz").rename(predictions / "s0_ct.nii.gz")
    assert {n: row["dice"] for n, row in nnattn.evaluate(predictions, root)["by_class"].items()} == {"2": 1}
    (predictions / RULE_FILE).unlink()
    with pytest.raises(nnattn.InputError, match="the predictions have only class ids"):
        nnattn.evaluate(predictions, root)
    scores = nnattn.evaluate(predictions, root, settings={"structures": "liver,spinal cord"})
    assert [row["dice"] for row in scores["by_class"].values()] == [0, 1]
    (predictions / "s4.nii.gz").unlink()
    with pytest.raises(nnattn.InputError, match="no prediction file: s4"):
        nnattn.evaluate(predictions, root, settings={"structures": "liver"})


def test_labels_without_their_scans_are_a_reference(tmp_path):
    root = write_dataset(tmp_path / "data", {"liver": LIVER}, layout="slicer")
    predictions = write_label_maps(tmp_path / "maps", inspect(root).dataset.rule, {"liver": LIVER})
    shutil.rmtree(root / "images")
    assert nnattn.evaluate(predictions, root / "labels")["dice"] == 1


def test_similar_names_and_inseparable_structures_are_reported(tmp_path, capsys):
    readers = {"reader_a": PTV, "reader_b": [3, 2, 2, 13, 12, 12]}
    root = write_dataset(tmp_path, readers | {"Liver_L": LIVER}, {1: readers | {"L liver": LIVER}})
    dataset = inspect(root).dataset
    assert "--set 'structures=L liver=Liver_L,*'" in capsys.readouterr().err
    with pytest.raises(nnattn.InputError, match=r"'reader_b' overlaps 'reader_a' in 5 case\(s\), and covers 90"):
        dataset.require_separable_structures()
    assert len(inspect(root, structures="L liver=Liver_L,*").dataset.rule.classes) == 3


def test_equal_structures_nest_one_way(tmp_path):
    rule = inspect(write_dataset(tmp_path, {"a": GTV, "b": GTV, "c": GTV})).dataset.rule
    assert sorted(map(len, rule.values.values())) == [2, 3]


def test_masks_on_another_grid_are_resampled_and_reported_once(tmp_path, capsys):
    root = write_dataset(tmp_path, {"gtv": GTV, "liver": LIVER})
    for name, bounds in {"gtv": GTV, "liver": LIVER}.items():
        write_image(root / f"labels/s0/{name}.nii.gz", 255 * build_mask(bounds)[::2, ::2, ::2], [2] * 3, [0.5] * 3)
    assert list_objects(inspect(root)) == [("gtv", GTV), ("liver", LIVER)]
    assert capsys.readouterr().err.count("is on another grid than its scan, and is resampled") == 1
    write_image(root / "labels/s1/gtv.nii.gz", build_mask(GTV), origin=(3, 0, 0))
    write_image(root / "labels/s2/gtv.nii.gz", build_mask(GTV) + build_mask(PTV))
    with pytest.raises(nnattn.InputError, match=r"(?s)s1/gtv.nii.gz: is on another grid.*s2/gtv.* the values 1, 2"):
        nnattn.check(root)


def test_the_cache_spares_unchanged_masks(tmp_path, monkeypatch):
    root, paths = write_dataset(tmp_path / "data", {"gtv": GTV, "ptv": PTV}), []
    expected = inspect(root, tmp_path / "cache")
    monkeypatch.setattr(structure_files, "read_mask", lambda path, *rest: paths.append(path) or read_mask(path, *rest))
    actual = inspect(root, tmp_path / "cache")
    assert np.array_equal(read_mask(actual.cases[0].source.mask)[0], draw_boxes(SHAPE, [PTV, GTV], [2, 1]))
    assert (actual.digest, paths) == (expected.digest, [])
    write_image(root / "labels/s3/gtv.nii.gz", build_mask([4, 4, 4, 9, 9, 9]))
    assert inspect(root, tmp_path / "cache").digest != expected.digest
    assert {path.parent.name for path in paths} == {"s3"}


def test_slicer_files_that_agree_with_the_description_are_read_by_value(tmp_path):
    write_json(tmp_path / "dataset.json", {"modality": {"0": "MR"}, "labels": {"0": "background", "3": "liver"}})
    for index in range(5):
        write_scan(tmp_path / f"imagesTr/s{index}.nii.gz", index)
        write_image(tmp_path / f"labelsTr/s{index}.nii.gz", 3 * build_mask(LIVER))
    expected = inspect(tmp_path).digest
    for index in range(5):
        (tmp_path / f"labelsTr/s{index}.nii.gz").unlink()
        write_slicer_file(tmp_path / f"labelsTr/s{index}.seg.nrrd", {"Liver": LIVER})
    assert inspect(tmp_path).digest == expected
    write_slicer_file(tmp_path / "labelsTr/s0.seg.nrrd", {"notes": PTV, "Liver": GTV})
    assert list_objects(inspect(tmp_path)) == [("liver", GTV)]


def test_structure_sets_are_merged_by_name_and_scored_without_settings(tmp_path):
    for index, spelling in enumerate(["Cord", "cord", "Myelon", "CORD", None]):
        voxels = np.random.default_rng(index).integers(0, 99, SHAPE, np.int16)
        paths = write_series(tmp_path / f"data/{index}/ct", voxels, np.eye(4), patient=f"P{index}", study=index)
        drawn = {"BODY": BODY, "PTV": PTV, "GTV": GTV} | ({spelling: CORD} if spelling else {})
        contours = {name: trace_contours(build_mask(bounds), np.eye(4)) for name, bounds in drawn.items()}
        write_structure_set(tmp_path / f"data/labels/{index}.dcm", paths, contours)
    metadata = inspect(tmp_path / "data", structures="cord=Myelon,*")
    rule, ids = metadata.dataset.rule, [case.id for case in metadata.cases]
    assert (rule.classes, rule.values) == ({1: "cord", 2: "BODY", 3: "GTV", 4: "PTV"}, {2: [1, 2, 3, 4], 4: [3, 4]})
    assert sorted(case.source.unknown_classes for case in metadata.cases) == [(), (), (), (), (1,)]
    assert metadata.record["dicom"]
    for case in metadata.cases:
        structures = [BODY, PTV, GTV] + [CORD] * (not case.source.unknown_classes)
        write_image(tmp_path / f"maps/{case.id}.nii.gz", draw_boxes(SHAPE, structures, [2, 4, 3, 1]))
    write_json(tmp_path / "maps" / RULE_FILE, {"objects": asdict(rule)})
    scores = nnattn.evaluate(tmp_path / "maps", tmp_path / "data")
    assert list(scores["by_case"]) == ids
    assert [(row["dice"], row["present"]) for row in scores["by_class"].values()] == [(1, 4), (1, 5), (1, 5), (1, 5)]


@pytest.mark.parametrize(("offset", "channel"), [(0, "unnamed"), (-1000, "CT")])
def test_plain_directories_need_no_description(tmp_path, capsys, offset, channel):
    for index in range(5):
        write_scan(tmp_path / f"images/s{index}.nii.gz", index, offset)
        write_image(tmp_path / f"labels/s{index}.nii.gz", draw_boxes(SHAPE, [GTV, LIVER], [1, 4]))
    summary, messages = nnattn.check(tmp_path), capsys.readouterr().err
    assert (summary["channels"], list(summary["classes"]), summary["unused"]) == ([channel], [1, 4], [])
    assert f"taken as {channel}" in messages and "each of these values is one: 1, 4" in messages
    assert nnattn.check(tmp_path, settings={"modality": "PET"})["channels"] == ["PET"]
    assert nnattn.evaluate(tmp_path / "labels", tmp_path)["dice"] == 1
    write_image(tmp_path / "labels/s0.nii.gz", np.arange(np.prod(SHAPE), dtype=np.int16).reshape(SHAPE))
    with pytest.raises(nnattn.InputError, match=r"s0\.nii\.gz: has 7679 values"):
        nnattn.check(tmp_path)


def test_case_directories_may_have_label_maps_and_a_table(tmp_path):
    for index in range(5):
        write_scan(tmp_path / f"s{index}/imaging.nii.gz", index)
        write_image(tmp_path / f"s{index}/segmentation.nii.gz", 2 * build_mask(GTV))
    (tmp_path / "meta.csv").write_text("image_id;age\n" + "".join(f"s{index};50\n" for index in range(5)))
    assert nnattn.check(tmp_path)["classes"] == {2: {"label": "2", "objects": 5}}
    assert find_prediction_scans([tmp_path], 1, False)["s1"] == [tmp_path / "s1/imaging.nii.gz"]
    (tmp_path / "s3/segmentation.nii.gz").unlink()
    with pytest.raises(nnattn.InputError, match="s3: has no label"):
        nnattn.check(tmp_path)


@pytest.mark.parametrize("model", ["unet", "nndetr"])
def test_a_run_on_named_structures_is_scored_on_its_own_directory(tmp_path, model):
    drawn = {"PTV": PTV, "GTV": GTV, "cord": CORD}
    root = write_dataset(tmp_path / "data", drawn, {1: {"PTV": PTV, "Myelon": CORD}}, layout="cases")
    settings = {"structures": ["PTV", "GTV", "cord=Myelon"], "patch_size": [16, 16, 16], "mirror_axes": []}
    nnattn.train(root, model=model, out=tmp_path / "run", folds=0, steps=1, settings=settings)
    assert json.loads((tmp_path / "run/run.json").read_text())["request"]["structures"]["cord"] == ["Myelon"]
    nnattn.predict(tmp_path / "run", [root], out=tmp_path / "out", tta=False)
    rows = nnattn.evaluate(tmp_path / "out", root)["by_class"].values()
    assert [(row["label"], row.get("present", row.get("objects"))) for row in rows] == [
        ("PTV", 5),
        ("GTV", 4),
        ("cord", 5),
    ]
