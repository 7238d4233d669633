"""The layouts of 2D data sets: their patients, partitions, classes, and what they leave unused."""

import os

import numpy as np
import pytest
from PIL import Image

import nnattn
from nnattn import InputError
from nnattn_classify.data.classes import find_normal_class, find_positive_class, sort_classes
from nnattn_classify.data.examples import CollectionSettings
from nnattn_classify.data.partitioning import partition_collection
from nnattn_core.io.tables import write_table
from nnattn_core.io.unused import collect_unused

CLASSES = ("healthy", "ill")
NAMES = [f"images/{index}.png" for index in range(20)]
LABELS = [CLASSES[index // 10] for index in range(20)]


def write_images(root, names, seed=0):
    random = np.random.default_rng(seed)
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 255, (16, 16), np.uint8)).save(root / name)


def write_labels(root, columns=None, names=NAMES, labels=LABELS):
    write_images(root, names)
    columns = {"image": names, "label": labels} | (columns or {})
    write_table(root / "labels.csv", list(columns), zip(*columns.values()))
    return root / "labels.csv"


def read_dataset(path, **settings):
    return partition_collection(path, CollectionSettings(**settings), None, None)


def count_patients(path):
    return len(set(read_dataset(path).patients.values()))


@pytest.mark.parametrize("title", ["patient_id", "PatientID", "subject"])
def test_a_patient_column_counts_beside_an_index_and_other_columns(tmp_path, title):
    table = write_labels(tmp_path, {"": range(20), title: [index // 2 for index in range(20)], "age": [40] * 20})
    with collect_unused() as messages:
        assert count_patients(table) == 10
    assert len(messages) == 1 and "(unnamed), age" in messages[0]


def test_a_table_of_patients_and_paths_name_patients(tmp_path):
    write_labels(tmp_path / "a")
    write_table(tmp_path / "a/patients.csv", ["case", "patient"], [[index, f"x{index // 2}"] for index in range(20)])
    write_labels(tmp_path / "b", names=[f"p{index // 2:02d}/{index % 2}.png" for index in range(20)])
    assert count_patients(tmp_path / "a") == count_patients(tmp_path / "b") == 10


@pytest.mark.parametrize("frame", [np.zeros((16, 16), np.uint8), 255 * np.eye(16, dtype=np.uint8)])
def test_a_frame_that_every_patient_has_merges_no_patients(tmp_path, frame):
    table = write_labels(tmp_path, {"patient": [index // 2 for index in range(20)]})
    for name in NAMES[::2]:
        Image.fromarray(frame).save(tmp_path / name)
    assert count_patients(table) == 10


@pytest.mark.parametrize("source", ["column", "paths", "list"])
def test_predefined_partitions_give_the_split(tmp_path, source):
    partitions = ["test" if index % 5 == 0 else "train" for index in range(20)]
    names = [f"{partition}/{index}.png" for index, partition in enumerate(partitions)] if source == "paths" else NAMES
    write_labels(tmp_path, {"Split": partitions} if source == "column" else {}, names)
    if source == "list":
        (tmp_path / "test_list.txt").write_text("0.png\r\n5.png\r\n10.png\r\n15.png\r\n")
    assert read_dataset(tmp_path).splits == [{"train": sorted({*names} - {*names[::5]}), "val": sorted(names[::5])}]


def test_a_fold_column_gives_the_folds_and_a_leaked_patient_is_rejected(tmp_path):
    folds = [index % 4 for index in range(20)]
    splits = read_dataset(write_labels(tmp_path, {"fold": folds})).splits
    assert [split["val"] for split in splits] == [sorted(NAMES[fold::4]) for fold in range(4)]
    with pytest.raises(InputError, match="on both sides"):
        read_dataset(write_labels(tmp_path, {"fold": folds, "patient": [index // 2 for index in range(20)]}))
    with pytest.raises(InputError, match="has the split 'spare'"):
        read_dataset(write_labels(tmp_path, {"split": ["train", "spare"] * 10}))


def test_test_directories_are_never_trained_on_and_contain_no_duplicate(tmp_path):
    partitions = ("Training", "val", "test")
    write_images(
        tmp_path, [f"{name}/{label}/{name}{n}.png" for name in partitions for label in CLASSES for n in (1, 2)]
    )
    (split,) = read_dataset(tmp_path).splits
    assert [{case.split("/")[0] for case in subset} for subset in split.values()] == [{"Training"}, {"val"}]
    Image.open(tmp_path / "Training/ill/Training1.png").convert("RGB").save(tmp_path / "test/ill/copy.png")
    with pytest.raises(InputError, match="both sides of the partition 'test'"):
        read_dataset(tmp_path)


def test_class_directories_use_or_list_every_file(tmp_path):
    healthy = [f"healthy/images/h{index}.webp" for index in range(5)]
    ill = [*(f" ill/i{index}.jp2" for index in range(4)), os.fsdecode(b" ill/caf\xe9.png")]
    masks = ["healthy/masks/h0.png", " ill/i0_mask.png", " ill/i0_mask_1.png", " ill/gone_mask.png"]
    write_images(tmp_path, [*healthy, *ill, *masks, "loose.png"])
    (tmp_path / "notes.csv").write_text("site,scanner\na,b\n")
    with collect_unused() as messages:
        metadata = read_dataset(tmp_path).metadata
    assert nnattn.check(tmp_path)["classes"] == {"healthy": 5, "ill": 5} and metadata.digest
    assert all(name in messages[0] for name in ("healthy/masks/", *masks[1:], "loose.png", "notes.csv"))
    write_images(tmp_path, ["other/a.ppm"])
    with pytest.raises(InputError, match=r"a\.ppm, in a format that is not read"):
        read_dataset(tmp_path)


@pytest.mark.parametrize(("prefix", "other"), [("", "masks/3.png"), ("images/", "3.png")])
def test_a_missing_image_is_not_replaced_by_another_file(tmp_path, prefix, other):
    table = write_labels(tmp_path, {"image": [f"{prefix}{index}.png" for index in range(20)]})
    (tmp_path / "masks").mkdir()
    (tmp_path / NAMES[3]).rename(tmp_path / other)
    with pytest.raises(InputError, match=r"3\.png: does not exist"):
        read_dataset(table)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["0", "0.0", "1.0", "1"], {"0": 10, "1": 10}),
        (["ER+", "ER-", "er+", "ER-"], {"ER-": 10, "ER+": 10}),
        (["mass;effusion", "mass", "['mass', 'effusion']", "none"], {"none": 5, "effusion": 10, "mass": 15}),
        (["cancer, ductal", "cancer, lobular"] * 2, {"cancer, ductal": 10, "cancer, lobular": 10}),
    ],
)
def test_labels_are_parsed_into_classes(tmp_path, labels, expected):
    assert list(nnattn.check(write_labels(tmp_path, labels=labels * 5))["classes"].items()) == list(expected.items())


def test_a_label_that_may_be_a_list_is_refused(tmp_path):
    with pytest.raises(InputError, match="joins others"):
        read_dataset(write_labels(tmp_path, labels=["mass", "mass, effusion"] * 10))


PAIRS = (
    "normal glaucoma,non-glaucoma glaucoma,0 1,-1 1,Benign malignant,ER- ER+,HER2-ve HER2+ve,NonCOVID COVID-19,"
    "notumor glioma,NoFinding Mass,no_DR mild,normal abnormal,healthy not_healthy,Uninfected Parasitized,"
    "normal benign,ER_negative ER_positive,False True,no yes,well ill,0_normal 1_cancer,tumor-free recurrence"
)


@pytest.mark.parametrize(("negative", "positive"), [pair.split() for pair in PAIRS.split(",")])
def test_the_positive_class_follows_the_names_and_not_their_order(negative, positive):
    for classes in ([negative, positive], [positive, negative]):
        assert sort_classes(classes, None) == [negative, positive] and find_positive_class(classes, None) == positive
        assert sort_classes(classes, negative.upper()) == [positive, negative]


def test_names_that_show_no_positive_class_give_none():
    for classes in (["cat", "dog"], ["1", "2"], ["nodule", "mass"], ["stable", "unstable"], ["cancer", "pneumonia"]):
        assert find_positive_class(classes, None) is None
    assert find_normal_class(["Nodule", "Non-specific opacity", "NoFinding"], multi_label=True) == 2
