import io
import tarfile

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import fbeta_score, roc_auc_score

import nnattn
from nnattn import InputError
from nnattn_classify.data.examples import CaseNameIndex, CollectionSettings
from nnattn_classify.data.layouts import is_collection
from nnattn_classify.data.partitioning import partition_collection
from nnattn_classify.data.splits import assign_folds
from nnattn_classify.data.text import read_vectors
from nnattn_core.metrics.classification import RocRanking, summarise_classification
from nnattn_core.metrics.text import compute_text_scores
from tests.helpers import write_json

PIXELS = np.random.default_rng(0).integers(10, 200, (40, 56), np.uint8)


def write_images(directory, names):
    for index, name in enumerate(names):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.roll(PIXELS, index)).save(directory / name)


@pytest.fixture
def table(tmp_path):
    write_images(tmp_path, [f"images/{n:03d}.png" for n in range(20)])
    rows = [f"images/{n:03d}.png,{['NA', '007'][n // 10]},p{n // 2}" for n in range(20)]
    (path := tmp_path / "labels.csv").write_text("\n".join(["image,label,patient", *rows, ""]))
    return path


def read_dataset(path, splits=None, **settings):
    return partition_collection(path, CollectionSettings(**settings), splits, None)


def test_a_table_from_a_spreadsheet_gives_the_same_folds(table):
    clean = read_dataset(table)
    header, *rows = table.read_text().replace(",", ";").splitlines()
    rows[3] = rows[3].replace(";NA;p", "; na ;P")
    table.write_text("\r\n".join(["\ufeffOur images", "", header.upper() + ";", *rows[::-1], ";;"]), "utf-8")
    assert read_dataset(table.parent).splits == clean.splits
    assert read_dataset(table).metadata.digest == clean.metadata.digest and clean.metadata.classes == ["007", "NA"]


def test_all_errors_are_listed_before_training(table):
    (table.parent / "images/000.png").unlink()
    (table.parent / "images/001.png").write_bytes((table.parent / "images/002.png").read_bytes()[:300])
    tifffile.imwrite(table.parent / "images/003.png", np.stack([PIXELS] * 2))
    tifffile.imwrite(table.parent / "images/004.png", np.full((9, 9), np.nan, np.float32))
    table.write_text(table.read_text().replace("005.png,NA", "005.png,").replace("006.png,NA,p3", "006.png,NA,"))
    with pytest.raises(InputError) as caught:
        nnattn.train(table, model="sononet", out=table.parent.parent / "never")
    for cause in ("does not exist", "cannot be read", "2 frames", "NaN", "has no label", "names no patient"):
        assert cause in str(caught.value)
    assert not (table.parent.parent / "never").exists()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("patient", "patiant", "unknown column.s. patiant"),
        ("label", "grade", "no 'label' column"),
        ("019.png,007", "019.png,rare", "'rare' in only 1 patient"),
        ("019.png,007", '019.png,"007, NA"', "joins others"),
        ("019.png", "001.png", "lists images/001.png again"),
        ("003.png,NA", '003.png,"NA', "contains the preceding rows"),
    ],
)
def test_an_invalid_table_is_rejected_with_its_cause(table, old, new, cause):
    table.write_text(table.read_text().replace(old, new))
    with pytest.raises(InputError, match=cause):
        nnattn.check(table)


def test_a_table_of_3d_boxes_with_an_image_column_is_not_taken_for_2d(table):
    (boxes := table.with_name("boxes.csv")).write_text("case,image,x,y,z,diameter\na,a.nii.gz,1,2,3,4\n")
    assert is_collection(table) and not is_collection(boxes) and not is_collection(table.parent)


def test_an_image_is_matched_by_a_longer_or_shorter_name_but_never_guessed():
    names = CaseNameIndex("table", ["images/a.png", "b", "p1/0.png", "p2/0.png", "1.2.3"])
    queries = ["a", "a.png", "C:\\data\\images\\a.png", "x/b.jpg", "p2/0", "1.2.3", "other/a.png", "a.jpg", "1.2.4"]
    assert list(map(names.find_case, queries)) == [*["images/a.png"] * 3, "b", "p2/0.png", "1.2.3", None, None, None]
    with pytest.raises(InputError, match="several images"):
        names.find_case("0.png")


def test_a_splits_file_may_name_images_without_directory_and_extension(table):
    path = write_json(table.parent / "splits_final.json", [{"train": ["000", "010.png"], "val": ["images/002.png"]}])
    assert read_dataset(table).splits == [{"train": ["images/000.png", "images/010.png"], "val": ["images/002.png"]}]
    write_json(path, [{"train": ["000"], "val": ["001"]}])
    with pytest.raises(InputError, match="p0 on both sides"):
        read_dataset(table)


def test_class_directories_keep_a_subdirectory_and_duplicates_together(tmp_path):
    write_images(
        tmp_path, [*(f"ill/p{n // 2}/{n}.png" for n in range(12)), *(f"Normal/{n}.bmp" for n in range(12, 24))]
    )
    Image.open(tmp_path / "Normal/12.bmp").save(tmp_path / "Normal/copy.png")
    (tmp_path / "Normal/._12.bmp").write_text("macOS")
    dataset = read_dataset(tmp_path)
    assert dataset.metadata.classes == ["Normal", "ill"] and len(set(dataset.patients.values())) == 6 + 12
    assert dataset.duplicate_groups == [["Normal/12.bmp", "Normal/copy.png"]]
    (tmp_path / "ill").rename(tmp_path / "images")
    with pytest.raises(InputError, match="not classes"):
        nnattn.check(tmp_path)


def test_chestxray14s_table_reads_as_distributed(tmp_path):
    write_images(tmp_path, [f"images_00{n % 2 + 1}/images/{n:08d}_000.png" for n in range(12)])
    header = "Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,Patient Gender,View Position,"
    header += "OriginalImage[Width,Height],OriginalImagePixelSpacing[x,y],"
    labels = ["No Finding", "Pleural_Thickening|Mass"]
    rows = [f"{n:08d}_000.png,{labels[n % 2]},0,{n},058Y,M,PA,2682,2749,0.143,0.143," for n in range(12)]
    (tmp_path / "Data_Entry_2017.csv").write_text("\n".join([header, *rows]))
    (tmp_path / "BBox_List_2017.csv").write_text("Image Index,Finding Label,Bbox [x,y,w,h]")
    summary = nnattn.check(tmp_path)
    assert summary["classes"] == {"No Finding": 6, "Mass": 6, "Pleural_Thickening": 6} and summary["multi_label"]


def test_openis_archive_reads_as_distributed_with_or_without_images(tmp_path):
    terms = [["normal"], ["Opacity/lung/left", "Opacity/lung/right", "Hernia, Hiatal"]] * 6 + [
        ["No Indexing"],
        ["Rare"],
    ]
    with tarfile.open(tmp_path / "NLMCXR_reports.tgz", "w:gz") as archive:
        for n, names in enumerate(terms):
            parts = {"INDICATION": "Cough.", "FINDINGS": f"Seen {n}.", "IMPRESSION": "Done."}
            text = "".join(f'<AbstractText Label="{label}">{words}</AbstractText>' for label, words in parts.items())
            mesh = "".join(f"<major>{name}</major>" for name in names) + "<automatic>other</automatic>"
            xml = f'<eCitation><uId id="CXR{n}"/>{text}<MeSH>{mesh}</MeSH><parentImage id="CXR{n}_IM-1"/></eCitation>'
            member = tarfile.TarInfo(f"ecgen-radiology/{n}.xml")
            member.size = len(xml)
            archive.addfile(member, io.BytesIO(xml.encode()))
    metadata = read_dataset(tmp_path, min_cases=5).metadata
    assert (
        metadata.classes == ["No Finding", "Hernia, Hiatal", "Opacity"] and metadata.targets.sum(0).tolist() == [6] * 3
    )
    assert (len(metadata.dataset.cases), metadata.dataset.cases[0].report) == (13, "Seen 0. Done.")
    write_images(tmp_path, [f"NLMCXR_png/CXR{n}_IM-1.png" for n in range(12)])
    assert nnattn.check(tmp_path / "NLMCXR_reports.tgz", settings={"min_cases": 5})["has"] == ["images", "reports"]


@given(st.integers(0, 999), st.booleans())
def test_folds_group_patients_and_stratify_every_class(seed, is_multi_label):
    random = np.random.default_rng(seed)
    patients = random.integers(0, 150, 300)
    targets = np.eye(4, dtype=bool)[random.choice(4, 150, p=[0.5, 0.3, 0.12, 0.08])][patients]
    targets |= is_multi_label & (random.random(targets.shape) < 0.05)
    folds = assign_folds(targets, list(map(str, patients)))
    assert len(set(zip(patients, folds))) == len(set(patients))
    counts = np.stack([targets[folds == fold].sum(0) for fold in range(5)])
    assert (np.ptp(counts, axis=0) <= np.bincount(patients).max() + 0.1 * counts.mean(0)).all()


@given(st.integers(0, 999))
def test_scores_equal_scikit_learns_with_ties_and_weights(seed):
    random = np.random.default_rng(seed)
    labels, scores, weights = np.r_[0, 1, random.integers(0, 2, 30)], random.integers(0, 6, 32) / 5, random.random(32)
    targets, probabilities = np.eye(2, dtype=bool)[labels], np.c_[1 - scores, scores]
    assert RocRanking(targets, probabilities).compute_auc(weights) == pytest.approx(
        roc_auc_score(labels, scores, sample_weight=weights)
    )
    summary = summarise_classification(
        targets, probabilities, probabilities > 0.5, ["well", "ill"], ["p"] * 32, False, resample_count=0
    )
    assert summary["f2"] == pytest.approx(fbeta_score(labels, scores > 0.5, beta=2))
    assert summary["specificity"] == pytest.approx(summary["confusion"][0][0] / (labels == 0).sum())


def test_text_scores_match_a_worked_example():
    scores = compute_text_scores([["a", "b", "c", "d", "é"]], [["a", "b", "c", "d", "x"]])
    assert [scores[key] for key in ("bleu_1", "bleu_4", "rouge_l")] == pytest.approx([0.8, 0.2**0.25, 0.8])


def test_word2vec_files_read_in_both_formats(tmp_path):
    vectors = {"Lung": [9, 9], "lung": [1, 32], "Ödem": [3, 10], "other": [0, 0]}
    (tmp_path / "v.txt").write_text("4 2\n" + "".join(f"{w} {x} {y} \n" for w, (x, y) in vectors.items()), "utf-8")
    entries = (word.encode() + b" " + np.float32(values).tobytes() + b"\n" for word, values in vectors.items())
    (tmp_path / "v.bin").write_bytes(binary := b"4 2\n" + b"".join(entries))
    for name in ("v.txt", "v.bin"):
        actual = read_vectors(tmp_path / name, ["lung", "ödem", "absent"])
        assert {word: values.tolist() for word, values in actual.items()} == {"lung": [1, 32], "ödem": [3, 10]}
    (tmp_path / "v.bin").write_bytes(binary[:-6])
    with pytest.raises(InputError, match="cannot be read as word vectors"):
        read_vectors(tmp_path / "v.bin", ["lung"])
