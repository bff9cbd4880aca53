"""What one Ray Tune trial does."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from ray import tune

from pico_ray.config import Config, Settings, build_config
from pico_ray.errors import UserError
from pico_ray.runtime.hardware import choose_device, keep_freed_memory
from pico_ray.runtime.placement import Plan
from pico_ray.training.checkpoints import Checkpoints
from pico_ray.training.events import Event, Saved, Started
from pico_ray.training.inputs import Inputs
from pico_ray.training.job import Job
from pico_ray.training.loop import Stopped, explain_memory, train_here
from pico_ray.training.validation import Validation
from pico_ray.tuning.ledger import Ledger, Result

MOUNT_ADVICE = "Trials need --out on storage that every node mounts."


@dataclass(frozen=True)
class Shared:
    """What all trials have in common. Tune logs and stores a trial's own config, so credentials can only be here."""

    settings: Settings
    inputs: Inputs
    ledger: Ledger
    plan: Plan
    finish: Callable[[Job, Validation, Path], Validation]
    """Called once trained, to store what is wanted of the trial in the given folder. It returns the trial's result."""
    thresholds: list[float] | None = None
    never_pruned: Settings | None = None

    def config(self, own: Settings) -> Config:
        return build_config("finetune", self.settings | own)


def trial_config(trial: Result) -> dict[str, Any]:
    """What Tune gives `run_trial`, under the key "trial"."""
    return {"number": trial.number, "settings": trial.settings}


def run_trial(arguments: dict[str, Any], shared: Shared, stop_file: Path) -> None:
    keep_freed_memory()
    torch.set_num_threads(shared.plan.threads())
    number, settings = arguments["trial"]["number"], arguments["trial"]["settings"]
    config, folder = shared.config(settings), shared.ledger.folder_of(number)
    status: dict[str, Any] = {"score": 0.0, "threshold": None, "summary": "", "second_half_percent": 0}
    curves: dict[str, float] = {}

    early_stop = ""

    def note(result: Validation) -> None:
        status.update(
            score=result.score, threshold=result.threshold, summary=result.summary_with_threshold + early_stop
        )

    def report(event: Event) -> None:
        nonlocal early_stop
        best = event.best if isinstance(event, Started) else event
        if isinstance(best, Validation) and best.weights:
            note(best)
        epochs = event.step / stream.batches_per_epoch
        if isinstance(event, Started):
            tune.report(status | {"epochs": epochs, "first_step": event.step})
            return
        curves.update(event.metrics)
        if isinstance(event, Saved) and event.over and event.step < stream.real_batches:
            early_stop = f", stopped early after {epochs:.3g} epochs"
        if isinstance(event, Validation):
            # A trial that has done all its training has nothing to save by being pruned.
            percent = max(0, 200 * event.step / stream.real_batches - 100) % 100
            percent = 0 if settings == shared.never_pruned else percent
            tune.report(status | {"epochs": epochs, "curves": dict(curves), "second_half_percent": percent})
            curves.clear()

    # Tune takes a trial up again if it raises, which is of no use for these.
    try:
        if stop_file.exists():
            raise Stopped
        if not folder.exists():
            raise UserError(f"A trial cannot see {folder}. {MOUNT_ADVICE}")
        os.chdir(folder)  # A node that joins on this machine would delete the job's working folder.
        job = Job(config, shared.inputs, thresholds=shared.thresholds)
        stream = job.stream()
        checkpoints = Checkpoints(shared.ledger.storage_of(number), config.checkpoint_seconds, stop_file.exists)
        with explain_memory(config):
            job.place(choose_device("cuda" if shared.plan.gpus else "cpu"))
            note(shared.finish(job, train_here(job, report, checkpoints), folder))
        outcome = {"outcome": "finished"}
    except Stopped:
        outcome = {"outcome": "interrupted"}
    except UserError as error:
        outcome = {"outcome": "failed", "error": str(error)}
    tune.report(status | outcome)
