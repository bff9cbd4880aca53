"""Word-level and exact-span counts."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pico_ray.data.word_features import find_words
from pico_ray.evaluation.metrics import f1
from pico_ray.model.phrases import Phrases
from pico_ray.records import PICO_ASPECTS, Record, Span
from pico_ray.words import SCORED_WORD, split_words

MEASURES = ("word", "exact_span")


def count_spans(records: Sequence[Record], found: Iterable[Iterable[Span]]) -> NDArray[np.int64]:
    """[records, measures, aspects, (right, predicted, gold)]. A word counts if a span touches it."""
    counts = np.zeros((len(records), len(MEASURES), len(PICO_ASPECTS), 3), np.int64)
    for row, record, spans in zip(counts, records, map(set, found), strict=True):
        words = np.array(record.tokens) if record.tokens else split_words(record.text, SCORED_WORD)[1]
        for number, aspect in enumerate(PICO_ASPECTS):
            ours, gold = ({span for span in side if span.aspect == aspect} for side in (spans, record.spans or ()))
            marked, true = (_touched(words, side, len(record.text)) for side in (ours, gold))
            row[:, number] = ((marked & true).sum(), marked.sum(), true.sum()), (len(ours & gold), len(ours), len(gold))
    return counts


def span_f1(counts: NDArray[np.int64]) -> NDArray[np.float64]:
    """Each measure's mean over the aspects that have gold spans, from counts of [measures, aspects, 3]."""
    return f1(counts[:, counts[-1, :, 2] > 0]).mean(1)


def tidied(record: Record) -> Record:
    """With its spans as the clean phrases that a tagger would give for them."""
    words = find_words(record.text, np.zeros((1, 2), np.int32))
    phrases, marked = Phrases(record.text, words.ranges), words.covering(record.spans or ()).tolist()
    spans = [words.span(aspect, *own) for aspect, first, last in marked for own in phrases.within(first, last)]
    return replace(record, spans=spans)


def _touched(words: NDArray[np.int64], spans: Iterable[Span], length: int) -> NDArray[np.bool_]:
    covered = np.zeros(length + 1, np.int64)
    for span in spans:
        covered[span.start + 1 : span.end + 1] = 1
    covered = covered.cumsum()
    return covered[words[:, 1].astype(int)] > covered[words[:, 0].astype(int)]
