"""A text as a sequence of stems, with the abbreviations that it defines spelled out."""

import functools
import hashlib
import itertools
import re
import threading
import unicodedata
from typing import NamedTuple

import numpy as np
import Stemmer
from numpy.typing import NDArray

from pico_ray.words import STEMMED_WORD, split_words

_SHORT_FORM = re.compile(r"[(\[](?=\w*[A-Z])(\w{2,10})[)\];,]")
_TITLE = re.compile(r"\s*(?:[^\n]{1,500}(?=\n)|.{0,500}?[.?!](?=\s)|.{0,200})", re.DOTALL)
_SKIPPED = frozenset(["and", "at", "by", "due", "for", "in", "of", "on", "or", "s", "the", "to", "with"])
_stemmer, _stemmer_lock = Stemmer.Stemmer("english"), threading.Lock()

Hashes = NDArray[np.uint64]


class Stems(NamedTuple):
    stems: Hashes
    """A hash of each stem."""
    ranges: NDArray[np.int64]
    """[words, 2]: the characters of each."""
    title_end: int


@functools.lru_cache(2**19)
def _stem(word: str) -> int:
    plain = "".join(c for c in unicodedata.normalize("NFKD", word.casefold()) if not unicodedata.combining(c))
    if plain in _SKIPPED:
        return 0
    with _stemmer_lock:
        stem = _stemmer.stemWord(plain)
    return int.from_bytes(hashlib.blake2b(stem.encode(), digest_size=8).digest(), "big")


def stems_of(term: str) -> list[int]:
    return [stem for stem in map(_stem, STEMMED_WORD.findall(term)) if stem]


def read_stems(text: str) -> Stems:
    words, ranges = split_words(text, STEMMED_WORD)
    stems: list[tuple[int, ...]] = [(_stem(word),) for word in words]
    long_forms = {short: tuple(stems_of(long)) for short, long in abbreviations(text).items()}
    for place in [place for place, word in enumerate(words) if word in long_forms]:
        # In brackets it stays as it is: its long form stands before it, and a label may be named by the short one.
        if not text.endswith(("(", "["), 0, ranges[place, 0]):
            stems[place] = long_forms[words[place]]
    hashes = np.fromiter(itertools.chain.from_iterable(stems), np.uint64)
    repeats = np.fromiter(map(len, stems), np.int64)
    return Stems(hashes[hashes > 0], ranges.repeat(repeats, 0)[hashes > 0], title_end(text))


def ngrams(words: Stems) -> Hashes:
    """Its stems and pairs of stems. The title's stems count three times."""
    title = words.stems[words.ranges[:, 0] < words.title_end]
    return np.concatenate([words.stems, title, title, words.stems[:-1] * np.uint64(1_000_003) + words.stems[1:]])


def title_end(text: str) -> int:
    """Where the first line ends, or in a text of one line, the first sentence."""
    title = _TITLE.match(text)
    return title.end() if title else 0


def abbreviations(text: str) -> dict[str, str]:
    """Pairs written as "long form (LF)": the short form's letters occur in order, and its first starts a word."""
    found = {}
    for definition in _SHORT_FORM.finditer(text):
        short = definition[1]
        before = text[max(0, definition.start() - 100) : definition.start()].lower()
        place = len(before)
        for letter in reversed(short[1:].lower()):
            place = max(0, before.rfind(letter, 0, place))
        starts = [word.start() for word in STEMMED_WORD.finditer(before, 0, place) if word[0][0] == short[0].lower()]
        if starts and len(before[starts[-1] :].split()) <= min(len(short) + 5, 2 * len(short)):
            found[short] = before[starts[-1] :].strip()
    return found
