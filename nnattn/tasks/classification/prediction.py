"""Prediction with the 2D systems: their inputs, maps and overlays."""

import hashlib
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nibabel.spatialimages import SpatialImage
from PIL import Image

from nnattn.engine.prediction import CallArguments, PredictionOptions, TaskPredictor
from nnattn.engine.results import PredictionCase
from nnattn.onnx.directory import Export
from nnattn.tasks.classification.explanations import result_to_prediction
from nnattn.tasks.classification.results import ClassificationResult, ClassificationWriter
from nnattn_classify.boxes import resize_map
from nnattn_classify.data.decoding import Size, convert_pixels
from nnattn_classify.data.examples import Example
from nnattn_classify.data.images import compute_crop_box
from nnattn_classify.data.layouts import read_inputs
from nnattn_classify.data.ranges import read_image_ranges
from nnattn_classify.outputs import hash_report
from nnattn_classify.pipeline.predictor import MemoryExample, Predictor, Result, load_image
from nnattn_classify.pipeline.preprocessing import resample_image
from nnattn_classify.pipeline.system import System
from nnattn_classify.plans import Plan
from nnattn_core.disagreement import describe_disagreement, read_max_disagreement
from nnattn_core.errors import InputError, Problems
from nnattn_core.files import compute_digest
from nnattn_core.io.memory_scans import is_simpleitk_image, to_array
from nnattn_core.io.scan_files import encode_invalid_bytes
from nnattn_core.outputs.record import compute_checksum
from nnattn_core.progress import print_status
from nnattn_core.runs import Run

OVERLAY_SIZE = 1024
POSITIVE_COLOUR, NEGATIVE_COLOUR = np.array([[255, 60, 0], [0, 110, 255]], np.float32)
EVIDENCE_COLOURS = np.array([[0, 255, 90], [0, 110, 255]], np.float32)  # fundus images are red
OPACITY = 0.65


class ClassificationPredictor(TaskPredictor):
    """A case's `content` is its `Example`."""

    supported_options = ("attention",)

    def __init__(self, source: Run, options: PredictionOptions, device: torch.device) -> None:
        super().__init__(source, options, device)
        self.system, ranges = System.from_run(source), read_image_ranges(source)
        if options.attention and not self.system.plan.has_maps:
            raise InputError(source.path, "has a network with no maps", "omit --attention")
        if isinstance(source, Export):
            from nnattn.tasks.classification.export import load_exported_networks  # a run does not need onnxruntime

            networks = load_exported_networks(source, self.system.plan, device)
            self.ensemble = Predictor(self.system, list(networks.values()), device, options.tta, ranges)
            self.fold_names, checksums = list(networks), list(source.read()["sha256"].values())
        else:
            folds = source.list_trained_folds()
            self.ensemble = Predictor.from_folds(self.system, folds, device, tta=options.tta, ranges=ranges)
            self.fold_names, checksums = [fold.name for fold in folds], [compute_checksum(f.weights) for f in folds]
        self.batch_size = self.ensemble.batch_size
        self.networks = [network for network, _ in self.ensemble.networks]
        self.max_disagreement = read_max_disagreement(source)
        self.writer = ClassificationWriter(source, options, self.system, checksums)

    def count_threads(self, cases: Sequence[PredictionCase], device_count: int) -> int:
        return max(device_count, self.ensemble.thread_count)

    def find_cases(self, paths: list[Path], problems: Problems) -> list[PredictionCase]:
        examples = read_inputs(paths, problems, self.system.plan.uses_images)
        if self.system.plan.requires_reports and not any(example.report for example in examples):
            cause = "reads reports, and was given none"
            raise InputError(self.source.path, cause, "give a table with a 'report' column")
        return list(map(_to_case, examples))

    def create_case(self, arguments: CallArguments) -> PredictionCase:
        (image, affine, case_id, report), plan = arguments, self.system.plan
        inputs = {"image": (image, plan.uses_images), "report": (report, plan.requires_reports)}
        for name, (value, is_read) in (inputs | {"affine": (affine, False)}).items():
            if is_read and value is None:
                raise InputError(f"`{name}`", "is missing, and this model reads it", f"give {name}=")
            if value is not None and not is_read:
                raise InputError(f"`{name}`", "is given, but this model does not read it", "omit it")
        for name, text in (("case_id", case_id), ("report", report)):
            if text is not None and not (isinstance(text, str) and text.strip()):
                raise InputError(f"`{name}`", f"is {text!r}", "give a string that is not empty")
        report, case_id = report or "", case_id and case_id.strip()  # as a table's cell is read
        if image is None:
            return _to_case(Example(case_id or hash_report(report), None, report=report))
        if isinstance(image, str | os.PathLike):
            if not (path := Path(image).absolute()).is_file():
                raise InputError(image, "is not a file", "give one image in each call, or use nnattn.predict")
            return _to_case(Example(case_id or encode_invalid_bytes(path.name), path, report=report))
        decoded = convert_pixels("The image", _get_pixels(image))
        pixels = np.ascontiguousarray(decoded.pixels, np.uint8 if decoded.pixels.dtype == np.uint8 else np.float32)
        digest = compute_digest(hashlib.sha256(pixels.data).hexdigest(), pixels.shape, report)
        case_id = case_id or f"image_{digest[:12]}"
        return _to_case(MemoryExample(case_id, None, report=report, decoded=decoded, digest=digest))

    def predict_batch(self, cases: Sequence[PredictionCase]) -> Iterator[ClassificationResult | InputError]:
        problems = Problems()
        results = {id(item.case): item for item in self.ensemble.predict_batch([c.content for c in cases], problems)}
        errors = (InputError(*problem) for problem in problems.items)
        for case in cases:  # lazily, since each map has the size of its image
            try:
                result = results.get(id(case.content))
                yield self._convert_result(case, result) if result else next(errors)
            except InputError as error:
                yield error

    def _convert_result(self, case: PredictionCase, result: Result) -> ClassificationResult:
        plan, options, example = self.system.plan, self.options, result.case
        preview, source_hash = None, ""
        without_pixels = replace(result, case=Example(example.id, None, report=example.report))
        warnings = result.warnings + describe_disagreement(result.fold_disagreement, self.max_disagreement)
        if options.is_per_call:
            source_hash = _hash_input(example)
            if plan.uses_images:
                preview = partial(_blend_map, result.network_input.content, result.maps, plan)
            if warnings:
                print_status(f"Warning: {case.id}: {'; '.join(warnings)}. Check its result.")
        return ClassificationResult(
            case=case._replace(content=source_hash),
            writer=self.writer,
            labels=self.system.select_labels(result.probabilities),
            probabilities=dict(zip(self.system.classes, result.probabilities.tolist())),
            attention={"map": compute_full_size_map(result.maps, plan.crop, result.size)} if options.attention else {},
            warnings=warnings,
            fold_disagreement=result.fold_disagreement,
            build_row=partial(result_to_prediction, without_pixels, self.system),
            overlay=render_overlay(result, plan, OVERLAY_SIZE) if options.attention else None,
            render_preview=preview,
        )


def _to_case(example: Example) -> PredictionCase:
    return PredictionCase(example.id, [example.image] if example.image else [], example)


def _get_pixels(image: Any) -> np.ndarray | Image.Image:
    """Return rows first. A SimpleITK or nibabel image may have a third axis of length 1."""
    if isinstance(image, Image.Image):
        return image
    if is_simpleitk_image(image):
        pixels, shape = sys.modules["SimpleITK"].GetArrayFromImage(image), image.GetSize()
    elif isinstance(image, SpatialImage):
        pixels, shape = np.asarray(image.dataobj).T, image.shape
    else:
        return to_array("The image", image)
    if any(length > 1 for length in shape[2:]):
        raise InputError("The image", f"has shape {list(shape)}, and this model reads 2D images", "give one slice")
    return pixels.reshape(shape[1], shape[0], -1)


def _hash_input(example: Example) -> str:
    if isinstance(example, MemoryExample):
        return example.digest
    return compute_digest(example.image and os.path.realpath(example.image), example.report)


def compute_full_size_map(maps: Sequence[np.ndarray], crop: float, size: Size) -> np.ndarray:
    """Return the map for the full image at `size`, with 0 outside the crop. Multiple scales have equal weight."""
    left, top, right, bottom = compute_crop_box(size, crop)
    full_size_map = np.zeros(size[::-1], np.float32)
    for values in maps:
        weight = 1 / (values.max() * len(maps)) if len(maps) > 1 else 1
        full_size_map[top:bottom, left:right] += resize_map(values * weight, (right - left, bottom - top))
    return full_size_map


def render_overlay(result: Result, plan: Plan, max_size: int) -> Image.Image:
    width, height = (max(1, round(length * min(1, max_size / max(result.size)))) for length in result.size)
    channels = resample_image(load_image(result.case, max_size), plan, (width, height), 1, 3)
    return _blend_map(channels, result.maps, plan, plan.crop)


def _blend_map(channels: np.ndarray, maps: Sequence[np.ndarray], plan: Plan, crop: float = 1) -> Image.Image:
    """Colour `channels` (1 or 3, height, width), whose centre `crop` the `maps` cover."""
    pixels = np.moveaxis(channels if channels.dtype == np.uint8 else 255 * channels.clip(0, 1), 0, -1)
    values = compute_full_size_map(maps, crop, (pixels.shape[1], pixels.shape[0]))[..., None]
    alpha = OPACITY * np.abs(values) / max(np.abs(values).max(), 1e-20)
    colour = np.where(values > 0, *(EVIDENCE_COLOURS if plan.model == "egdcl" else (POSITIVE_COLOUR, NEGATIVE_COLOUR)))
    return Image.fromarray((pixels + alpha * (colour - pixels)).astype(np.uint8))
