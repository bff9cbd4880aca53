"""What the ranker remembers of the training records: hashed words, labels, and which names they mention."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse

from pico_ray.ranking.stems import Stems

BUCKETS = 2**20
_NEIGHBOURS = 30
_RIDGE_RECORDS = 9000
_RIDGE_PENALTY = 0.2
_LEAST_INFLUENCE = 0.01

Matrix: TypeAlias = sparse.csr_array
Floats = NDArray[np.float32]


def rows_of(columns: Iterable[Sequence[int] | NDArray[np.integer]], width: int) -> Matrix:
    """A matrix that counts how often each row lists each column."""
    rows = [np.asarray(row, np.int32) for row in columns]
    bounds = np.cumsum([0, *map(len, rows)], dtype=np.int32)
    matrix = Matrix((np.ones(bounds[-1], np.float32), np.concatenate(rows), bounds), (len(rows), width))
    matrix.sum_duplicates()
    return matrix


def word_buckets(words: Stems) -> NDArray[np.int64]:
    """Stems and pairs of stems, hashed. The title's stems count three times."""
    title = words.stems[words.ranges[:, 0] < words.title_end]
    pairs = words.stems[:-1] * np.uint64(1_000_003) + words.stems[1:]
    return (np.concatenate([words.stems, title, title, pairs]) % BUCKETS).astype(np.int64)


def measure_idf(counts: Matrix) -> Floats:
    """Each bucket's inverse document frequency. From its peak, it falls by 0.7 at one record and 1.1 at two."""
    return (np.log((counts.shape[0] + 1) / (np.bincount(counts.indices, minlength=BUCKETS) + 1)) + 1).astype(np.float32)


def tf_idf(counts: Matrix, idf: Floats) -> Matrix:
    """Rows of unit length. Buckets that under two training records share cannot show similarity, and are left out."""
    weights, of_entries = counts.copy(), idf[counts.indices]
    weights.data = (1 + np.log(weights.data)) * of_entries * (of_entries < idf.max() - 1)
    weights.eliminate_zeros()
    weights.data /= np.repeat(np.sqrt((weights * weights).sum(1)), np.diff(weights.indptr))
    return weights


@dataclass(frozen=True)
class Memory:
    """Each matrix has a row per record."""

    words: Matrix
    labels: Matrix
    mentioned: Matrix
    """Concepts with a term in the text."""
    in_title: Matrix
    """Concepts with all the stems of a term in the title."""
    annotated: Matrix
    """The aspects for which the labels are known."""
    influence: Matrix
    """On each label, as the weights of a kernel ridge regression."""

    @staticmethod
    def of(words: Matrix, labels: Matrix, mentioned: Matrix, in_title: Matrix, annotated: Matrix) -> "Memory":
        return Memory(words, labels, mentioned, in_title, annotated, _ridge(words, labels))

    def only(self, rows: NDArray[np.bool_]) -> "Memory":
        matrices = (self.words, self.labels, self.mentioned, self.in_title, self.annotated)
        return Memory.of(*(matrix[rows] for matrix in matrices))


def _kernel(similarity: Floats) -> Floats:
    return similarity * (1 + 2 * similarity) / 3


def _ridge(words: Matrix, labels: Matrix) -> Matrix:
    """The cost is cubic, so a large set is solved in blocks, which are averaged. Tiny weights are dropped."""
    blocks = np.array_split(np.arange(words.shape[0]), math.ceil(words.shape[0] / _RIDGE_RECORDS))
    parts = []
    for rows in blocks:
        own, pieces = words[rows], np.array_split(np.arange(len(rows)), math.ceil(len(rows) / 512))
        transposed, targets = own.T.tocsr(), labels[rows].T.tocsr()
        gram = torch.from_numpy(np.concatenate([_kernel((own[piece] @ transposed).toarray()) for piece in pieces]))
        gram.diagonal().add_(_RIDGE_PENALTY)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram)).numpy()
        for piece in pieces:
            weights = targets @ inverse[:, piece]
            parts.append(Matrix(np.where(np.abs(weights) > _LEAST_INFLUENCE, weights / len(blocks), 0)).T)
    return Matrix(sparse.vstack(parts))


class Recall:
    """Evidence from a memory about new texts."""

    def __init__(self, memory: Memory, aspect_of_output: NDArray[np.int64]) -> None:
        self._labels, self._words = memory.labels, memory.words.T.tocsr()
        self._influence = memory.influence
        self._annotated, self._aspects = memory.annotated.toarray(), aspect_of_output
        self._counts, totals = memory.labels.sum(0), self._annotated.sum(0)[aspect_of_output] + 1
        outputs = np.arange(len(aspect_of_output))

        def times(matrix: Matrix) -> Floats:
            return (matrix.T @ self._annotated)[outputs, aspect_of_output]

        mentions, right = times(memory.mentioned), (memory.mentioned * memory.labels).sum(0)
        self.statistics = {
            "frequency": np.log((self._counts + 0.5) / totals),
            "mention_rate": mentions / totals,
            "mention_precision": (right + 0.3) / (mentions + 1),
            "mention_recall": (right + 0.5) / (self._counts + 1),
            "title_precision": ((memory.in_title * memory.labels).sum(0) + 0.5) / (times(memory.in_title) + 1),
        }
        self._after_mention = self._follows(memory.mentioned) ** 2
        self._after_label = self._follows(memory.labels)
        self._after_label -= sparse.diags_array(self._after_label.diagonal())

    def _follows(self, causes: Matrix) -> Matrix:
        """[cause, label]: the smoothed share of the records with that cause that have the label."""
        return Matrix(sparse.diags_array(1 / (causes.sum(0) + 2)) @ (causes.T @ self._labels))

    def evidence(self, words: Matrix, mentioned: Matrix, head: Floats) -> dict[str, Floats]:
        """[texts, outputs] for each kind."""
        similarity = (words @ self._words).toarray()
        nearest = np.argpartition(-similarity, min(_NEIGHBOURS, similarity.shape[1] - 1))[:, :_NEIGHBOURS]
        closeness = np.take_along_axis(similarity, nearest, 1)
        bounds = np.arange(len(nearest) + 1) * nearest.shape[1]

        def votes(power: int) -> Floats:
            weights = Matrix((closeness.ravel() ** power, nearest.ravel(), bounds), similarity.shape)
            return (weights @ self._labels).toarray() / (weights @ self._annotated + 1e-20)[:, self._aspects]

        likely = Matrix(np.where(head > 0.05, head**2, 0))
        return {
            "ridge": _kernel(similarity) @ self._influence,
            "votes": votes(2),
            "close_votes": votes(6),
            "closest": np.broadcast_to(closeness.max(1, keepdims=True), head.shape),
            "resemblance": (similarity @ self._labels)
            / (self._counts + 1)
            / (similarity.mean(1, keepdims=True) + 1e-3),
            "after_mentions": np.sqrt((mentioned @ self._after_mention).toarray()),
            "after_labels": (likely @ self._after_label).toarray() / (likely.sum(1)[:, None] + 0.1),
        }
