"""Splitting a text into words. Each rule is fixed by something outside the code, so they cannot be merged."""

import re
from typing import Any

import numpy as np
import regex
from numpy.typing import NDArray

SPAN_WORD = regex.compile(r"(?V1)([\w--[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}_]]+|\S\p{M}*)")
"""What stored span heads read, and BIO files list: a run of letters and digits, or another character with its accents.

Scripts without spaces go by the character.
"""
STEMMED_WORD = re.compile(r"([^\W_]+)")
"""What stored rankers have hashed: a run of letters and digits."""
SCORED_WORD = re.compile(r"(\w[\w/-]*|\S)")
"""What word-level F1 is defined on, where a corpus has no tokens of its own."""


def split_words(text: str, rule: Any) -> tuple[list[str], NDArray[np.int64]]:
    """The words, and the range of characters of each as [words, 2]."""
    gaps_and_words = rule.split(text)
    return gaps_and_words[1::2], np.cumsum(list(map(len, gaps_and_words)))[:-1].reshape(-1, 2)
