"""Sorting by a hash, through storage, in memory that does not grow with the corpus.

Tasks write runs, each divided into ranges of keys. A range that is too large for one task is divided again, so the
number of reads grows as n log n. Ray Data's own sort would keep the whole corpus in the object store.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pico_ray.data.tasks import Pool
from pico_ray.runtime.iterators import groups_within
from pico_ray.runtime.storage import Storage

KEY_BITS = 56
"""The column "key" is spread evenly over numbers of this many bits."""
ORDER = [("key", "ascending"), ("id", "ascending"), ("arrival", "ascending")]
PART_BYTES = 32 << 20
_BITS_PER_LEVEL = 6
_RANGES = 1 << _BITS_PER_LEVEL


class Piece(NamedTuple):
    """Bytes of a run that hold whole Arrow streams."""

    run: str
    start: int
    end: int
    rows: int


Run = list[Piece]
"""A piece for each range of keys."""
Part = list[Piece]
"""All rows of some adjacent ranges."""


def write_runs(folder: Storage, name: str, tables: Iterable[pa.Table], level: int = 0) -> list[Run]:
    groups = groups_within(PART_BYTES, filter(len, tables), lambda table: table.nbytes)
    return [_write_run(folder, f"{name}-{n}", pa.concat_tables(group), level) for n, group in enumerate(groups)]


def partition(pool: Pool, folder: Storage, runs: Sequence[Run]) -> list[Part]:
    """Parts that each fit in memory, in order of key. Rows that share a key are in one part."""
    ranges = _by_range(runs)
    for level in range(1, KEY_BITS // _BITS_PER_LEVEL):
        large = [number for number, pieces in enumerate(ranges) if _bytes(pieces) > 2 * PART_BYTES]
        if not large:
            break
        groups = [
            (n, group) for n in large for group in groups_within(PART_BYTES, ranges[n], lambda p: p.end - p.start)
        ]
        jobs = [(f"level-{level}-{number}", group) for number, (_, group) in enumerate(groups)]
        finer: dict[int, list[Run]] = {number: [] for number in large}
        divided = pool.map("Sorting", functools.partial(_divide, folder, level), jobs)
        for (number, _), run in zip(groups, divided, strict=True):
            finer[number].append(run)
        ranges = [new for n, old in enumerate(ranges) for new in (_by_range(finer[n]) if n in finer else [old])]
    return [_joined(itertools.chain(*group)) for group in groups_within(PART_BYTES, ranges, _bytes)]


def read_part(folder: Storage, part: Part) -> pa.Table:
    """Its rows, in ORDER."""
    return _read(folder, part).sort_by(ORDER)


def rows_in(part: Part) -> int:
    return sum(piece.rows for piece in part)


def _write_run(folder: Storage, name: str, table: pa.Table, level: int) -> Run:
    ranges = (table["key"].to_numpy() >> (KEY_BITS - _BITS_PER_LEVEL * (level + 1))) % _RANGES
    table, sink = table.take(ranges.argsort(kind="stable")), pa.BufferOutputStream()
    pieces, first = [], 0
    for rows in np.bincount(ranges, minlength=_RANGES).tolist():
        start = sink.tell()
        if rows:
            with pa.ipc.new_stream(sink, table.schema) as stream:
                stream.write_table(table.slice(first, rows))
        pieces.append(Piece(name, start, sink.tell(), rows))
        first += rows
    folder.write(name, sink.getvalue())
    return pieces


def _divide(folder: Storage, level: int, job: tuple[str, list[Piece]]) -> Run:
    name, pieces = job
    return _write_run(folder, name, _read(folder, pieces), level)


def _read(folder: Storage, pieces: list[Piece]) -> pa.Table:
    tables = []
    for piece in pieces:
        source = pa.BufferReader(folder.read(piece.run, piece.start, piece.end))
        while source.tell() < source.size():
            tables.append(pa.ipc.open_stream(source).read_all())
    return pa.concat_tables(tables)


def _by_range(runs: Sequence[Run]) -> list[list[Piece]]:
    ranges = ([piece for piece in pieces if piece.rows] for pieces in zip(*runs, strict=True))
    return [pieces for pieces in ranges if pieces]


def _joined(pieces: Iterable[Piece]) -> Part:
    """With neighbours in a run made into one piece, which takes one request."""
    joined: Part = []
    for piece in sorted(pieces):
        if joined and (joined[-1].run, joined[-1].end) == (piece.run, piece.start):
            joined[-1] = joined[-1]._replace(end=piece.end, rows=joined[-1].rows + piece.rows)
        else:
            joined.append(piece)
    return joined


def _bytes(pieces: list[Piece]) -> int:
    return sum(piece.end - piece.start for piece in pieces)
