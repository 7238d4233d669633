"""Whether a word of an Open-i report names one of its MeSH terms, and is not negated. No synonyms are known."""

import tarfile
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from xml.etree import ElementTree

STEM_LENGTH = 5
# The qualifiers that say what is wrong, as in Aorta/tortuous. The others give a location, a side or a degree.
FINDING_QUALIFIERS = {
    *("blunted", "degenerative", "elevated", "enlarged", "flattened", "hyperdistention", "hypoinflation", "tortuous"),
    *("bronchovascular", "interstitial", "prominent"),
}
GENERIC_WORDS = {"bone", "chronic", "disease", "diseases", "image", "medical", "of", "pulmonary"}
NEGATIONS = {"no", "not", "without", "negative", "free", "clear", "absent", "resolved", "resolution"}
SCOPE_ENDS = {".", ";", "but", "however", "although", "except"}


def read_stems(archive_path: Path) -> dict[str, dict[str, set[str]]]:
    """Return the stems of each major heading and its qualifiers, by report id."""
    stems = defaultdict(lambda: defaultdict(set))
    with tarfile.open(archive_path) as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            record = ElementTree.parse(archive.extractfile(member))
            for term in record.iterfind("MeSH/major"):
                heading, *qualifiers = (" ".join(part.split()) for part in term.text.split("/"))
                words = {*heading.lower().replace(",", "").split()} - GENERIC_WORDS | FINDING_QUALIFIERS & {*qualifiers}
                stems[record.find("uId").get("id")][heading] |= {word[:STEM_LENGTH] for word in words}
    return stems


def is_negated(words: Sequence[str], index: int) -> bool:
    """A negation applies to the rest of its clause."""
    cue = next((word for word in reversed(words[:index]) if word in NEGATIONS or word in SCOPE_ENDS), None)
    return cue in NEGATIONS


def is_mention(words: Sequence[str], index: int, stems: Collection[str]) -> bool:
    return words[index].startswith(tuple(stems)) and not is_negated(words, index)
