"""Finding the names and synonyms of concepts in a text."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from pico_ray.ranking.stems import Hashes, Stems, stems_of
from pico_ray.vocabulary import Concept

_LONGEST_TERM = 10
_SIEVE = 2**22


class Mentions(NamedTuple):
    """Runs of words that have the stems of a term, in any order. They are sorted by start."""

    concepts: NDArray[np.int64]
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]


class Lexicon:
    def __init__(self, concepts: Sequence[Concept], idf: Callable[[Hashes], NDArray[np.float32]] | None = None) -> None:
        """`idf` weighs stems."""
        # A dict, because most of MeSH's entry terms are the same stems in another order.
        terms = dict.fromkeys(
            (number, tuple(sorted(stems_of(term))))
            for number, c in enumerate(concepts)
            for term in (c.name, *c.synonyms)
        )
        owners = np.array([number for number, _ in terms])
        lengths = np.array([len(stems) for _, stems in terms])
        stems = np.array([stem for _, stems in terms for stem in stems], np.uint64)
        term_of_stem = np.repeat(np.arange(len(terms)), lengths)
        self._first_terms = np.searchsorted(owners, np.arange(len(concepts) + 1))

        # The sum of its stems' hashes identifies a term whatever the order of its words.
        sums = np.zeros(len(terms), np.uint64)
        np.add.at(sums, term_of_stem, stems)
        order = np.argsort(sums, kind="stable")
        self._sums, self._sum_owners = sums[order], owners[order]
        # Nearly every run of words is no term, and this says so for less than a search costs.
        self._sieve = np.zeros(_SIEVE, bool)
        self._sieve[sums % _SIEVE] = True

        weights = idf(stems) if idf else np.ones(len(stems))
        totals = np.bincount(term_of_stem, weights, len(terms))
        self._stems, columns = np.unique(stems, return_inverse=True)
        shares = (weights / totals[term_of_stem]).astype(np.float32)
        self._shares = sparse.csr_array((shares, (term_of_stem, columns)), (len(terms), len(self._stems)))
        self._shares_by_stem, self._owners = self._shares.T.tocsr(), owners
        self.name_lengths, self.name_idfs = lengths[self._first_terms[:-1]], totals[self._first_terms[:-1]]

    def mentions(self, words: Stems) -> Mentions:
        starts, sizes = np.divmod(np.arange(len(words.stems) * _LONGEST_TERM), _LONGEST_TERM)
        fits = starts + sizes < len(words.stems)
        starts, ends = starts[fits], (starts + sizes + 1)[fits]
        running = np.concatenate([np.zeros(1, np.uint64), words.stems.cumsum()])
        sums = running[ends] - running[starts]
        likely = self._sieve[sums % _SIEVE]
        starts, ends, sums = starts[likely], ends[likely], sums[likely]
        runs, places = _ranges(*(np.searchsorted(self._sums, sums, side) for side in ("left", "right")))
        return Mentions(self._sum_owners[places], starts[runs], ends[runs])

    def stem_counts(self, words: Stems) -> NDArray[np.float32]:
        """[2, stems]: how often each stem of the lexicon occurs in the text, and in its title."""
        places, known = self._look_up(words)
        parts = (known, known & (words.ranges[:, 0] < words.title_end))
        return np.array([np.bincount(places[part], minlength=len(self._stems)) for part in parts], np.float32)

    def by_stem(self, words: Stems, values: NDArray[np.float32]) -> NDArray[np.float32]:
        """[(largest, sum), kinds, stems] of `values`, which are [words, kinds], over each stem's occurrences."""
        places, known = self._look_up(words)
        found = np.zeros((2, values.shape[1], len(self._stems)), np.float32)
        for combine, table in zip((np.maximum, np.add), found, strict=True):
            combine.at(table.T, places[known], values[known])
        return found

    def _look_up(self, words: Stems) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
        places = np.searchsorted(self._stems, words.stems)
        known = places < len(self._stems)
        known[known] = self._stems[places[known]] == words.stems[known]
        return places, known

    def best_cover(self, counts: NDArray[np.float32]) -> NDArray[np.float32]:
        """For every concept, the largest share of one of its terms that is among the counted stems."""
        _, terms, shares = _entries(self._shares_by_stem, np.flatnonzero(counts))
        terms, places = np.unique(terms, return_inverse=True)
        cover = np.zeros(len(self.name_lengths), np.float32)
        np.maximum.at(cover, self._owners[terms], np.bincount(places, shares).astype(np.float32))
        return cover

    def weigh(
        self, values: NDArray[np.float32], concepts: NDArray[np.int64]
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Average `values` of [kinds, stems] over each concept's name, and over its best term: [kinds, concepts]."""
        owners, terms = _ranges(self._first_terms[concepts], self._first_terms[concepts + 1])
        rows, stems, shares = _entries(self._shares, terms)
        means = np.array([np.bincount(rows, kind[stems] * shares, len(terms)) for kind in values], np.float32)
        firsts = np.searchsorted(owners, np.arange(len(concepts)))
        return means[:, firsts], np.maximum.reduceat(means, firsts, 1)


def _entries(
    matrix: sparse.csr_array, rows: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float32]]:
    """What these rows hold: the place in `rows`, column and value of each entry. Indexing the matrix is far slower."""
    owners, places = _ranges(matrix.indptr[rows], matrix.indptr[rows + 1])
    return owners, matrix.indices[places], matrix.data[places]


def _ranges(starts: NDArray[np.int64], ends: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """All the numbers of these ranges, and before that, which range each belongs to."""
    sizes = ends - starts
    owners = np.repeat(np.arange(len(sizes)), sizes)
    return owners, np.arange(len(owners)) + (ends - sizes.cumsum())[owners]
