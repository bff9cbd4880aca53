import tempfile
from unittest.mock import patch

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from pico_ray.data import sorting
from pico_ray.data.tasks import Pool
from pico_ray.runtime.storage import Storage

END = 1 << sorting.KEY_BITS
KEYS = st.integers(0, END - 1) | st.sampled_from([0, END // 2, END // 3 - 1, END - 1])
SCHEMA = pa.schema({"key": pa.int64(), "id": pa.string(), "arrival": pa.int64()})


def sort(folder, tables):
    parts = sorting.partition(Pool(), folder, sorting.write_runs(folder, "input", tables))
    return [sorting.read_part(folder, part) for part in parts]


@given(st.lists(st.lists(st.tuples(KEYS, st.sampled_from("ab"), st.integers(0, 3)), max_size=8), max_size=6), st.data())
def test_every_row_comes_back_sorted_with_equal_keys_in_one_part(groups, data):
    tables = [pa.table([[row[column] for row in rows] for column in range(3)], schema=SCHEMA) for rows in groups]
    with tempfile.TemporaryDirectory() as name, patch.object(sorting, "PART_BYTES", data.draw(st.integers(300, 3000))):
        parts = [[tuple(row.values()) for row in part.to_pylist()] for part in sort(Storage(name), tables)]
    everything = sorted(row for rows in groups for row in rows)
    assert [row for part in parts for row in part] == everything
    assert sum(len({row[0] for row in part}) for part in parts) == len({row[0] for row in everything})


def test_parts_stay_small_and_reads_do_not_grow_with_the_square(tmp_path, monkeypatch):
    monkeypatch.setattr(sorting, "PART_BYTES", 200_000)

    def reads(runs):
        keys = np.random.default_rng(0).integers(END, size=(runs, 100))
        tables = [pa.table([row, ["x" * 1900] * 100, range(100)], schema=SCHEMA) for row in keys]
        with patch.object(Storage, "read", autospec=True, side_effect=Storage.read) as read:
            parts = sort(Storage(str(tmp_path / str(runs))), tables)
        assert max(part.nbytes for part in parts) <= 2 * sorting.PART_BYTES
        return read.call_count

    # Reading each run for each part would take 16 times as many.
    assert reads(400) < 5 * reads(100)
