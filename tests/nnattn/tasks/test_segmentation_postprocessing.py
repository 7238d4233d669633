"""A run chooses its post-processing, and scores each fold with the choice of the others."""

import numpy as np
import pytest

from nnattn.tasks.segmentation import pooling
from nnattn_core.data.layouts import DataSettings
from nnattn_core.data.partitioning import partition_dataset
from nnattn_core.io.images import read_mask, write_image
from nnattn_core.runs import Run
from nnunet_ag.pipeline.model_directory import ModelDirectory
from tests.helpers import write_blobs, write_json


@pytest.fixture(scope="module")
def partitioned(tmp_path_factory):
    return partition_dataset(write_blobs(tmp_path_factory.mktemp("data"), cases=25), DataSettings(), None, None)


def pool_folds(partitioned, run, faulty_folds, is_enabled=True):
    """Return the scores of two folds that predict the references, with a false voxel in `faulty_folds`."""
    plan = {"remove_fragments": {"value": is_enabled}}
    write_json(run.path / "run.json", {"format_version": 1, "model_folder": "model", "plan": plan})
    scorer, folds = pooling.SegmentationRunScorer(run, partitioned, 1.0), {}
    for index in (0, 1):
        fold = run.get_fold(str(index))
        folds[fold] = fold.get_prediction_paths("{case}.nii.gz", partitioned.splits[index]["val"])
        for case, path in folds[fold].items():
            labels, grid = read_mask(scorer.cases[case].source.mask)
            labels[-1, -1, -1] = 3 * (index in faulty_folds)
            write_image(path, labels, grid)
    sources = {case: (fold, path) for fold, paths in folds.items() for case, path in paths.items()}
    scorer.write_pooled_predictions(run, sources, run.path / "predictions")
    results = {case: row for fold, paths in folds.items() for case, row in scorer.read_results(fold, paths).items()}
    scores = scorer.score_results(results, 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pooling, "build_report_figures", lambda *_: {})  # takes seconds
        scorer.finish_pooling(results, scores, run.path / "predictions")
    return scores


def test_the_steps_are_stored_and_the_pooled_maps_are_scored(partitioned, tmp_path):
    scores = pool_folds(partitioned, Run(tmp_path), [0, 1])
    assert scores["postprocessing"]["dice_without"] < scores["dice"] == 1
    assert scores["postprocessing"]["changed_cases"] == 10
    for case in (case for case in partitioned.metadata.cases if case.id in scores["by_case"]):
        assert np.array_equal(read_mask(tmp_path / f"predictions/{case.id}.nii.gz")[0], read_mask(case.source.mask)[0])
    steps = ModelDirectory(tmp_path / "model").read_postprocessing()
    assert steps and [step.model_dump(mode="json") for step in steps] == scores["postprocessing"]["steps"]


def test_a_fold_does_not_profit_from_a_choice_that_only_it_supports(partitioned, tmp_path):
    scores = pool_folds(partitioned, Run(tmp_path), [0])
    assert scores["postprocessing"]["steps"] and scores["postprocessing"]["dice_without"] == scores["dice"] < 1


def test_a_plan_can_switch_it_off(partitioned, tmp_path):
    scores = pool_folds(partitioned, Run(tmp_path), [0, 1], is_enabled=False)
    assert scores["dice"] < 1 and "postprocessing" not in scores and not (tmp_path / "model").exists()
