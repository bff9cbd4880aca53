"""What each Ray Train worker does."""

import contextlib
import os
import threading
import time
from dataclasses import dataclass
from typing import Any

import ray.train
import torch
from ray.train.torch import get_device

from pico_ray.errors import UserError
from pico_ray.runtime.hardware import choose_device, keep_freed_memory
from pico_ray.runtime.placement import Plan
from pico_ray.runtime.preflight import STORAGE_FIX
from pico_ray.runtime.ray_private.train import silence_reports
from pico_ray.runtime.storage import Storage
from pico_ray.training.checkpoints import Checkpoints
from pico_ray.training.engines import Engine
from pico_ray.training.events import Event, Progress, Saved, Started, as_plain
from pico_ray.training.job import Job
from pico_ray.training.loop import Stopped, explain_memory, train

STOP_FILE = ".stop"
"""Ray Train can only abort its workers, which leaves no time for a checkpoint. So the command writes to this file."""
POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Assignment:
    job: Job
    plan: Plan
    run: Storage


def work(assignment: Assignment) -> None:
    job, plan, run, context = assignment.job, assignment.plan, assignment.run, ray.train.get_context()
    rank, world = context.get_world_rank(), context.get_world_size()
    keep_freed_memory()
    silence_reports()
    torch.set_num_threads(plan.threads(context.get_local_world_size()))
    # A node may have joined since the preflight checks.
    if not run.exists(STOP_FILE):
        raise UserError(f"A worker does not see {run}. {STORAGE_FIX}")
    choose_device("cuda" if plan.gpus else "cpu")

    stop = _watch_for_stop(run) if rank == 0 else threading.Event()
    checkpoints, reporter = Checkpoints(run, job.config.checkpoint_seconds, stop.is_set), _Reporter()
    # The first worker removes any damaged checkpoint, and a report waits for all workers.
    state = checkpoints.latest() if rank == 0 else None
    reporter.send({"workers": world})
    state = state or checkpoints.latest()
    reporter.send(as_plain(Started(state.step)))

    with explain_memory(job.config), contextlib.suppress(Stopped):
        reporter.send({"busy": "The workers are encoding label names and texts"})
        job.place(get_device() if plan.gpus else torch.device("cpu"))
        stream = job.stream(rank, world)
        examples = job.examples(stream, state.step)
        reporter.send({"busy": "The workers are starting DeepSpeed and taking their first step"})
        os.environ["DS_ACCELERATOR"] = "cuda" if plan.gpus else "cpu"
        from pico_ray.training.zero import ZeroEngine

        engine = ZeroEngine(job.network, state.engine)
        train(job, engine, stream, examples, lambda event: reporter.hold(event, engine), checkpoints, state)
    reporter.send()


class _Reporter:
    """`ray.train.report` blocks until the controller has fetched the report before, so events go in bundles."""

    def __init__(self) -> None:
        self._messages: list[dict[str, Any]] = []
        self._sent_at = 0.0

    def hold(self, event: Event, engine: Engine) -> None:
        self._messages.append(as_plain(event))
        can_wait = isinstance(event, Saved) or (isinstance(event, Progress) and not event.validating)
        # All workers must report together, and their clocks differ.
        (due,) = engine.agree(not can_wait or time.monotonic() - self._sent_at > 1.5 * POLL_SECONDS)
        if due:
            self.send()

    def send(self, *messages: dict[str, Any]) -> None:
        ray.train.report({"messages": [*self._messages, *messages]})
        self._messages, self._sent_at = [], time.monotonic()


def _watch_for_stop(run: Storage) -> threading.Event:
    stop = threading.Event()

    def watch() -> None:
        while not stop.wait(POLL_SECONDS / 2):
            # Its content, since NFS remembers for a minute that a file was not there.
            with contextlib.suppress(UserError):
                if run.read(STOP_FILE):
                    stop.set()

    threading.Thread(target=watch, daemon=True).start()
    return stop
