"""The figures in a 2D system's report."""

import base64
import io
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain, compress, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.figure import Figure
from sklearn.metrics import roc_curve

from nnattn.engine.evaluation import PICTURE_COUNT, CaseRanking, Panel
from nnattn.report.calibration import bin_scores, plot_calibration
from nnattn.report.plots import draw_image, render_plot, to_data_uri
from nnattn.tasks.classification.matches import stack_labels
from nnattn_classify.data.examples import Example
from nnattn_classify.data.images import read_image
from nnattn_classify.data.label_tables import ImageLocator
from nnattn_classify.outputs import Prediction
from nnattn_core.data.names import group_by
from nnattn_core.errors import InputError, Problems

if TYPE_CHECKING:
    from nnattn_classify.pipeline.predictor import Predictor, Result

CORRECT_EXAMPLE_COUNT, INCORRECT_EXAMPLE_COUNT = 8, 4


def build_report_figures(
    rows: list[Prediction],
    cases: list[Example],
    columns: list[str],
    scores: dict[str, Any],
    locator: ImageLocator | None = None,
) -> dict[str, Any]:
    """Return the variables of report.html, for a run and for `evaluate`. `locator` finds the images that cases lack."""
    classes, findings = list(scores["by_class"]), list(scores["at_threshold"]["by_class"])
    targets, probabilities, decisions = stack_labels(rows, cases, columns, classes)
    confidences = np.where(targets, probabilities, 1 - probabilities).min(1)
    order = np.lexsort((confidences, (targets == decisions).all(1))).tolist()
    table = [
        (
            cases[n].id,
            *(" | ".join(compress(classes, flags[n])) for flags in (targets, decisions)),
            f"{confidences[n]:.3f}",
        )
        for n in order
    ]
    panels = [
        Panel(case_id, f"{expected}, predicted as {predicted}", _draw_case(cases[n], locator))
        for n, (case_id, expected, predicted, _) in zip(order[:PICTURE_COUNT], table)
    ]
    if scores["confusion"] and not scores["positive"]:
        is_counted, unit = np.arange(len(classes)) == probabilities.argmax(1)[:, None], "top labels"
    else:
        is_counted, unit = np.broadcast_to(np.isin(classes, findings), targets.shape), "findings"
    return {
        "ranking": CaseRanking(("Case", "Reference", "Predicted", "Probability of the reference"), table, panels),
        "calibration": plot_calibration(bin_scores(probabilities[is_counted], targets[is_counted]), unit),
        "curves": plot_roc_curves(targets, probabilities, scores),
    }


def _draw_case(case: Example, locator: ImageLocator | None) -> str | None:
    with suppress(InputError):  # the scores need no image
        if path := case.image or (locator.locate_image(case.id) if locator else None):
            return draw_example_image(path)
    return None


def draw_example_image(path: Path) -> str:
    return to_data_uri(draw_image(np.asarray(read_image(path, min_size=320)[0]))[0], "jpeg")


def plot_roc_curves(targets: np.ndarray, probabilities: np.ndarray, scores: dict[str, Any]) -> str:
    figure = Figure((4.6, 4.2), layout="constrained")
    axes = figure.subplots()
    for (name, row), class_targets, class_probabilities in zip(scores["by_class"].items(), targets.T, probabilities.T):
        if row["auc"] is not None and scores["positive"] in (None, name):
            axes.plot(
                *roc_curve(class_targets, class_probabilities)[:2], linewidth=1.2, label=f" {name}: {row['auc']:.3f}"
            )
    axes.set(xlabel="1 - specificity", ylabel="Sensitivity", xlim=(-0.01, 1), ylim=(0, 1.01))
    return render_plot(figure)


def build_examples(
    predictor: "Predictor", rows: list[Prediction], cases: Mapping[str, Example]
) -> list[dict[str, Any]]:
    """Return the first correct and incorrect predictions, round-robin over the labels to avoid selection bias."""
    # Both import torch, which `evaluate` does not need.
    from nnattn.tasks.classification.explanations import list_highlights
    from nnattn.tasks.classification.prediction import render_overlay

    groups: dict[bool, dict[Any, list[Example]]] = {True: defaultdict(list), False: defaultdict(list)}
    for row in rows:
        case = cases[row.image]
        groups[set(row.labels) == set(case.labels)][case.labels].append(case)
    correct, incorrect = (list(filter(None, chain(*zip_longest(*groups[key].values())))) for key in (True, False))
    selected_cases = correct[:CORRECT_EXAMPLE_COUNT] + incorrect[:INCORRECT_EXAMPLE_COUNT]

    def build_example(result: "Result") -> dict[str, Any]:
        image, highlights = None, group_by(list_highlights(result, predictor.system), lambda item: item.position)
        if predictor.plan.uses_images:
            render_overlay(result, predictor.plan, 320).save(buffer := io.BytesIO(), "JPEG", quality=85)
            image = f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
        words = [
            (word, [item.label for item in highlights.get(position, ())])
            for position, word in enumerate(result.report.words if result.report else (), 1)
        ]
        labels = predictor.system.select_labels(result.probabilities)
        return {"case": result.case, "labels": labels, "image": image, "words": words}

    return list(predictor(selected_cases, build_example, Problems()))
