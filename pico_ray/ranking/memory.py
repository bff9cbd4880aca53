"""What the ranker keeps of the training records: sums and weights per label, over words that several records share."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pico_ray.ranking.arrays import Arrays, Floats, Ints, Matrix, matrix_arrays, rows_of, stored_matrix, tf_idf
from pico_ray.ranking.features import FEATURES, STATISTICS
from pico_ray.ranking.stems import Hashes, Stems, ngrams


@dataclass(frozen=True)
class Words:
    """The stems and pairs of stems that the memory knows. Any other is alike to it, whether a record had it or not."""

    hashes: Hashes
    """In ascending order. The first is 0, and stands for all the others."""
    idf: Floats

    def places(self, hashes: Hashes) -> NDArray[np.intp]:
        places = self.hashes.searchsorted(hashes, "right") - 1
        return places * (self.hashes[places] == hashes)

    def weights(self, counts: Matrix) -> Matrix:
        return tf_idf(counts, self._known_idf)

    @cached_property
    def _known_idf(self) -> Floats:
        return self.idf * (self.hashes > 0)


@dataclass(frozen=True)
class Memory:
    words: Words
    ridge: Matrix
    """[words, outputs]: the weights of a ridge regression on TF-IDF."""
    cues: Matrix
    """[words, outputs]: how much more likely the label is in a record with that word, where that is no accident."""
    statistics: dict[str, Floats]
    """By name, a value per output."""

    features = FEATURES

    def idf(self, stems: Hashes) -> Floats:
        return self.words.idf[self.words.places(stems)]

    def evidence(self, texts: Sequence[Stems], mentioned: Sequence[Ints], head: Floats) -> dict[str, Floats]:
        """[texts, outputs] for each feature, and under "support" what helps an output to become a candidate."""
        weights = self.words.weights(rows_of((self.words.places(ngrams(text)) for text in texts), len(self.words.idf)))
        ridge, present = (weights @ self.ridge).toarray(), np.unique(weights.indices)
        cues, has = self.cues[present], weights[:, present].sign()
        best_cue = (has @ cues**6).power(1 / 6).toarray()
        return {
            "ridge": ridge,
            "cues": (has @ cues**2).sqrt().toarray(),
            "best_cue": best_cue,
            "cue_share": (has @ cues).toarray() / self._cue_totals,
            "support": 0.6 * ridge + 0.4 * best_cue,
        }

    @cached_property
    def _cue_totals(self) -> Floats:
        return self.cues.sum(0) + 0.1

    def arrays(self) -> Arrays:
        words: Arrays = {"words": self.words.hashes.view(np.int64), "idf": self.words.idf}
        return words | matrix_arrays("ridge", self.ridge) | matrix_arrays("cues", self.cues) | self.statistics

    @staticmethod
    def stored(arrays: Arrays) -> Memory:
        words, statistics = Words(arrays["words"].view(np.uint64), arrays["idf"]), {n: arrays[n] for n in STATISTICS}
        return Memory(words, stored_matrix("ridge", arrays), stored_matrix("cues", arrays), statistics)


def label_statistics(
    labels: Matrix, mentioned: Matrix, in_title: Matrix, annotated: Matrix, aspects: Ints
) -> dict[str, Floats]:
    """From matrices with a row per record. `annotated` has a column per aspect, and `aspects` has each output's."""
    counts, totals = labels.sum(0), annotated.sum(0)[aspects] + 1

    def times(matrix: Matrix) -> Floats:
        return (matrix.T @ annotated).toarray()[np.arange(len(aspects)), aspects]

    mentions, right = times(mentioned), (mentioned * labels).sum(0)
    return {
        "frequency": np.log((counts + 0.5) / totals),
        "mention_rate": mentions / totals,
        "mention_precision": (right + 0.3) / (mentions + 1),
        "mention_recall": (right + 0.5) / (counts + 1),
        "title_precision": ((in_title * labels).sum(0) + 0.5) / (times(in_title) + 1),
    }
