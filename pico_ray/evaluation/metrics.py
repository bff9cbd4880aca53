"""Precision, recall and F1, from counts."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pico_ray.ranking.scores import Scores
from pico_ray.records import Record
from pico_ray.vocabulary import Vocabulary

THRESHOLDS = tuple(round(0.02 * step, 2) for step in range(1, 50))


def ratio(top: ArrayLike, bottom: ArrayLike) -> NDArray[np.float64]:
    """Division in which 0 / 0 is 0."""
    return np.asarray(top) / np.maximum(bottom, 1)


def f1(counts: NDArray[np.int64]) -> NDArray[np.float64]:
    """From counts whose last axis is (right, predicted, gold)."""
    return ratio(2 * counts[..., 0], counts[..., 1] + counts[..., 2])


def count_by_threshold(
    scores: Scores, records: Sequence[Record], vocabulary: Vocabulary, thresholds: Sequence[float]
) -> NDArray[np.int64]:
    """[aspects, thresholds, (right, predicted, gold)], for ascending thresholds, from one set of scores."""
    counts = np.zeros((len(vocabulary.aspects), len(thresholds), 3), np.int64)
    reached = np.searchsorted(thresholds, scores.values, side="right")
    for number, aspect in enumerate(vocabulary.aspects):
        gold = [record.labels.get(aspect) for record in records]
        annotated = np.array([labels is not None for labels in gold], bool)
        pairs = np.flatnonzero((scores.aspects == number) & annotated[scores.records] & (reached > 0))
        rows = zip(scores.records[pairs].tolist(), scores.concepts[pairs].tolist(), strict=True)
        right = np.array([vocabulary.concepts[concept].id in (gold[row] or ()) for row, concept in rows], bool)
        for column, kept in enumerate((pairs[right], pairs)):
            counts[number, :, column] = np.bincount(reached[kept], minlength=len(thresholds) + 1)[:0:-1].cumsum()[::-1]
        counts[number, :, 2] = sum(len(labels or ()) for labels in gold)
    return counts


def mean_f1(counts: NDArray[np.int64]) -> NDArray[np.float64]:
    """Micro-F1 at each threshold, averaged over the aspects that have gold labels."""
    return f1(counts[counts[:, 0, 2] > 0]).mean(0)


def best_threshold(counts: NDArray[np.int64]) -> int:
    """Its index. Of several that tie, the middle one is the furthest from any mistake."""
    scores = mean_f1(counts)
    ties = np.flatnonzero(scores == scores.max())
    return int(ties[len(ties) // 2])


def best_thresholds(best_f1: NDArray[np.float64]) -> NDArray[np.float64]:
    """For calibrated scores the best threshold is half the best F1, which is steadier than the peak itself."""
    return best_f1.clip(0.2) / 2
