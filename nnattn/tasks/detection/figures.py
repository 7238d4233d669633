"""The figures of detectors' reports and comparisons: curves, and slices with boxes and outlines."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from nnattn.engine.evaluation import FALSE_NEGATIVE, FALSE_POSITIVE, PICTURE_COUNT, TRUE_POSITIVE, CaseRanking, Panel
from nnattn.report.calibration import bin_scores, plot_calibration
from nnattn.report.plots import PREDICTION_COLOUR, REFERENCE_COLOUR, draw_image, render_plot, to_data_uri
from nnattn.tasks.detection.matches import Outcome, list_outcomes
from nnattn.tasks.detection.scoring import CaseResult, match_results
from nnattn.tasks.scan_comparison import read_axial_slice
from nnattn.tasks.scan_figures import draw_axial_view, read_standard_image
from nnattn_core import boxes as box
from nnattn_core.boxes import Detections
from nnattn_core.data.metadata import CaseMetadata
from nnattn_core.data.names import group_by
from nnattn_core.data.objects import ObjectRule, read_label_values
from nnattn_core.geometry import Grid
from nnattn_core.io.images import ignore_message, read_mask
from nnattn_core.metrics.detection import FALSE_POSITIVE_RATES, RECALLS, sort_detections
from nnattn_core.metrics.matching import Matches
from nnattn_core.progress import show_progress

REFERENCE_STYLE, DETECTION_STYLE = {"color": REFERENCE_COLOUR}, {"color": PREDICTION_COLOUR, "linestyle": "--"}
IGNORED_COLOUR = (0.75, 0.5, 1.0, 0.25)
GALLERY_TITLES = {
    FALSE_NEGATIVE: "Misses, largest first",
    FALSE_POSITIVE: "Worst false positives",
    TRUE_POSITIVE: "Best hits",
}


def build_report_figures(
    results: Mapping[str, CaseResult], rule: ObjectRule, nndetection: bool = False
) -> dict[str, Any]:
    """Return the variables of report.html, for a run and for `evaluate`."""
    matches, case_ids = match_results(results, nndetection), list(results)
    outcomes = list_outcomes(results, matches, nndetection)
    ranking = rank_cases(
        sorted(case_ids, key=lambda case: _compute_mean_dice(results[case])),
        [(case_ids[outcome.scan], outcome.kind) for outcome in outcomes],
    )
    by_kind = {kind: [outcome for outcome in outcomes if outcome.kind == kind] for kind in GALLERY_TITLES}
    worst_by_case = {case_ids[row.scan]: row for row in reversed(by_kind[FALSE_NEGATIVE] + by_kind[FALSE_POSITIVE])}
    worst = [worst_by_case[case] for case, *_ in ranking.rows[:PICTURE_COUNT] if case in worst_by_case]
    groups = [worst, *map(_select_from_distinct_scans, by_kind.values())]
    by_scan = group_by(dict.fromkeys(row for group in groups for row in group), lambda row: row.scan)
    panel_by_outcome: dict[Outcome, Panel] = {}
    with show_progress("Drawing", len(by_scan)) as advance:
        for scan, rows in by_scan.items():
            panel_by_outcome |= zip(rows, _draw_outcomes(rows, case_ids[scan], results[case_ids[scan]], rule))
            advance()
    worst_panels, *galleries = ([panel_by_outcome[row] for row in group] for group in groups)
    has_images, is_hit = any(panel.image for panel in panel_by_outcome.values()), matches.hits[0] >= 0
    is_counted = is_hit | ~matches.is_ignored
    bins = bin_scores(matches.detections.scores[is_counted], is_hit[is_counted])
    return {
        "ranking": ranking._replace(panels=worst_panels),
        "calibration": plot_calibration(bins, "detections"),
        "curves": plot_score_curves(matches, rule.classes),
        "galleries": dict(zip(GALLERY_TITLES.values(), galleries)) if has_images else {},
        "has_ignored_voxels": any(result.objects.ignored for result in results.values()),
    }


def rank_cases(case_ids: Sequence[str], outcomes: Sequence[tuple[str, str]]) -> CaseRanking:
    """Sort the cases by false negatives, then false positives. `outcomes` has pairs of a case and an outcome."""
    counts = Counter(outcomes)
    rows = [(case, *(counts[case, kind] for kind in GALLERY_TITLES)) for case in case_ids]
    header = "Case", "False negatives", "False positives", "True positives"
    return CaseRanking(header, sorted(rows, key=lambda row: row[1:3], reverse=True))


def _compute_mean_dice(result: CaseResult) -> float:
    return float(np.mean([row["dice"] for row in (result.overlaps or {}).values() if row["dice"] is not None] or 1))


def _select_from_distinct_scans(outcomes: list[Outcome]) -> list[Outcome]:
    """Return the first `PICTURE_COUNT` of `outcomes`, one per scan if there are that many scans."""
    first_outcomes = [rows[0] for rows in group_by(outcomes, lambda row: row.scan).values()]
    return (first_outcomes if len(first_outcomes) >= PICTURE_COUNT else outcomes)[:PICTURE_COUNT]


def _describe_outcome(outcome: Outcome, label: str) -> str:
    if outcome.score is None:
        return f"{label}: not detected"
    if outcome.kind == FALSE_NEGATIVE:
        return f"{label}: score only {outcome.score:.2f}"
    match = "false positive" if outcome.iou is None else f"IoU {outcome.iou:.2f}"
    return f"{label}: score {outcome.score:.2f}, {match}"


def _draw_outcomes(outcomes: list[Outcome], case: str, result: CaseResult, rule: ObjectRule) -> list[Panel]:
    """Draw the `outcomes` of one case, whose files are read once. Outlines of masks replace the reference's boxes."""
    panels = [Panel(case, _describe_outcome(outcome, rule.classes[outcome.class_id])) for outcome in outcomes]
    if (grid := result.grid) is None or (image := read_standard_image(result.scan, grid)) is None:
        return panels
    layers, ignored = [], result.objects.ignored
    is_ignored = grid.to_standard_array(ignored.to_array()[None])[0] if ignored else None
    if result.overlaps is not None and result.mask_path and result.label_map:
        for path, values, colour in (
            (result.label_map, read_label_values(result.label_map, rule)[0], REFERENCE_COLOUR),
            (result.mask_path, result.mask_values, PREDICTION_COLOUR),
        ):
            layers.append((grid.to_standard_array(read_mask(path, grid, ignore_message)[0][None])[0], values, colour))
    for index, outcome in enumerate(outcomes):
        view = draw_axial_view(image, grid.standard_spacing, grid.to_standard_boxes(outcome.bounds))
        if is_ignored is not None:
            overlay, extent = (
                is_ignored[view.slice_index][..., None] * np.array(IGNORED_COLOUR),
                view.axes.images[0].get_extent(),
            )
            view.axes.imshow(overlay, aspect=view.axes.get_aspect(), extent=extent, interpolation="nearest")
        for voxels, values, colour in layers:
            crop = voxels[view.slice_index][view.region]
            for value in np.intersect1d(crop, values.get(outcome.class_id, [])):
                view.draw_mask(crop == value, colour)
        if not layers:
            class_boxes = result.objects.boxes[result.objects.classes == outcome.class_id]
            _draw_boxes(view.axes, grid, view.slice_index, class_boxes, REFERENCE_STYLE)
        if outcome.detection is not None:
            _draw_boxes(view.axes, grid, None, outcome.detection[None], DETECTION_STYLE)
        panels[index] = panels[index]._replace(image=to_data_uri(view.figure))
    return panels


def draw_top_detections(case: CaseMetadata, predictions: Sequence[Detections]) -> list[str]:
    """Draw each run's top detections, one per object, on the slice of the object whose IoU varies most by run."""
    grid, objects = case.grid, case.objects
    selections = [detections.sort_by_score()[: max(len(objects), 1)] for detections in predictions]
    if len(objects):
        ious = (
            box.compute_iou(top.boxes[:, None], objects.boxes) * (top.classes[:, None] == objects.classes)
            for top in selections
        )
        focus = objects.boxes[np.ptp([iou.max(0, initial=0) for iou in ious], axis=0).argmax()]
    else:
        focus = Detections.concatenate(selections).sort_by_score().boxes[0]
    slice_index = int(np.clip(box.get_centres(grid.to_standard_boxes(focus))[0], 0, grid.standard_shape[0] - 1))
    (plane, aspect), images = read_axial_slice(case, slice_index), []
    for top in selections:
        figure, axes = draw_image(plane, aspect)
        _draw_boxes(axes, grid, slice_index, objects.boxes, REFERENCE_STYLE)
        _draw_boxes(axes, grid, slice_index, top.boxes, DETECTION_STYLE)
        images.append(to_data_uri(figure))
    return images


def _draw_boxes(axes: Axes, grid: Grid, index: int | None, boxes: np.ndarray, style: dict[str, Any]) -> None:
    """Draw the `boxes` that cross the axial slice `index`, or all if it is None."""
    for first, top, left, last, bottom, right in grid.to_standard_boxes(boxes):
        if index is None or first - 1 < index < last:
            axes.add_patch(Rectangle((left, top), right - left, bottom - top, fill=False, linewidth=1.1, **style))


def plot_score_curves(matches: Matches, classes: dict[int, str]) -> str:
    figure, weights = Figure((11, 3.5), layout="constrained"), np.ones(matches.scans)
    low_iou_axes, high_iou_axes, froc_axes = figure.subplots(1, 3)
    for class_id, name in classes.items():
        ranking, label = sort_detections(matches, class_id), f"{class_id} {name}"
        if len(ranking.object_scans):
            low_iou_axes.plot(RECALLS, ranking.compute_precisions(weights, 0), label=label)
            high_iou_axes.plot(RECALLS, ranking.compute_precisions(weights, -1))
            rates = np.geomspace(FALSE_POSITIVE_RATES[0], FALSE_POSITIVE_RATES[-1], 200)
            froc_axes.plot(rates, np.interp(rates, *ranking.compute_froc_curve(weights)[:2]))
    for axes, iou in ((low_iou_axes, 0.1), (high_iou_axes, 0.5)):
        axes.set(title=f"Precision and recall at IoU {iou}", xlabel="Recall", ylabel="Precision", ylim=(0, 1.03))
    froc_axes.set_xscale("log", base=2)
    froc_axes.set_xticks(FALSE_POSITIVE_RATES, ["1/8", "1/4", "1/2", "1", "2", "4", "8"])
    froc_axes.set(title="FROC at IoU 0.1", xlabel="False positives per scan", ylabel="Sensitivity", ylim=(0, 1.03))
    return render_plot(figure)
