"""`nnattn benchmark` and `nnattn compare`. Where a result must be known, a real run's predictions are replaced."""

import csv
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from PIL import Image
from typer.testing import CliRunner

import nnattn
from nnattn import InputError
from nnattn.cli import app
from nnattn.engine.evaluation import TransferPair
from nnattn.experiments.datasets import DatasetSource, assign_directory_names, prepare_sources
from nnattn.experiments.latex import escape_latex
from nnattn.experiments.recipes import RECIPES, PublishedScores
from nnattn.experiments.runs import NamedRun
from nnattn.experiments.transfer import Transfer
from nnattn.experiments.variants import parse_variants
from nnattn.tasks import get_task
from nnattn_core.boxes import Detections
from nnattn_core.data.layouts import DataSettings
from nnattn_core.data.metadata import inspect_dataset
from nnattn_core.io.detections import write_prediction
from nnattn_core.io.tables import write_table
from nnattn_core.masks import Mask, to_object_array
from nnattn_core.thresholds import Thresholds
from tests.helpers import draw_boxes, strip_base64, write_blobs, write_image, write_json, write_plain_prediction

NAME = "=50%_<b>$&"
SMALL_SETTINGS = {"patch_size": [16, 16, 16], "mirror_axes": [], "width": 32, "batch_size": 2}
TRAINING_OPTIONS = {"folds": 0, "steps": 2, "device": "cpu", "settings": SMALL_SETTINGS}
MODELS = "nndetr,unet-components,unet,widened-unet-quarter"


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def read_json(path):
    return json.loads(path.read_text("utf-8"))


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def get_weight_mtimes(directory):
    return {path: path.stat().st_mtime_ns for end in ("safetensors", "pth") for path in directory.rglob(f"*.{end}")}


@pytest.fixture
def skip_plots(monkeypatch):
    """Each fold rewrites its run's report, and rasterising the plots takes longer than the training."""
    monkeypatch.setattr("nnattn.report.plots.to_data_uri", lambda figure: "")


@pytest.fixture(scope="module")
def experiment(tmp_path_factory):
    """Ten patients with two scans each. The U-Net was trained before the benchmark."""
    directory = tmp_path_factory.mktemp("benchmark")
    data, out = write_blobs(directory / NAME, cases=20), directory / "out"
    write_table(data / "patients.csv", ["case", "patient"], [[f"case_{n:02d}", f"p{n // 2}"] for n in range(20)])
    settings = {key: value for key, value in SMALL_SETTINGS.items() if key != "width"}
    nnattn.train(data, out=out / NAME / "unet", model="unet", **TRAINING_OPTIONS | {"settings": settings})
    before = get_weight_mtimes(out)
    result = nnattn.benchmark(data, models=MODELS, out=out, **TRAINING_OPTIONS)
    return data, out / NAME, result, before


def test_an_earlier_run_is_continued_and_not_retrained(experiment):
    _, runs, _, before = experiment
    assert len(before) == 1 and before.items() < get_weight_mtimes(runs).items()


def test_the_table_contains_the_scores_and_costs_of_each_run(experiment):
    _, runs, _, _ = experiment
    rows = {row["model"]: row for row in read_rows(runs.parent / "benchmark.csv")}
    assert list(rows) == MODELS.split(",")
    for model, row in rows.items():
        scores, key = read_json(runs / model / "metrics.json"), "dice" if row["job"] == "segmentation" else "ap_iou_0.1"
        actual = [float(row[key + end]) for end in ("", "_low", "_high")]
        assert actual == pytest.approx([scores[key], *scores["intervals"][key]])
        for entry in scores["by_class"].values():
            for metric in (key, "recall", "surface_distance_mm") if key == "dice" else (key,):
                cell = row[f"{metric}:{entry['label']}"]
                assert (float(cell) if cell else None) == pytest.approx(entry[metric])
        assert (row["cases"], row["patients"], row["steps"]) == ("4", "2", "2") and "2 steps" in row["budget"]
        assert float(row["seconds_per_fold"]) == round(read_json(runs / model / "fold_0/history.json")["seconds"], 2)
    sizes = [int(row["parameters"]) for row in rows.values()]
    assert sizes[0] > 0 and sizes[1] == sizes[2] < sizes[3]


def test_a_quarter_variant_samples_patients_and_holds_out_the_same_cases(experiment):
    full_splits, quarter_splits = (
        read_json(experiment[1] / model / "splits_final.json") for model in ("nndetr", "widened-unet-quarter")
    )
    assert full_splits == read_json(experiment[1] / "unet/splits_final.json")
    for full, part in zip(full_splits, quarter_splits, strict=True):
        assert part["val"] == full["val"] and set(part["train"]) < set(full["train"])
        assert len(part["train"]) == 4 and len({int(case[-2:]) // 2 for case in part["train"]}) == 2


def test_a_name_stays_text_in_html_csv_and_latex(experiment):
    out = experiment[1].parent
    page, latex = (out / "benchmark.html").read_text("utf-8"), (out / "benchmark.tex").read_text("utf-8")
    assert (
        NAME not in page
        and "=50%_&lt;b&gt;$&amp;" in page
        and 'src="data:image/png' in page
        and "http" not in strip_base64(page)
    )
    assert r"=50\%\_\textless{}b\textgreater{}\$\&" in latex and r"95\%" in latex
    assert escape_latex("[\\input{x}\n\n~") == r"{[}\textbackslash{}input\{x\} \textasciitilde{}"
    assert escape_latex("β--é肝\0") == r"$\beta$-{}-é\nnattnchar{肝}{809D}{[U+0000]}"
    assert read_rows(out / "benchmark.csv")[0]["dataset"] == f"'{NAME}"
    assert b"/FontFile2" in (pdf := (out / "benchmark.pdf").read_bytes()) and b"/Type3" not in pdf


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "names no model"),
        (["--models", "dino,yolo"], "yolo: is not a known model"),
        (["--models", "dino,sononet"], "takes 2D images"),
        (["--models", "dino,unet", "--set", "gates=2"], "is not a setting of these models"),
        (["--models", "unet,dino", "--set", "width=30"], "dino: 'width' and"),
        (["--models", "unet:gates=2"], "unet:gates: is not a setting of this model"),
        (["--models", "unet,unet:labels=1"], "changes the labels"),
        (["--models", "unet", "--seeds", "0,-1"], "not a list of seeds"),
        (["--models", "unet", "--seeds", "0,1", "--seed", "0"], "contradict"),
        (["--models", "nndetr", "--preset", "paper"], "covers none"),
        (["--models", "dino", "--folds", "all"], "no scores"),
        (["--models", "dino", "--folds", "7"], "not among the splits"),
        (["--models", "dino", "--time", "1m"], "contradict"),
        (["--models", "dino", "absent"], "does not exist"),
        (["--recipe", "luna"], "see --list-recipes"),
        (["--recipe", "detectors"], "takes CADA RIBFRAC KITS19 LIDC"),
        (["--recipe", "decathlon"], "has no label named like"),
    ],
)
def test_invalid_input_is_refused_before_any_training(experiment, tmp_path, options, message):
    result = run_command("benchmark", experiment[0], "--out", tmp_path, "--steps", 1, *options)
    assert result.exit_code == 2 and message in result.stderr
    assert not list(tmp_path.rglob("run.json"))


def test_another_budget_for_an_old_run_is_refused_before_a_new_model_trains(experiment):
    data, runs, _, _ = experiment
    with pytest.raises(InputError, match="began with steps = 2"):
        nnattn.benchmark(data, models="detr,unet", out=runs.parent, **TRAINING_OPTIONS | {"steps": 3})
    assert not (runs / "detr").exists()


def test_a_users_file_is_not_replaced(experiment, tmp_path):
    (tmp_path / "benchmark.csv").write_text("mine")
    with pytest.raises(InputError, match="not written by nnattn"):
        nnattn.benchmark(experiment[0], models="nndetr", out=tmp_path, **TRAINING_OPTIONS)


def test_each_model_gets_its_supported_options_and_arguments_override_the_recipe(tmp_path):
    settings = {"denoising_queries": 4, "gates": 2, "spacing": [1, 1, 1]}
    source = DatasetSource(tmp_path, "paper-cada", {"spacing": [2, 2, 2], "labels": [1]})
    variants, shared = parse_variants("dino,nndetr,attention-unet"), {"spacing": [1] * 3, "labels": [1]}
    trainings = [variant.build_arguments({"steps": 2, "settings": settings}, source) for variant in variants]
    assert [t["settings"] for t in trainings] == [shared | {"denoising_queries": 4}, shared, shared | {"gates": 2}]
    assert [t["preset"] for t in trainings] == ["paper-cada", None, None]
    assert variants[0].build_arguments({"preset": "none"}, source)["preset"] is None


@pytest.mark.parametrize("keyword", ["init", "model", "epochs"])
def test_a_keyword_that_does_not_apply_to_all_runs_is_refused(tmp_path, keyword):
    with pytest.raises(InputError, match=f"The argument {keyword}"):
        nnattn.benchmark(tmp_path, models="unet", out=tmp_path / "out", **{keyword: "dino"})


def test_datasets_of_one_name_get_distinct_and_stable_directories(tmp_path):
    first, second, copy, out = (tmp_path / name for name in ("a/data", "b/data", "c/data", "out"))
    tables = [write_json(directory / "labels.csv", "") for directory in (first, second, copy)]
    assert assign_directory_names({first: "1", second: "2", tables[0]: "3"}, out) == ["data", "b-data", "data-labels"]
    write_json(out / "data/unet/run.json", {"format_version": 1, "data_digest": "1"})
    write_json(out / "data/unet/source.json", {"dataset": str(first)})
    assert assign_directory_names({second: "2", first: "1"}, out) == ["b-data", "data"]
    assert assign_directory_names({copy: "1"}, out) == ["data"]


@pytest.mark.usefixtures("skip_plots")
def test_transfer_scores_the_classes_by_name_regardless_of_ids(experiment, tmp_path):
    data, runs, _, _ = experiment
    shutil.copytree(runs / "unet", tmp_path / "out" / NAME / "unet")
    shutil.copytree(runs / "nndetr", tmp_path / "out" / NAME / "nndetr")
    box, other = [2, 2, 2, 8, 8, 8], tmp_path / "other"
    for index in (1, 2):
        scan = np.random.default_rng(index).normal(100, 9, (16, 16, 16))
        write_image(other / f"imagesTr/scan_000{index}.nii.gz", scan)
        write_image(
            other / f"labelsTr/scan_000{index}.nii.gz", draw_boxes(scan.shape, [box, [9] * 3 + [12] * 3], [1, 2])
        )
    write_json(other / "dataset.json", {"modality": {"0": "MRI"}, "labels": {"0": "-", "1": "Dark", "2": "new"}})

    result = nnattn.benchmark(data, models="nndetr,unet", out=tmp_path / "out", transfer=other, **TRAINING_OPTIONS)
    groups = {(group["job"], group["scope"]): group for group in result["groups"]}
    expected_dice = read_json(runs / "unet/metrics.json")["by_class"]["3"]["dice"]
    assert groups["segmentation", "dark only"]["runs"][0]["scores"]["dice"] == pytest.approx(expected_dice)
    assert [groups[task, "dark transferred to other"]["cases"] for task in ("detection", "segmentation")] == [2, 2]

    directory = tmp_path / "out" / NAME / "transfer/other"
    for case in ("scan_0001", "scan_0002"):  # in the runs, dark has id 3 and id 1 is another class
        write_image(
            directory / f"unet/predictions/{case}.nii.gz", draw_boxes((16,) * 3, [box, [2, 2, 2, 8, 8, 5]], [1, 3])
        )
        write_plain_prediction(directory / "nndetr/predictions", case, [[9] * 3 + [12] * 3, box], [0.9, 0.5], [1, 3])
    (directory / "unet/case_scores.json").unlink()
    pair = TransferPair(inspect_dataset(data, DataSettings()), inspect_dataset(other, DataSettings()), {3: 1})
    transfer = Transfer(pair, [], directory)
    for model, key, expected in (("unet", "dice", 2 / 3), ("nndetr", "ap_iou_0.5", 1)):
        scores = transfer.score_run(NamedRun(model, tmp_path / "out" / NAME / model), torch.device("cpu"))
        assert scores.compute_metrics(np.ones(2))[key] == pytest.approx(expected)
    with pytest.raises(InputError, match="holds scans of"):
        nnattn.benchmark(data, models="nndetr", out=tmp_path / "out", transfer=data, **TRAINING_OPTIONS)


def test_recipes_are_listed_with_their_downloads():
    listed = run_command("benchmark", "--list-recipes").stdout
    assert all(f"--recipe {name} " in listed for name in RECIPES) and "Task03_Liver" in listed


def test_the_decathlon_recipe_takes_each_tasks_tumour_label(tmp_path):
    tasks = [
        write_blobs(tmp_path / name, 1, names)
        for name, names in {"a": ("Vessel", "Tumour"), "b": ("colon cancer primaries", "wall")}.items()
    ]
    sources = prepare_sources(tasks, RECIPES["decathlon"], tmp_path / "out", {})[0]
    assert [source.settings for source in sources] == [{"labels": [3]}, {"labels": [1]}]


def test_the_ablation_recipe_takes_any_data_set(tmp_path):
    recipe, dataset = RECIPES["ablation"], write_blobs(tmp_path / "data", 1)
    assert prepare_sources([dataset], recipe, tmp_path / "out", {}) == ([DatasetSource(dataset)], None)
    assert len(parse_variants(recipe.models)) == len(recipe.models)


def test_the_gate_recipe_trains_on_the_papers_organs_and_transfers_to_its_second_download(tmp_path):
    for kind in ("img", "label"):
        write_image(
            tmp_path / f"btcv/Training/{kind}/{kind}0001.nii.gz", draw_boxes((8, 8, 8), [[1, 1, 1, 4, 4, 4]], [11])
        )
    task, recipe = write_blobs(tmp_path / "task", 1), replace(RECIPES["gates"], transfer="decathlon")
    (source,), target = prepare_sources([tmp_path / "btcv", task], recipe, tmp_path / "out", {})
    assert (source.settings["labels"], source.preset, target) == ([1, 2, 3, 11], "paper", task)


@pytest.mark.usefixtures("skip_plots")
def test_a_recipe_converts_trains_and_shows_published_scores_only_where_they_apply(tmp_path, monkeypatch):
    for index in range(5):
        mask = draw_boxes((16, 16, 16), [[index, 4, 4, index + 5, 9, 9]], [1])
        write_image(tmp_path / f"download/A00{index}_orig.nii.gz", (300 * mask + index).astype(np.int16))
        write_image(tmp_path / f"download/A00{index}_labeledMasks.nii.gz", mask)
    options = TRAINING_OPTIONS | {
        "recipe": "cada",
        "models": "nndetr",
        "out": tmp_path / "out",
        "folds": None,
        "steps": 1,
    }
    result = nnattn.benchmark(tmp_path / "download", **options | {"folds": 0})
    assert not result["groups"][-1]["published"] and "109 cases, and this download has 5" in result["notes"][0]

    dataset = replace(RECIPES["cada"].datasets[0], published=PublishedScores(5, {"Peer": 0.5}))
    monkeypatch.setitem(RECIPES, "cada", replace(RECIPES["cada"], datasets=(dataset,)))
    exact, lenient = nnattn.benchmark(tmp_path / "download", **options)["groups"]
    labels = inspect_dataset(tmp_path / "out/converted/cada", DataSettings()).cases[0].source.label.parent
    expected = nnattn.evaluate(tmp_path / "out/cada/nndetr/predictions", labels, convention="nndetection")
    assert lenient["runs"][0]["scores"].items() <= expected.items() and not exact["published"]
    assert read_rows(tmp_path / "out/benchmark.csv")[-1].items() >= {
        ("model", "Peer (published)"),
        ("ap_iou_0.1", "0.5"),
    }


def copy_run_with_predictions(experiment, model, path, missed_cases):
    """Copy a run and give it five finished folds, with perfect predictions except for empty ones in `missed_cases`."""
    data, runs, _, _ = experiment
    shutil.copytree(runs / model, path, ignore=shutil.ignore_patterns("fold_*", "predictions"))
    cases = {case.id: case for case in inspect_dataset(data, DataSettings()).cases}
    for index, split in enumerate(read_json(path / "splits_final.json")):
        directory = write_json(path / f"fold_{index}/history.json", {"seconds": 60 + index}).with_name("predictions")
        directory.mkdir()
        for case in (cases[name] for name in split["val"]):
            is_correct = int(case.id[-2:]) not in missed_cases
            if model == "nndetr":
                boxes = case.objects.boxes.tolist() * is_correct
                write_plain_prediction(directory, case.id, boxes, [0.9, 0.8], case.objects.classes.tolist())
            else:
                sitk.WriteImage(sitk.ReadImage(case.source.label) * int(is_correct), directory / f"{case.id}.nii.gz")
    return path


@pytest.mark.parametrize(("model", "key"), [("nndetr", "ap_iou_0.1"), ("unet", "dice")])
def test_compare_identifies_the_better_run_and_shows_examples(experiment, tmp_path, model, key):
    worse, better = (
        copy_run_with_predictions(experiment, model, tmp_path / "<i>/run", range(4, 20)),
        copy_run_with_predictions(experiment, model, tmp_path / "b/run", []),
    )
    result = run_command("compare", worse, better, "--out", tmp_path / "out")
    assert "b/run is better than <i>/run" in result.stdout and "62 s" in result.stdout
    (pair,) = read_rows(tmp_path / "out/comparison.csv")
    assert float(pair[key]) == pytest.approx(-0.8, abs=0.01) and float(pair[f"{key}_high"]) < -0.4
    assert (pair["wins"], pair["ties"], pair["losses"]) == ("0", "2", "8")
    page = (tmp_path / "out/comparison.html").read_text("utf-8")
    assert page.count('src="data:image') == 13 and "case_04" in page and "case_03" not in page and "<i>" not in page


@pytest.mark.usefixtures("skip_plots")
def test_compare_scores_a_unets_postprocessed_maps_again_if_metrics_json_is_outdated(experiment, tmp_path):
    runs = [copy_run_with_predictions(experiment, "unet", tmp_path / name, range(20)) for name in ("pooled", "raw")]
    shutil.copytree(experiment[0] / "labelsTr", runs[0] / "predictions")
    stored = read_json(runs[0] / "metrics.json")
    write_json(runs[0] / "metrics.json", {key: value for key, value in stored.items() if key != "hausdorff_95_mm"})
    scores = [run["scores"] for run in nnattn.compare(runs, out=tmp_path / "out")["runs"]]
    assert [(row["dice"], row["hausdorff_95_mm"]) for row in scores] == [(1, 0), (0, None)]


@pytest.mark.usefixtures("skip_plots")
def test_compare_shows_the_dice_of_the_detectors_that_have_masks(experiment, tmp_path):
    runs = [copy_run_with_predictions(experiment, "nndetr", tmp_path / name, []) for name in ("masks", "boxes")]
    metadata = inspect_dataset(experiment[0], DataSettings())
    rule, thresholds = metadata.dataset.rule, Thresholds({1: 0.5, 3: 0.5}, "")
    for case in metadata.cases:
        boxes = case.objects.boxes.astype(int)
        masks = to_object_array([Mask(row[:3], np.ones(row[3:] - row[:3], bool)) for row in boxes])
        detections = Detections(case.objects.boxes, case.objects.classes, np.array([0.9, 0.1]), masks)
        write_prediction(runs[0] / "predictions", case.id, detections, case.grid, rule, thresholds)
    result = run_command("compare", *runs, "--out", tmp_path / "out")
    assert "0.500 (0.500 to 0.500)" in result.stdout
    assert [run["scores"].get("dice") for run in read_json(tmp_path / "out/comparison.json")["runs"]] == [0.5, None]
    assert "<th>Dice</th>" in (tmp_path / "out/comparison.html").read_text("utf-8")


@pytest.mark.usefixtures("skip_plots")
def test_equal_runs_are_not_called_different(experiment, tmp_path):
    run = experiment[1] / "nndetr"
    (pair,) = nnattn.compare([run, run], out=tmp_path)["pairs"]
    assert (pair["better"], pair["p_holm"], pair["verdict"]) == (None, 1, "nndetr (1) and nndetr (2) score the same.")


@pytest.mark.usefixtures("skip_plots")
def test_a_pattern_merges_cases_that_the_runs_recorded_as_different_patients(experiment, tmp_path):
    runs = [
        copy_run_with_predictions(experiment, "nndetr", tmp_path / name, missed_cases)
        for name, missed_cases in (("a", []), ("b", range(20)))
    ]
    result = nnattn.compare(runs, out=tmp_path / "out", settings={"patient_pattern": r"case_(\d)"})
    assert result["patients"] == 2 and result["pairs"][0]["better"] is None


@pytest.mark.usefixtures("skip_plots")
def test_only_shared_folds_count_and_fewer_training_cases_are_noted(experiment, tmp_path):
    runs = [
        copy_run_with_predictions(experiment, "unet", tmp_path / "whole", []),
        experiment[1] / "widened-unet-quarter",
    ]
    result = nnattn.compare(runs, out=tmp_path / "out")
    assert result["cases"] == 4 and "Fold 1, 2, 3, 4 of whole is left out" in result["notes"][0]
    assert result["notes"][1] == "widened-unet-quarter trained on fewer cases: 4 per fold, against 16."


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("splits_final.json", lambda folds: [folds[0], *folds[:0:-1]], "different splits"),
        ("splits_final.json", lambda folds: [], "no finished fold"),
        ("run.json", lambda stored: stored | {"data_digest": "other"}, "other data"),
        ("run.json", lambda stored: stored | {"model": "unet"}, "is a run of segmentation"),
    ],
)
def test_runs_that_cannot_be_paired_are_refused(experiment, tmp_path, file, change, message):
    run = shutil.copytree(experiment[1] / "nndetr", tmp_path / "run")
    write_json(run / file, change(read_json(run / file)))
    result = run_command("compare", experiment[1] / "nndetr", run, "--out", tmp_path / "out")
    assert result.exit_code == 2 and message in result.stderr and not (tmp_path / "out").exists()


@pytest.mark.usefixtures("skip_plots")
def test_a_data_set_that_has_moved_is_passed_and_verified(experiment, tmp_path):
    runs = [shutil.copytree(experiment[1] / model, tmp_path / model) for model in ("nndetr", "unet-components")]
    for run in runs:
        write_json(run / "source.json", read_json(run / "source.json") | {"dataset": str(tmp_path / "gone")})
    with pytest.raises(InputError, match=r"(?s)no longer there.*--dataset"):
        nnattn.compare(runs, out=tmp_path / "out")
    moved = shutil.copytree(experiment[0], tmp_path / "moved", ignore=shutil.ignore_patterns("patients.csv"))
    assert nnattn.compare(runs, out=tmp_path / "out", dataset=moved)["patients"] == 2  # as the runs recorded them
    shutil.copy(moved / "labelsTr/case_00.nii.gz", moved / "labelsTr/case_01.nii.gz")
    with pytest.raises(InputError, match="does not hold the scans and labels"):
        nnattn.compare(runs, out=tmp_path / "out", dataset=moved)


def test_2d_systems_are_benchmarked_from_a_table_and_compared(tmp_path):
    (data := tmp_path / "spots").mkdir()
    random, labels = np.random.default_rng(0), {f"{n}.png": ("normal", "Ill")[n % 2] for n in range(60)}
    for name in labels:
        Image.fromarray(random.integers(0, 255, (32, 32), np.uint8)).save(data / name)
    write_table(data / "table.csv", ["image", "label"], labels.items())
    options = {"models": "sononet", "folds": 0, "steps": 2, "device": "cpu", "settings": {"width": 4}}
    (group,) = nnattn.benchmark(data / "table.csv", out=tmp_path / "out", **options)["groups"]
    run = tmp_path / "out/spots/sononet"
    assert group["runs"][0]["scores"].items() <= (scores := read_json(run / "metrics.json")).items()
    assert group["runs"][0]["by_class"]["Ill"]["score"] == scores["by_class"]["Ill"]["auc"]

    perfect, held_out = shutil.copytree(run, tmp_path / "perfect"), read_json(run / "splits_final.json")[0]["val"]
    wrong = shutil.copytree(run, tmp_path / "wrong")
    for directory, names in ((perfect, ("normal", "Ill")), (wrong, ("Ill", "normal"))):
        predicted = {case: names[labels[case] == "Ill"] for case in held_out}
        rows = [[case, label, int(label == "Ill"), int(label != "Ill")] for case, label in predicted.items()]
        write_table(directory / "fold_0/predictions/predictions.csv", ["image", "label", "p_Ill", "p_normal"], rows)
    (pair,) = nnattn.compare([perfect, wrong], out=tmp_path / "compared")["pairs"]
    assert (pair["better"], pair["differences"]["auc"], pair["wins"]) == ("perfect", 1, 12)
    assert "sensitivity, specificity and F2" in get_task("sononet").get_evaluator().format_scores(scores)
    assert (tmp_path / "compared/comparison.html").read_text("utf-8").count("data:image/jpeg") == 6
