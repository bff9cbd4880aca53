"""Tagging through Ray Data. The tagger and the texts travel through Ray, so the nodes need share no storage."""

import json
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import ray
import ray.data
import torch

from pico_ray.config import build_config
from pico_ray.formats.writers.entries import Tags
from pico_ray.formats.writers.spool import Spool
from pico_ray.records import Record
from pico_ray.runtime.cluster import this_node
from pico_ray.runtime.placement import Plan, acquire

if TYPE_CHECKING:
    from pico_ray.tagger.batch_tagging import Setup

# Workers that reserved every CPU would leave Ray Data waiting for ever.
_READER_SHARE = 0.25


class _Worker:
    def __init__(self, parcels: list[Any], plan: Plan) -> None:
        setup, files = ray.get(parcels[0])
        torch.set_num_threads(plan.threads())
        self.threshold = setup.threshold
        with tempfile.TemporaryDirectory() as folder:
            for name, content in files.items():
                Path(folder, name).write_bytes(content)
            self.tagger = replace(setup, folder=Path(folder)).load()

    def __call__(self, groups: pa.Table) -> pa.Table:
        tags = [self.tagger.tag(texts, self.threshold) for texts in groups["texts"].to_pylist()]
        return pa.table({"tags": list(map(json.dumps, tags))})


def tag_groups(setup: Setup, spool: Spool[Record], first: int, workers: int) -> Iterator[list[Tags]]:
    """The tags of each group from `first` on, in order. A group is one row, so it is batched as in one process."""
    count = len(spool.starts) - first
    placed = acquire(build_config("finetune", {"device": setup.device}), min(workers, count))
    parcel = ray.put((setup, {path.name: path.read_bytes() for path in setup.files()}))

    def read(numbers: pa.Table) -> pa.Table:
        groups = map(spool.group, numbers["item"].to_pylist())
        return pa.table({"texts": [[record.text for record in group] for group in groups]})

    tables: dict[str, Any] = {"batch_size": None, "batch_format": "pyarrow"}
    # Only this node has the spool, and a head node often offers no CPUs.
    here = this_node()
    # `ray.data.range` would wait for ever for a whole CPU, which the workers do not leave.
    texts = ray.data.from_items(list(range(first, first + count)), override_num_blocks=count).map_batches(
        read, compute=ray.data.TaskPoolStrategy(size=2), label_selector=here, num_cpus=0, **tables
    )
    # Ray Data would otherwise ask for more nodes than the workers can use.
    texts.context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(
        cpu=placed.count * placed.cpus, gpu=placed.count * placed.gpus
    )
    tags = texts.map_batches(
        _Worker,
        fn_constructor_args=([parcel], placed),
        compute=ray.data.ActorPoolStrategy(size=placed.count),
        num_cpus=placed.cpus - _READER_SHARE,
        num_gpus=placed.gpus,
        **tables,
    )
    for batch in tags.iter_batches(prefetch_batches=0, **tables):
        yield from map(json.loads, batch["tags"].to_pylist())
