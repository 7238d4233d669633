import numpy as np

import nnattn
from nnattn_classify.data.text import tokenize_text
from nnattn_classify.highlights import Highlight, select_highlights
from nnattn_core.io.tables import read_table, write_table

FINDINGS = ("mass", "effusion", "<b>scar")


def test_a_highlight_needs_half_the_evidence_of_the_first():
    words, evidence = ["a", "mass", ".", "small", "mass"], np.array([0.9, 2, 5, 1.5, -3])
    assert select_highlights("M", words, evidence) == [Highlight("M", "mass", 2, 2), Highlight("M", "small", 4, 1.5)]
    assert select_highlights("M", words, -np.abs(evidence)) == select_highlights("M", ["."], np.ones(1)) == []


def test_each_finding_highlights_its_affirmed_mention(tmp_path):
    generator, rows = np.random.default_rng(0), []
    for index in range(300):
        present = [name for name in FINDINGS if generator.random() < 0.3]
        sentences = [f"there is {'no ' * (name not in present)}{name.removeprefix('<b>')}." for name in FINDINGS]
        sentences = [
            text for text in generator.permutation(sentences) if " no " not in text or generator.random() < 0.3
        ]
        rows.append([index, " ".join([*sentences, "there is a normal heart."]), "|".join(present) or "No Finding"])
    write_table(table := tmp_path / "reports.csv", ["id", "report", "label"], rows)
    settings = {"embedding": 32, "hidden": 32, "summary": 32}
    nnattn.train(table, model="tienet", out=tmp_path / "run", folds=0, steps=200, settings=settings)

    held_out = [row.cells for row in read_table(tmp_path / "run/predictions/highlights.csv", ["image"])[1]]
    first_rows, is_correct = {(row["image"], row["label"]): row for row in reversed(held_out)}.values(), []
    for row in first_rows:
        previous_word, word = tokenize_text(rows[int(row["image"])][1])[: int(row["position"])][-2:]
        is_correct.append(previous_word != "no" and word == row["word"] == row["label"].removeprefix("<b>"))
    assert len(is_correct) > 30 and np.mean(is_correct) > 0.8

    model = nnattn.load_model(tmp_path / "run")
    result = model(report="There is no effusion. There is mass. There is a normal heart.", case_id="first")
    assert result.highlights[0][:3] == ("mass", "mass", 8)
    normal = model(report="There is no mass. There is a normal heart.", case_id="second")
    assert normal.labels == ["No Finding"] and not normal.highlights
    for item in (result, normal):
        item.save_outputs(tmp_path / "out")
    stored = [row.cells for row in read_table(tmp_path / "out/highlights.csv", ["image"])[1]]
    assert [(row["image"], row["word"]) for row in stored] == [("first", item.word) for item in result.highlights]

    page = (tmp_path / "run/report.html").read_text("utf-8")
    assert "<mark>scar</mark><sub><b>&lt;b&gt;scar</b>" in page
