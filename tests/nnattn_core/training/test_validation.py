"""Validation between steps: its time budget, its isolation from the training, and the rows that it adds."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nnattn_core.training import loop, monitoring, validation
from nnattn_core.training.history import build_rows, read_rows, write_rows
from nnattn_core.training.loggers import LoggerGroup, to_metrics
from tests.helpers import generate_triples
from tests.nnattn_core.training.test_loop import CPU, RandomBatches, make_module


class NoiseValidator:
    """Draws from the global generators, and passes data through batch norm. `action` runs in each call."""

    def __init__(self, batch_count=1, action=lambda: None):
        self.batch_count, self.action = batch_count, action

    def score_network(self, network, device):
        self.action()
        return validation.ValidationResult({"output": network(torch.randn(8, 4) + np.random.random()).mean().item()})


def test_validation_changes_no_weight_statistic_or_mode(tmp_path, monkeypatch):
    monkeypatch.setattr(validation, "TIME_FRACTION", 1e9)
    plain, validated = make_module(), make_module()
    for module, validator in ((plain, None), (validated, NoiseValidator())):
        module.network[2].eval()  # as a frozen backbone is
        history = loop.fit(module, RandomBatches(), CPU, tmp_path / "checkpoint", "", validator=validator)
    assert all("val_output" in row for row in build_rows(history))
    torch.testing.assert_close(validated.network.state_dict(), plain.network.state_dict(), rtol=0, atol=0)
    assert [layer.training for layer in validated.network] == [True, True, False, True]


@pytest.mark.parametrize(("step_count", "batch_cost", "min_count"), [(100, 0.35, 5), (600, 0.35, 10), (600, 3, 1)])
def test_validation_keeps_its_time_budget(step_count, batch_cost, min_count, tmp_path, monkeypatch):
    clock, module = SimpleNamespace(time=0.0), make_module(step_count)

    def advance_clock(seconds):
        clock.time += seconds
        return {"loss": torch.ones(())}

    for timed_module in (monitoring, validation):
        monkeypatch.setattr(timed_module, "perf_counter", lambda: clock.time)
    module.run_step = lambda batch: advance_clock(0.01)
    batch_count = validation.count_validation_batches(step_count, 1)
    validator = NoiseValidator(batch_count, lambda: advance_clock(0.01 * batch_cost * batch_count))
    rows = build_rows(loop.fit(module, [()] * step_count, CPU, tmp_path / "checkpoint", "", validator=validator))
    assert rows[-1]["seconds"] == pytest.approx(clock.time) and "val_output" in rows[-1]
    assert rows[-1]["validation_seconds"] == pytest.approx(clock.time - 0.01 * step_count)
    assert rows[-1]["validation_seconds"] <= 0.05 * clock.time
    assert sum("val_output" in row for row in rows) >= min_count
    assert [row["steps_per_second"] for row in rows] == pytest.approx([100] * len(rows))


def test_training_continues_if_validation_runs_out_of_memory(tmp_path, monkeypatch, capsys):
    def raise_out_of_memory():
        raise torch.OutOfMemoryError

    monkeypatch.setattr(validation, "TIME_FRACTION", 1e9)
    module = make_module()
    loop.fit(
        module, RandomBatches(), CPU, tmp_path / "checkpoint", "", validator=NoiseValidator(1, raise_out_of_memory)
    )
    assert module.steps_done == 6 and capsys.readouterr().err.count("no memory for validation") == 1


def test_a_small_sample_has_the_rare_class_and_no_duplicate():
    sample = validation.draw_stratified([range(1000), [], [7], [7, 1001]], 5)
    assert {7, 1001} <= set(sample) and len(set(sample)) == 5


@given(generate_triples(st.integers(1, 40)), generate_triples(st.integers(1, 40)), generate_triples(st.floats(0, 1)))
def test_a_patch_contains_its_point_and_as_much_of_the_image_as_fits(shape, size, fraction):
    start = validation.draw_patch_start(np.random.default_rng(0), shape, size, point := fraction * shape)
    assert (abs(point - start - size / 2) <= size / 2 + 0.5).all()
    assert (np.minimum(start + size, shape) - start.clip(min=0) == np.minimum(size, shape)).all()


def test_rows_round_trip_and_a_subsample_keeps_sparse_scores(tmp_path):
    column, path = 'val_dice/=a,"b"\nc', tmp_path / "history.csv"
    rows = [{"step": step, "loss": 0.5} | ({column: 0.25} if step % 100 == 37 else {}) for step in range(1, 1001)]
    write_rows(path, rows)
    assert read_rows(path) == rows
    subsample = read_rows(path, 20)
    assert (len(subsample), sum(column in row for row in subsample), subsample[-1]) == (30, 10, rows[-1])
    for text in ("", "step;loss\n1;0,5\n", "loss\n1\n", "step\nnan\n"):
        path.write_text(text)
        assert read_rows(path) == []


def test_class_names_stay_distinct_for_loggers():
    names = [f"val_auc/{name}" for name in ("ER+", "ER-", "<5 mm", ">5 mm")]
    assert len(metrics := to_metrics(dict.fromkeys(["step", *names], 1))) == 4 and "val_auc/_3c_5_mm" in metrics


def test_a_failing_logger_is_reported_once_and_the_others_continue(capsys):
    steps = []
    working = SimpleNamespace(log_metrics=lambda metrics, step: steps.append(step), save=lambda: None)
    group = LoggerGroup([SimpleNamespace(log_metrics=lambda *_: 1 / 0), working])
    for count in (1, 3):
        group.log_rows("0", [{"step": step + 1} for step in range(count)])
    assert steps == [1, 2, 3] and capsys.readouterr().err.count("Warning") == 1
