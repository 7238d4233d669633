"""`nnattn predict`."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nnattn.engine.prediction import PredictionOptions
from nnattn.inference import open_predictor_type, select_runtime_devices
from nnattn.inference.loop import predict_cases
from nnattn.launch.sharding import join_launcher, select_local_devices
from nnattn_core.errors import Problems
from nnattn_core.outputs import require_outside_runs
from nnattn_core.process_state import preserve_process_state
from nnattn_core.training import ranks


@preserve_process_state()
def predict(
    run: str | Path,
    inputs: str | Path | Sequence[str | Path],
    *,
    out: str | Path,
    tta: bool = True,
    exhaustive: bool = False,
    postprocessing: bool = True,
    probabilities: bool = False,
    attention: bool = False,
    dicom: bool = False,
    nndetection: bool = False,
    viewers: bool = False,
    min_score: float | None = None,
    false_positives_per_scan: float | None = None,
    sensitivity: float | None = None,
    settings: Mapping[str, Any] | None = None,
    device: str | None = None,
) -> list[Path]:
    """Predict each case with the fold ensemble of a run, an export or an nnU-Net v2 model. Return the main files.

    `inputs` are image files, directories or DICOM trees, and in 2D also tables. `out` is the output directory.

    A detector writes `<case>.json`, `detections.csv` and, if it learned from masks, `masks/<case>.nii.gz`. A detection
    is accepted from the run's threshold for its class. `false_positives_per_scan` or `sensitivity` instead selects the
    threshold that meets it on the run's held-out cases. `nndetection` adds nnDetection's `<case>_boxes.pkl`. `viewers`
    adds the detections that reach `min_score` for 3D Slicer and ITK-SNAP; by default 0.5, or the selected threshold.
    A U-Net writes `<case>.nii.gz`, and on request `probabilities/<case>/` and its gates' maps in `attention/<case>/`.
    Both write `findings.csv` and `scans.csv`, and with `dicom` a SEG, an RTSTRUCT and an SR into `dicom/<case>/`.
    `settings={"series": ...}` selects among the DICOM series of a study.
    A 2D system writes `predictions.csv`, `scans.csv` and its other tables, and with `attention` its maps.

    `tta` averages over mirrorings. In a 3D scan, each tile gets only the folds and mirrorings that can change its
    result; with `exhaustive`, all. Without `postprocessing`, a U-Net keeps the components that its run would remove.

    The cases are sharded across the devices in `device`, by default all GPUs, and across the ranks that torchrun or
    srun started. An invalid case does not stop the others: `InputError` lists all of them at the end.
    """
    options = PredictionOptions.from_keywords(locals())
    (source, predictor_type), out = open_predictor_type(Path(run), options), Path(out)
    paths = list(map(Path, [inputs] if isinstance(inputs, str | Path) else inputs))
    require_outside_runs(out)
    with join_launcher():
        ranks.require_equal_across_ranks(([path.resolve() for path in (source.path, out, *paths)], options))
        devices = select_runtime_devices(source, select_local_devices(device), device)
        predictor, problems = predictor_type(source, options, devices[0]), Problems()
        cases = ranks.broadcast_from_rank_zero(lambda: predictor.find_cases(paths, problems))
        batch_count = math.ceil(len(cases) / predictor.batch_size)
        predictors = [predictor, *(predictor_type(source, options, other) for other in devices[1:batch_count])]
        output_paths, problems = predict_cases(predictors, cases, out, inputs=paths, input_problems=problems)
    problems.raise_any()  # only after the last collective, since a launcher terminates all ranks when one fails
    return output_paths
