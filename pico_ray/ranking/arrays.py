"""Sparse matrices, and how they are stored."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array as Matrix

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]
Arrays = dict[str, NDArray[Any]]

_PARTS = ("data", "indices", "indptr")


def rows_of(columns: Iterable[Sequence[int] | NDArray[np.integer]], width: int) -> Matrix:
    """A matrix that counts how often each row lists each column."""
    rows = [np.asarray(row, np.int32) for row in columns]
    bounds = np.cumsum([0, *map(len, rows)], dtype=np.int32)
    matrix = Matrix((np.ones(bounds[-1], np.float32), np.concatenate(rows), bounds), (len(rows), width))
    matrix.sum_duplicates()
    return matrix


def tf_idf(counts: Matrix, idf: Floats) -> Matrix:
    """Rows of unit length, without the columns whose `idf` is 0."""
    weights = counts.copy()
    weights.data = (1 + np.log(weights.data)) * idf[counts.indices]
    weights.eliminate_zeros()
    weights.data /= np.repeat(np.sqrt((weights * weights).sum(1)), np.diff(weights.indptr))
    return weights


def matrix_arrays(name: str, matrix: Matrix) -> Arrays:
    return {f"{name}.{part}": np.asarray(getattr(matrix, part)) for part in (*_PARTS, "shape")}


def stored_matrix(name: str, arrays: Mapping[str, NDArray[Any]]) -> Matrix:
    matrix = Matrix(tuple(arrays[f"{name}.{part}"] for part in _PARTS), tuple(arrays[f"{name}.shape"].tolist()))
    matrix.check_format()
    return matrix
