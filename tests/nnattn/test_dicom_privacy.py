"""A hospital's export passes through `train`, `predict` and `evaluate`, and no file but the table names a patient."""

import csv
import gzip
import zipfile

import numpy as np
import pytest

import nnattn
from nnattn_core.runs import Run
from tests.dicom_export import trace_contours, write_structure_set
from tests.dicom_writer import BIRTH_DATE, write_series
from tests.helpers import TINY, draw_boxes, strip_base64

SURNAMES = ("Abernathy", "Blackwood", "Castellan", "Dunsworth", "Eversleigh")
SECRETS = (*SURNAMES, "Secret", "MRN4041", BIRTH_DATE, "ACC70413", "Mercy General")


def write_export(root):
    """Each patient has two studies, each with a labelled series and another. The first series is tilted."""
    mask = draw_boxes((20, 20, 8), [(5, 5, 2, 12, 12, 6)], [1])
    for index in range(2 * len(SURNAMES)):
        name, study = SURNAMES[index // 2], index % 2
        directory, affine = root / f"{name}_MRN4041{index // 2}" / f"{BIRTH_DATE}_{study}", np.eye(4)
        affine[1, 2] = 0.2 * (index == 0)
        voxels = 100 * mask + np.random.default_rng(index).normal(0, 8, mask.shape)
        fields = {"patient": f"MRN4041{index // 2}", "study": study, "InstitutionName": "Mercy General"}
        paths = write_series(directory / "CT", voxels, affine, **fields, SeriesDescription=f"thin, {name}")
        write_series(directory / "other", voxels[..., :2], **fields, series=2, SeriesDescription="thick")
        write_structure_set(directory / f"{name}.dcm", paths, {"lesion": trace_contours(mask > 0, affine)})
    return root


def read_content(path):
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return b"".join(map(archive.read, archive.namelist()))
    content = path.read_bytes()
    return gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content


def list_leaking_files(root):
    """numpy stores text as UTF-32, so NUL bytes are removed."""
    texts = {
        path.relative_to(root).as_posix(): strip_base64(read_content(path).replace(b"\0", b"").decode("latin-1"))
        for path in root.rglob("*")
        if path.is_file()
    }
    return sorted(name for name, text in texts.items() if any(secret in name + text for secret in SECRETS))


def read_sources(directory):
    with (directory / "sources.csv").open(encoding="utf-8") as file:
        return {row["case"]: row["directory"] for row in csv.DictReader(file)}


@pytest.mark.parametrize("model", ["nndetr", "unet"])
def test_only_the_source_table_names_a_patient(tmp_path, model):
    export, work = write_export(tmp_path / "export"), tmp_path / "work"
    run, out, settings = work / "run", work / "out", (TINY if model == "nndetr" else {}) | {"series": "thin"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NNATTN_CACHE", str(work / "cache"))
        nnattn.train(export, model=model, out=run, folds=0, steps=1, settings=settings, device="cpu")
        sources = read_sources(run)
        for split in Run(run).read_splits():
            assert len({sources[case].split("/")[-3] for case in split["val"]}) == 1

        subtree = export / f"{SURNAMES[0]}_MRN40410"
        nnattn.predict(run, subtree, out=out, tta=False)
        assert nnattn.evaluate(out, subtree, out=work / "scores")["cases"] == 2
        assert read_sources(out).items() < sources.items()

        # Without labels, the run's setting chooses. A case with a damaged slice fails alone.
        for path in export.glob(f"{SURNAMES[1]}*/*/*.dcm"):
            path.unlink()
        min(export.glob(f"{SURNAMES[1]}*/*/CT/*")).write_bytes(b"")
        with pytest.raises(nnattn.InputError, match="damaged slice") as caught:
            nnattn.predict(run, export / f"{SURNAMES[1]}_MRN40411", out=out, tta=False)
    assert len(caught.value.problems) == 1
    assert len([case for case in read_sources(out) if any(out.glob(f"{case}.*"))]) == 3
    assert any((work / "cache/dicom").iterdir())
    assert list_leaking_files(work) == ["out/sources.csv", "run/sources.csv"]
