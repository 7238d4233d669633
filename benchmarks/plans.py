"""Print the GPU plan that the rules give for a data set known only by its tables.

python benchmarks/plans.py --cases kits19_cases.csv --objects kits19_objects.csv --classes 2
python benchmarks/plans.py --luna16 annotations.csv

The cases table has case, shape0..2 and spacing0..2; the objects table has case, cls, lo0..2 and hi0..2 in voxels.
"""

import argparse
from pathlib import Path

import numpy as np

from nnattn_core.data.box_tables import read_box_table
from nnattn_core.io.tables import read_table
from nnattn_core.plans import Budget
from nndet_detr.planning.plan import CHOICES
from nndet_detr.planning.rules import make_plan
from nndet_detr.planning.statistics import ObjectStatistics

# LUNA16's table gives no grids, so its scans are taken to be typical chest CTs.
CHEST_SPACING, CHEST_EXTENT = np.array([1.25, 0.7, 0.7]), np.array([320.0, 360, 360])


def from_tables(cases: Path, objects: Path, classes: list[int] | None) -> ObjectStatistics:
    def read_triple(row, name: str) -> np.ndarray:
        return np.array([row.parse_number(f"{name}{axis}") for axis in range(3)])

    scans = {row.cells["case"]: row for row in read_table(cases)[1]}
    rows: dict[str, list] = {case: [] for case in scans}
    for row in read_table(objects)[1]:
        if not classes or row.parse_number("cls") in classes:
            spacing = read_triple(scans[row.cells["case"]], "spacing")
            rows[row.cells["case"]].append(
                [*read_triple(row, "lo") * spacing, *read_triple(row, "hi") * spacing, row.parse_number("cls")]
            )
    tables = [np.reshape(case_rows, (-1, 7)) for case_rows in rows.values()]
    return ObjectStatistics(
        np.median([read_triple(row, "spacing") for row in scans.values()], 0).round(3),
        np.array([read_triple(row, "shape") * read_triple(row, "spacing") for row in scans.values()]),
        [table[:, :6] for table in tables],
        [table[:, 6] for table in tables],
        has_masks=True,
    )


def from_luna16(path: Path) -> ObjectStatistics:
    scans = read_box_table(path, None, []).boxes.values()
    boxes = [np.array([row.bounds for row in rows])[:, [2, 1, 0, 5, 4, 3]] for rows in scans]
    return ObjectStatistics(
        CHEST_SPACING, np.tile(CHEST_EXTENT, (len(boxes), 1)), boxes, [np.zeros(len(b)) for b in boxes]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for option in ("--cases", "--objects", "--luna16"):
        parser.add_argument(option, type=Path)
    parser.add_argument("--classes", type=int, nargs="+")
    args = parser.parse_args()
    statistics = from_luna16(args.luna16) if args.luna16 else from_tables(args.cases, args.objects, args.classes)
    plan = make_plan(statistics, Budget(gpu=True))
    for name in CHOICES:
        print(f"{name:<18}{getattr(plan, name)}  ({plan.reasons[name]})")
    print(f"estimated memory {plan.memory_gb:.1f} GB")
