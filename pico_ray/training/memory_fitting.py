"""Making the ranker's memory from training records."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from scipy import sparse

from pico_ray.config import FEWEST_SHARING
from pico_ray.console import progress
from pico_ray.ranking.arrays import Flags, Matrix, rows_of
from pico_ray.ranking.lexicon import Lexicon
from pico_ray.ranking.memory import Memory, Words, label_statistics
from pico_ray.ranking.stems import ngrams, read_stems
from pico_ray.records import Record, plain_text
from pico_ray.vocabulary import Vocabulary

_RIDGE_RECORDS = 9000
_RIDGE_PENALTY = 0.7
_LEAST_WEIGHT = 0.025
_LEAST_Z_SCORE = 3
_AT_ONCE = 256


class Index:
    """Matrices with a row per record. They stay in this process."""

    def __init__(self, records: Sequence[Record], vocabulary: Vocabulary) -> None:
        outputs = vocabulary.output_count
        lexicon = Lexicon(vocabulary.concepts[:outputs])
        hashes, mentioned, in_title = [], [], []
        with progress("Indexing", len(records), "records") as update:
            for done, record in enumerate(records, 1):
                words = read_stems(record.text)
                hashes.append(ngrams(words))
                mentioned.append(np.unique(lexicon.mentions(words).concepts))
                in_title.append(np.flatnonzero(lexicon.best_cover(lexicon.stem_counts(words)[1]) > 0.999))
                update(done)
        self._hashes, places = np.unique(np.concatenate([np.zeros(1, np.uint64), *hashes]), return_inverse=True)
        self._counts = rows_of(np.split(places[1:], np.cumsum(list(map(len, hashes)))[:-1]), len(self._hashes))
        self._mentioned, self._in_title = rows_of(mentioned, outputs), rows_of(in_title, outputs)
        self.labels = rows_of((vocabulary.numbers(record.labels) for record in records), outputs)
        aspects = ([n for n, aspect in enumerate(vocabulary.aspects) if aspect in record.labels] for record in records)
        self.annotated = rows_of(aspects, len(vocabulary.aspects))
        self._aspects = vocabulary.aspect_of_output
        # Copies of a text would otherwise share all its words.
        self._texts = np.unique([hash(plain_text(record.text)) for record in records], return_inverse=True)[1]

    def memory(self, rows: Flags) -> Memory:
        """Of these records."""
        counts, labels = self._counts[rows], self.labels[rows]
        by_text = rows_of(self._texts[rows, None], len(rows)).T
        have, carry = (Matrix(by_text @ matrix).sign() for matrix in (counts, labels))
        sharing = have.sum(0)
        known = np.append(0, np.flatnonzero(sharing[1:] >= FEWEST_SHARING) + 1)
        words = Words(self._hashes[known], np.log((counts.shape[0] + 1) / (sharing[known] + 1)) + 1)
        # The weights of a label with fewer records would spell out those records.
        common = sparse.diags_array((carry.sum(0) >= FEWEST_SHARING).astype(np.float32))
        return Memory(
            words,
            _ridge(words.weights(counts[:, known]), Matrix(labels @ common)),
            _cues(have[:, known], carry, len(np.unique(self._texts[rows]))),
            label_statistics(labels, self._mentioned[rows], self._in_title[rows], self.annotated[rows], self._aspects),
        )


def _ridge(words: Matrix, labels: Matrix) -> Matrix:
    """[words, labels], without the small weights. It is the mean over blocks of records, so the cost is linear."""
    blocks = np.array_split(np.arange(words.shape[0]), math.ceil(words.shape[0] / _RIDGE_RECORDS))
    influence = Matrix(sparse.hstack([_influence(words[rows], labels[rows]) for rows in blocks]))
    influence.data /= len(blocks)  # Dividing the matrix would make it float64.
    least = _LEAST_WEIGHT / math.sqrt(len(blocks))  # As the noise in their mean falls.
    parts = (influence[start : start + _AT_ONCE] @ words for start in range(0, labels.shape[1], _AT_ONCE))
    return Matrix(sparse.vstack([_without_small(part, least) for part in parts]).T)


def _influence(words: Matrix, labels: Matrix) -> Matrix:
    """[labels, records]: the solution in its dual form."""
    transposed, targets = words.T.tocsr(), labels.T.tocsr()
    pieces = [slice(start, start + _AT_ONCE) for start in range(0, words.shape[0], _AT_ONCE)]
    gram = torch.from_numpy(np.concatenate([(words[piece] @ transposed).toarray() for piece in pieces]))
    gram.diagonal().add_(_RIDGE_PENALTY)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram)).numpy()
    solved = (targets @ inverse[:, piece] for piece in pieces)
    return Matrix(sparse.hstack([Matrix(np.where(np.abs(part) > _LEAST_WEIGHT / 2, part, 0)) for part in solved]))


def _without_small(matrix: Matrix, least: float) -> Matrix:
    matrix.data[np.abs(matrix.data) < least] = 0
    matrix.eliminate_zeros()
    return matrix.copy()


def _cues(have: Matrix, carry: Matrix, texts: int) -> Matrix:
    """[words, labels], from which texts have each word and which carry each label."""
    parts, sharing, by_label = [], have.sum(0), carry.T.tocsr()
    for start in range(0, carry.shape[1], _AT_ONCE):
        labels = by_label[start : start + _AT_ONCE]
        both = labels @ have
        usual, with_word = np.repeat(labels.sum(1) / texts, np.diff(both.indptr)), sharing[both.indices]
        beyond_chance = both.data - with_word * usual > _LEAST_Z_SCORE * np.sqrt(with_word * usual * (1 - usual))
        gain = ((both.data - 1) / (with_word + 2) - usual).clip(0)
        both.data = gain * (beyond_chance & (both.data >= FEWEST_SHARING))
        parts.append(_without_small(both, 0.01))
    return Matrix(sparse.vstack(parts).T)
