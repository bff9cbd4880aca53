"""The words that spans are made of, and the way from characters to words and back."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pico_ray.records import PICO_ASPECTS, Span
from pico_ray.words import SPAN_WORD, split_words

_CASES = (str.islower, str.istitle, str.isupper, str.isdigit, str.isalnum)
_NO_GAP, _SPACE, _LINE_BREAK = range(3)
SHAPES = 3 * (len(_CASES) + 1)


class Words(NamedTuple):
    """Arrays with a row per word of one text."""

    ranges: NDArray[np.int32]
    """[words, 2]: its characters."""
    pieces: NDArray[np.int32]
    """[words, 2]: its first and last token. One that the tokeniser drops borrows a neighbour's."""
    shapes: NDArray[np.int32]
    """Its letter case and the space before it, which an uncased encoder cannot see."""
    firsts: NDArray[np.int32]
    """The first word of the text that is spelled like it."""

    def packed(self) -> NDArray[np.int32]:
        return np.column_stack(self).ravel()

    @staticmethod
    def unpacked(values: NDArray[np.int32]) -> Words:
        table = values.reshape(-1, 6)
        return Words(table[:, :2], table[:, 2:4], table[:, 4], table[:, 5])

    def covering(self, spans: Iterable[Span]) -> NDArray[np.int32]:
        """[spans, (aspect, first word, last word)]: the words that each touches. Overlaps within an aspect merge."""
        rows: list[list[int]] = []
        for aspect, start, end in sorted(spans):
            number = PICO_ASPECTS.index(aspect)
            first, last = self.ranges[:, 1].searchsorted(start, "right"), self.ranges[:, 0].searchsorted(end) - 1
            if rows and rows[-1][0] == number and first <= rows[-1][2]:
                rows[-1][2] = max(rows[-1][2], int(last))
            elif first <= last:
                rows.append([number, int(first), int(last)])
        return np.array(rows, np.int32).reshape(-1, 3)

    def span(self, aspect: int, first: int, last: int) -> Span:
        return Span(PICO_ASPECTS[aspect], int(self.ranges[first, 0]), int(self.ranges[last, 1]))


@functools.lru_cache(2**16)
def _case(word: str) -> int:
    return next((number for number, test in enumerate(_CASES) if test(word)), len(_CASES))


def find_words(text: str, offsets: NDArray[np.int32]) -> Words:
    """`offsets` has the characters of each token, and (0, 0) for those that frame a window."""
    words, ranges = split_words(text, SPAN_WORD)
    first_spelled: dict[str, int] = {}
    rows, previous = [], 0
    for number, (word, (start, end)) in enumerate(zip(words, ranges.tolist(), strict=True)):
        gap = _NO_GAP if start == previous else _LINE_BREAK if "\n" in text[previous:start] else _SPACE
        rows.append((start, end, 3 * _case(word) + gap, first_spelled.setdefault(word.lower(), number)))
        previous = end
    table = np.array(rows, np.int32).reshape(-1, 4)
    real = np.flatnonzero(offsets[:, 1]) if offsets.any() else np.zeros(1, np.int64)
    first = offsets[real, 1].searchsorted(table[:, 0], "right").clip(max=len(real) - 1)
    last = np.maximum(offsets[real, 0].searchsorted(table[:, 1]) - 1, first)
    return Words(table[:, :2], real[np.stack([first, last], 1)].astype(np.int32), table[:, 2], table[:, 3])
