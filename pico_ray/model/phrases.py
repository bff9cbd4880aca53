"""Where a span may start and end, so that it is a clean phrase."""

import re
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

_LOOSE = re.compile(r"[.,;:!?/&*•·…\u2010-\u2015\u3001\u3002\uff0c\uff1a\uff1b-]")
_BRACKET = re.compile(r"[()\[\]{}]")
_OPENER_OF = {")": "(", "]": "[", "}": "{"}
# The first line is the title. A line break within a sentence may be that of wrapped text.
_BREAK = re.compile(r"\A\s*\S.*\n|[.!?\n][^\S\n]*\n")

Places = NDArray[np.int64]


class Phrases:
    """Of one text. Places count its words."""

    def __init__(self, text: str, ranges: NDArray[np.int32]) -> None:
        def words_at(characters: list[int]) -> Places:
            return ranges[:, 0].searchsorted(characters)

        count = len(ranges)
        places, solid = np.arange(count), np.ones(count, bool)
        solid[words_at([mark.start() for mark in _LOOSE.finditer(text)])] = False
        self._next_solid = np.minimum.accumulate(np.where(solid, places, count)[::-1])[::-1]
        self._last_solid = np.maximum.accumulate(np.where(solid, places, -1))
        self._after_break = set(words_at([gap.end() for gap in _BREAK.finditer(text)]).tolist())
        self._partners: dict[int, int | None] = {}
        brackets, unclosed = list(_BRACKET.finditer(text)), list[tuple[int, str]]()
        for place, bracket in zip(words_at([b.start() for b in brackets]).tolist(), brackets, strict=True):
            self._partners[place] = None
            if bracket[0] not in _OPENER_OF:
                unclosed.append((place, bracket[0]))
            elif unclosed and unclosed[-1][1] == _OPENER_OF[bracket[0]]:
                opener, _ = unclosed.pop()
                self._partners |= {opener: place, place: opener}

    def trimmed(self, firsts: Places, lasts: Places) -> tuple[Places, Places]:
        """Without punctuation at the edges. A span that has nothing else ends before it starts."""
        return self._next_solid[firsts], self._last_solid[lasts]

    def within(self, first: int, last: int) -> Iterator[tuple[int, int]]:
        """The phrases of a span, which is cut at a paragraph's end, and at a bracket whose partner it lacks."""
        opener, start = self._partners.get(last + 1), first
        if opener is not None and first < opener < last:
            last += 1
        for place in range(first, last + 2):
            if place > last or place in self._after_break:
                yield from self._in_paragraph(start, place - 1)
                start = place

    def _in_paragraph(self, first: int, last: int) -> Iterator[tuple[int, int]]:
        if first > last or (first := int(self._next_solid[first])) > (last := int(self._last_solid[last])):
            return
        if self._partners.get(first) == last:
            yield from self._in_paragraph(first + 1, last - 1)
            return
        for place in range(first, last + 1):
            partner = self._partners.get(place, place)
            if partner is None or not first <= partner <= last:
                yield from self._in_paragraph(first, place - 1)
                yield from self._in_paragraph(place + 1, last)
                return
        yield first, last
