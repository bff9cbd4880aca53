"""`prepare`: record files of any size to Parquet shards.

One stage of tasks parses the files into runs, by id. Another filters a range of ids at a time and writes its shard.
"""

import functools
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pico_ray.data import sorting
from pico_ray.data.entries import ANNOTATIONS, BATCH_RECORDS, entry_table, read_batches
from pico_ray.data.filtering import Findings, LabelRules, RecordFilter, kept_rows
from pico_ray.data.headings import with_ids
from pico_ray.data.tasks import Pool
from pico_ray.errors import UserError
from pico_ray.formats.readers import ReadOptions, Source, read_concepts
from pico_ray.formats.schema import RECORD_SCHEMA
from pico_ray.records import ASPECTS, TEXT_KEYS
from pico_ray.runtime.files import read_manifest, write_json, write_json_lines
from pico_ray.runtime.iterators import groups_within
from pico_ray.runtime.output_dir import OutputDir
from pico_ray.runtime.paths import CORPUS_FILE
from pico_ray.runtime.storage import Storage
from pico_ray.vocabulary import Concept

FORMAT = 2
VOCABULARY_FILE = "vocabulary.jsonl"
BAD_FILE = "bad-records.jsonl"
_LEAST_TASK_BYTES = 1 << 20


@dataclass(frozen=True)
class Shards:
    names: list[str]
    records: int
    concepts: list[Concept]
    found: Findings

    @property
    def summary(self) -> str:
        return self.found.summary(self.records)


def prepare(
    sources: list[Source], out: OutputDir, record_filter: RecordFilter, reading: ReadOptions, pool: Pool
) -> str:
    """Write the corpus to `out`, and return a summary."""
    with out.commit(CORPUS_FILE) as folder:
        shards = write_shards(sources, Storage(str(folder)), record_filter, reading, pool.beside([str(folder)]))
        write_json_lines(folder / VOCABULARY_FILE, (concept.row() for concept in shards.concepts))
        dropped = dict(sorted((+shards.found.dropped).items()))
        write_json(folder / CORPUS_FILE, {"format": FORMAT, "records": shards.records, "dropped": dropped})
    return shards.summary


def corpus_shards(folder: Path) -> list[str]:
    manifest = read_manifest(folder / CORPUS_FILE, "prepared corpus", FORMAT)
    return [name for name in manifest["files"] if name.endswith(".parquet")]


def corpus_concepts(folder: Path) -> list[Concept]:
    """Its vocabulary, which is empty where it has spans only."""
    path = folder / VOCABULARY_FILE
    return read_concepts(str(path)) if path.stat().st_size else []


def write_shards(
    sources: list[Source], folder: Storage, record_filter: RecordFilter, reading: ReadOptions, pool: Pool
) -> Shards:
    work, found = folder / "work", Findings()
    runs: list[sorting.Run] = []
    files = list(groups_within(_LEAST_TASK_BYTES, enumerate(sources), lambda file: file[1].size()))
    read = functools.partial(_read, work, reading, record_filter.stop_at_first)
    beside_the_files = pool.beside(source.path for source in sources if source.is_local)
    for written, findings in beside_the_files.map("Reading", read, files):
        runs += written
        found.add(findings)
        record_filter.check(found)

    parts = sorting.partition(pool, work, runs)
    write = functools.partial(_write_shard, work, folder, record_filter.label_rules(found, reading))
    names, records, labels = [], 0, set[tuple[str, str]]()
    for number, (count, used, findings) in enumerate(pool.map("Writing", write, list(enumerate(parts)))):
        if count:
            names.append(_shard_name(number))
        records, labels = records + count, labels | used
        found.add(findings)
        record_filter.check(found)

    if record_filter.bad_file and found.messages:
        with record_filter.bad_file.open("wb") as file:
            file.writelines(map((work / "bad").read, (work / "bad").names()))
    work.clear()
    record_filter.judge(found, len(sources), reading)
    if not records:
        raise UserError(f"No record of {sources[0].name} has both an abstract and labels. {found.summary(0)}")
    if record_filter.concepts:
        return Shards(names, records, record_filter.concepts_for(labels, found, reading), found)
    concepts = [Concept(id, found.names.get(id) or id, aspect=aspect) for aspect, id in sorted(labels)]
    return Shards(names, records, concepts, found)


def _read(
    work: Storage, reading: ReadOptions, stop_at_first: bool, files: list[tuple[int, Source]]
) -> tuple[list[sorting.Run], Findings]:
    found = Findings()

    def tables() -> Iterator[pa.Table]:
        for number, source in files:
            arrival = number << 40
            for batch, (records, faults) in enumerate(read_batches(source, reading, stop_at_first)):
                found.see(records, faults)
                _write_bad(work, f"1-{number:09}-{batch:09}", found)
                yield entry_table(records, arrival)
                arrival += len(records)

    return sorting.write_runs(work, f"files-{files[0][0]}", tables()), found


def _write_shard(
    work: Storage, folder: Storage, rules: LabelRules, job: tuple[int, sorting.Part]
) -> tuple[int, set[tuple[str, str]], Findings]:
    """Returns the number of records written, and their labels with their aspects."""
    (number, part), found = job, Findings()
    table = _usable(kept_rows(sorting.read_part(work, part), rules, found), found.dropped)
    _write_bad(work, f"2-{number:09}", found)
    if rules.heading_ids:
        headings = [labels and with_ids(labels, rules.heading_ids) for labels in table["mesh"].to_pylist()]
        table = table.set_column(RECORD_SCHEMA.get_field_index("mesh"), "mesh", pa.array(headings, table["mesh"].type))
    if len(table):
        content = pa.BufferOutputStream()
        pq.write_table(
            table,
            content,
            compression="zstd",
            row_group_size=BATCH_RECORDS,
            use_dictionary=[f"{aspect}.list.element" for aspect in ASPECTS],
            write_statistics=False,
        )
        folder.write(_shard_name(number), content.getvalue())
    labels = {(aspect, label) for aspect in ASPECTS for label in pc.unique(pc.list_flatten(table[aspect])).to_pylist()}
    return len(table), labels, found


def _shard_name(number: int) -> str:
    return f"shard-{number:05}.parquet"


def _write_bad(work: Storage, name: str, found: Findings) -> None:
    if found.bad:
        lines = "".join(json.dumps(fault._asdict(), ensure_ascii=False) + "\n" for fault in found.bad)
        (work / "bad").write(name, lines.encode(errors="backslashreplace"))
        found.bad.clear()


def _usable(table: pa.Table, dropped: Counter[str]) -> pa.Table:
    """The rows with an abstract and labels, in the order that they were given."""
    text, _, abstract = (pc.match_substring_regex(table[key], r"[^\s\pZ]").fill_null(False) for key in TEXT_KEYS)
    written = pc.or_(text, abstract).to_numpy()
    annotated = functools.reduce(pc.or_, (table[key].is_valid() for key in ANNOTATIONS)).to_numpy()
    dropped["without an abstract"] += int((~written).sum())
    dropped["without labels"] += int((written & ~annotated).sum())
    order = table["arrival"].to_numpy().argsort()
    return table.select(RECORD_SCHEMA.names).take(order[(written & annotated)[order]])
