"""The detection baseline: the connected components of a U-Net's label map."""

from collections.abc import Generator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import cc3d
import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from nnattn.engine.aggregation import aggregate_folds
from nnattn.tasks.detection import TASK
from nnattn.tasks.detection.pooling import DetectionRunScorer, write_fold_prediction
from nnattn.tasks.nnunet_source import open_model_directory
from nnattn_core.boxes import Detections
from nnattn_core.data.label_maps import remap_labels, to_label_map_rule
from nnattn_core.data.layouts import DataSettings
from nnattn_core.data.objects import ObjectRule
from nnattn_core.data.partitioning import partition_dataset
from nnattn_core.device import choose_device
from nnattn_core.errors import InputError
from nnattn_core.files import read_json, read_text, remove_partials, validate_output_path, write_json, write_text
from nnattn_core.geometry import Grid
from nnattn_core.masks import Mask, to_object_array
from nnattn_core.outputs.directory import open_run_results
from nnattn_core.progress import show_progress
from nnattn_core.runs import Fold, Run
from nnunet_ag.pipeline.predictor import ScanState, Segmenter

MODEL = "unet-components"
COPIED_RUN_KEYS = ("seed", "request", "data_digest", "ranges", "plan", "parameters")


def write_component_run(unet_run: Path, dataset: Path, out: Path, device: str | None = None) -> dict[str, Any]:
    """Score the held-out cases of a U-Net's finished folds as detections. A repeated call resumes.

    `out` has the layout of a detector's run, without weights. Return the content of `out/metrics.json`.
    """
    source, run, torch_device = Run(unet_run), Run(out), choose_device(device)
    run_content, model_directory = source.read(), open_model_directory(unet_run)
    if not (finished_folds := list(source.iterate_validated_folds("{case}.nii.gz"))):
        raise InputError(unet_run, "has no finished fold with held-out cases", "train one of its folds 0 to 4")
    run.require_unused_or_run()
    validate_output_path(out, dataset)
    settings = DataSettings.model_validate({key: run_content["request"].get(key) for key in DataSettings.model_fields})
    partitioned = partition_dataset(dataset, settings, None, None, use_folds=False)
    metadata, model = partitioned.metadata, model_directory.read()
    rule = metadata.dataset.rule
    source.require_same_request({}, metadata.digest)
    patients = partitioned.get_patient_evidence().resolve_ambiguities(source.read_splits()).get_patient_by_case()

    with run.lock():
        _open_component_run(
            run, source, {"model": MODEL, "objects": asdict(rule)} | {key: run_content[key] for key in COPIED_RUN_KEYS}
        )
    scans = {case.id: case for case in metadata.cases}
    for unet_fold, files in finished_folds:
        fold = run.get_fold(unet_fold.name)
        with fold.lock():
            _copy_history(fold, unet_fold)
            # nnattn 0.2.0 stored no masks, so its cases are predicted again.
            paths = {case: (fold.predictions / f"{case}.json", fold.get_mask_path(case)) for case in files}
            if pending_cases := [case for case in files if not all(map(Path.exists, paths[case]))]:
                detector = ComponentDetector(model_directory, model, [fold.name], torch_device)
                with show_progress(f"Components of fold {fold.name}", len(pending_cases)) as advance:
                    for case in pending_cases:
                        scan, grid = scans[case].read_scan()
                        write_fold_prediction(fold, case, detector.detect_objects(scan, grid, rule), grid, rule)
                        advance()
    with run.lock():
        return aggregate_folds(run, TASK, metadata, DetectionRunScorer(rule, metadata, patients))


def _open_component_run(run: Run, source: Run, content: dict[str, Any]) -> None:
    if not run.exists:
        run.create(content)
    if run.read().get("model") != MODEL:
        raise InputError(run.path, "is the run of another model", "choose a new or empty directory")
    run.require_same_request(content["request"], content["data_digest"])
    run.store_splits(source.read_splits())
    remove_partials(run.path)
    with open_run_results(run.path).guard_writes():
        if (origin := source.path / "source.json").exists():
            write_text(run.path / origin.name, read_text(origin))


def _copy_history(fold: Fold, unet_fold: Fold) -> None:
    history = read_json(unet_fold.history)
    if not fold.history.exists():
        write_json(fold.history, history)
    elif read_json(fold.history) != history:
        raise InputError(fold.path, f"came from an earlier training of {unet_fold.path}", "delete it, and repeat")


class ComponentDetector(Segmenter):
    """Resamples the predicted label's probability, or each region's, to the scan's grid like attention maps."""

    def _predict_slices(self, image: Tensor, state: ScanState) -> Generator[Tensor, None, None]:
        has_regions, names = self.model.label_manager.has_regions, state.map_names
        for logits in super()._predict_slices(image, replace(state, map_names=None)):
            if names is None:  # a cascade's earlier stage
                yield logits
                continue
            probabilities = logits.sigmoid() if has_regions else logits.softmax(-1).amax(-1, keepdim=True)
            names[:] = map(str, range(probabilities.shape[-1]))
            yield torch.cat([logits, probabilities], -1)

    def detect_objects(self, scan: np.ndarray, grid: Grid, rule: ObjectRule) -> Detections:
        labels, maps, *_ = self.segment_scan(scan, grid, attention=True)
        label_ids, label_rule = self.model.label_ids, to_label_map_rule(rule)
        if self.model.label_manager.has_regions:
            order = self.model.dataset["regions_class_order"]
            probabilities = {label_ids[value]: probability_map for value, probability_map in zip(order, maps.values())}
        else:
            probabilities = dict.fromkeys(label_rule.classes, maps["0"])
        return components_to_detections(remap_labels(labels, label_ids), probabilities, rule)


def components_to_detections(labels: np.ndarray, probabilities: dict[int, np.ndarray], rule: ObjectRule) -> Detections:
    """Return each 26-connected component's box and mask, scored by its mean probability.

    `labels` has the values of `to_label_map_rule(rule)`.
    """
    label_rule, parts = to_label_map_rule(rule), []
    for class_id, label in zip(rule.classes, label_rule.classes):
        mask = np.isin(labels, label_rule.get_mask_values(label))
        selected = mask.view(np.uint8)
        components = selected if rule.one_box_per_label else cc3d.connected_components(selected, connectivity=26)
        regions = ndimage.find_objects(components)
        boxes = np.array([[axis.start for axis in region] + [axis.stop for axis in region] for region in regions])
        component_indices = components[mask].astype(int) - 1
        scores = np.bincount(component_indices, probabilities[label][mask]) / np.bincount(component_indices)
        masks = to_object_array(
            [Mask(box[:3], components[region] == number) for number, (box, region) in enumerate(zip(boxes, regions), 1)]
        )
        parts.append(Detections(boxes.reshape(-1, 6), np.full(len(regions), class_id), scores.clip(0, 1), masks))
    return Detections.concatenate(parts).sort_by_score()
