"""The memory of a tagger that was trained at format 1 or 2. It has a row per training record, and is only read."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from pico_ray.ranking.arrays import Arrays, Floats, Ints, Matrix, rows_of, stored_matrix, tf_idf
from pico_ray.ranking.features import FORMAT_2_FEATURES
from pico_ray.ranking.memory import label_statistics
from pico_ray.ranking.stems import Hashes, Stems, ngrams

_NEIGHBOURS = 30
_MATRICES = ("words", "labels", "mentioned", "in_title", "annotated", "influence")


class RecordMemory:
    features = FORMAT_2_FEATURES

    def __init__(self, arrays: Arrays, aspect_of_output: Ints) -> None:
        self._arrays = {key: array for key, array in arrays.items() if key.partition(".")[0] in (*_MATRICES, "rarity")}
        words, labels, mentioned, in_title, annotated, influence = (stored_matrix(name, arrays) for name in _MATRICES)
        self._words, self._labels, self._influence = words.T.tocsr(), labels, influence
        self._annotated, self._aspects, self._counts = annotated.toarray(), aspect_of_output, labels.sum(0)
        self._idf = arrays["rarity"]
        # It is within 1 of its peak for a word that under two records have.
        self._shared_idf = self._idf * (self._idf < self._idf.max() - 1)
        self.statistics = label_statistics(labels, mentioned, in_title, annotated, aspect_of_output)
        self._after_mention = self._follows(mentioned) ** 2
        self._after_label = self._follows(labels)
        self._after_label -= sparse.diags_array(self._after_label.diagonal())

    def _follows(self, causes: Matrix) -> Matrix:
        """[cause, label]: the smoothed share of the records with that cause that have the label."""
        return Matrix(sparse.diags_array(1 / (causes.sum(0) + 2)) @ (causes.T @ self._labels))

    def idf(self, stems: Hashes) -> Floats:
        return self._idf[stems % len(self._idf)]

    def evidence(self, texts: Sequence[Stems], mentioned: Sequence[Ints], head: Floats) -> dict[str, Floats]:
        counts = rows_of((ngrams(text) % len(self._idf) for text in texts), len(self._idf))
        similarity = (tf_idf(counts, self._shared_idf) @ self._words).toarray()
        nearest = np.argpartition(-similarity, min(_NEIGHBOURS, similarity.shape[1] - 1))[:, :_NEIGHBOURS]
        closeness = np.take_along_axis(similarity, nearest, 1)
        bounds = np.arange(len(nearest) + 1) * nearest.shape[1]

        def votes(power: int) -> Floats:
            weights = Matrix((closeness.ravel() ** power, nearest.ravel(), bounds), similarity.shape)
            return (weights @ self._labels).toarray() / (weights @ self._annotated + 1e-20)[:, self._aspects]

        likely, usual = Matrix(np.where(head > 0.05, head**2, 0)), similarity.mean(1, keepdims=True) + 1e-3
        mentions = rows_of(map(np.unique, mentioned), head.shape[1])
        found = {
            "ridge": (similarity * (1 + 2 * similarity) / 3) @ self._influence,
            "votes": votes(2),
            "close_votes": votes(6),
            "closest": np.broadcast_to(closeness.max(1, keepdims=True), head.shape),
            "resemblance": (similarity @ self._labels) / (self._counts + 1) / usual,
            "after_mentions": np.sqrt((mentions @ self._after_mention).toarray()),
            "after_labels": (likely @ self._after_label).toarray() / (likely.sum(1)[:, None] + 0.1),
        }
        return found | {"support": 0.6 * found["ridge"] + 0.4 * found["votes"]}

    def arrays(self) -> Arrays:
        return self._arrays
