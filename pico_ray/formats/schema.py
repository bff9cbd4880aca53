"""Records and tags as Arrow types, for prepared corpora and Parquet outputs."""

import pyarrow as pa

from pico_ray.records import ASPECTS, TEXT_KEYS

_RANGE = {"start": pa.int32(), "end": pa.int32()}
_SPAN = {"aspect": pa.string(), **_RANGE}
_EVIDENCE = pa.struct({**_RANGE, "text": pa.string()})
_CONCEPT = {"aspect": pa.string(), "id": pa.string(), "name": pa.string(), "score": pa.float64(), "evidence": _EVIDENCE}

RECORD_SCHEMA = pa.schema(
    {
        **dict.fromkeys(("id", *TEXT_KEYS), pa.string()),
        **dict.fromkeys(ASPECTS, pa.list_(pa.string())),
        "spans": pa.list_(pa.struct(_SPAN)),
        "tokens": pa.list_(pa.list_(pa.int32())),
    }
)
TAGS_TYPE = pa.struct(
    {
        "concepts": pa.list_(pa.struct(_CONCEPT)),
        "spans": pa.list_(pa.struct({**_SPAN, "text": pa.string(), "score": pa.float64()})),
    }
)
