"""Prediction for 3D scans: finding and reading them, and the warnings of each."""

import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nnattn.engine.prediction import CallArguments, TaskPredictor, measure_file_bytes
from nnattn.engine.results import PredictionCase
from nnattn.tasks.scan_results import ScanHashes, ScanResult, hash_sources, hash_voxels, require_dicom
from nnattn_core.data.prediction_inputs import find_prediction_scans
from nnattn_core.data.ranges import Ranges
from nnattn_core.data.series_selection import SeriesChoice, parse_selectors
from nnattn_core.disagreement import describe_disagreement, read_max_disagreement
from nnattn_core.errors import InputError, Problems, format_truncated_list
from nnattn_core.geometry import Grid
from nnattn_core.io.dicom.index import open_series
from nnattn_core.io.images import read_channels, read_scan
from nnattn_core.io.memory_scans import MemoryScan, open_channels
from nnattn_core.io.scan_files import is_image
from nnattn_core.progress import print_status

ScanLoader = Callable[[], tuple[np.ndarray, Grid]]
SCANS_PER_DEVICE = 3  # one is read and one is written while the network runs on the third
MAX_CONCURRENT_FILE_BYTES = 2**29  # larger scans are held in memory one at a time
CASE_ID = re.compile(r"(?!\.)[^/\\\x00-\x1f\ud800-\udfff]+")
MAX_CASE_ID_BYTES = 240  # a file name has 255, with its suffix
WARNING_PREFIX = "Warning: "


class ScanPredictor(TaskPredictor):
    """A case's `content` may be a `ScanLoader` of a data set, whose warnings are stored but not printed."""

    channel_count: int
    ranges: Ranges

    def prepare_inputs(self, channel_names: Sequence[str], has_numbered_ids: bool) -> None:
        """Store all that reading and flagging a scan need, so that calls never read the model's directory again."""
        stored, settings = self.source.read() if self.source.exists else {}, dict(self.options.settings or {})
        selectors = parse_selectors(settings.pop("series")) if "series" in settings else None
        if settings:
            raise InputError(f"--set {next(iter(settings))}", "is not a setting of predict", "give only series")
        self.max_disagreement = read_max_disagreement(self.source)
        self._find_scans = partial(
            find_prediction_scans,
            channel_count=self.channel_count,
            numbered_ids=has_numbered_ids,
            channel_suffix=stored.get("channel_suffix"),
            choice=SeriesChoice.from_run(stored, selectors, channel_names),
        )

    @abstractmethod
    def predict_scan(self, case: PredictionCase, load_scan: ScanLoader) -> ScanResult:
        """Predict one scan. It is loaded here, so that it can be freed before the network runs."""

    def count_threads(self, cases: Sequence[PredictionCase], device_count: int) -> int:
        if any(measure_file_bytes([case]) > MAX_CONCURRENT_FILE_BYTES for case in cases):
            return device_count
        return device_count * SCANS_PER_DEVICE

    def find_cases(self, paths: list[Path], problems: Problems) -> list[PredictionCase]:
        return [PredictionCase(*scan) for scan in self._find_scans(paths, problems=problems).items()]

    def create_case(self, arguments: CallArguments) -> PredictionCase:
        if arguments.report is not None:
            raise InputError("report", "is given, but this model reads only scans", "omit it")
        channels = open_channels(arguments.image, arguments.affine, self.channel_count)
        cases = [self._open_channel(channel, len(channels) == 1) for channel in channels]
        case = PredictionCase(cases[0].id, [source for item in cases for source in item.paths])
        if arguments.case_id is not None:
            case = case._replace(id=_validate_case_id(arguments.case_id))
        elif not case.id or any(item.id != case.id for item in cases):
            case = case._replace(id="scan_" + hash_sources(case)[:12])
        if self.options.dicom:
            require_dicom([case])
        return case

    def _open_channel(self, channel: Path | MemoryScan, is_whole_scan: bool) -> PredictionCase:
        """Return the sources of `channel`, with the id that the command gives its file, or else with an empty id."""
        if isinstance(channel, MemoryScan):
            has_file = channel.file and is_image(channel.file) and channel.file.is_file()
            return PredictionCase(self._open_path(channel.file).id if channel.file and has_file else "", [channel])
        if not (is_whole_scan or is_image(channel) or not channel.exists()):
            return PredictionCase("", [open_series(channel.absolute())])
        return self._open_path(channel)

    def _open_path(self, path: Path) -> PredictionCase:
        problems = Problems()
        scans = self._find_scans([path.absolute()], problems=problems, use_cache=False)
        problems.raise_any()
        if len(scans) != 1:
            cause = f"holds {len(scans)} cases: {format_truncated_list(list(scans))}"
            raise InputError(path, cause, "give one case in each call, or use nnattn.predict")
        return PredictionCase(*scans.popitem())

    def predict_batch(self, cases: Sequence[PredictionCase]) -> Iterator[ScanResult]:
        return map(self._predict_case, cases)

    def _predict_case(self, case: PredictionCase) -> ScanResult:
        reader_warnings, deviations, loaded = list[str](), list[str](), dict[str, Any]()

        def notify(message: str) -> None:
            print_status(message)
            if message.startswith(WARNING_PREFIX):
                text = message.splitlines()[0].removeprefix(WARNING_PREFIX).removesuffix(".")
                reader_warnings.append(text.replace(str(case.paths[0]), "the scan"))

        def load_scan() -> tuple[np.ndarray, Grid]:
            read = read_channels if self.options.is_per_call else read_scan  # a call lists its channels in order
            scan, grid = case.content() if case.content else read(case.paths, self.channel_count, notify)
            deviations.extend(self.ranges.describe_deviations(scan, grid))
            if deviations and not case.content:
                text = "; ".join(deviations)
                print_status(f"Warning: {case.paths[0]} is unlike the scans trained on: {text}. Check its result.")
            loaded.update(voxel_hash=hash_voxels(scan, grid), scan=scan if self.options.is_per_call else None)
            return scan, grid

        result = self.predict_scan(case, load_scan)
        disagreements = describe_disagreement(result.fold_disagreement, self.max_disagreement)
        if disagreements and not case.content:
            print_status(f"Warning: {case.paths[0]}: {'; '.join(disagreements)}. Check its result.")
        result.warnings = [*reader_warnings, *deviations, *disagreements]
        if loaded["scan"] is not None:
            slices = result.grid.to_standard_array(loaded["scan"])[0]
            indices = result.select_preview_slices() or [len(slices) // 2]
            result.previews = {index: slices[index].astype(np.float32) for index in indices}
        # The result must not keep the voxels alive.
        sources = [item.file if isinstance(item, MemoryScan) else item for item in case.paths]
        hashes = ScanHashes(hash_sources(case), loaded["voxel_hash"])
        result.case = PredictionCase(case.id, list(filter(None, sources)), hashes)
        return result


def _validate_case_id(case_id: object) -> str:
    if not isinstance(case_id, str) or not CASE_ID.fullmatch(case_id) or len(case_id.encode()) > MAX_CASE_ID_BYTES:
        remedy = f"give a string of 1 to {MAX_CASE_ID_BYTES} bytes without a slash or a leading dot"
        raise InputError(f"case_id={case_id!r}", "is not a valid file name", remedy)
    return case_id
