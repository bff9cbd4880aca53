"""The stages of a corpus's pipeline. Ray Data's tasks read from storage and write to it, and return only counts."""

import contextlib
import os
import pickle
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from pico_ray.console import progress, waiting
from pico_ray.errors import UserError
from pico_ray.formats.readers import Source
from pico_ray.runtime import cluster, placement, preflight

RAY_BYTES = 2 << 30
"""Starting Ray pays once the size of the input, times the cores that would otherwise be idle, is above this."""
_WAIT_MINUTES = 30


@dataclass(frozen=True)
class Pool:
    """Where the stages run."""

    in_ray: bool = False
    size: int | None = None
    """Most tasks at a time. Up to that, Ray Data asks for more nodes while it is busy."""
    pinned: bool = False
    """To this node."""

    def beside(self, paths: Iterable[str]) -> Pool:
        """This pool, on nodes that have these files."""
        return replace(self, pinned=self.pinned or (self.in_ray and preflight.only_here(paths)))

    def map[Item, Result](self, title: str, work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
        """`work` on each item, in order. Ray may call it twice for one item, so it must write under the same names."""
        results = self._in_tasks(work, items) if self.in_ray and items else map(work, items)
        with waiting(title), progress(title, len(items), "parts") as update:
            for done, result in enumerate(results, 1):
                update(done)
                yield result

    def _in_tasks[Item, Result](self, work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
        import ray.data

        from pico_ray.runtime.ray_private.core import data_polling

        def task(batch: dict[str, Any]) -> pa.Table:
            os.environ["TOKENIZERS_PARALLELISM"] = "false"  # A task has one CPU.
            (number,), started = batch["id"], time.monotonic()
            try:
                result: Result | UserError = work(items[number])
            except UserError as error:
                result = error  # Raised here, it would arrive inside Ray's traceback and advice.
            return pa.table({"result": [pickle.dumps(result)], "seconds": [time.monotonic() - started]})

        dataset = ray.data.range(len(items), override_num_blocks=len(items))
        options = dataset.context.execution_options
        options.resource_limits = ray.data.ExecutionResources.for_limits(cpu=self.size)
        if self.pinned:
            options.label_selector = cluster.this_node()
        dataset.context.execution_no_progress_timeout_s = -1  # One file may take any time.
        bundles = dataset.map_batches(task, batch_size=None).iter_internal_ref_bundles()
        with data_polling() as set_task_seconds:
            for row in (row for bundle in bundles for block in ray.get(bundle.block_refs) for row in block.to_pylist()):
                set_task_seconds(row["seconds"])
                if isinstance(result := pickle.loads(row["result"]), UserError):
                    raise result
                yield result


@contextlib.contextmanager
def pool_for(sources: list[Source], workers: int | None) -> Iterator[Pool]:
    """A pool of `workers` tasks, or with None one that suits the input. Ray is connected if the pool needs it."""
    if not workers and not cluster.is_given():
        idle_cores = (os.cpu_count() or 1) - 1
        workers = None if sum(source.size() for source in sources) * idle_cores > RAY_BYTES else 1
    if workers == 1 or (not workers and len(sources) == 1 and not cluster.in_job()):
        yield Pool()
        return
    with cluster.connect(workers):
        if workers and (offered := placement.capacity()).known:
            workers = min(workers, offered.room())
        size = workers or placement.cpus_for_data()
        at_first = workers or min(len(sources), size or 1)
        placement.grow(placement.Plan(at_first), _WAIT_MINUTES, exactly=bool(workers))
        yield Pool(in_ray=True, size=size)
