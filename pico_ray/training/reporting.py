"""What a training command does with the loop's events: progress, messages, MLflow and a tagger to try meanwhile."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from pico_ray.console import progress, say
from pico_ray.errors import UserError
from pico_ray.runtime.interruption import Interruption
from pico_ray.runtime.paths import CHECKPOINT_FOLDER
from pico_ray.runtime.tracking import Run
from pico_ray.training.calibration import adopt
from pico_ray.training.checkpoints import Checkpoints
from pico_ray.training.events import Event, Progress, Report, Saved, Started
from pico_ray.training.job import Job
from pico_ray.training.validation import Validation

_SECONDS_BEFORE_FIRST_TAGGER = 60
_TAGGER_TIME_SHARE = 0.01


@contextlib.contextmanager
def reporting(job: Job, run: Run, out: Path, checkpoints: Checkpoints, interruption: Interruption) -> Iterator[Report]:
    stream, interim = job.stream(), _InterimTagger(job, checkpoints, out / CHECKPOINT_FOLDER)

    def report(event: Event) -> None:
        # Before the first update and after the last, a signal has no checkpoint to wait for.
        interruption.deferred = not (isinstance(event, Started) or (isinstance(event, Saved) and event.over))
        done, epoch = event.step, event.step / stream.batches_per_epoch
        if isinstance(event, Started):
            run.rewind(done)
            update(done, starting=True)
            if done:
                say(f"Resuming from the checkpoint at batch {done:,} of {stream.real_batches:,}.")
            return
        run.log(event.metrics, done)
        if isinstance(event, Progress):
            loss = f", loss {event.metrics['loss']:.4g}" if "loss" in event.metrics else ""
            update(done, f"epoch {epoch:.2f}{loss}")
            if skipped := event.metrics.get("skipped_updates"):
                say(f"Skipped {skipped:g} update(s) up to batch {done:,}, since the loss was not finite.")
        elif isinstance(event, Validation):
            say(f"Epoch {epoch:.3g}: validation {event.summary}")
        elif not event.over:
            interim.update(event.best_at)
        elif done < stream.real_batches:
            run.log(stopped_early_at=str(done))
            say(
                f"Stopped early, at batch {done:,} of {stream.real_batches:,}: {job.config.patience} validation(s) "
                f"brought no gain, so the weights of batch {event.best_at:,} are kept. Raise patience to go further."
            )

    with progress("Training", stream.real_batches, "batches") as update:
        yield report


class _InterimTagger:
    """The best weights of the last checkpoint, as a tagger without a ranker."""

    def __init__(self, job: Job, checkpoints: Checkpoints, folder: Path) -> None:
        self._job, self._checkpoints, self._folder = job, checkpoints, folder
        self._saved_at: int | None = None
        self._due = time.monotonic() + (0 if job.config.validate_every else _SECONDS_BEFORE_FIRST_TAGGER)

    def update(self, best_at: int | None) -> None:
        if best_at == self._saved_at or (started := time.monotonic()) < self._due:
            return
        # The workers go on meanwhile, and may delete the checkpoint that is about to be read. Or the disk is full.
        with contextlib.suppress(UserError):
            if best := self._checkpoints.latest().best:
                learning = self._job.network.learnt_weights()
                try:
                    adopt(self._job, best).save(self._folder)
                finally:
                    self._job.network.load_state_dict(learning, strict=False)
                self._saved_at = best.step
        self._due = started + (time.monotonic() - started) / _TAGGER_TIME_SHARE
