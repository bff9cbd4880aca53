"""A prepared corpus as a stream of tokenised records, in the order that the seed gives."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from pico_ray.batching.examples import Example, Windower
from pico_ray.config import Config
from pico_ray.console import progress
from pico_ray.records import Record, parse_record, shuffle_key


def shuffled_corpus(
    folder: Path, manifest: dict[str, Any], config: Config, windower: Windower
) -> tuple[Iterator[tuple[Record, Example]], int]:
    return _rows(folder, manifest, windower, config.seed), manifest["records"]


def _rows(folder: Path, manifest: dict[str, Any], windower: Windower, seed: int) -> Iterator[tuple[Record, Example]]:
    import ray.data

    def tokenise(table: pa.Table) -> pa.Table:
        texts = [parse_record(row).text for row in table.to_pylist()]
        examples = windower(texts)
        table = table.append_column("key", pa.array([shuffle_key(text, seed) for text in texts]))
        table = table.append_column("ids", pa.array([example.ids for example in examples]))
        return table.append_column("lengths", pa.array([example.lengths for example in examples]))

    shards = ray.data.read_parquet([str(folder / name) for name in manifest["files"] if name.endswith(".parquet")])
    dataset = shards.map_batches(tokenise, batch_format="pyarrow", batch_size=2000).sort(["key", "id"])
    done = 0
    with progress("Tokenising", manifest["records"], "records") as update:
        for table in dataset.iter_batches(batch_format="pyarrow", batch_size=2000):
            for ids, row in zip(table["ids"].to_numpy(), table.drop_columns("ids").to_pylist(), strict=True):
                yield parse_record(row), Example(np.asarray(ids, np.int32), row["lengths"])
            update(done := done + len(table))
