"""The figures of U-Nets' reports and comparisons."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy import ndimage

from nnattn.engine.evaluation import PICTURE_COUNT, CaseRanking, Panel
from nnattn.report.calibration import plot_calibration
from nnattn.report.plots import PREDICTION_COLOUR, REFERENCE_COLOUR, draw_image, draw_outline, render_plot, to_data_uri
from nnattn.report.summaries import format_score
from nnattn.tasks.scan_comparison import read_axial_slice
from nnattn.tasks.scan_figures import draw_axial_view, read_standard_image
from nnattn.tasks.segmentation.scoring import CaseFiles, PredictedLabels, list_labels, read_label_pair
from nnattn_core.data.label_maps import read_label_map, to_label_map_rule
from nnattn_core.data.metadata import CaseMetadata
from nnattn_core.data.objects import ObjectRule, select_values
from nnattn_core.io.images import ignore_message
from nnattn_core.io.sources import LabelMap
from nnattn_core.metrics.segmentation import VOXEL_KEYS, stack_columns
from nnattn_core.progress import show_progress

BEST_CASE_COUNT = 3
RANKING_HEADER = (
    *("Case", "Mean Dice", "Lowest class", "Its Dice", "Its Hausdorff 95%, mm"),
    *("False negatives", "False positives"),
)


def build_report_figures(
    scores: dict[str, Any],
    files: Mapping[str, CaseFiles],
    rule: ObjectRule,
    labels: PredictedLabels | None = None,
    calibration_bins: np.ndarray | None = None,
) -> dict[str, Any]:
    """Return the variables of report.html, for a run and for `evaluate`."""
    dice_by_case = {
        case: dice
        for case, rows in scores["by_case"].items()
        if (dice := {label: row["dice"] for label, row in rows.items() if row["dice"] is not None})
    }
    means = {case: float(np.mean(list(dice.values()))) for case, dice in dice_by_case.items()}
    ranked, rows, panels = sorted(means, key=means.__getitem__), [], {}
    worst, best = ranked[:PICTURE_COUNT], ranked[PICTURE_COUNT:][::-1][:BEST_CASE_COUNT]
    with show_progress("Drawing", len(worst + best)) as advance:
        for case in ranked:
            label, class_rows = min(dice_by_case[case], key=dice_by_case[case].__getitem__), scores["by_case"][case]
            name, lowest = scores["by_class"][label]["label"], class_rows[label]
            errors = (
                sum(row[key] or 0 for row in class_rows.values()) for key in ("false_negatives", "false_positives")
            )
            cells = format_score(lowest["dice"]), format_score(lowest["hausdorff_95_mm"], ".1f")
            rows.append((case, format_score(means[case]), name, *cells, *errors))
            if case in worst + best:
                image = _draw_class(files[case], int(label), rule, labels or PredictedLabels(rule))
                panels[case] = Panel(case, f"{name}: Dice {cells[0]}", image)
                advance()
    has_probabilities = calibration_bins is not None
    return {
        "ranking": CaseRanking(RANKING_HEADER, rows, [panels[case] for case in worst]),
        "best_panels": [panels[case] for case in best],
        "calibration": plot_volumes(scores)
        if calibration_bins is None
        else plot_calibration(calibration_bins, "voxels"),
        "has_probabilities": has_probabilities,
        "plot": plot_dice(scores),
    }


def _draw_class(files: CaseFiles, label: int, rule: ObjectRule, labels: PredictedLabels) -> str | None:
    """Outline one class on the axial slice where most of its voxels differ, or else where it is largest."""
    if files.scan is None:
        return None
    predicted, reference, grid = read_label_pair(files, rule, labels, ignore_message)
    if (image := read_standard_image(files.scan, grid)) is None:
        return None
    is_present = select_values(reference, to_label_map_rule(rule).get_mask_values(label))
    is_predicted = select_values(predicted, labels.get_values(label))
    if rule.ignore is not None:
        is_predicted &= reference != rule.ignore
    masks = [grid.to_standard_array(mask[None])[0] for mask in (is_present, is_predicted)]
    areas = np.count_nonzero(masks[0] ^ masks[1], (1, 2))
    slice_index = int((areas if areas.any() else np.count_nonzero(masks[0], (1, 2))).argmax())
    ((rows, columns),) = ndimage.find_objects((masks[0][slice_index] | masks[1][slice_index]).view(np.uint8))
    focus = np.array([slice_index, rows.start, columns.start, slice_index + 1, rows.stop, columns.stop], float)
    view = draw_axial_view(image, grid.standard_spacing, focus, zoom=1.5)
    for mask, colour in zip(masks, (REFERENCE_COLOUR, PREDICTION_COLOUR)):
        view.draw_mask(mask[slice_index][view.region], colour)
    return to_data_uri(view.figure)


def plot_volumes(scores: dict[str, Any]) -> str:
    """The predicted against the reference's voxel count, for each case and class."""
    counts = stack_columns(scores["by_case"], list(scores["by_class"]), VOXEL_KEYS)
    figure, limit = Figure((11, 3.8), layout="constrained"), 2 * counts[counts > 0].max(initial=10)
    axes = figure.subplots()
    axes.plot([0, limit], [0, limit], "--", color="grey", linewidth=0.8)
    for (class_id, row), (predicted, reference) in zip(scores["by_class"].items(), counts.transpose(1, 2, 0)):
        is_scored = predicted + reference > 0
        label = f"{class_id} {row['label']}"
        axes.scatter(reference[is_scored], predicted[is_scored], 16, alpha=0.7, linewidths=0, label=label)
    # A missed or spurious class has a count of 0, which a logarithmic axis lacks.
    linear_limit = 10 ** np.floor(np.log10(counts[counts > 0].min(initial=limit)))
    ticks = [0, *10 ** np.arange(np.log10(linear_limit), np.log10(limit))]
    for set_scale in (axes.set_xscale, axes.set_yscale):
        set_scale("symlog", linthresh=linear_limit, linscale=0.2)
    bounds = -0.3 * linear_limit, limit
    axes.set(xticks=ticks, yticks=ticks, xlim=bounds, ylim=bounds)
    axes.set(xlabel="Voxels in the reference", ylabel="Predicted voxels")
    return render_plot(figure)


def plot_dice(scores: dict[str, Any]) -> str:
    """One dot for each case and class."""
    classes = scores["by_class"]
    figure = Figure((11, 0.9 + 0.35 * len(classes)), layout="constrained")
    axes, jitter = figure.subplots(), np.random.default_rng(0)
    for row, class_id in enumerate(classes):
        values = [dice for case in scores["by_case"].values() if (dice := case[class_id]["dice"]) is not None]
        axes.scatter(values, row + jitter.uniform(-0.25, 0.25, len(values)), 14, alpha=0.6, linewidths=0)
    axes.set_yticks(range(len(classes)), [f"{n} {row['label']}" for n, row in classes.items()], parse_math=False)
    axes.set(xlabel="Dice", xlim=(-0.01, 1.01), ylim=(len(classes) - 0.5, -0.5))
    return render_plot(figure)


def draw_label_differences(case: CaseMetadata, paths: list[LabelMap], rule: ObjectRule) -> list[str]:
    """Draw each run's contours on the axial slice with the most voxels that the runs label differently."""
    reference, *predictions = (_read_labels(path, case, rule) for path in (case.source.mask, *paths))
    slice_index = int(np.any([labels != predictions[0] for labels in predictions[1:]], axis=0).sum((1, 2)).argmax())
    (plane, aspect), images = read_axial_slice(case, slice_index), []
    for labels in predictions:
        figure, axes = draw_image(plane, aspect)
        _draw_contours(axes, reference[slice_index], REFERENCE_COLOUR, offset=0.5)
        _draw_contours(axes, labels[slice_index], PREDICTION_COLOUR, offset=0.5)
        images.append(to_data_uri(figure))
    return images


def _read_labels(path: LabelMap, case: CaseMetadata, rule: ObjectRule) -> np.ndarray:
    """Return a label map in the standard axes, with ignored voxels and unknown classes as background."""
    labels = case.grid.to_standard_array(read_label_map(path, rule, case.grid, ignore_message)[0][None])[0]
    hidden = [*list_labels(rule, case.source.unknown_classes), *filter(None, [rule.ignore])]
    return np.where(np.isin(labels, hidden), 0, labels) if hidden else labels


def _draw_contours(axes: Any, labels: np.ndarray, colour: str, offset: float = 0) -> None:
    """The centre of pixel n is at n + `offset`."""
    for value in np.unique(labels[labels > 0]):
        draw_outline(axes, labels == value, colour, (offset - 0.5,) * 2)


def plot_attention_history(history: dict[str, Any]) -> str:
    """A row for each gate and a column for each snapshot, over the probed slice. A row shares one scale."""
    probe, snapshots = history["probe"], history["snapshots"]
    image, labels, gate_names = np.array(probe["image"]), np.array(probe["labels"]), list(snapshots[0]["maps"])
    height = np.clip(1.6 * probe["aspect"] * image.shape[0] / image.shape[1], 0.8, 2.6)
    figure = Figure((11, 0.4 + height * max(len(gate_names), 1)), layout="constrained")
    extent = (-0.5, image.shape[1] - 0.5, image.shape[0] - 0.5, -0.5)
    for name, row in zip(gate_names, figure.subplots(max(len(gate_names), 1), len(snapshots), squeeze=False)):
        maps = np.array([snapshot["maps"][name] for snapshot in snapshots])
        for axes, snapshot, values in zip(row, snapshots, maps):
            axes.imshow(image, "gray", aspect=probe["aspect"])
            heatmap = axes.imshow(
                values,
                "inferno",
                vmin=maps.min(),
                vmax=maps.max(),
                alpha=0.6,
                extent=extent,
                aspect=probe["aspect"],
                interpolation="bilinear",
            )
            _draw_contours(axes, labels, REFERENCE_COLOUR)
            axes.set(
                xticks=[],
                yticks=[],
                xlim=extent[1::-1],  # flipped from RAS to the orientation of the examples
                ylim=extent[:1:-1],
                title=f"step {snapshot['step']}" if name == gate_names[0] else "",
            )
        row[0].set_ylabel(name)
        figure.colorbar(heatmap, ax=row, shrink=0.8, pad=0.01)
    return to_data_uri(figure)
