import numpy as np
import pytest

import nnattn
from nnattn_core.data.layouts import DataSettings
from nnattn_core.data.metadata import inspect_dataset
from nnattn_core.io.tables import read_table, write_table
from tests.helpers import write_image

VOXELS = "case,i_min,j_min,k_min,i_max,j_max,k_max"
CORNERS = "case,x_min,y_min,z_min,x_max,y_max,z_max"
BOX = [4, 2, 3, 8, 6, 5]  # centred on LPS (94.5, 53.5, -3), 4 mm across


def read_boxes(directory, text, **settings):
    for name in ("007", "NA"):
        scan = np.zeros((12, 10, 8), np.int16)
        write_image(directory / f"images/{name}.mhd", scan, (1, 1, 2), (100, 50, -10), np.diag([-1.0, 1, 1]))
    (directory / "boxes.csv").write_text(text, encoding="utf-8", newline="")
    return inspect_dataset(directory, DataSettings(**settings))


@pytest.mark.parametrize(
    "text",
    [
        f"{VOXELS}\n007,4,2,3,8,6,5\nNA,,,,,,",
        f"{VOXELS}\n007.mhd,4,2,3,8,6,5",
        VOXELS.replace(",", ";") + "\n007;4.000;2;3;8;6;5.000",
        f"{CORNERS},frame\n007,4,2,3,8,6,5,voxel",
        f"{CORNERS},frame\n007,92.5,51.5,-5,96.5,55.5,-1,LPS",
        f"{CORNERS},frame\n007,-96.5,-55.5,-5,-92.5,-51.5,-1,ras",
        "case,x,y,z,size_x,size_y,size_z,frame\n007,94.5,53.5,-3,4,4,4,LPS",
        "seriesuid,coordX,coordY,coordZ,diameter_mm\n007,94.5,53.5,-3,4",
        "\ufeffNodules;;\r\n\r\nSeriesUID;CoordX;CoordY;CoordZ;Diameter_mm\r\n007;94,5;53,5;-3;4\r\n;;;;\r\n",
    ],
)
def test_every_form_gives_the_same_box(tmp_path, text):
    listed, unlisted = read_boxes(tmp_path, text).cases
    assert (listed.id, unlisted.id, len(unlisted.objects)) == ("007", "NA", 0)
    assert listed.objects.boxes.tolist() == [BOX]


def test_nested_boxes_stay_separate_and_labels_stay_text(tmp_path):
    metadata = read_boxes(tmp_path, f"{VOXELS},label\n007,4,2,3,8,6,5,None\n007,5,3,3,6,4,4,007")
    assert metadata.dataset.rule.classes == {1: "007", 2: "None"}
    assert metadata.cases[0].objects.classes.tolist() == [2, 1]


def test_numbered_labels_keep_their_numbers(tmp_path):
    metadata = read_boxes(tmp_path, f"{VOXELS},class_id,label\n007,4,2,3,8,6,5,7,mass\nNA,5,3,3,6,4,4,0,cyst")
    assert metadata.dataset.rule.classes == {0: "cyst", 7: "mass"}


def test_luna16_is_ct_unless_set_otherwise(tmp_path):
    text = "seriesuid,coordX,coordY,coordZ,diameter_mm\n007,94.5,53.5,-3,4"
    assert read_boxes(tmp_path, text).dataset.channels == ["CT"]
    assert read_boxes(tmp_path, text, modality="MR").dataset.channels == ["MR"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{CORNERS}\n007,4,2,3,8,6,5", "does not state the frame"),
        (f"{CORNERS},frame\n007,4,2,3,8,6,5,LPS", "read as voxel, it lies inside"),
        (f"{CORNERS},frame\n007,-96.5,-55.5,-5,-92.5,-51.5,-1,LPS", "read as RAS, it lies inside"),
        (f"{VOXELS}\n007,4,2,3,8,6,3", "line 2: the box has size"),
        (f"{VOXELS}\n007,4,2,3,8,6,nan", "k_max is 'nan'"),
        (f'{VOXELS}\n007,4,2,3,8,6,"5,000"', "is ambiguous"),
        (VOXELS.replace(",", ";") + "\n007;4;2;3,5;8;6;5.000", "'5.000', which is ambiguous"),
        (f"{VOXELS}\n007,4,2,3,8,6,5,5", "more cells than the header"),
        (f"{VOXELS}\n7,4,2,3,8,6,5", "'7', which has no scan"),
        (f"{VOXELS},label\n007,4,2,3,8,6,5,mass.\nNA,4,2,3,8,6,5,mass", "or Unicode form"),
        ("case,i_min,j_min,k_min,i_max,j_max\n007,4,2,3,8,6", "lacks the column.*k_max"),
    ],
)
def test_an_ambiguous_or_wrong_table_is_refused(tmp_path, text, message):
    with pytest.raises(nnattn.InputError, match=message):
        read_boxes(tmp_path, text)


def test_formulas_are_written_as_text_and_read_back(tmp_path):
    write_table(tmp_path / "t.csv", ["case", "x"], [["=1+1", -2.5]])
    assert "'=1+1,-2.5" in (tmp_path / "t.csv").read_text()
    assert read_table(tmp_path / "t.csv")[1][0].cells == {"case": "=1+1", "x": "-2.5"}


def test_numbered_ids_in_a_table_are_cases(tmp_path):
    for number in range(3):
        write_image(tmp_path / f"scan_000{number}.nii.gz", np.zeros((12, 10, 8), np.int16))
    (tmp_path / "mine.csv").write_text(f"{VOXELS}\nscan_0001,4,2,3,8,6,5")
    assert [len(case.objects) for case in inspect_dataset(tmp_path / "mine.csv", DataSettings()).cases] == [0, 1, 0]
