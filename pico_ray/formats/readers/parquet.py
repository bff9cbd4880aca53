"""Parquet files."""

import json
from collections.abc import Iterator

from pico_ray.errors import UserError
from pico_ray.formats.readers.options import ReadOptions
from pico_ray.formats.readers.source import MAX_RECORD_BYTES, Row, Source


def parquet_rows(source: Source, options: ReadOptions) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    number = 0
    with source.open() as stream:
        try:
            file = pyarrow.parquet.ParquetFile(stream.file)
            groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
            if any(group.total_byte_size > MAX_RECORD_BYTES * max(group.num_rows, 1) for group in groups):
                raise ValueError(f"a record takes more than the limit of {MAX_RECORD_BYTES // 10**6} MB")
            as_json = [field.name for field in file.schema_arrow if isinstance(field.type, pyarrow.JsonType)]
            for batch in file.iter_batches(256):
                for row in batch.to_pylist():
                    row |= {key: json.loads(row[key]) for key in as_json if row[key] is not None}
                    number += 1
                    yield Row(f"{source.name}, row {number}", row)
        except (ValueError, OverflowError, RecursionError, pyarrow.ArrowException) as error:
            raise UserError(f"{source.name}, row {number + 1}: {str(error).rstrip('.')}.") from None
