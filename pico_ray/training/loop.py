"""The training loop. Pre-training, fine-tuning and sweep trials differ only in what they pass to it."""

import contextlib
import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from pico_ray.config import Config
from pico_ray.data.tokens import Example
from pico_ray.errors import UserError
from pico_ray.model.batch import Batch
from pico_ray.runtime.hardware import return_freed_memory
from pico_ray.runtime.iterators import prefetch
from pico_ray.training.checkpoints import Checkpoints, State
from pico_ray.training.engines import Engine
from pico_ray.training.events import Progress, Report, Saved, Started
from pico_ray.training.job import Job
from pico_ray.training.stream import Step, Stream
from pico_ray.training.validation import Validation, Weights
from pico_ray.training.validator import validator

_SECONDS_BETWEEN_REPORTS = 1.0
_PREFETCHED_BATCHES = 4
_BATCHES_BETWEEN_TRIMS = 16
_MOST_SKIPPED_IN_A_ROW = 4
_DIVERGED = "The loss is no longer a number; lower learning_rate or head_learning_rate, and add --overwrite."


class Stopped(KeyboardInterrupt):
    """The loop was asked to stop, and has taken its checkpoint."""


def train_here(job: Job, report: Report, checkpoints: Checkpoints | None = None) -> Validation:
    """Train in this process."""
    stream, state = job.stream(), checkpoints.latest() if checkpoints else State()
    examples = job.examples(stream, state.step)
    if checkpoints:
        report(Started(state.step, state.best))
    return train(job, Engine(job.network, state.engine), stream, examples, report, checkpoints, state)


def train(
    job: Job,
    engine: Engine,
    stream: Stream,
    examples: Iterable[Example],
    report: Report,
    checkpoints: Checkpoints | None = None,
    state: State | None = None,
) -> Validation:
    """Go on from `state` until the steps end or validation stops improving, and return the best validation."""
    config, validate, state = job.config, validator(job, engine), state or State()
    state.engine = None
    if checkpoints:
        # Each weight is there with its two moments and its best value.
        checkpoints.start_clock(16 * sum(p.numel() for _, p in engine.whole_network().learning_parameters()))
    periods = (stream.batches_per_epoch, config.validate_every or stream.batches_per_epoch)
    steps = () if state.over else stream.steps(examples, job.artificial, state.step)
    meter = _Meter(engine, state, min(_MOST_SKIPPED_IN_A_ROW, stream.real_batches // 4))
    for step, batches in _prepared(steps, engine):
        meter.data_arrived()
        _seed(step.seed, engine.network.device)
        meter.add(step, engine.update(step, _rate_factor(step, stream), batches))
        if step.artificial:
            continue
        state.step = done = step.number
        if job.network.span_head and done % _BATCHES_BETWEEN_TRIMS == 0:
            return_freed_memory()
        # The workers' clocks differ, and only the first hears of a signal.
        wishes = (checkpoints.due(), checkpoints.stop_wanted()) if checkpoints else (False, False)
        reading, save, stop = engine.agree(meter.due(), *wishes)
        validating = any(done % period == 0 for period in periods)
        if not (reading or save or stop or validating):
            continue
        report(Progress(done, meter.read(), validating))
        if validating:
            report(_compared(validate(done), state, engine, stream))
            state.over = done == stream.real_batches or state.stale == config.patience
        if checkpoints and (save or stop or state.over):
            report(_save(checkpoints, state, engine))
        if stop:
            raise Stopped
        if state.over:
            break
        if validating or save:
            meter.reset()
    assert state.best is not None
    return state.best


@contextlib.contextmanager
def explain_memory(config: Config) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise UserError(
            f"The GPU ran out of memory. Lower batch_size (now {config.batch_size}) or window ({config.window}), or "
            f"raise accumulation ({config.accumulation}), which keeps the result and lets the same run continue."
        ) from None


def _prepared(steps: Iterable[Step], engine: Engine) -> Iterator[tuple[Step, list[Batch]]]:
    device = engine.network.device

    def pairs() -> Iterator[tuple[Step, list[Batch]]]:
        if device.type == "cuda":
            torch.cuda.set_device(device)  # A new thread starts on the first GPU.
        yield from ((step, engine.prepare(step)) for step in steps)

    return prefetch(pairs(), _PREFETCHED_BATCHES) if device.type == "cuda" else pairs()


def _seed(seed: int, device: torch.device) -> None:
    # Without a GPU, torch.manual_seed queues a call and its stack trace each time.
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def _rate_factor(step: Step, stream: Stream) -> float:
    before = step.number if step.artificial else step.number - 1
    total = stream.real_batches
    return min(1 - before / total, (before + 1) / max(1, stream.config.warmup_fraction * total))


def _compared(result: Validation, state: State, engine: Engine, stream: Stream) -> Validation:
    """Note `result` in the state of early stopping. It gets its weights if it is the best."""
    if state.best is None or result.score > state.best.score:
        weights = _finite(engine.whole_network().learnt_weights())
        state.best, state.stale = replace(result, weights=weights if engine.rank == 0 else None), 0
        return state.best
    warming_up = result.step <= stream.config.warmup_fraction * stream.real_batches
    if not (warming_up or stream.in_artificial_half(result.step - 1)):
        state.stale += 1
    return result


def _save(checkpoints: Checkpoints, state: State, engine: Engine) -> Saved:
    started = time.perf_counter()
    tensors = None if state.over else engine.state()
    if engine.rank == 0:
        checkpoints.save(replace(state, engine=tensors and _finite(tensors)), time.perf_counter() - started)
    metrics = {"checkpoint_seconds": time.perf_counter() - started}
    return Saved(state.step, metrics, state.over, state.best.step if state.best else None)


def _finite(tensors: Weights) -> Weights:
    if not all(tensor.sum().isfinite() for tensor in tensors.values()):
        raise UserError(_DIVERGED)
    return tensors


class _Meter:
    """Loss and speed over all workers, since the last reading. Only a reading waits for the device."""

    def __init__(self, engine: Engine, state: State, most_skipped: int) -> None:
        self._engine, self._state, self._most_skipped = engine, state, most_skipped
        self.reset()

    def reset(self) -> None:
        self._started = self._idle_since = time.perf_counter()
        self._losses: list[tuple[str, Tensor]] = []
        self._tokens, self._waited = 0, 0.0

    def data_arrived(self) -> None:
        self._waited += time.perf_counter() - self._idle_since

    def add(self, step: Step, loss: Tensor) -> None:
        self._losses.append(("artificial_loss" if step.artificial else "loss", loss))
        self._tokens += sum(len(example.ids) for examples in step.passes for example in examples)
        self._idle_since = time.perf_counter()

    def due(self) -> bool:
        return time.perf_counter() - self._started > _SECONDS_BETWEEN_REPORTS

    def read(self) -> dict[str, float]:
        names, own = zip(*self._losses, strict=True)
        shares = torch.cat([torch.stack(own).cpu(), torch.tensor([self._tokens, self._waited / self._engine.world])])
        *losses, tokens, waited = self._engine.total(shares).tolist()
        seconds = time.perf_counter() - self._started
        kept: dict[str, list[float]] = {}
        for name, loss in zip(names, losses, strict=True):
            if math.isfinite(loss):
                kept.setdefault(name, []).append(loss)
            self._state.skipped = 0 if math.isfinite(loss) else self._state.skipped + 1
            if self._state.skipped > self._most_skipped:
                raise UserError(_DIVERGED)
        metrics = {name: sum(values) / len(values) for name, values in kept.items()}
        if skipped := len(losses) - sum(map(len, kept.values())):
            metrics["skipped_updates"] = skipped
        self.reset()
        return metrics | {"tokens_per_second": tokens / seconds, "data_wait_share": waited / seconds}
