import csv
import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file
from typer.testing import CliRunner

import nnattn
from nnattn import InputError
from nnattn.cli import app
from nnattn_classify.models.egdcl import Egdcl
from nnattn_classify.models.tienet import TieNet
from nnattn_classify.phantom import write_pairs
from nnattn_core.io.tables import write_table

SMALL = {"backbone": "test_resnet", "weights": "none", "size": 48, "stride": 8, "learning_rate": 0.005}
NAMES = ("normal", "=<script>$\\ill$")


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def lesions(tmp_path_factory):
    """Every second image has a bright square, which its report mentions."""
    directory, random, rows = tmp_path_factory.mktemp("lesions"), np.random.default_rng(0), []
    (directory / "images").mkdir()
    for index in range(120):
        pixels, (left, top) = random.integers(0, 100, (48, 48), np.uint8), random.integers(6, 30, 2)
        is_positive = index % 2
        pixels[0, :2] = 255  # so that the maximum does not identify the class
        pixels[top : top + 12, left : left + 12] += np.uint8(140 * is_positive)
        Image.fromarray(pixels).save(directory / "images" / f"{index:03d}.png")
        box = [left, top, left + 12, top + 12] if is_positive else [""] * 4
        rows.append(
            [f"images/{index:03d}.png", NAMES[is_positive], ["All is clear.", "There is a spot."][is_positive], *box]
        )
    write_table(directory / "labels.csv", ["image", "label", "report", "x_min", "y_min", "x_max", "y_max"], rows)
    return directory


@pytest.fixture(scope="module")
def gated_run(lesions):
    run = lesions.with_name("gated")
    return run, nnattn.train(lesions, model="ag-sononet", out=run, folds=0, steps=100, settings={"width": 4, "crop": 1})


def measure_peak_hit_rate(out, lesions):
    hits = []
    for row in read_rows(lesions / "labels.csv")[1::2]:
        values = np.asarray(Image.open(out / "attention" / f"{Path(row['image']).name}.map.tif"))
        top, left = np.unravel_index(values.argmax(), (48, 48))
        hits.append(max(abs(left - int(row["x_min"]) - 6), abs(top - int(row["y_min"]) - 6)) <= 10)
    return np.mean(hits)  # by chance, 0.19


def test_ag_sononet_learns_and_its_report_keeps_names_as_text(gated_run):
    run, scores = gated_run
    assert scores["auc"] > 0.95 and scores["positive"] == NAMES[1] and np.sum(scores["confusion"]) == 24
    page = (run / "report.html").read_text("utf-8")
    assert "<script>" not in page and "Confusion matrix" in page and "data:image/jpeg" in page
    assert {row["label"] for row in read_rows(run / "predictions/predictions.csv")} == {NAMES[0], "'" + NAMES[1]}


def test_a_copied_run_predicts_what_it_validated_and_evaluate_scores_it(gated_run, lesions, tmp_path):
    shutil.copytree(gated_run[0], tmp_path / "copy")
    command = ["predict", tmp_path / "copy", lesions / "images", "--out", tmp_path / "out", "--attention"]
    assert CliRunner().invoke(app, list(map(str, command))).exit_code == 0
    predicted = {row["image"]: row for row in read_rows(tmp_path / "out/predictions.csv")}
    assert list(predicted["000.png"]) == ["image", "label", *(f"p_{name}" for name in NAMES)]
    for row in read_rows(gated_run[0] / "predictions/predictions.csv"):
        assert float(row["p_normal"]) == pytest.approx(float(predicted[Path(row["image"]).name]["p_normal"]), abs=1e-4)
    scores = json.loads(CliRunner().invoke(app, ["evaluate", str(tmp_path / "out"), str(lesions), "--json"]).stdout)
    assert scores["cases"] == 120 and scores["auc"] > 0.95 and scores["box_iou"] > 0
    with pytest.raises(InputError, match=r"96 case\(s\) with no prediction"):
        nnattn.evaluate(gated_run[0] / "predictions", lesions)


def test_a_bad_image_does_not_stop_the_others_and_no_file_of_the_user_is_replaced(gated_run, lesions, tmp_path):
    (tmp_path / "bad.png").write_text("not an image")
    with pytest.raises(InputError, match=r"bad\.png"):
        nnattn.predict(gated_run[0], [tmp_path / "bad.png", lesions / "images/001.png"], out=tmp_path / "out")
    assert [row["image"] for row in read_rows(tmp_path / "out/predictions.csv")] == ["001.png"]
    (tmp_path / "boxes.csv").write_text("mine")
    with pytest.raises(InputError, match="would be replaced"):
        nnattn.predict(gated_run[0], lesions / "images/001.png", out=tmp_path)
    assert (tmp_path / "boxes.csv").read_text() == "mine"


def test_init_keeps_the_network_for_other_classes_and_refuses_a_leak(gated_run, lesions, tmp_path):
    with pytest.raises(InputError, match=r"fold 1.* holds out"):
        nnattn.train(lesions, model="ag-sononet", out=tmp_path / "leak", folds=1, steps=1, init=gated_run[0])
    other, settings = write_pairs(tmp_path / "other", 8, 32), {"learning_rate": 1e-9}
    options = {"folds": "all", "steps": 1, "init": gated_run[0], "settings": settings}
    nnattn.train(other, model="ag-sononet", out=tmp_path / "run", **options)
    before, after = (
        load_file(next(run.glob("fold_*/weights.safetensors"))) for run in (gated_run[0], tmp_path / "run")
    )
    assert np.allclose(before["stages.0.0.weight"], after["stages.0.0.weight"], atol=1e-6)
    assert len(after["heads.0.bias"]) > len(before["heads.0.bias"])
    with pytest.raises(InputError, match=r"fold 1.* holds out"):
        nnattn.train(lesions, model="ag-sononet", out=tmp_path / "chain", folds=1, steps=1, init=tmp_path / "run")


def test_egdcls_evidence_peaks_on_the_lesion(lesions, tmp_path):
    scores = nnattn.train(lesions, model="egdcl", out=tmp_path / "run", folds=0, steps=80, settings=SMALL)
    nnattn.predict(tmp_path / "run", lesions / "images", out=tmp_path / "out", attention=True)
    assert scores["auc"] > 0.95 and "mean colour" in scores["baselines"]
    assert measure_peak_hit_rate(tmp_path / "out", lesions) > 0.7


def test_tienet_generates_the_report_from_the_image_alone(lesions, tmp_path):
    nnattn.train(lesions, model="tienet", out=tmp_path / "run", folds=0, steps=120, settings=SMALL)
    nnattn.predict(tmp_path / "run", lesions / "images", out=tmp_path / "out", attention=True)
    scores, reports = nnattn.evaluate(tmp_path / "out", lesions), read_rows(tmp_path / "out/reports.csv")
    assert scores["auc"] > 0.95 and scores["bleu_4"] > 0.8 and scores["rouge_l"] > 0.8
    assert {row["generated_report"] for row in reports} >= {"all is clear.", "there is a spot."}
    assert measure_peak_hit_rate(tmp_path / "out", lesions) > 0.7


def test_tienets_backbone_update_is_scaled_by_backbone_rate(lesions, tmp_path):
    def train_first_kernel(name, **settings):
        settings = SMALL | {"mode": "image"} | settings
        nnattn.train(lesions, model="tienet", out=tmp_path / name, folds="all", steps=1, settings=settings)
        return load_file(tmp_path / name / "fold_all/weights.safetensors")["backbone.network.conv1.0.weight"].numpy()

    start, full_step = train_first_kernel("start", learning_rate=1e-12), train_first_kernel("full")
    assert np.abs(full_step - start).max() > 1e-4
    for rate in (0, 0.25):
        actual = train_first_kernel(str(rate), backbone_rate=rate)
        assert np.allclose(actual, start + rate * (full_step - start), atol=1e-6)


def test_tienet_reads_reports_alone_starting_from_vectors(lesions, tmp_path):
    write_table(
        table := tmp_path / "r.csv",
        ["report", "label"],
        [[r["report"], r["label"]] for r in read_rows(lesions / "labels.csv")],
    )
    (tmp_path / "v.txt").write_text("spot 1 0 0 -1\nclear 0 1 -1 0\n")
    settings = {"vectors": str(tmp_path / "v.txt"), "hidden": 16}
    scores = nnattn.train(table, model="tienet", out=tmp_path / "run", folds=0, steps=40, settings=settings)
    assert scores["auc"] == scores["baselines"]["TF-IDF"] == 1
    assert load_file(tmp_path / "run/fold_0/weights.safetensors")["embedding.weight"].shape[1] == 4
    with pytest.raises(InputError, match="reads reports"):
        nnattn.predict(tmp_path / "run", lesions / "images", out=tmp_path / "out")
    (tmp_path / "new.csv").write_text("Report\nThere is a spot in Zürich.\n", "utf-8")
    nnattn.predict(tmp_path / "run", tmp_path / "new.csv", out=tmp_path / "out")
    assert set(read_rows(tmp_path / "out/reports.csv")[0]["highlighted_words"].split("|")) & {"spot", "zürich"}


@pytest.mark.parametrize(
    ("network_type", "settings"), [(Egdcl, SMALL | {"curriculum": "both"}), (TieNet, SMALL | {"mode": "I+R"})]
)
def test_a_resumed_run_equals_an_uninterrupted_one(lesions, tmp_path, monkeypatch, network_type, settings):
    model, compute_losses = network_type.__name__.lower(), network_type.compute_losses

    def train_weights(name):
        nnattn.train(lesions, model=model, out=tmp_path / name, folds="all", steps=6, settings=settings)
        return (tmp_path / name / "fold_all/weights.safetensors").read_bytes()

    def raise_sigint_halfway(network, batch):
        if batch.progress == 0.5:
            signal.raise_signal(signal.SIGINT)
        return compute_losses(network, batch)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(network_type, "compute_losses", raise_sigint_halfway)
        train_weights("resumed")
    assert (tmp_path / "resumed/fold_all/checkpoint.pt").exists()
    assert train_weights("resumed") == train_weights("uninterrupted")


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("ag-sononet", {"width": 2}),
        ("egdcl", SMALL | {"curriculum": "both"}),
        *(("tienet", SMALL | {"mode": m}) for m in ("R", "I+GR", "I")),
    ],
)
def test_each_system_trains_and_validates_in_16_bits(lesions, tmp_path, monkeypatch, model, settings):
    monkeypatch.setenv("NNATTN_PRECISION", "bfloat16")
    assert 0 <= nnattn.train(lesions, model=model, out=tmp_path, folds=0, steps=2, settings=settings)["auc"] <= 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": "nndetr"}, "holds no 3D scans"),
        ({"model": "egdcl", "settings": SMALL}, "several labels"),
        ({"model": "sononet", "settings": {"aggregation": "mean"}}, "is not a setting"),
        ({"model": "tienet", "settings": SMALL | {"weights": "absent.pth"}}, "does not exist"),
    ],
)
def test_invalid_arguments_are_rejected_before_a_run_exists(tmp_path, options, cause):
    with pytest.raises(InputError, match=cause):
        nnattn.train(write_pairs(tmp_path / "data", 12, 32), out=tmp_path / "run", folds="all", steps=1, **options)
    assert not (tmp_path / "run/run.json").exists()
