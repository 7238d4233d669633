"""Whether TieNet's words for a finding name it, by Open-i's MeSH terms, beside the paper's saliency and TF-IDF.

python benchmarks/attention/highlights.py NLMCXR_reports.tgz --out DIR [--steps 2500] [--seeds 0,1,2]

It trains with `nnattn benchmark`, and scores each reference finding of fold 0, also where the model misses it. The
method was chosen on fold 1. The baseline ranks words by their TF-IDF times the finding's logistic regression weight.
"""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from mesh_terms import is_mention, is_negated, read_stems
from seeded_runs import parse_arguments, train_seeds
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression

from nnattn_classify.baselines import FEATURE_SCALE
from nnattn_classify.data.examples import Example
from nnattn_classify.data.layouts import read_collection
from nnattn_classify.data.text import tokenize_text
from nnattn_classify.highlights import FINDING_WORD_COUNT, rank_words
from nnattn_classify.pipeline.predictor import Predictor
from nnattn_classify.pipeline.system import System
from nnattn_core.errors import Problems


def fit_baseline(cases: list[Example], labels: list[str]) -> Callable[[Example], tuple[np.ndarray, np.ndarray]]:
    """Return a function that gives a report's TF-IDF (T), and its product with the weights (labels, T)."""
    vectorizer = TfidfVectorizer(tokenizer=tokenize_text, token_pattern=None, sublinear_tf=True)
    features, model = (
        vectorizer.fit_transform([case.report for case in cases]),
        LogisticRegression(class_weight="balanced"),
    )
    weights = np.array(
        [model.fit(FEATURE_SCALE * features, [label in c.labels for c in cases]).coef_[0] for label in labels]
    )

    def score_words(case: Example) -> tuple[np.ndarray, np.ndarray]:
        indices = np.array([vectorizer.vocabulary_.get(word, -1) for word in tokenize_text(case.report)])
        values = vectorizer.transform([case.report]).toarray()[0, indices] * (indices >= 0)
        return values, weights[:, indices] * values

    return score_words


def main() -> None:
    arguments = parse_arguments(__doc__, ["archive"], default_steps=2500)
    runs, mean_scores = train_seeds(arguments.archive, "tienet", arguments)
    stems = read_stems(arguments.archive)
    cases = {case.id: case for case in read_collection(arguments.archive, Problems(), images=False).cases}
    training, held_out = ([cases[name] for name in runs[0].read_splits()[0][part]] for part in ("train", "val"))
    system = System.from_run(runs[0])
    findings = {label: index for index, label in enumerate(system.classes) if index != system.normal_index}
    score_words, outcomes = fit_baseline(training, system.classes), defaultdict(list)
    for run in runs:
        predictor = Predictor.from_folds(system, run.list_trained_folds(), torch.device("cpu"))
        for case, (words, saliency, evidence) in predictor(held_out, lambda item: (item.case, item.report), Problems()):
            frequencies, products = score_words(case)
            for label in (label for label in case.labels if label in findings):
                mentions = np.array([is_mention(words, index, stems[case.id][label]) for index in range(len(words))])
                methods = {
                    "TieNet's evidence": evidence[findings[label]],
                    "TieNet's saliency": saliency,
                    "TF-IDF times the finding's weights": products[findings[label]],
                    "TF-IDF alone": frequencies,
                }
                for method, scores in methods.items():
                    top = rank_words(words, scores)[:FINDING_WORD_COUNT]
                    outcomes[method].append(
                        (mentions.any(), mentions[top[0]], mentions[top].any(), is_negated(words, top[0]))
                    )
    print(f"AUC {mean_scores['auc']:.3f}\n")
    print("| Words by | First names it | By seed | Any of three | First is negated | First, of all |")
    for method, rows in outcomes.items():
        is_named, first, any_of_three, negated = np.reshape(rows, (len(runs), -1, 4)).T
        by_seed = ", ".join(f"{value:.1%}" for value in first.sum(0) / is_named.sum(0))
        shares = (f"{values[is_named].mean():.1%}" for values in (any_of_three, negated))
        print("", method, f"{first[is_named].mean():.1%}", by_seed, *shares, f"{first.mean():.1%}", "", sep=" | ")
    print(f"\n{is_named[:, 0].sum()} of {len(is_named)} findings are named in their report by a word of their term")


if __name__ == "__main__":
    main()
