"""Train with default settings on generated classes that differ in one property each, and print each AUC.

python benchmarks/classify/signals.py --out DIR [--model ag-sononet] [--steps 150] [NAME ...]
"""

import argparse
from pathlib import Path

import numpy as np
import pydicom
from PIL import Image

import nnattn

SIGNALS = ("side", "edge", "brightness", "shape", "size", "colour", "head-ct", "hot-pixel")
IMAGE_SIZE, CASE_COUNT = 48, 200


def draw_image(signal: str, is_positive: bool, random: np.random.Generator) -> np.ndarray:
    width = IMAGE_SIZE * 3 // 2 if signal == "shape" and is_positive else IMAGE_SIZE
    y, x = (np.indices((IMAGE_SIZE, width)) + 0.5) / np.reshape((IMAGE_SIZE, width), (2, 1, 1))
    row, column = random.uniform(0.35, 0.65, 2)
    radius, contrast, pixels = 0.12, 80.0, random.normal(80, 10, y.shape)
    if signal == "side":
        column = 0.75 if is_positive else 0.25
    elif signal == "edge":
        row, radius, contrast = random.choice([0.04, 0.96]), 0.05, contrast * is_positive
    elif signal == "brightness":
        pixels += 12 * is_positive
    elif signal == "size":
        radius = 0.15 if is_positive else 0.12
    elif signal in ("head-ct", "hot-pixel"):
        contrast = 35 * is_positive
    is_inside = np.hypot(y - row, x - column) < radius  # an oval in the wider images
    pixels += contrast * is_inside
    if signal == "head-ct":
        distance = np.hypot(y - 0.5, x - 0.5)
        layers = [distance < 0.38, distance < 0.44, distance < 0.5]
        return np.select(layers, [pixels - 50, random.uniform(900, 1600), -1000], -3024).astype(np.int16)
    if signal == "hot-pixel":
        pixels[tuple(random.integers(IMAGE_SIZE, size=2))] = 65535
        return pixels.astype(np.uint16)
    if signal == "colour" and is_positive:  # of the same luminance
        pixels = pixels[..., None] + is_inside[..., None] * [59, -30, 0]
    return pixels.clip(0, 255).astype(np.uint8)


def write_dataset(signal: str, root: Path) -> Path:
    random = np.random.default_rng(0)
    for index in range(CASE_COUNT * (2 if signal == "colour" else 1)):
        is_positive = index % (25 if signal == "colour" else 2) == 0
        (directory := root / ("positive" if is_positive else "negative")).mkdir(parents=True, exist_ok=True)
        pixels = draw_image(signal, is_positive, random)
        if signal != "head-ct":
            Image.fromarray(pixels).save(directory / f"{index}.png")
            continue
        data = pydicom.Dataset()
        data.set_pixel_data(pixels, "MONOCHROME2", 16)
        data.update(
            {"SOPClassUID": pydicom.uid.CTImageStorage, "Modality": "CT", "WindowCenter": 40, "WindowWidth": 80}
        )
        data.save_as(directory / f"{index}.dcm", enforce_file_format=True)
    return root


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("signals", nargs="*", choices=SIGNALS)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default="ag-sononet")
    parser.add_argument("--steps", type=int, default=150)
    options = parser.parse_args()
    for signal in options.signals or SIGNALS:
        dataset, run = write_dataset(signal, options.out / signal), options.out / f"{signal}_{options.model}"
        scores = nnattn.train(dataset, model=options.model, out=run, folds=0, steps=options.steps)
        print(f"{signal}: AUC {scores['auc']:.3f}, accuracy {scores['accuracy']:.3f}", flush=True)


if __name__ == "__main__":
    main()
