import itertools
from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pico_ray.config import Config
from pico_ray.data.tokens import Example
from pico_ray.training import stream as streaming
from pico_ray.training.stream import Stream

ARTIFICIAL = [Example(np.array([-number]), [1], aspects=["mesh"]) for number in range(1, 30)]
TOKENS = np.random.default_rng(0).integers(100, 700, 10_000)
records = st.integers(1, 80)


def lengths(start, end):
    return TOKENS[start:end]


def batches(count, config, world, start=0, striped=False):
    """Each update's record numbers over all ranks, with the first rank's step."""
    ranks = []
    for rank in range(world):
        stream = Stream(count, config, striped, rank, world)
        with patch.object(streaming, "CHUNK_RECORDS", 23):
            numbers = list(itertools.chain(*stream.reads(lengths, start)))
        ranks.append(stream.steps((Example(np.array([n]), [1], aspects=["mesh"]) for n in numbers), ARTIFICIAL, start))
    for steps in zip(*ranks, strict=True):
        assert all(len(step.passes) == config.accumulation and all(step.passes) for step in steps)
        numbers = sorted(int(e.ids[0]) for step in steps for part in step.passes for e in part if e.aspects)
        assert len(numbers) == steps[0].size
        yield numbers, steps[0]


@given(
    records, st.integers(1, 30), st.integers(1, 3), st.integers(1, 3), st.sampled_from(["none", "li"]), st.booleans()
)
def test_every_record_comes_once_an_epoch(count, batch_size, world, accumulation, strategy, striped):
    config = Config(batch_size=batch_size, epochs=2, accumulation=accumulation, strategy=strategy)
    real = [numbers for numbers, step in batches(count, config, world, 0, striped) if not step.artificial]
    for epoch in (real[: len(real) // 2], real[len(real) // 2 :]):
        assert sorted(itertools.chain(*epoch)) == list(range(count))


@given(records, st.integers(1, 30), st.integers(2, 4), st.integers(0, 12), st.booleans())
def test_batches_depend_on_neither_the_workers_nor_the_start(count, batch_size, world, start, striped):
    config = Config(batch_size=batch_size, epochs=3, strategy="li")
    whole = batches(count, config, 1, 0, striped)
    alone = [numbers for numbers, step in whole if step.number + step.artificial > start]
    assert [numbers for numbers, _ in batches(count, config, world, start, striped)] == alone


@given(records, st.integers(1, 9), st.integers(0, 12))
def test_each_update_has_its_own_seed_whatever_the_start(count, batch_size, start):
    config = Config(batch_size=batch_size, epochs=2, strategy="li")
    whole, rest = ([step.seed for _, step in batches(count, config, 2, first)] for first in (0, start))
    assert len(set(whole)) == len(whole)
    assert whole[len(whole) - len(rest) :] == rest


@given(st.integers(1, 5000), st.integers(1, 40), st.data())
def test_a_ranks_stripes_are_one_stretch_of_each_chunk(batch_size, world, data):
    rank = data.draw(st.integers(0, world - 1))
    for rows in Stream(4096, Config(batch_size=batch_size, epochs=2), True, rank, world).reads(lengths):
        in_chunk = set((rows % 2048).tolist())
        assert sum((row + 1) % 2048 not in in_chunk for row in in_chunk) <= 1


@pytest.mark.parametrize(("striped", "excess"), [(False, 1.02), (True, 1.04)])
def test_workers_get_slices_of_about_equal_length(striped, excess):
    streams = [Stream(2048, Config(batch_size=32, epochs=1), striped, rank, 4) for rank in range(4)]
    slowest = np.max([TOKENS[next(stream.reads(lengths))].reshape(64, 8).sum(1) for stream in streams], 0).sum()
    by_chance = TOKENS[:2048].reshape(64, 4, 8).sum(2).max(1).sum()
    assert slowest < excess * TOKENS[:2048].sum() / 4 < 0.93 * by_chance


def test_half_of_the_first_half_is_artificial_and_none_of_the_second():
    steps = [step for _, step in batches(500, Config(batch_size=1, epochs=4, strategy="li"), 1)]
    first_half = Counter(step.artificial for step in steps if step.number <= 1000)
    assert 0.45 < first_half[True] / first_half.total() < 0.55
    assert not any(step.artificial for step in steps if step.number >= 1000)


@pytest.mark.parametrize("striped", [False, True])
def test_epochs_and_seeds_differ_in_their_batches(striped):
    configs = (Config(batch_size=10, epochs=2, seed=seed) for seed in (0, 1))
    first, second = ([numbers for numbers, _ in batches(40, config, 1, 0, striped)] for config in configs)
    assert sorted(first[:4]) != sorted(first[4:])
    assert first != second
