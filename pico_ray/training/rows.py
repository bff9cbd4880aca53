"""The rows that the loop learns from: in memory, or in files on storage of which each worker reads its own share."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

import msgpack
import numpy as np

from pico_ray.records import Record, Span
from pico_ray.runtime.storage import Storage
from pico_ray.training.split import Row, Sample, Split
from pico_ray.training.stream import Numbers

_INDEX = np.dtype([("end", "<u4"), ("tokens", "<u4")])


class Rows(Protocol):
    def __len__(self) -> int: ...

    def lengths(self, start: int, end: int) -> Numbers:
        """In tokens."""

    def read(self, numbers: Numbers) -> list[Row]: ...

    def sample(self) -> Sample:
        """What the ranker learns from."""


@dataclass(frozen=True)
class RowsInMemory:
    split: Split

    def __len__(self) -> int:
        return len(self.split.rows)

    def lengths(self, start: int, end: int) -> Numbers:
        return np.array([len(row["ids"]) for row in self.split.rows[start:end]], np.int64)

    def read(self, numbers: Numbers) -> list[Row]:
        return [self.split.rows[number] for number in numbers]

    def sample(self) -> Sample:
        return self.split.sample


class RowsOnStorage:
    """Each part is a file of MessagePack rows, and an index of where each row ends and how many tokens it has.

    Parquet would not do: a worker's share of a chunk is smaller than the footer that describes it.
    """

    def __init__(self, folder: Storage, counts: list[int], sampled_parts: list[int]) -> None:
        self._folder, self._sampled_parts = folder, sampled_parts
        self._firsts = np.cumsum([0, *counts])
        self._last: tuple[int, int, np.ndarray] = (0, 0, np.empty(0, _INDEX))

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def lengths(self, start: int, end: int) -> Numbers:
        return self._index(start, end)["tokens"][1:].astype(np.int64)

    def read(self, numbers: Numbers) -> list[Row]:
        """It takes one request for rows that are adjacent, or two where they wrap round a chunk's end."""
        ordered = np.sort(numbers)
        gaps = np.diff(ordered, prepend=ordered[0])
        sides = np.split(ordered, [gaps.argmax()]) if gaps.max() > 1 else [ordered]
        packed = {number: row for side in sides for number, row in self._packed(int(side[0]), int(side[-1]) + 1)}
        return [msgpack.unpackb(packed[number]) for number in numbers.tolist()]

    def sample(self) -> Sample:
        return [entry for part in self._sampled_parts for entry in read_records(self._folder, f"sample-{part}")]

    def _packed(self, start: int, end: int) -> Iterator[tuple[int, bytes]]:
        for part, first, last in self._parts(start, end):
            bounds = self._index(first, last)["end"].tolist()
            if first == self._firsts[part]:
                bounds[0] = 0
            content = self._folder.read(f"rows-{part}", bounds[0], bounds[-1])
            for number, (left, right) in enumerate(itertools.pairwise(bounds), first):
                yield number, content[left - bounds[0] : right - bounds[0]]

    def _index(self, start: int, end: int) -> np.ndarray:
        """The entries of these rows, after that of the row before. The stream asks for a whole chunk's first."""
        kept_start, kept_end, entries = self._last
        if not kept_start <= start < end <= kept_end:
            pieces = [] if start else [bytes(_INDEX.itemsize)]
            for part, first, last in self._parts(max(0, start - 1), end):
                places = (int(row - self._firsts[part]) * _INDEX.itemsize for row in (first, last))
                pieces.append(self._folder.read(f"index-{part}", *places))
            kept_start, kept_end, entries = self._last = start, end, np.frombuffer(b"".join(pieces), _INDEX)
        return entries[start - kept_start : end - kept_start + 1]

    def _parts(self, start: int, end: int) -> Iterator[tuple[int, int, int]]:
        """Each part that has some of these rows, with the range of those."""
        while start < end:
            part = int(self._firsts.searchsorted(start, "right")) - 1
            last = min(end, int(self._firsts[part + 1]))
            yield part, start, last
            start = last


def write_rows(folder: Storage, part: int, rows: list[Row]) -> None:
    packed = list(map(functools.partial(msgpack.packb, default=np.ndarray.tolist), rows))
    index = np.empty(len(rows), _INDEX)
    index["end"], index["tokens"] = np.cumsum(list(map(len, packed))), [len(row["ids"]) for row in rows]
    folder.write(f"rows-{part}", b"".join(packed))
    folder.write(f"index-{part}", index.tobytes())


def write_records(folder: Storage, name: str, sample: Iterable[tuple[Record, int]]) -> None:
    entries = [(record.id, record.text, record.labels, record.spans, record.tokens, fold) for record, fold in sample]
    folder.write(name, msgpack.packb(entries))


def read_records(folder: Storage, name: str) -> Sample:
    sample = []
    for id, text, labels, spans, tokens, fold in msgpack.unpackb(folder.read(name)):
        spans, tokens = spans and [Span(*span) for span in spans], tokens and list(map(tuple, tokens))
        sample.append((Record(id, text, labels, {}, spans=spans, tokens=tokens), fold))
    return sample
