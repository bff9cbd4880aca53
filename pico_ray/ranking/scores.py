"""What a tagger says of concepts, with or without a ranker."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Scores(NamedTuple):
    """Scored (record, concept) pairs, as arrays of one length. `aspects` index the vocabulary's aspects."""

    records: NDArray[np.int64]
    concepts: NDArray[np.int64]
    aspects: NDArray[np.int64]
    values: NDArray[np.floating]
    evidence: NDArray[np.int64]
    """[pairs, 2]: a range of characters, or (0, 0)."""

    def where(self, kept: NDArray[np.bool_]) -> Scores:
        return Scores._make(column[kept] for column in self)

    @staticmethod
    def empty() -> Scores:
        none = np.empty(0, np.int64)
        return Scores(none, none, none, np.empty(0, np.float32), np.empty((0, 2), np.int64))

    @staticmethod
    def joined(parts: Sequence[Scores]) -> Scores:
        return Scores(*map(np.concatenate, zip(Scores.empty(), *parts, strict=True)))
