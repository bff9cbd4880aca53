"""`prepare`: record files of any size to Parquet shards, one row per id."""

import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pico_ray.cluster import user_errors
from pico_ray.console import progress
from pico_ray.errors import UserError
from pico_ray.paths import CORPUS_FILE, staged, write_json, write_json_lines
from pico_ray.readers.files import Source, find_sources
from pico_ray.readers.rows import parse_rows
from pico_ray.records import ASPECTS, TEXT_KEYS, known_keys, parse_record
from pico_ray.vocabulary import Concept, parse_concept

FORMAT = 1
VOCABULARY_FILE = "vocabulary.jsonl"
SHARD_RECORDS = 20_000
_SCHEMA = pa.schema(
    [(key, pa.string()) for key in ("id", *TEXT_KEYS)] + [(key, pa.list_(pa.string())) for key in ASPECTS]
)


def prepare(sources: list[Source], out: Path, concepts: list[Concept]) -> dict[str, Any]:
    """Write the corpus to `out` and return its manifest. Ray Data parses and sorts; this process only streams."""
    import ray.data

    def read(batch: Any) -> Iterator[pa.Table]:
        for number in batch["id"]:
            entries = _entries(sources[number], int(number))
            while group := list(itertools.islice(entries, 5000)):
                yield pa.Table.from_pylist(group)

    files = ray.data.range(len(sources), override_num_blocks=len(sources))
    dropped: Counter[str] = Counter()
    names: dict[tuple[str, str], str] = {}
    kept = 0
    with staged(out, CORPUS_FILE) as folder, user_errors(), progress("Preparing", None, "records") as update:
        batches = (
            files.map_batches(read, batch_size=None).sort("id").iter_batches(batch_format="pyarrow", batch_size=None)
        )
        rows = _survivors((entry for batch in batches for entry in batch.to_pylist()), dropped, names)
        while group := list(itertools.islice(rows, SHARD_RECORDS)):
            table = pa.Table.from_pylist(group, _SCHEMA)
            pq.write_table(
                table, folder / f"shard-{kept // SHARD_RECORDS:05}.parquet", compression="zstd", row_group_size=2000
            )
            update(kept := kept + len(group))
        manifest = {"format": FORMAT, "records": kept, "dropped": dict(dropped)}
        if not kept:
            raise UserError(f"No record of {sources[0].name} has both an abstract and labels. {summary(manifest)}")
        concepts = concepts or [Concept(id, name, aspect=aspect) for (aspect, id), name in sorted(names.items())]
        write_json_lines(folder / VOCABULARY_FILE, (concept.row() for concept in concepts))
        write_json(folder / CORPUS_FILE, manifest)
    return manifest


def corpus_concepts(folder: Path) -> list[Concept]:
    return list(parse_rows(find_sources([str(folder / VOCABULARY_FILE)])[0], parse_concept))


def summary(manifest: dict[str, Any]) -> str:
    dropped = manifest["dropped"]
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in sorted(dropped.items()))
    why = f" ({reasons})" if reasons else ""
    return f"Kept {manifest['records']:,} records and dropped {sum(dropped.values()):,}{why}."


def _entries(source: Source, file_number: int) -> Iterator[dict[str, Any]]:
    for place, record in enumerate(parse_rows(source, parse_record)):
        history = record.history
        row = {**known_keys(record.fields, TEXT_KEYS), **record.labels, "id": record.id, "_names": history.label_names}
        yield {
            "id": record.id,
            "arrival": file_number << 40 | place,
            "version": f"{history.version:06} {history.revised}",
            "row": "" if history.deleted else json.dumps(row),
        }


def _survivors(
    entries: Iterable[dict[str, Any]], dropped: Counter[str], names: dict[tuple[str, str], str]
) -> Iterator[dict[str, Any]]:
    """From entries sorted by id, the newest version of each that no later deletion removes."""
    for _, group in itertools.groupby(entries, lambda entry: entry["id"]):
        live: list[dict[str, Any]] = []
        for entry in sorted(group, key=lambda entry: entry["arrival"]):
            if entry["row"]:
                live.append(entry)
            else:
                dropped.update("deleted" for _ in live)
                live = []
        if not live:
            continue
        dropped.update("superseded" for _ in live[1:])
        row = json.loads(max(reversed(live), key=lambda entry: entry["version"])["row"])
        if not (row.get("text") or row.get("abstract", "")).strip():
            dropped["without an abstract"] += 1
        elif not row.keys() & ASPECTS:
            dropped["without labels"] += 1
        else:
            for aspect in ASPECTS:
                for label in row.get(aspect, ()):
                    names[aspect, label] = row["_names"].get(label) or names.get((aspect, label), label)
            yield row
