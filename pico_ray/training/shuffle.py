"""`pretrain`'s pipeline: Ray Data's tasks shuffle, tokenise and split a corpus into rows on storage.

One stage writes the records to runs by a seeded hash of their text. Another sorts a range of hashes at a time, and
writes its rows. The result is kept under a key of its inputs, so a run that is resumed has nothing to do.
"""

import functools
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pico_ray.config import Config
from pico_ray.console import say
from pico_ray.data import prepare, sorting
from pico_ray.data.entries import BATCH_RECORDS
from pico_ray.data.filtering import RecordFilter
from pico_ray.data.tasks import Pool
from pico_ray.data.tokens import Example, Windower
from pico_ray.formats.readers import find_sources
from pico_ray.records import TEXT_KEYS, Record, parse_record, shuffle_key
from pico_ray.runtime.hashing import fingerprint
from pico_ray.runtime.paths import CORPUS_FILE
from pico_ray.runtime.storage import Storage
from pico_ray.training.dataset import Shuffled
from pico_ray.training.inputs import Inputs
from pico_ray.training.rows import RowsOnStorage, read_records, write_records, write_rows
from pico_ray.training.split import SplitRules, Tally, split_records
from pico_ray.vocabulary import Concept, parse_concept

FOLDER = "shuffled"
_LAYOUT = 1
"""It is part of the key, so rows in another layout are made again."""
_MANIFEST, _HELD_CONCEPTS, _HELD_SPANS = "manifest.json", "held-concepts", "held-spans"


@dataclass
class Corpus:
    """What `pretrain` learns from: a prepared corpus, or any files."""

    data: list[str]
    inputs: Inputs
    run: Storage
    pool: Pool

    def shuffled(self, config: Config, windower: Windower) -> Shuffled:
        """`inputs` gains the corpus's vocabulary, and loses the validation records whose text is in the corpus."""
        inputs, prepared = self.inputs, self._prepared()
        key = self._key(config, windower)
        folder = self.run / FOLDER / key
        if not folder.exists(_MANIFEST):
            (self.run / FOLDER).clear()
            manifest = self._shuffle(folder, prepared, config, windower)
            folder.write(_MANIFEST, json.dumps(manifest).encode())
        manifest = json.loads(folder.read(_MANIFEST))

        inputs.keep_out_of_validation(set(manifest["in_validation"]), config.seed)
        if prepared:
            inputs.concepts = inputs.concepts or prepare.corpus_concepts(prepared)
        inputs.concepts = inputs.concepts + list(map(parse_concept, manifest["added_concepts"]))
        tally = Tally()
        tally.add(Tally(**manifest["tally"]))
        held = ([record for record, _ in read_records(folder, name)] for name in (_HELD_CONCEPTS, _HELD_SPANS))
        return Shuffled(manifest["records"], RowsOnStorage(folder, manifest["rows"], manifest["sampled"]), tally, *held)

    def _prepared(self) -> Path | None:
        """The prepared corpus, if it can be used as it is. It has been checked against its own vocabulary only."""
        folder, concepts = Path(self.data[0]).expanduser().resolve(), self.inputs.concepts
        if len(self.data) > 1 or not (folder / CORPUS_FILE).exists():
            return None
        prepare.corpus_shards(folder)  # It refuses a later format, or a corpus that has lost a file.
        if not concepts:
            return folder
        own = prepare.corpus_concepts(folder)
        # `prepare` adds the retired headings that it meets.
        same = own[: len(concepts)] == concepts and all(added.aspect == "mesh" for added in own[len(concepts) :])
        return folder if same else None

    def _key(self, config: Config, windower: Windower) -> str:
        inputs = self.inputs
        return fingerprint(
            [
                _LAYOUT,
                [source.stamps() for source in find_sources(self.data)],
                (inputs.reading, config.max_bad_share, config.keep_unknown_labels),
                fingerprint(concept.row() for concept in inputs.concepts),
                sorted(inputs.validation_keys(config.seed)),
                SplitRules.of(config, 0, inputs.validation),
                (config.validation_fraction, config.validation_limit, config.seed),
                windower.identity(),
            ]
        )

    def _shuffle(self, folder: Storage, prepared: Path | None, config: Config, windower: Windower) -> dict[str, Any]:
        inputs, work, pool = self.inputs, folder / "work", self.pool
        added: list[Concept] = []
        if prepared:
            source, shards = Storage(str(prepared)), prepare.corpus_shards(prepared)
            added = prepare.corpus_concepts(prepared)[len(inputs.concepts) :] if inputs.concepts else []
        else:
            source, record_filter = (
                work / "corpus",
                RecordFilter(inputs.concepts, config.max_bad_share, config.keep_unknown_labels),
            )
            written = prepare.write_shards(find_sources(self.data), source, record_filter, inputs.reading, pool)
            shards, added = written.names, written.concepts[len(inputs.concepts) :]
            say(written.summary)

        runs: list[sorting.Run] = []
        in_validation: set[int] = set()
        scatter = functools.partial(_scatter, source, work, config.seed, inputs.validation_keys(config.seed))
        beside_the_shards = pool.beside([str(prepared)] if prepared else [])
        for written_runs, keys in beside_the_shards.map("Shuffling", scatter, list(enumerate(shards))):
            runs += written_runs
            in_validation |= keys
        inputs.keep_out_of_validation(in_validation, config.seed)

        parts = sorting.partition(pool, work, runs)
        rules = SplitRules.of(config, sum(map(sorting.rows_in, parts)), inputs.validation)
        while sorting.rows_in(parts[0]) < rules.held:
            parts[:2] = [parts[0] + parts[1]]
        firsts = itertools.accumulate(map(sorting.rows_in, parts), initial=0)
        jobs = list(zip(itertools.count(), firsts, parts, strict=False))
        counts, sampled = [], []
        tokenise = functools.partial(_tokenise, work, folder, rules, windower)
        for number, (count, has_sample) in enumerate(pool.map("Tokenising", tokenise, jobs)):
            counts.append(count)
            if has_sample:
                sampled.append(number)
        (tally,) = pool.map("Counting labels", functools.partial(_add_tallies, work), [len(parts)])
        work.clear()
        return {
            "records": rules.total,
            "rows": counts,
            "sampled": sampled,
            "tally": vars(tally),
            "in_validation": sorted(in_validation),
            "added_concepts": [concept.row() for concept in added],
        }


def _scatter(
    source: Storage, work: Storage, seed: int, validation_keys: set[int], shard: tuple[int, str]
) -> tuple[list[sorting.Run], set[int]]:
    """Returns the runs, and the keys that validation has too."""
    (number, name), shared = shard, set[int]()

    def tables() -> Iterator[pa.Table]:
        arrival = number << 32
        for batch in pq.ParquetFile(pa.BufferReader(source.read(name))).iter_batches(BATCH_RECORDS, use_threads=False):
            keys = [shuffle_key(parse_record(row).text, seed) for row in batch.select(list(TEXT_KEYS)).to_pylist()]
            shared.update(validation_keys.intersection(keys))
            table = pa.Table.from_batches([batch]).append_column("key", pa.array(keys, pa.int64()))
            yield table.append_column("arrival", pa.array(range(arrival, arrival + len(keys)), pa.int64()))
            arrival += len(keys)

    return sorting.write_runs(work, f"shard-{number}", tables()), shared


def _tokenise(
    work: Storage, folder: Storage, rules: SplitRules, windower: Windower, job: tuple[int, int, sorting.Part]
) -> tuple[int, bool]:
    """Returns the number of rows, and whether some of the ranker's sample is among them."""
    number, first, part = job

    def tokenised() -> Iterator[tuple[Record, Example]]:
        for batch in sorting.read_part(work, part).drop_columns(["key", "arrival"]).to_batches(BATCH_RECORDS):
            records = list(map(parse_record, batch.to_pylist()))
            yield from zip(records, windower([record.text for record in records]), strict=True)

    split = split_records(tokenised(), rules, windower, first)
    write_rows(folder, number, split.rows)
    if split.sample:
        write_records(folder, f"sample-{number}", split.sample)
    if number == 0:
        write_records(folder, _HELD_CONCEPTS, (entry for entry in split.sample if entry[1] == 0))
        write_records(folder, _HELD_SPANS, ((record, 0) for record in split.held_spans))
    work.write(f"tally-{number}", json.dumps(vars(split.tally)).encode())
    return len(split.rows), bool(split.sample)


def _add_tallies(work: Storage, parts: int) -> Tally:
    total = Tally()
    for number in range(parts):
        total.add(Tally(**json.loads(work.read(f"tally-{number}"))))
    return total
