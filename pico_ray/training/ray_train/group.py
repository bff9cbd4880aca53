"""A job on several workers. Ray Train starts them, watches them and replaces them; DeepSpeed keeps them in step.

The checkpoints are ours and not Ray Train's, which have no checksum, count only once its controller has heard of them,
and could not be shared with a run in one process. A new group finds the last one on storage.
"""

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from ray.exceptions import OutOfMemoryError, RayActorError
from ray.train import ControllerError, FailureConfig, RunConfig, ScalingConfig

from pico_ray.console import Activity, say, waiting
from pico_ray.errors import UserError
from pico_ray.runtime import cluster, placement
from pico_ray.runtime.hardware import keep_freed_memory
from pico_ray.runtime.placement import Plan
from pico_ray.runtime.ray_private.train import AbortableTrainer, ForgivingTorchConfig, OnFailedStart
from pico_ray.training.calibration import Calibration, adopt, calibrate
from pico_ray.training.checkpoints import Checkpoints
from pico_ray.training.events import Report, Started, activity_after, from_plain
from pico_ray.training.job import Job
from pico_ray.training.loop import Stopped, explain_memory
from pico_ray.training.ray_train.supervision import Losses, Supervisor, cause_of_loss
from pico_ray.training.ray_train.worker import POLL_SECONDS, STOP_FILE, Assignment, work

_SECONDS_TO_PLACE = 20
"""After this long, Ray Train looks again at how many workers fit."""


class _NodeLost(Exception):
    """The cluster can no longer hold the whole group."""


def train_on_workers(
    plan: Plan, name: str, scratch: Path, job: Job, report: Report, checkpoints: Checkpoints
) -> Calibration:
    """Train `job.tagger`. Once the group has given its resources back, the tagger is finished with one worker's."""
    if (state := checkpoints.latest()).over:
        report(Started(state.step))
    else:
        del state
        checkpoints.run.write(STOP_FILE, b"")
        try:
            _Group(Assignment(job, plan, checkpoints.run), name, scratch, report, checkpoints.stop_wanted).train()
        finally:
            with contextlib.suppress(UserError):
                checkpoints.run.remove(STOP_FILE)
        state = checkpoints.latest()
    if checkpoints.stop_wanted():
        raise Stopped
    best = state.best
    assert state.over and best

    def finish() -> tuple[Calibration, dict[str, Any]]:
        keep_freed_memory()
        with explain_memory(job.config):
            job.network.to(torch.device("cuda" if plan.gpus else "cpu"))
            return calibrate(job, best), job.tagger.fitted_parts()

    with waiting("Calibrating the tagger"):
        calibration, parts = placement.run_alone(plan, job.config.wait_minutes, finish)
    job.tagger = replace(adopt(job, best), **parts)
    return calibration


class _Group:
    def __init__(
        self, assignment: Assignment, name: str, scratch: Path, report: Report, stop_wanted: Callable[[], bool]
    ) -> None:
        self._assignment, self._name, self._scratch = assignment, name, scratch
        self._report, self._stop_wanted = report, stop_wanted
        self._plan, self._config = assignment.plan, assignment.job.config
        self._file, self._losses = scratch / "messages.jsonl", Losses(self._config.restarts)
        self._workers = self._plan.count
        self._waiting_since: float | None = None
        """While there is no group."""
        self._has_run = self._elastic = False
        self._activity = Activity("")

    def train(self) -> None:
        """Ray Train replaces lost workers. This loop is for what it cannot do: replace its controller, or turn elastic.

        The group is not elastic from the first, or it would start on whichever node came up first.
        """
        os.environ.update(
            RAY_TRAIN_HEALTH_CHECK_INTERVAL_S=str(POLL_SECONDS),
            RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S=str(_SECONDS_TO_PLACE),
            # It would cost a process, and a lost node is handled alike with or without notice.
            RAY_TRAIN_ENABLE_PREEMPTION_WATCHER="0",
            RAY_TRAIN_ENABLE_STATE_TRACKING="1" if cluster.is_given() else "0",  # For the dashboard.
        )
        self._waiting_since = time.monotonic()
        with waiting(f"Waiting for Ray to start {self._plan.count} worker(s)") as self._activity:
            while True:
                try:
                    with cluster.user_errors():
                        return self._fit()
                except _NodeLost:
                    self._elastic = True
                except (RayActorError, OutOfMemoryError) as error:
                    self._take({"lost": cause_of_loss([error])})
                except ControllerError as error:
                    # Such as a worker that is killed for memory while the group starts.
                    self._take({"lost": cause_of_loss([error.controller_failure])})

    def _fit(self) -> None:
        self._file.write_bytes(b"")
        trainer, ended = self._trainer(), threading.Event()

        def follow() -> None:
            try:
                self._follow(ended)
            except BaseException:
                while not ended.wait(0.1):
                    trainer.abort()
                raise

        with trainer.leaving_nothing(), ThreadPoolExecutor(1) as pool:
            following = pool.submit(follow)
            try:
                trainer.fit()
            finally:
                ended.set()
                following.result()

    def _trainer(self) -> AbortableTrainer:
        plan, assignment, supervisor = self._plan, self._assignment, Supervisor(self._file, self._losses)
        return AbortableTrainer(
            # Not as train_loop_config, which the dashboard shows: the storage's URI may hold credentials.
            lambda: work(assignment),
            scaling_config=ScalingConfig(
                num_workers=(1, plan.count) if self._elastic else plan.count,
                use_gpu=plan.gpus > 0,
                resources_per_worker=plan.resources,
            ),
            # NCCL refuses two ranks on one GPU.
            torch_config=ForgivingTorchConfig(
                backend="nccl" if plan.gpus == 1 else "gloo", timeout_s=round(60 * self._config.wait_minutes)
            ),
            run_config=RunConfig(
                name=self._name,
                storage_path=str(self._scratch),
                failure_config=FailureConfig(max_failures=-1),
                callbacks=[supervisor, OnFailedStart(supervisor.lost)],
            ),
        )

    def _follow(self, ended: threading.Event) -> None:
        """Take the controller's messages until the run has ended. Raising aborts it."""
        stopping, unread = False, b""
        with self._file.open("rb") as file:
            while True:
                last = ended.wait(POLL_SECONDS / 2)
                *lines, unread = (unread + file.read()).split(b"\n")
                for line in lines:
                    self._take(json.loads(line))
                if last:
                    return
                if self._waiting_since is not None:
                    self._keep_waiting(time.monotonic() - self._waiting_since)
                elif self._stop_wanted() and not stopping:
                    self._assignment.run.write(STOP_FILE, b"stop")
                    stopping = True

    def _keep_waiting(self, seconds: float) -> None:
        if self._stop_wanted():
            raise Stopped
        if seconds > 60 * self._config.wait_minutes:
            raise placement.no_room(self._plan.count, self._config.wait_minutes)
        can_shrink = self._has_run and not self._elastic and self._plan.count > 1
        if can_shrink and placement.room_for(self._plan) < self._plan.count:
            raise _NodeLost

    def _take(self, message: dict[str, Any]) -> None:
        if "lost" in message:
            say(f"A worker was lost: {message['lost']}")
            self._waiting_since = time.monotonic()
            self._activity.change("Waiting for the cluster to have room for new workers")
        elif "workers" in message:
            if message["workers"] != self._workers:
                say(f"Using {message['workers']} worker(s) of {self._plan.count}, as many as the cluster can hold.")
            self._workers, self._waiting_since, self._has_run = message["workers"], None, True
        elif "busy" in message:
            self._activity.change(message["busy"])
        else:
            event = from_plain(message)
            self._report(event)
            if not isinstance(event, Started):
                self._activity.change(activity_after(event))
        self._losses.see(message)
