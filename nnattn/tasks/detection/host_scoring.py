"""Scoring nnDetection's validation predictions, for `compare`."""

from collections.abc import Mapping
from dataclasses import replace

from nnattn.engine.evaluation import CaseScores, ScoringOptions
from nnattn.tasks.detection.comparison import build_detection_scores
from nnattn.tasks.detection.pairing import align_detections
from nnattn.tasks.detection.scoring import CaseResult, score_prediction
from nnattn.tasks.hosts.nndetection import NndetectionFold
from nnattn_core.data.class_matching import build_mismatch_error
from nnattn_core.data.metadata import DatasetMetadata
from nnattn_core.errors import InputError
from nnattn_core.io.detections import read_pickled_prediction
from nnattn_core.progress import map_cases


def score_host_cases(
    folds: Mapping[str, NndetectionFold], metadata: DatasetMetadata, options: ScoringOptions
) -> CaseScores:
    """The boxes become exact ones, and are matched to the data set's objects like those of our runs."""
    cases, rule = {case.id: case for case in metadata.cases}, metadata.dataset.rule
    class_maps = {fold: _map_classes(fold, metadata) for fold in dict.fromkeys(folds.values())}
    rule, nndetection = rule.select_classes(options.class_ids, None), options.convention == "nndetection"

    def score_case(case_id: str) -> CaseResult:
        fold, case = folds[case_id], cases[case_id]
        prediction = read_pickled_prediction(fold.paths[case_id])
        known_indices = fold.rule.classes if fold.rule else class_maps[fold]
        if unknown := set(prediction.detections.classes.tolist()) - known_indices.keys():
            cause = f"uses class {max(unknown)}, counted from 0, but there are {len(known_indices)} class(es)"
            raise InputError(fold.paths[case_id], cause, "pass the task that it was trained on with --dataset")
        prediction = prediction if nndetection else fold.correct_boxes(prediction)
        prediction = replace(prediction, detections=align_detections(prediction, case.grid, case.source.images[0]))
        class_map = {index: class_id for index, class_id in class_maps[fold].items() if class_id in rule.classes}
        return score_prediction(prediction, case, rule, class_map)

    results = dict(zip(folds, map_cases("Scoring", score_case, list(folds))))
    return build_detection_scores(results, list(rule.classes), nndetection)


def _map_classes(fold: NndetectionFold, metadata: DatasetMetadata) -> dict[int, int]:
    """Return the data set's id of each predicted class: by name, or in order if either side has no names."""
    root, rule = metadata.dataset.root, metadata.dataset.rule
    if pairs := fold.match_classes(root, rule):
        return pairs
    if fold.rule and len(fold.rule.classes) != len(rule.declared):
        raise build_mismatch_error(root, fold.rule.classes, rule.declared)
    return dict(enumerate(rule.declared))
