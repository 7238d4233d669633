"""Metrics of generated reports, each against one reference."""

from collections.abc import Sequence
from functools import cache
from statistics import fmean

from nltk.corpus import wordnet
from nltk.translate.meteor_score import single_meteor_score
from torchmetrics.functional.text import bleu_score, rouge_score


@cache
def _has_wordnet() -> bool:
    try:
        wordnet.ensure_loaded()
    except LookupError:
        return False
    return True


def compute_text_scores(generated: Sequence[list[str]], references: Sequence[list[str]]) -> dict[str, float | None]:
    """From lists of words. BLEU is over the corpus; the others are means. METEOR is None without NLTK's WordNet."""
    generated_texts, reference_texts = (
        [" ".join(words) for words in generated],
        [[" ".join(words)] for words in references],
    )
    scores: dict[str, float | None] = {
        f"bleu_{n}": float(bleu_score(generated_texts, reference_texts, n)) for n in range(1, 5)
    }
    rouge = rouge_score(generated_texts, reference_texts, normalizer=str, tokenizer=str.split, rouge_keys="rougeL")[
        "rougeL_fmeasure"
    ]
    meteor = fmean(map(single_meteor_score, references, generated)) if _has_wordnet() else None
    return scores | {"rouge_l": float(rouge), "meteor": meteor}
