"""The manual's examples run as written, on tiny data and for two steps.

Commands of the hosts are run by their own tests, and the scripts by `.ci/run`.
"""

import glob
import re
import shlex
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

import nnattn
from nnattn.cli import app
from nnattn_classify.phantom import write_pairs
from tests.dicom_export import write_export
from tests.helpers import REPOSITORY_ROOT, write_blobs

PAGES = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
PRETRAINED_RUNS = {"PLAIN": "unet", "TRAINED": "nndetr"}


def extract_examples(page):
    """Yield each Python block as source, and each command as a list of arguments."""
    for language, block in re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE):
        lines = block.replace("\\\n", "").splitlines() if language == "sh" else []
        commands = (shlex.split(line, comments=True) for line in lines)
        yield from (words for words in commands if "nnattn" in words[:2] and "register" not in words)
        yield from [block] * (language == "python")


# test_extending.py runs that page, with its package installed.
EXAMPLE_PAGES = [page for page in PAGES if any(extract_examples(page)) and page.name != "extending.md"]


@pytest.fixture
def placeholders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data, table = write_blobs(Path("DATASET"), cases=5), write_pairs(tmp_path / "TABLE", 40, 32)
    shutil.copytree(REPOSITORY_ROOT / "tests/stored_runs/format_1/nndetr", "RUN")
    shutil.copytree(table.with_name("images"), "IMAGES")
    for name, kind in (("SCANS", "imagesTr"), ("LABELS", "labelsTr")):
        Path(name).mkdir()
        shutil.copy(data / kind / "case_00.nii.gz", name)
    Path("sites.csv").write_text("case,site,sex\ncase_00,north,F\ncase_01,south,M\n")
    write_blobs(Path("EXTERNAL"), cases=2)
    train = nnattn.train

    def train_two_steps(dataset, **options):
        shutil.rmtree(options["out"], ignore_errors=True)
        return train(dataset, **options | {"time": None, "steps": 2, "folds": options.get("folds") or 0})

    monkeypatch.setattr(nnattn, "train", train_two_steps)


@pytest.mark.parametrize("page", EXAMPLE_PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, placeholders):
    for example in extract_examples(page):
        if isinstance(example, str):
            exec(example, {})
            continue
        for name in PRETRAINED_RUNS.keys() & example:
            nnattn.train("DATASET", out=name, model=PRETRAINED_RUNS[name])
        if "EXPORT" in example and not Path("EXPORT").exists():
            write_export(Path("DATASET"), Path("EXPORT"))
        start = example.index("nnattn")
        variables = dict(word.split("=") for word in example[:start])
        words = [match for word in example[start + 1 :] for match in sorted(glob.glob(word)) or [word]]
        result = CliRunner().invoke(app, words, env=variables, catch_exceptions=False)
        assert result.exit_code == 0, f"{shlex.join(example)}\n{result.output}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], name
