"""Labelled records as Arrow tables, with what is needed to find and report the bad ones."""

import zlib
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from pico_ray.errors import UserError
from pico_ray.formats.readers import BadRecord, ReadOptions, Source, other_span_types, source_records
from pico_ray.formats.schema import RECORD_SCHEMA
from pico_ray.records import ASPECTS, TEXT_KEYS, Record, known_keys

BATCH_RECORDS = 2000
MAX_BAD_IN_A_ROW = 10_000
_BATCH_CHARACTERS = 4_000_000
ANNOTATIONS = (*ASPECTS, "spans")
_WORKING = {
    **{"key": pa.int64(), "arrival": pa.int64(), "place": pa.string()},
    **{"version": pa.int64(), "revised": pa.string(), "deleted": pa.bool_()},
}
_SCHEMA = pa.schema([*RECORD_SCHEMA, *_WORKING.items()])


class Faults(NamedTuple):
    records: list[BadRecord]
    span_types: Counter[str]
    """Types of span that are no aspect."""
    file: BadRecord | None = None
    """What kept the rest of the file from being read."""


def read_batches(source: Source, reading: ReadOptions, stop_at_first: bool) -> Iterator[tuple[list[Record], Faults]]:
    """One file's records, some at a time, each time with the bad ones that were among them."""
    records: list[Record] = []
    bad: list[BadRecord] = []
    types, characters, broken = Counter[str](), 0, None

    def on_bad(fault: BadRecord) -> None:
        bad.append(fault)
        if stop_at_first or len(bad) >= BATCH_RECORDS + MAX_BAD_IN_A_ROW:
            raise UserError(f"{fault.place}: too many records in a row are bad, so the rest was not read.")

    try:
        for record in source_records(source, reading, on_bad):
            records.append(record)
            if record.spans is not None:
                types.update(other_span_types(record))
            characters += len(record.text)
            if len(records) + len(bad) >= BATCH_RECORDS or characters > _BATCH_CHARACTERS:
                yield records, Faults(bad, types)
                records, bad, types, characters = [], [], Counter(), 0
    except UserError as error:
        broken = BadRecord(source.name, str(error), "")
    yield records, Faults(bad, types, broken)


def entry_table(records: list[Record], first_arrival: int) -> pa.Table:
    """`arrival` orders the records as they were given, and `key` brings those with one id together."""
    texts = [known_keys(record.fields, TEXT_KEYS) for record in records]
    columns: dict[str, Any] = {
        **{key: [text.get(key) for text in texts] for key in TEXT_KEYS},
        **{aspect: [record.labels.get(aspect) for record in records] for aspect in ASPECTS},
        **{key: [getattr(record, key) for record in records] for key in ("id", "spans", "tokens", "place")},
        **{key: [getattr(record.history, key) for record in records] for key in ("version", "revised", "deleted")},
        "key": [zlib.crc32(record.id.encode()) << 24 for record in records],
        "arrival": range(first_arrival, first_arrival + len(records)),
    }
    return pa.table(columns, _SCHEMA)
