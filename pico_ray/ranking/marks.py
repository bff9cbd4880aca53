"""What the span head says of a candidate: whether the words of its name, and its evidence, are marked."""

import numpy as np
from numpy.typing import NDArray

from pico_ray.ranking.arrays import Floats
from pico_ray.ranking.lexicon import Lexicon
from pico_ray.ranking.stems import Stems
from pico_ray.records import ASPECTS


def span_features(
    lexicon: Lexicon,
    words: Stems,
    ranges: NDArray[np.int32],
    inside: Floats,
    concepts: NDArray[np.int64],
    aspects: NDArray[np.int64],
    evidence: NDArray[np.int64],
) -> Floats:
    """[concepts, SPANS]. `ranges` and `inside` have the span head's words, and `aspects` index ASPECTS."""
    # A span of any aspect speaks for a MeSH heading. The last row is for a stem beyond the last word.
    inside = np.pad(np.column_stack([inside, inside.max(1)]), ((0, 1), (0, 0)))
    by_stem = lexicon.by_stem(words, inside[ranges[:, 1].searchsorted(words.ranges[:, 0], "right")])
    peaks, totals = np.split(lexicon.weigh(np.concatenate(by_stem), concepts)[0], 2)
    rows, own = np.arange(len(concepts)), np.arange(len(ASPECTS))[:, None] == aspects
    first, end = ranges[:, 1].searchsorted(evidence[:, 0], "right"), ranges[:, 0].searchsorted(evidence[:, 1])
    running = np.pad(inside.cumsum(0), ((1, 0), (0, 0)))
    features = (
        peaks[aspects, rows],
        np.log1p(totals[aspects, rows]),
        (peaks * ~own)[:-1].max(0),
        (running[end, aspects] - running[first, aspects]) / np.maximum(end - first, 1),
    )
    return np.array(features, np.float32).T
