"""The client of nndetection_peer.py: write its inputs, run its interpreter and read its boxes."""

import os
import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import cc3d
import numpy as np
from detectors import DetectionSetup
from timing import BenchmarkOptions, CommandResult, Skipped, run_command

from nnattn_core import boxes as box
from nnattn_core.boxes import Detections
from nnattn_core.data.metadata import CaseMetadata
from nnattn_core.data.objects import get_instance_path, read_instances
from nnattn_core.files import write_json
from nnattn_core.geometry import Grid
from nnattn_core.io.detections import PICKLE_SUFFIX, read_pickled_prediction
from nnattn_core.io.images import read_mask, read_scan, write_image
from nndet_detr.pipeline.predictor import to_file_detections

SCRIPT = Path(__file__).with_name("nndetection_peer.py")


class Nndetection:
    """One Retina U-Net with a separate working directory."""

    def __init__(self, setting: BenchmarkOptions, task: DetectionSetup, directory: Path, seed: int = 0) -> None:
        if setting.nndetection is None:
            raise Skipped("name its interpreter with --nndetection")
        self.python, self.task, self.directory, self.seed = setting.nndetection.absolute(), task, directory, seed
        self.variables = {"det_data": directory, "det_models": directory, "det_verbose": 0, "PYTHONPATH": ""}
        for case in task.metadata.cases:
            if case.id in task.train:
                self._add_instances(case)
                self.add_scan(case, "imagesTr")

    def _write_volume(self, name: str, array: np.ndarray, grid: Grid) -> None:
        """Along the standard axes, so that our plan's triples hold for it too."""
        standard = grid.to_standard_array(array[None])[0].T
        write_image(self.directory / name, standard, Grid(standard.shape, np.diag([*grid.standard_spacing[::-1], 1])))

    def add_scan(self, case: CaseMetadata, kind: str = "imagesTs") -> None:
        for number, channel in enumerate(read_scan(case.source.images)[0]):
            self._write_volume(f"{kind}/{case.id}_{number:04d}.nii.gz", channel, case.grid)

    def _add_instances(self, case: CaseMetadata) -> None:
        label, ids = case.source.label, list(self.task.detector.rule.classes)
        if not isinstance(label, Path):
            raise Skipped("it needs masks, not a table of boxes")
        mask = instances = read_mask(label)[0]
        if get_instance_path(label).exists():
            class_of = read_instances(get_instance_path(label))
        else:
            instances = cc3d.connected_components(mask, connectivity=26)
            class_of = dict(zip(instances[mask > 0].tolist(), mask[mask > 0].tolist()))
        if sorted(class_of.values()) != sorted(case.objects.classes):
            raise Skipped("the data set's objects are neither instances nor its labels' components")
        self._write_volume(f"labelsTr/{case.id}.nii.gz", instances.astype(np.int32), case.grid)
        classes = {str(instance): ids.index(label) for instance, label in class_of.items()}
        write_json(self.directory / f"labelsTr/{case.id}.json", {"instances": classes})

    def _write_design(self, seconds: float | None = None) -> None:
        write_json(self.directory / "design.json", self.task.build_design() | {"seconds": seconds, "seed": self.seed})

    def train(self, seconds: float) -> int:
        """Returns the steps taken."""
        self._write_design(seconds)
        run_command(self.python, SCRIPT, "train", self.directory, **self.variables)
        return int((self.directory / "steps.txt").read_text())

    def predict(self) -> CommandResult:
        shutil.rmtree(self.directory / "preprocessed/data/imagesTs", ignore_errors=True)  # it would be used again
        return run_command(self.python, SCRIPT, "predict", self.directory, **self.variables)

    def read_detections(self, case: str, grid: Grid) -> Detections:
        read = read_pickled_prediction(self.directory / "found" / f"{case}{PICKLE_SUFFIX}").detections
        boxes = read.boxes[:, [2, 1, 0, 5, 4, 3]]
        # Its boxes start one resampled voxel early, and reading has made up for one of the file's.
        low = boxes[:, :3] + self.task.detector.plan.spacing / grid.standard_spacing - 1
        exact = Detections(box.from_corners(low, np.maximum(boxes[:, 3:], low)), read.classes, read.scores)
        return to_file_detections(self.task.detector, exact, grid.standard_shape, grid)

    @contextmanager
    def start_server(self, action: str, count: int, **variables: object) -> Iterator[Callable[[], float]]:
        """Yields a function that has it `step` or `load` `count` times, and returns the mean seconds."""
        self._write_design()
        environment = os.environ | {name: str(value) for name, value in (self.variables | variables).items()}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(
            [self.python, SCRIPT, action, self.directory], env=environment, text=True, **pipes
        ) as peer:

            def request_timing() -> float:
                print(count, file=peer.stdin, flush=True)
                output_lines = []
                for line in peer.stdout:
                    if line.startswith("seconds "):
                        return float(line.split()[1])
                    output_lines.append(line)
                raise RuntimeError(f"nnDetection failed:\n{''.join(output_lines[-40:])}")

            yield request_timing
