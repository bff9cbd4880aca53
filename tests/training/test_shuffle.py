"""`pretrain`'s pipeline and its readers, beside the same work in memory."""

import os
import tarfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from pico_ray.config import Config
from pico_ray.data import sorting
from pico_ray.data.examples import example_records
from pico_ray.data.tasks import Pool
from pico_ray.data.tokens import Windower
from pico_ray.errors import UserError
from pico_ray.records import parse_record
from pico_ray.runtime.storage import Storage
from pico_ray.training import split
from pico_ray.training.inputs import Inputs, read_inputs
from pico_ray.training.rows import RowsOnStorage, write_rows
from pico_ray.training.shuffle import Corpus
from pico_ray.training.stream import Stream
from pico_ray.vocabulary import Concept


@pytest.fixture
def shuffle(tmp_path, tokenizer):
    def run(paths, inputs=None, pool=None, window=32, **settings):
        corpus = Corpus(paths, inputs or Inputs([], [], []), Storage(str(tmp_path / "run")), pool or Pool())
        return corpus.shuffled(Config(**settings), Windower(tokenizer, window))

    return run


def content(shuffled):
    def plain(records):
        return [(record.id, record.text, record.labels, record.spans) for record in records]

    rows = shuffled.rows.read(np.arange(len(shuffled.rows)))
    sample = shuffled.rows.sample()
    return {
        "rows": [{key: np.asarray(value).tolist() for key, value in row.items()} for row in rows],
        "lengths": shuffled.rows.lengths(3, len(rows)).tolist(),
        "sample": (plain(record for record, _ in sample), [fold for _, fold in sample]),
        "held": (plain(shuffled.held_concepts), plain(shuffled.held_spans)),
        "counts": (shuffled.total, shuffled.tally),
    }


@pytest.mark.parametrize(("in_ray", "settings"), [(True, {}), (False, {"head": "paper", "validation_fraction": 0.6})])
def test_tasks_split_a_corpus_as_one_process_does(shuffle, write, tokenizer, monkeypatch, request, in_ray, settings):
    if in_ray:
        request.getfixturevalue("ray_cluster")
    monkeypatch.setattr(sorting, "PART_BYTES", 30_000)
    rows = example_records(70, 0, mesh=True) + example_records(20, 1, spans=True)
    rows += [row | {"id": f"copy of {row['id']}"} for row in rows[::3]]
    paths, settings = [write("a.jsonl", rows[:35]), write("b.jsonl", rows[35:])], settings | {"seed": 4}
    stored = shuffle(paths, pool=Pool(in_ray), **settings)
    assert len(stored.rows._firsts) > 3
    assert content(stored) == content(
        read_inputs(paths, None, None).shuffled(Config(**settings), Windower(tokenizer, 32))
    )
    first_ids = {record.id for record, _ in stored.rows.sample()[:15]}
    assert 0 < len(first_ids & {row["id"] for row in rows[:35]}) < 15


def test_the_rankers_sample_is_the_start_of_the_corpus(shuffle, write, monkeypatch):
    monkeypatch.setattr(sorting, "PART_BYTES", 30_000)
    paths = [write("a.jsonl", example_records(100, 0, mesh=True))]
    everything = [record.id for record, _ in shuffle(paths).rows.sample()]
    monkeypatch.setattr(split, "SAMPLE_RECORDS", 60)
    assert [record.id for record, _ in shuffle(paths, window=33).rows.sample()] == everything[:60]


def test_the_result_is_kept_until_an_input_changes(shuffle, write, tmp_path, capfd):
    rows = example_records(40, 0, mesh=True)
    paths = [write("a.jsonl", rows)]

    def redone(validation=(), concepts=(), **settings):
        inputs = Inputs([], list(map(parse_record, validation)), list(concepts))
        with patch.object(Pool, "map", autospec=True, side_effect=Pool.map) as stages:
            shuffled = shuffle(paths, inputs, **settings)
        assert len(os.listdir(tmp_path / "run/shuffled")) == 1
        return stages.called, content(shuffled), inputs

    copy = rows[3] | {"id": "copy", "title": f" {rows[3]['title'].upper()}"}
    validation = [copy, {"id": "new", "text": "New.", "mesh": []}]
    (worked, *first), (worked_again, *second) = redone(validation), redone(validation, batch_size=7, workers=3)
    assert (worked, worked_again) == (True, False) and first == second
    assert [record.id for record in second[1].validation] == ["new"]
    for change in ({"seed": 1}, {"window": 16}, {"validation_limit": 2}, {"concepts": [Concept("x", "y")]}):
        redone()
        assert redone(**change)[0], change
    redone()
    write("a.jsonl", [row | {"title": row["title"].swapcase()} for row in rows])
    assert redone()[0]


@pytest.mark.parametrize("batch_size", [32, 100, 4096])
def test_each_of_32_ranks_fetches_little_more_than_its_share(tmp_path, batch_size):
    random, folder, counts = np.random.default_rng(0), Storage(str(tmp_path)), [5000, 0, 3192]
    for part, count in enumerate(counts):
        ids = (random.integers(1000, 30_000, length) for length in random.integers(150, 550, count))
        write_rows(folder, part, [{"ids": row, "name": f"{part} {number}"} for number, row in enumerate(ids)])
    stored = sum(file.stat().st_size for file in tmp_path.iterdir())
    names, fetched, read = [], [], Storage.read

    def counted(*arguments):
        fetched.append(len(content := read(*arguments)))
        return content

    for rank in range(32):
        rows = RowsOnStorage(folder, counts, [])
        with patch.object(Storage, "read", counted):
            for numbers in Stream(len(rows), Config(batch_size=batch_size, epochs=1), True, rank, 32).reads(
                rows.lengths
            ):
                names += [row["name"] for row in rows.read(numbers)]
        assert sum(fetched) < 2 * stored / 32 and len(fetched) <= 16
        fetched.clear()
    assert len(names) == len(set(names)) == sum(counts)


@pytest.mark.usefixtures("ray_cluster")
def test_raw_files_stop_at_the_first_bad_record(shuffle, write):
    path = write("a.jsonl", [{"text": "fine", "mesh": ["D1"]}, {"text": 3}])
    with pytest.raises(UserError, match=r'^\S+a.jsonl, line 2: "text" must be a string.$'):
        shuffle([path], pool=Pool(True))


def test_a_format_1_corpus_streams_and_is_checked_against_another_vocabulary(shuffle, tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "stored/format-1.tar.xz") as files:
        files.extractall(tmp_path / "old", filter="data")
    data, inputs = [str(tmp_path / "old/corpus")], Inputs([], [], [])
    assert len(shuffle(data, inputs).rows) == 150
    fewer = [Concept(concept.id, concept.name) for concept in inputs.concepts[1:]]
    with pytest.raises(UserError, match=r"parquet, row \d+: the mesh label .* is not in the vocabulary"):
        shuffle(data, Inputs([], [], fewer))
