"""`nnattn.load_model`: a trained model as a function of images in memory."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import BoundedSemaphore, Lock
from typing import TYPE_CHECKING, Any

import torch

from nnattn.engine.prediction import CallArguments, PredictionOptions, TaskPredictor
from nnattn.engine.results import Result
from nnattn.inference import open_predictor_type, select_runtime_devices
from nnattn.launch.sharding import use_device
from nnattn.onnx.directory import Export
from nnattn_core.device import choose_device, tune_convolutions
from nnattn_core.errors import InputError
from nnattn_core.process_state import preserve_process_state

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from nnattn_core.io.memory_scans import ScanInput


class _SharedTorchState:
    """Sets torch's global state at the first of any overlapping calls, and restores it after the last.

    `preserve_process_state` does not suit calls: it would undo what other threads do in the meantime.
    """

    def __init__(self) -> None:
        self.lock, self.stack, self.call_count, self.thread_count = Lock(), ExitStack(), 0, 0

    @contextmanager
    def enter_call(self) -> Iterator[None]:
        with self.lock:
            if not self.call_count:
                self.stack.enter_context(tune_convolutions())
                self.thread_count = torch.get_num_threads()
            elif torch.get_num_threads() != self.thread_count:  # inherited from another call's `limit_torch_threads`
                torch.set_num_threads(self.thread_count)
            self.call_count += 1
        try:
            yield
        finally:
            with self.lock:
                self.call_count -= 1
                if not self.call_count:
                    self.stack.close()


_torch_state = _SharedTorchState()


class Model:
    """The fold ensemble that `load_model` returns. Any number of threads may call it."""

    def __init__(self, predictor: TaskPredictor) -> None:
        self._predictor, self._process_id = predictor, os.getpid()
        self._semaphore = BoundedSemaphore(predictor.count_threads([], 1))  # limits the scans in memory

    @property
    def networks(self) -> list[torch.nn.Module]:
        """The torch module of each fold, in eval mode on `device`. The list is empty for an ONNX export."""
        return [] if isinstance(self._predictor.source, Export) else list(self._predictor.networks)

    @property
    def device(self) -> torch.device:
        """The device on which the networks run."""
        return self._predictor.device

    def __call__(
        self,
        image: "ScanInput | None" = None,
        affine: "ArrayLike | None" = None,
        *,
        case_id: str | None = None,
        report: str | None = None,
    ) -> Result:
        """Predict one case, without writing any file. Invalid input raises `InputError`.

        Args:
            image: A file, a DICOM directory, a SimpleITK or nibabel image, an array, a pair of an array and its
                affine, or a list of these with one for each channel. A 2D system also takes a Pillow image.
            affine: For a 3D array, nibabel's 4 x 4 matrix from its indices (i, j, k) to RAS millimetres.
            case_id: The name in saved files. By default the command's, or a hash of an image that has no file.
            report: The text for a 2D system that reads reports.
        """
        if os.getpid() != self._process_id:  # the scheduler's threads do not exist there, so the call would hang
            raise RuntimeError("This model was loaded before a fork. Call nnattn.load_model in each process.")
        predictor = self._predictor
        with self._semaphore, _torch_state.enter_call(), use_device(predictor.device):
            (result,) = predictor.predict_batch([predictor.create_case(CallArguments(image, affine, case_id, report))])
        if isinstance(result, InputError):
            raise result
        return result

    def __repr__(self) -> str:
        return (
            f"<Model {str(self._predictor.source.path)!r}: {len(self._predictor.fold_names)} fold(s) on {self.device}>"
        )


@preserve_process_state()
def load_model(
    run: str | Path,
    *,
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
    device: str | torch.device | None = None,
) -> Model:
    """Load all trained folds of a run, an export or an nnU-Net v2 model directory onto one `device`.

    The keywords are those of `predict`. They select what each result holds, and what its `save_outputs` writes.
    """
    options = PredictionOptions.from_keywords(locals() | {"is_per_call": True})
    source, predictor_type = open_predictor_type(Path(run), options)
    name = None if device is None else str(device)
    return Model(predictor_type(source, options, select_runtime_devices(source, [choose_device(name)], name)[0]))
