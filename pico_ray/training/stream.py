"""Which records make up each batch.

The shuffled rows are taken in chunks. Real batch k of an epoch depends on the seed, the epoch and k alone, and is cut
into the workers' slices last, so neither a restart nor another worker count changes it.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from pico_ray.data.tokens import Example

if TYPE_CHECKING:
    from pico_ray.config import Config

CHUNK_RECORDS = 2048
_ORDER, _COIN, _ARTIFICIAL, _NOISE, _STRIPES = range(5)

Numbers = NDArray[np.int64]
Lengths = Callable[[int, int], Numbers]
"""Gives the length in tokens of each row from a start to an end."""


@dataclass(frozen=True)
class Step:
    """One worker's part of one update."""

    passes: list[list[Example]]
    """Its slice of the batch, cut for gradient accumulation."""
    size: int
    """Records in the whole batch."""
    artificial: bool
    number: int
    """Real batches so far, this one included. It is what checkpoints and metrics count as the step."""
    seed: int = 0
    """Of dropout and noise, so that a run has no random state to save."""


@dataclass(frozen=True)
class Stream:
    records: int
    config: Config
    striped: bool = False
    """Fill each place of a batch from its own stripe of the chunk, so that a worker's rows lie together on storage."""
    rank: int = 0
    world: int = 1

    @property
    def batches_per_epoch(self) -> int:
        return math.ceil(self.records / self.config.batch_size)

    @property
    def real_batches(self) -> int:
        return self.batches_per_epoch * self.config.epochs

    def in_artificial_half(self, step: int) -> bool:
        """Whether artificial batches may still come after this step."""
        return self.config.strategy != "none" and 2 * step < self.real_batches

    def reads(self, lengths: Lengths, start: int = 0) -> Iterator[Numbers]:
        """For each chunk, the rows that this rank needs after `start` steps, in the order of their use."""
        first_epoch, skipped = divmod(start, self.batches_per_epoch)
        for epoch in range(first_epoch, self.config.epochs):
            random, done = self._random(_ORDER, epoch), 0
            for chunk in random.permutation(math.ceil(self.records / CHUNK_RECORDS)).tolist():
                first = chunk * CHUNK_RECORDS
                size = min(CHUNK_RECORDS, self.records - first)
                shuffled = random.permutation(size)
                batch, place = np.divmod(done + np.arange(size), self.config.batch_size)
                done += size
                mine = self._owns(place) & ((epoch > first_epoch) | (batch >= skipped))
                if not mine.any():
                    continue
                tokens = lengths(first, first + size)
                if self.striped:
                    rows = _striped(batch, place, tokens, self._random(_STRIPES, epoch, chunk))
                else:
                    rows = _dealt(shuffled, batch, place, tokens, self.world) if self.world > 1 else shuffled
                yield first + rows[mine]

    def steps(self, examples: Iterable[Example], artificial: Sequence[Example], start: int = 0) -> Iterator[Step]:
        """Every remaining update, given the examples that `reads` names."""
        examples, full = iter(examples), self.config.batch_size
        for done in range(start, self.real_batches):
            if self.in_artificial_half(done):
                # Tosses of a fair coin until it says "real": so half the batches are artificial, and none is lost.
                for toss in range(self._random(_COIN, done).geometric(0.5) - 1):
                    picks = self._random(_ARTIFICIAL, done, toss).integers(len(artificial), size=full)
                    mine = [artificial[pick] for pick in picks[self.rank :: self.world].tolist()]
                    yield Step(self._cut(mine), full, True, done, self._seed(done, toss + 1))
            size = min(full, self.records - done % self.batches_per_epoch * full)
            mine = list(itertools.islice(examples, int(self._owns(np.arange(size)).sum())))
            yield Step(self._cut(mine), size, False, done + 1, self._seed(done, 0))

    def _owns(self, places: Numbers) -> NDArray[np.bool_]:
        owners = places * self.world // self.config.batch_size if self.striped else places % self.world
        return owners == self.rank

    def _cut(self, examples: list[Example]) -> list[list[Example]]:
        # Every rank must make as many passes as the others, so an empty one gets a row that counts for no aspect.
        count = self.config.accumulation
        return [examples[start::count] or [Example(np.zeros(2, np.int32), [2])] for start in range(count)]

    def _seed(self, done: int, toss: int) -> int:
        return int(np.random.SeedSequence([self.config.seed, _NOISE, done, toss, self.rank]).generate_state(1)[0])

    def _random(self, *key: int) -> np.random.Generator:
        return np.random.default_rng([self.config.seed, *key])


def _dealt(rows: Numbers, batch: Numbers, place: Numbers, tokens: Numbers, world: int) -> Numbers:
    """Each batch's rows dealt to and fro, longest first, so that the workers' slices are about equally long."""
    turn, seat = np.divmod(place, world)
    dealt = np.empty_like(rows)
    dealt[np.lexsort((np.where(turn % 2, -seat, seat), turn, batch))] = rows[np.lexsort((-tokens[rows], batch))]
    return dealt


def _striped(batch: Numbers, place: Numbers, tokens: Numbers, random: np.random.Generator) -> Numbers:
    """The row for each place of each batch. The stripes follow one another, from a random row round to it again.

    Where an even place gets one of its stripe's longest rows, the next gets one of its shortest. So the workers'
    slices are about equally long, though no row can move from one worker to another.
    """
    stripe = np.roll(np.sort(place), random.integers(len(place)))
    length_wanted = random.random(batch[-1] - batch[0] + 1)[batch - batch[0]]
    rows = np.empty_like(place)
    rows[np.lexsort((np.where(place % 2, -length_wanted, length_wanted), place))] = np.lexsort((tokens, stripe))
    return rows
