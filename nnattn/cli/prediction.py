"""The `predict` and `export` commands."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import nnattn
from nnattn.cli.common import app, handle_cli_errors, parse_set_options


@app.command()
@handle_cli_errors()
def predict(
    run: Annotated[Path, Argument(help="A run directory, an export, or an nnU-Net v2 model directory.")],
    inputs: Annotated[list[Path], Argument(help="Image files, directories or DICOM trees; in 2D also tables.")],
    out: Annotated[Path, Option(help="Directory for <case>.json, <case>.nii.gz or predictions.csv.")],
    tta: Annotated[bool, Option(help="Test-time mirroring: more accurate, and slower where there are objects.")] = True,
    exhaustive: Annotated[
        bool, Option("--exhaustive", help="Run every fold and mirroring on every tile, even on empty or settled ones.")
    ] = False,
    postprocessing: Annotated[bool, Option(help="Apply the post-processing that a U-Net's run chose.")] = True,
    probabilities: Annotated[bool, Option("--probabilities", help="Also write a U-Net's probability maps.")] = False,
    attention: Annotated[
        bool, Option("--attention", "--evidence", help="Also write the attention or evidence maps.")
    ] = False,
    dicom: Annotated[bool, Option("--dicom", help="For DICOM scans, also write a SEG, an RTSTRUCT and an SR.")] = False,
    nndetection: Annotated[bool, Option("--nndetection", help="Also write nnDetection's <case>_boxes.pkl.")] = False,
    viewers: Annotated[bool, Option("--viewers", help="Also write detections for 3D Slicer and ITK-SNAP.")] = False,
    min_score: Annotated[
        float | None,
        Option(help="The minimum score for --viewers. Default: 0.5, or the threshold that the next options select."),
    ] = None,
    false_positives_per_scan: Annotated[
        float | None, Option(help="Accept detections at the threshold that gave at most this rate on held-out cases.")
    ] = None,
    sensitivity: Annotated[
        float | None, Option(help="Accept detections at the threshold that found this fraction of held-out objects.")
    ] = None,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="series=TEXT", help="Which DICOM series of each study to use.")
    ] = None,
    device: Annotated[
        str | None, Option(help="cpu, cuda or cuda:N, or a list such as cuda:0,cuda:1. Default: all GPUs, if any.")
    ] = None,
) -> None:
    """Detect, segment or classify new scans with the ensemble of all trained folds."""
    arguments: dict[str, Any] = {**locals(), "settings": parse_set_options(settings)}
    nnattn.predict(**arguments)


@app.command()
@handle_cli_errors()
def export(
    run: Annotated[Path, Argument(help="The run of a detector or a U-Net, or an nnU-Net v2 model directory.")],
    out: Annotated[Path, Option(help="A new or empty directory. `nnattn predict` accepts it as its RUN.")],
) -> None:
    """Export a run's folds to ONNX, with the preprocessing parameters."""
    nnattn.export(run, out=out)
