"""Report tokenisation, the vocabulary, and word2vec files."""

import mmap
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal
from unicodedata import normalize

import numpy as np

from nnattn_core.errors import InputError

PADDING, UNKNOWN, START, END = range(4)
SPECIAL_TOKENS = ["<padding>", "<unknown>", "<start>", "<end>"]
MAX_WORDS = 5000
Tokenizer = Literal["symbols", "words"]
UNSPACED_SCRIPTS = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese: one token per character
TOKEN_PATTERNS = {
    "symbols": re.compile(rf"\d+(?:[.,]\d+)+|[^\W{UNSPACED_SCRIPTS}]+|\S"),
    "words": re.compile(r"\d+(?:[.,]\d+)+|\w+|[.,;:]"),
}


def tokenize_text(report: str, tokenizer: Tokenizer = "symbols") -> list[str]:
    """`symbols` keeps every character but whitespace, so `ER+` differs from `ER-`. `words` drops all but `.,;:`."""
    return TOKEN_PATTERNS[tokenizer].findall((normalize("NFC", report) if tokenizer == "symbols" else report).lower())


def join_tokens(words: Iterable[str]) -> str:
    return re.sub(r" (?=[.,;:?!%)+/-])|(?<=[(/]) ", "", " ".join(words))


def require_report(location: object, report: str) -> None:
    if not (count := len(tokenize_text(report))):
        raise InputError(location, "has no report", "give a table with the report's text in a 'report' column")
    if count > MAX_WORDS:
        raise InputError(location, f"has a report of {count:,} words, over the limit of {MAX_WORDS:,}", "shorten it")


class Vocabulary:
    def __init__(self, words: Sequence[str] = (), tokenizer: Tokenizer = "symbols") -> None:
        self.words, self.index_by_word = list(words), {word: index for index, word in enumerate(words)}
        self.tokenizer = tokenizer

    @staticmethod
    def from_reports(
        reports: Iterable[str], tokenizer: Tokenizer = "symbols", initial_words: Sequence[str] = ()
    ) -> "Vocabulary":
        """Keep `initial_words` at their indices, and append the other words that occur at least twice."""
        counts = Counter(word for report in reports for word in tokenize_text(report, tokenizer))
        frequent = sorted(word for word, count in counts.items() if count > 1)
        return Vocabulary(list(dict.fromkeys([*SPECIAL_TOKENS, *initial_words, *frequent])), tokenizer)

    def encode_report(self, report: str) -> list[int]:
        return [START, *(self.index_by_word.get(word, UNKNOWN) for word in tokenize_text(report, self.tokenizer))]


def read_vectors(path: Path, words: Iterable[str]) -> dict[str, np.ndarray]:
    """Read the vectors of the lower-case `words`. The file is streamed, since PubMed's has millions of words."""
    keys, vectors = set(words), {}
    try:
        for name, values in (
            _iterate_binary_vectors(path) if path.suffix.lower() == ".bin" else _iterate_text_vectors(path)
        ):
            word = name.decode(errors="replace")
            if word.lower() in keys and (word == word.lower() or word.lower() not in vectors):
                vectors[word.lower()] = np.array(values.split() if isinstance(values, bytes) else values, np.float32)
        if vectors and not (np.isfinite(table := np.stack(list(vectors.values()))).all() and table.size):
            raise ValueError("a vector is empty or not finite")
    except (OSError, ValueError) as error:
        remedy = "give word2vec's text format, or its binary one with a name that ends in .bin"
        raise InputError(path, f"cannot be read as word vectors ({str(error)[:120]})", remedy) from error
    if not vectors:
        raise InputError(path, "has a vector for none of the reports' words", "give vectors of the same language")
    return vectors


def _iterate_text_vectors(path: Path) -> Iterator[tuple[bytes, bytes]]:
    with path.open("rb") as file:
        for index, line in enumerate(file):
            if len(parts := line.split(None, 1)) == 2 and (index or len(line.split()) > 2):  # else the header
                yield parts[0], parts[1]


def _iterate_binary_vectors(path: Path) -> Iterator[tuple[bytes, np.ndarray]]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        count, width = map(int, data.readline()[:100].split())
        for _ in range(count):
            if (space := data.find(b" ")) < 0:
                raise ValueError("the file is truncated")
            yield data.read(space + 1 - data.tell()).strip(), np.frombuffer(data.read(4 * width), "<f4", width)
