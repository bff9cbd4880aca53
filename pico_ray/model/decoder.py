"""From the span head's probabilities to spans."""

import bisect
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pico_ray.data.word_features import Words
from pico_ray.model.phrases import Phrases
from pico_ray.model.spans import END, INSIDE, START
from pico_ray.records import PICO_ASPECTS, Span

_LEAST_EDGE = 0.02
_LONGEST = 200


class Decoder(NamedTuple):
    """Picks the spans with the highest expected gain in word-level F1 plus exact-span F1.

    A word raises the first if its probability is above half that F1, and a span raises the second likewise.
    """

    word_threshold: float = 0.35
    span_threshold: float = 0.2
    span_weight: float = 4.0
    """How many right words a span with the right edges is worth."""
    tidy: bool = True
    """Give clean phrases only."""

    def __call__(self, probabilities: NDArray[np.float32], words: Words, text: str) -> list[tuple[Span, float]]:
        """In the order of the text, each with the mean probability of its words."""
        phrases = Phrases(text, words.ranges) if self.tidy else None
        spans = [
            (words.span(aspect, first, last), float(probabilities[first : last + 1, aspect, INSIDE].mean()))
            for aspect in range(len(PICO_ASPECTS))
            for chosen in self._choose(probabilities[:, aspect].astype(np.float64), phrases)
            for first, last in (phrases.within(*chosen) if phrases else [chosen])
        ]
        return sorted(spans, key=lambda pair: pair[0].start)

    def _choose(self, probabilities: NDArray[np.float64], phrases: Phrases | None = None) -> list[tuple[int, int]]:
        inside, start, end = probabilities[:, INSIDE], probabilities[:, START], probabilities[:, END]
        starts, ends = np.flatnonzero(start > _LEAST_EDGE), np.flatnonzero(inside * end > _LEAST_EDGE)
        low, high = starts.searchsorted(ends - _LONGEST, "right"), starts.searchsorted(ends, "right")
        last = ends.repeat(high - low)
        first = starts[np.arange(len(last)) + (high - (high - low).cumsum()).repeat(high - low)]
        words = np.append(0, (inside - self.word_threshold).cumsum())
        goes_on = np.append(0, np.log1p(-end.clip(max=1 - 1e-6)).cumsum())
        exact = start[first] * np.exp(goes_on[last] - goes_on[first]) * end[last]
        if phrases:
            # Spans that differ only in punctuation at their edges are one phrase, with all their probability.
            first, last = phrases.trimmed(first, last)
            kept = first <= last
            pairs, places = np.unique((last * len(inside) + first)[kept], return_inverse=True)
            (last, first), exact = np.divmod(pairs, len(inside)), np.bincount(places, exact[kept])
        gains = words[last + 1] - words[first] + self.span_weight * (exact - self.span_threshold)
        # Each entry is the best choice up to its last word: (gain, first, last, the entry before).
        best, lasts = [(0.0, -1, -1, 0)], [-1]
        for gain, a, b in zip(*(column[gains > 0].tolist() for column in (gains, first, last)), strict=True):
            before = bisect.bisect_left(lasts, a) - 1
            if best[before][0] + gain > best[-1][0]:
                best.append((best[before][0] + gain, a, b, before))
                lasts.append(b)
        chosen, place = [], len(best) - 1
        while place:
            _, a, b, place = best[place]
            chosen.append((a, b))
        return chosen
