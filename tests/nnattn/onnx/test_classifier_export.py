import json

import numpy as np
import pytest
from PIL import Image

import nnattn
from nnattn_classify.outputs import read_predictions
from nnattn_classify.phantom import write_pairs
from nnattn_core.io.tables import read_table
from tests.helpers import TESTS_DIRECTORY

pytestmark = pytest.mark.usefixtures("reduced_capture_overhead")
WIDTHS = dict.fromkeys(("features", "embedding", "hidden", "attention", "summary"), 8)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("pairs"), 60, 32)


def assert_equal_predictions(run, export, table, directory, **options):
    paths = [
        nnattn.predict(model, table, out=directory / name, device="cpu", **options)[0]
        for name, model in (("actual", export), ("expected", run))
    ]
    for actual, expected in zip(*(read_predictions(path)[1] for path in paths), strict=True):
        assert actual.probabilities == pytest.approx(expected.probabilities, abs=1e-4)
        assert (actual.image, actual.labels, actual.report) == (expected.image, expected.labels, expected.report)
        assert actual.box == (expected.box and pytest.approx(expected.box, abs=1))
        assert [item[:3] for item in actual.finding_words] == [item[:3] for item in expected.finding_words]


@pytest.mark.parametrize("model", ["ag-sononet", "egdcl", "tienet"])
def test_an_export_predicts_like_its_run_with_its_maps(model, table, tmp_path, monkeypatch):
    monkeypatch.setenv("NNATTN_PRECISION", "float32")
    run = TESTS_DIRECTORY / "stored_runs/format_1" / model
    export = nnattn.export(run, out=tmp_path / "export")
    assert_equal_predictions(run, export, table, tmp_path, attention=True)
    image = table.with_name("images") / "00000.png"
    expected = np.asarray(Image.open(tmp_path / "expected/attention/images/00000.png.map.tif"))
    assert nnattn.load_model(export, attention=True)(image).attention["map"] == pytest.approx(expected, abs=1e-4)


def test_an_export_reads_reports_of_any_length_and_holds_no_path(table, tmp_path, monkeypatch):
    monkeypatch.setenv("NNATTN_PRECISION", "float32")
    (vectors := tmp_path / "vectors.txt").write_text("mass 1 0 0 -1\nscar 0 1 -1 0\n")
    settings = WIDTHS | {"mode": "report", "vectors": str(vectors), "embedding": 4}
    nnattn.train(table, model="tienet", out=tmp_path / "run", folds=[0, 1], steps=3, settings=settings)
    export = nnattn.export(tmp_path / "run", out=tmp_path / "export")
    assert len({len(row.cells["report"].split()) for row in read_table(table, ["image"])[1]}) > 1
    assert_equal_predictions(tmp_path / "run", export, table, tmp_path)
    manifest = (export / "export.json").read_text()
    assert json.loads(manifest)["folds"] == ["0", "1"] and vectors.name not in manifest
