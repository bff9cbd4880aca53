"""Parquet: a column per field. One whose values no single type holds exactly gets Parquet's JSON type."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pico_ray.formats.schema import TAGS_TYPE
from pico_ray.formats.writers.entries import TAGS_KEY, Entry, encodable, to_json
from pico_ray.formats.writers.spool import Spool

_ROW_GROUP_BYTES = 32 << 20
_JSON = pa.json_()
_MISFITS = (pa.ArrowException, TypeError, ValueError, OverflowError)


def write_parquet(path: Path, entries: Iterable[Entry]) -> None:
    spool = Spool(entries, path.with_name("entries"))
    types = _column_types(spool)
    schema = pa.schema([(encodable(key), kind) for key, kind in types.items()])
    with pq.ParquetWriter(path, schema, compression="zstd") as writer:
        batches, size = [], 0
        for group in spool.groups():
            rows = [entry.row() for entry in group]
            arrays = [_array([row.get(key) for row in rows], kind) for key, kind in types.items()]
            batches.append(pa.record_batch(arrays, schema))
            if (size := size + batches[-1].nbytes) > _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(batches))
                batches, size = [], 0
        if batches:
            writer.write_table(pa.Table.from_batches(batches))


def _column_types(spool: Spool[Entry]) -> dict[str, pa.DataType]:
    types: dict[str, pa.DataType] = {}
    tagged = False
    for group in spool.groups():
        tagged |= any(entry.tags is not None for entry in group)
        for key, values in _fields(group).items():
            types[key] = _widened(types.get(key, pa.null()), values)
    # Arrow converts much without complaint, such as a date and time to a date, so each type is tried on every value.
    for group in spool.groups():
        for key, values in _fields(group).items():
            if types[key] != _JSON and not _holds(types[key], values):
                types[key] = _JSON
    if tagged:
        types[TAGS_KEY] = TAGS_TYPE if types.pop(TAGS_KEY, pa.null()) == pa.null() else _JSON
    return types


def _fields(group: list[Entry]) -> dict[str, list[Any]]:
    """By column, without the tags."""
    columns: dict[str, list[Any]] = {}
    for entry in group:
        for key, value in entry.row().items():
            columns.setdefault(key, []).append(None if value is entry.tags else value)
    return columns


def _widened(kind: pa.DataType, values: list[Any]) -> pa.DataType:
    try:
        schemas = [pa.schema({"": kind}), pa.schema({"": pa.array(values).type})]
        kind = pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except _MISFITS:
        return _JSON
    return _JSON if "struct<>" in str(kind) else kind  # Parquet has no empty group.


def _holds(kind: pa.DataType, values: list[Any]) -> bool:
    try:
        pairs = zip(values, pa.array(values, kind).to_pylist(), strict=True)
    except _MISFITS:
        return False
    return all((a == b or repr(a) == repr(b)) and isinstance(a, bool) == isinstance(b, bool) for a, b in pairs)


def _array(values: list[Any], kind: pa.DataType) -> pa.Array:
    if kind == _JSON:
        values = [None if value is None else encodable(to_json(value)) for value in values]
    return pa.array(values, kind)
