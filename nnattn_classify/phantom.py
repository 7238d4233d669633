"""Synthetic chest images with reports and known lesion locations."""

from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

from nnattn_classify.data.classes import SEPARATOR
from nnattn_classify.data.label_tables import BOX_COLUMNS
from nnattn_core.io.tables import write_table

RADII = {"nodule": 0.045, "mass": 0.1, "cavity": 0.085, "scar": 0.09}  # as fractions of the image size
PRESENT = ("There is a {} in the {} {} zone.", "A {} is seen in the {} {} zone.", "New {} of the {} {} lung.")
ABSENT = ("No {}.", "There is no {}.", "No {} is seen.")
FILLERS = ("The heart is of normal size.", "The bones are intact.", "The mediastinum is unremarkable.")


def _draw_chest(random: np.random.Generator, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    lungs = ((np.abs(x - 0.5) - 0.24) / random.uniform(0.18, 0.21)) ** 2 + ((y - 0.5) / 0.43) ** 2 < 1
    ribs = np.sin(random.uniform(40, 50) * (y - 0.4 * (x - 0.5) ** 2) + random.uniform(0, 6))
    texture = ndimage.gaussian_filter(random.normal(size=y.shape), len(y) / 40)
    return 0.7 - ndimage.gaussian_filter(0.45 * lungs, len(y) / 60) + 0.04 * ribs + 0.03 * texture / texture.std()


def _draw_lesion(finding: str, x: np.ndarray, y: np.ndarray, angle: float) -> np.ndarray:
    """`x` and `y` are measured from the lesion's centre, in units of its radius."""
    distance = np.hypot(x, y)
    inside = {"cavity": distance > 0.65, "scar": np.abs(x * np.cos(angle) + y * np.sin(angle)) < 0.2}
    return (distance < 1) & inside.get(finding, True)


def write_pairs(directory: Path, case_count: int, size: int = 128, seed: int = 0) -> Path:
    """Write `labels.csv`, with a box where a case has exactly one finding. Reports also name absent findings."""
    random, rows = np.random.default_rng(seed), []
    y, x = (np.mgrid[:size, :size] + 0.5) / size
    (directory / "images").mkdir(parents=True, exist_ok=True)
    for index in range(case_count):
        image, names = _draw_chest(random, x, y), random.permutation(list(RADII)).tolist()
        findings, sentences, box = names[: random.choice(3, p=[0.3, 0.5, 0.2])], [random.choice(FILLERS)], [""] * 4
        for finding, quadrant in zip(findings, random.permutation(4)):
            left, lower = divmod(quadrant, 2)  # the patient's left is on the image's right
            centre = np.array([0.26 + 0.48 * left, 0.32 + 0.36 * lower]) + random.uniform(-1, 1, 2) * [0.07, 0.1]
            radius = RADII[finding] * random.uniform(0.85, 1.15)
            shape = _draw_lesion(finding, (x - centre[0]) / radius, (y - centre[1]) / radius, random.uniform(0, 3))
            image += ndimage.gaussian_filter(random.uniform(0.2, 0.35) * shape, size / 160)
            location = ("right", "left")[left], ("upper", "lower")[lower]
            sentences.append(random.choice(PRESENT).format(finding, *location))
            if len(findings) == 1:
                box = (size * np.r_[centre - radius, centre + radius]).round(1).tolist()
        sentences += [random.choice(ABSENT).format(name) for name in names[len(findings) :][: random.integers(3)]]
        pixels = 255 * (image + random.normal(0, 0.03, image.shape)).clip(0, 1)
        Image.fromarray(pixels.astype(np.uint8)).save(directory / (name := f"images/{index:05d}.png"))
        rows.append([name, SEPARATOR.join(findings) or "No Finding", " ".join(random.permutation(sentences)), *box])
    write_table(directory / "labels.csv", ["image", "label", "report", *BOX_COLUMNS], rows)
    return directory / "labels.csv"
