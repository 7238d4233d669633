"""The box and the highlighted words that explain a 2D system's result, and its row in the tables."""

from dataclasses import replace

from nnattn_classify.boxes import extract_box, to_pixel_box
from nnattn_classify.data.text import join_tokens
from nnattn_classify.highlights import Highlight, select_highlights, select_report_words
from nnattn_classify.outputs import Prediction, hash_report
from nnattn_classify.pipeline.contours import find_contour_box
from nnattn_classify.pipeline.predictor import Result
from nnattn_classify.pipeline.system import System
from nnattn_classify.plans import GatedPlan, Plan, TieNetPlan


def compute_box(result: Result, plan: Plan) -> list[float] | None:
    if not (result.maps and plan.box_threshold):
        return None
    is_contour = isinstance(plan, GatedPlan) and plan.boxes == "contour"
    if is_contour and (fractions := find_contour_box(result.network_input.content, result.maps)) is not None:
        return to_pixel_box(fractions, result.size, plan.crop)
    return extract_box(result.maps, result.size, plan.crop, plan.box_threshold)


def list_highlights(result: Result, system: System) -> list[Highlight]:
    """Return the words for each predicted finding."""
    if not (report := result.report):
        return []
    indices = map(system.classes.index, system.select_labels(result.probabilities))
    return [
        highlight
        for index in indices
        if index != system.normal_index
        for highlight in select_highlights(system.classes[index], report.words, report.evidence[index])
    ]


def result_to_prediction(result: Result, system: System) -> Prediction:
    plan, labels = system.plan, system.select_labels(result.probabilities)
    row = Prediction(result.case.id, tuple(labels), result.probabilities, compute_box(result, plan))
    if not (isinstance(plan, TieNetPlan) and (report := result.report)):
        return row
    evidence = report.evidence[list(map(system.classes.index, labels))].max(0)
    return replace(
        row,
        report=None if plan.requires_reports else join_tokens(report.words),
        highlights=select_report_words(report.words, evidence if plan.highlights == "evidence" else report.saliency),
        finding_words=tuple(list_highlights(result, system)),
        report_hash="" if plan.uses_images else hash_report(result.case.report),
    )
