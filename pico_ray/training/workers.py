"""A job on several workers: Ray Train starts them, Ray Data feeds them, and DeepSpeed keeps them in step."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import ray
import ray.data
import torch
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer, get_device
from ray.util.queue import Empty, Queue

from pico_ray.batching.examples import Example
from pico_ray.batching.stream import Stream
from pico_ray.cluster import Plan, user_errors
from pico_ray.errors import UserError
from pico_ray.hardware import keep_freed_memory
from pico_ray.training.data import TrainingSet, chunk_examples
from pico_ray.training.job import Job
from pico_ray.training.loop import Report, Validation

# Workers that reserved their whole share of the CPUs would leave Ray Data waiting for ever.
_READER_SHARE = 0.25


def train_on_workers(plan: Plan, scratch: Path, job: Job, report: Report) -> Validation:
    """Train `job.tagger`. The first worker sends its reports here, so that this process alone writes results."""
    events = Queue(actor_options={"num_cpus": 0})
    cpus = min(plan.cpus, 1) if plan.gpus else plan.cpus
    trainer = TorchTrainer(
        _work,
        train_loop_config={"job": ray.put(job), "events": events, "plan": plan},
        scaling_config=ScalingConfig(
            num_workers=plan.count,
            use_gpu=plan.gpus > 0,
            resources_per_worker={
                "CPU": int(100 * cpus * (1 - _READER_SHARE)) / 100,
                **({"GPU": plan.gpus} if plan.gpus else {}),
            },
        ),
        # NCCL refuses two ranks on one GPU.
        torch_config=TorchConfig(backend="nccl" if plan.gpus == 1 else "gloo", timeout_s=6 * 3600),
        run_config=RunConfig(name="train", storage_path=str(scratch)),
    )
    finished: list[Validation] = []
    stop = False

    def relay() -> None:
        while not stop or not events.empty():
            try:
                event = events.get(timeout=0.2)
            except Empty:
                continue
            if isinstance(event, tuple):
                result, job.tagger.ranker = event
                job.adopt(result.weights, result.threshold)
                finished.append(result)
            else:
                report(event)

    # Ray Train installs a signal handler, so it is the relay that gets the second thread.
    with ThreadPoolExecutor(1) as pool, user_errors():
        relayed = pool.submit(relay)
        try:
            trainer.fit()
        finally:
            stop = True
        relayed.result()
    return finished[0]


def _work(arguments: dict[str, Any]) -> None:
    plan: Plan = arguments["plan"]
    os.environ["DS_ACCELERATOR"] = "cuda" if plan.gpus else "cpu"
    from pico_ray.training.zero import ZeroEngine

    keep_freed_memory()
    torch.set_num_threads(plan.threads)
    job: Job = ray.get(arguments["job"])
    if not os.path.exists(job.data.chunks[0]):
        raise UserError("A worker cannot see --out. On several nodes it must be on storage that they all mount.")
    job.place(get_device() if plan.gpus else torch.device("cpu"))
    engine = ZeroEngine(job.network)
    stream = Stream(job.data.chunk_sizes, job.config, engine.rank, engine.world)
    report = arguments["events"].put if engine.rank == 0 else lambda _: None
    best = job.train(engine, stream, stream_examples(job.data, stream), report)
    job.use(engine.whole_network())
    if engine.rank == 0:
        torch.set_num_threads(plan.threads * ray.train.get_context().get_local_world_size())
        report((job.finish(best), job.tagger.ranker))


def stream_examples(data: TrainingSet, stream: Stream) -> Iterator[Example]:
    """This rank's examples in the stream's order, read ahead by Ray Data."""
    paths = data.chunks

    def read(reads: dict[str, Any]) -> Iterator[pa.Table]:
        for chunk, rows in zip(reads["chunk"], reads["rows"], strict=True):
            yield pq.read_table(paths[chunk]).take(rows)

    options = ray.data.DataContext.get_current().execution_options
    options.preserve_order = True
    options.resource_limits = options.resource_limits.copy(object_store_memory=2**28)
    reads = stream.reads()
    while group := [
        {"chunk": chunk, "rows": rows.tolist()} for _, (chunk, rows) in zip(range(200), reads, strict=False)
    ]:
        dataset = ray.data.from_items(group).map_batches(
            read, batch_size=None, num_cpus=_READER_SHARE / 2, compute=ray.data.TaskPoolStrategy(size=1)
        )
        for table in dataset.iter_batches(batch_format="pyarrow", batch_size=None):
            yield from chunk_examples(table, data.vocabulary)
