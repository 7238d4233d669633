"""Simulate how often `compare` calls equal models different, and how often it finds a true difference.

python benchmarks/seed_errors.py [--trials 1000]

A patient's score is a difficulty, plus an effect of the model on that patient, plus an effect of the seed on all
patients, plus noise. Every trial draws new patients and new seeds.
"""

import argparse
from collections.abc import Sequence
from functools import cache
from itertools import combinations, product

import numpy as np

from nnattn.engine.evaluation import TaskComparator, TaskEvaluator
from nnattn.engine.task import Task
from nnattn.experiments.score_cache import RunScores
from nnattn.experiments.significance import ModelScores, compare_scores
from nnattn.tasks import get_task
from nnattn_core.metrics.statistics import RESAMPLE_COUNT

DIFFICULTY_SD, MODEL_PATIENT_SD, NOISE_SD = 0.05, 0.02, 0.02
PATIENT_COUNTS, SEED_SDS = (10, 50, 200), (0, 0.003, 0.01, 0.03)


class DiceEvaluator(TaskEvaluator):
    metric_titles = {"dice": "Dice"}  # noqa: RUF012


class DiceTask(Task):
    """Has only the primary metric, since the others do not enter a verdict."""

    name = "segmentation"

    def get_evaluator(self) -> TaskEvaluator:
        return DiceEvaluator()

    def get_comparator(self) -> TaskComparator:
        return get_task("unet").get_comparator()


@cache
def draw_weights(count: int) -> np.ndarray:
    """Return the weights of `count` items in each bootstrap sample."""
    return np.random.default_rng(count).multinomial(count, np.full(count, 1 / count), RESAMPLE_COUNT) / count


def draw_scores(generator, patient_count: int, seed_counts, seed_sds, gain: float) -> list[np.ndarray]:
    """Return each model's scores as (seeds, patients). The first model is better by `gain`."""
    difficulty = generator.normal(0.7, DIFFICULTY_SD, patient_count)
    return [
        generator.normal(difficulty + gain * (index == 0), MODEL_PATIENT_SD)
        + generator.normal(0, seed_sd, (seed_count, 1))
        + generator.normal(0, NOISE_SD, (seed_count, patient_count))
        for index, (seed_count, seed_sd) in enumerate(zip(seed_counts, seed_sds))
    ]


def list_winners(models: Sequence[np.ndarray]) -> list[str]:
    """Return the better model of each pair that has one, by the code that `compare` runs."""
    patients, scores = [f"{index:04}" for index in range(models[0].shape[1])], {}
    for index, values in enumerate(models):
        runs = zip(values, values @ draw_weights(len(patients)).T)
        scores[str(index)] = [RunScores({"dice": row.mean()}, {"dice": samples}, row, row) for row, samples in runs]
    estimates = [ModelScores(name, runs, patients).estimates["dice"] for name, runs in scores.items()]
    if all(np.prod((first - second).compute_interval()) <= 0 for first, second in combinations(estimates, 2)):
        return []  # a verdict needs an interval that excludes zero, and its other tests are slow
    return [pair["better"] for pair in compare_scores(DiceTask(), scores, patients)["pairs"] if pair["better"]]


def list_bootstrap_winners(models: Sequence[np.ndarray]) -> list[str]:
    """The alternative: a percentile interval from resampling both the patients and the seeds of two models."""
    first, second = (
        (np.roll(draw_weights(len(values)), index, 0).T * (values @ draw_weights(values.shape[1]).T)).sum(0)
        for index, values in enumerate(models)
    )
    low, high = np.percentile(first - second, [2.5, 97.5])
    return ["0"] if low > 0 else ["1"] if high < 0 else []


def simulate_rate(trial_count: int, patient_count: int, seed_counts, seed_sds, gain=0.0, test=list_winners) -> float:
    """Return the fraction of trials with any verdict. With a `gain`, that of the first model's pairs that it wins."""
    generator = np.random.default_rng([patient_count, *seed_counts, *(round(1e4 * sd) for sd in seed_sds)])
    trials = (test(draw_scores(generator, patient_count, seed_counts, seed_sds, gain)) for _ in range(trial_count))
    return float(
        np.mean([winners.count("0") / (len(seed_counts) - 1) if gain else bool(winners) for winners in trials])
    )


def print_row(title: str, rates: Sequence[float]) -> None:
    print(f"{title:<52}", *(f"{rate:7.1%}" for rate in rates), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int, default=1000)
    trials = parser.parse_args().trials
    print(f"Equal models called different, at a seed SD of {SEED_SDS}; the highest over {PATIENT_COUNTS} patients")
    results = []
    for seed_counts, ratio in [*product([(2, 2), (3, 3), (5, 5), (2, 5)], (1, 10)), ((1, 3), 1)]:
        cells = [[(count, seed_counts, (sd, sd / ratio)) for count in PATIENT_COUNTS] for sd in SEED_SDS]
        highest = [max((simulate_rate(trials, *setting), setting) for setting in cell) for cell in cells]
        print_row(f"Seeds {seed_counts}, the second's SD 1/{ratio} of that", [rate for rate, _ in highest])
        results += highest
    # The highest of many estimates is biased upwards by their sampling error.
    print_row(f"The highest of those, in {20 * trials} trials", [simulate_rate(20 * trials, *max(results)[1])])
    print("With 50 patients")
    for title, seed_counts, ratios, test in [
        ("Any of the pairs of 5 models, 3 seeds", [3] * 5, [1] * 5, list_winners),
        ("One seed each", (1, 1), (1, 1), list_winners),
        ("Seeds (1, 3), the second's SD 1/3 of that", (1, 3), (1, 3), list_winners),
        ("A plain two-level bootstrap, 3 seeds", (3, 3), (1, 1), list_bootstrap_winners),
    ]:
        print_row(title, [simulate_rate(trials, 50, seed_counts, sd / np.array(ratios), test=test) for sd in SEED_SDS])
    gains = (0.02, 0.03, 0.05, 0.1)
    print(f"Power at a true gain of {gains}, with 50 patients and a seed SD of 0.01, in {trials // 5} trials")
    for model_count, seed_count in [(2, 2), (2, 3), (2, 5), (2, 10), (5, 3), (5, 5)]:
        arguments = trials // 5, 50, [seed_count] * model_count, [0.01] * model_count
        print_row(f"{model_count} models, {seed_count} seeds", [simulate_rate(*arguments, gain) for gain in gains])


if __name__ == "__main__":
    main()
