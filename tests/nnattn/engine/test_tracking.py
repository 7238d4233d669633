"""history.csv, TensorBoard's events, loggers and the live report, through `nnattn.train`."""

import csv
import struct
import time

import pytest
import torch
from lightning.fabric.loggers import CSVLogger
from tensorboardX.proto.event_pb2 import Event

import nnattn
from nnattn.engine import context, cross_validation
from nnattn.report import live
from nnattn.report.progress import Status, describe_training
from nnattn_classify.phantom import write_pairs
from nnattn_core.files import read_json, write_json
from nnattn_core.progress import show_progress
from nnattn_core.runs import Run
from nnattn_core.training import loop, monitoring, validation
from nnattn_core.training.history import read_rows, write_rows
from tests import toy_task
from tests.helpers import TINY
from tests.test_stored_runs import read_weights
from tests.toy_task.training import BatchDataset


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "run")


@pytest.fixture
def train_toy(run, tmp_path, monkeypatch):
    toy_task.register_task(monkeypatch)
    monkeypatch.setattr(monitoring, "PUBLISH_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(monitoring, "PUBLISH_TIME_FRACTION", 1e9)
    samples, defaults = toy_task.write_samples(tmp_path / "samples"), {"model": "linear", "steps": 6, "folds": 0}
    return lambda **options: nnattn.train(samples, out=run.path, **defaults | {"device": "cpu"} | options)


def call_before_batches(monkeypatch, action):
    original = BatchDataset.__getitem__
    monkeypatch.setattr(BatchDataset, "__getitem__", lambda self, step: (action(step), original(self, step))[1])


def read_steps(fold):
    return [row["step"] for row in read_rows(fold.history_table)]


def read_event_steps(fold):
    (path,), steps = fold.path.glob("events.out.tfevents.*"), []
    content = path.read_bytes()
    while content:  # a record is a length, a checksum, the event and another checksum
        (length,) = struct.unpack_from("<Q", content)
        event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
        steps += [event.step for value in event.summary.value if value.tag == "loss"]
    return steps


@pytest.mark.parametrize(
    ("model", "settings", "column"),
    [
        ("nndetr", TINY | {"mirror_axes": []}, "val_ap_iou_0.1"),
        ("unet", {"patch_size": [16, 16, 16], "channels": [8, 16, 16], "mirror_axes": []}, "val_dice"),
        ("ag-sononet", {"size": 32, "width": 4}, "val_auc"),
    ],
)
def test_each_task_validates_and_ends_with_the_same_weights(model, settings, column, dataset, tmp_path, monkeypatch):
    data = write_pairs(tmp_path / "pairs", 40, 32) if column == "val_auc" else dataset
    pages, update_page = [], live.LiveReport.update_page

    def record_page(report):
        update_page(report)
        pages.append(report.run.report.read_text("utf-8"))

    def stop_before_prediction(context, fold, split):
        record_page(reports[-1])
        raise KeyboardInterrupt

    reports = []
    monkeypatch.setattr(live.LiveReport, "update_page", lambda report: reports.append(report))
    monkeypatch.setattr(cross_validation, "_validate_fold", stop_before_prediction)
    for name, is_due in (("plain", False), ("validated", True)):
        monkeypatch.setattr(validation.ValidationSchedule, "is_due", lambda *_, is_due=is_due: is_due)
        with pytest.raises(KeyboardInterrupt):
            nnattn.train(data, out=tmp_path / name, model=model, settings=settings, steps=2, folds=0, device="cpu")
    assert [0 <= row[column] <= 1 for row in read_rows(tmp_path / "validated/fold_0/history.csv")] == [True] * 2
    assert ["Example from" in page for page in pages] == [False, True]
    torch.testing.assert_close(read_weights(tmp_path / "validated"), read_weights(tmp_path / "plain"), rtol=0, atol=0)


def test_validation_scores_rise_to_those_of_the_finished_fold(trained):
    rows = read_rows(trained[1] / "fold_0/history.csv")
    assert rows[-1]["val_ap_iou_0.1"] > 0.8 and rows[-1]["val_ap_iou_0.1/<script>$\\dark$"] > 0.7
    assert "not learning" not in (trained[1] / "report.html").read_text("utf-8")


def test_the_history_grows_and_is_unbroken_after_a_crash(train_toy, run, monkeypatch):
    fold, row_counts = run.get_fold("0"), []

    def crash_after_checkpoint(step):
        row_counts.append(len(read_steps(fold)))
        if len(row_counts) == 5:
            raise OSError("/scans/Doe_Jane")

    record_step = monitoring.Monitor.record_step

    def save_second_step(monitor, *arguments):
        monitor.interval_seconds = 0 if monitor.module.steps_done == 2 else loop.CHECKPOINT_INTERVAL_SECONDS
        return record_step(monitor, *arguments)

    monkeypatch.setattr(monitoring.Monitor, "record_step", save_second_step)
    call_before_batches(monkeypatch, crash_after_checkpoint)
    with pytest.raises(OSError):
        train_toy()
    page = run.report.read_text("utf-8")
    assert "<b>Stopped</b>" in page and "with an error" in page and "Doe_Jane" not in page and "<script" not in page
    train_toy()
    assert row_counts == [0, 1, 2, 3, 4, 2, 3, 4, 5]
    assert read_steps(fold) == read_event_steps(fold) == [1, 2, 3, 4, 5, 6]
    seconds = [row["seconds"] for row in read_rows(fold.history_table)]
    assert seconds == sorted(seconds) and "with an error" not in run.report.read_text("utf-8")
    assert list(read_json(fold.history)) == ["seconds", "waiting_seconds", "losses", "snapshots"]


def test_the_page_reloads_only_while_running_and_keeps_the_scores(train_toy, run, monkeypatch):
    pages = []
    call_before_batches(monkeypatch, lambda step: step or pages.append(run.report.read_text("utf-8")))
    train_toy(folds="0,1")
    pages.append(run.report.read_text("utf-8"))
    assert [("location.reload" in page, "held-out cases of fold 0" in page, "<h2>Plan" in page) for page in pages] == [
        (True, False, True),
        (True, True, True),
        (False, True, True),
    ]
    assert "Stopped" not in pages[-1] and pages[-1].count("<h2>Training") == 1


def test_the_page_exists_while_the_data_is_read_and_a_refusal_removes_it(train_toy, run, monkeypatch):
    def refuse_slowly(*_):
        with show_progress("Reading <scans>", 300):
            deadline = time.monotonic() + 60
            while not (run.report.exists() and "Reading &lt;scans&gt;: 0 of 300" in run.report.read_text("utf-8")):
                assert time.monotonic() < deadline
                time.sleep(0.01)
        run.require_unused_or_run()  # so that the command can be repeated after a kill
        assert not run.has_report
        raise nnattn.InputError("scan", "is damaged", "replace it")

    monkeypatch.setattr(live, "FIRST_UPDATE_SECONDS", 0)
    monkeypatch.setattr(live, "MIN_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(live, "MAX_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(context, "_read_dataset", refuse_slowly)
    with pytest.raises(nnattn.InputError, match="is damaged"):
        train_toy()
    assert not run.path.exists()


def test_a_users_files_are_kept(train_toy, run, monkeypatch, capsys):
    run.path.mkdir()
    run.report.write_text("mine")
    with pytest.raises(nnattn.InputError, match="is not a run"):
        train_toy()
    run.report.rename(kept_report := run.path.with_name("kept.html"))
    table = run.get_fold("0").history_table
    call_before_batches(monkeypatch, lambda step: step == 2 and table.write_text("edited"))
    assert train_toy()["cases"] and (table.read_text(), kept_report.read_text()) == ("edited", "mine")
    assert capsys.readouterr().err.count("history.csv is not updated") == 1


def test_the_time_left_divides_waiting_folds_among_live_processes(train_toy, run):
    train_toy(steps=10)
    for name, step, age in (("1", 8, 0), ("2", 4, 0), ("4", 2, 1000)):
        write_rows(run.get_fold(name).history_table, [{"step": n, "seconds": 100.0 * n} for n in (1, step)])
        status = Status(time.time() - age, f"Training fold {name}", [name, "3"], name)
        write_json(run.progress_directory / f"status_{name}.json", status._asdict())
    write_rows(run.get_fold("0").history_table, [])
    run.get_fold("0").history.unlink()
    state = describe_training(run, toy_task.TASK.get_evaluator())
    assert [fold.state for fold in state["folds"]] == ["trained", "running", "running", "waiting", "stopped"]
    assert state["seconds_left"] == pytest.approx(200 + 1000)


def test_a_logger_gets_each_row_once(train_toy, tmp_path):
    logger = CSVLogger(tmp_path / "logs")
    train_toy(folds="0,1", logger=logger)
    with (tmp_path / "logs/lightning_logs/version_0/metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    for fold in "01":
        assert [row["step"] for row in rows if row[f"fold_{fold}/loss"]] == list("123456")


def test_a_directory_is_not_a_logger(train_toy):
    with pytest.raises(nnattn.InputError, match="is not a logger"):
        train_toy(logger="logs")
