"""Running jobs as Ray Tune trials, each with a nested MLflow run and checkpoints of its own."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

from pico_ray import preflight
from pico_ray.config import build_config
from pico_ray.console import progress, say
from pico_ray.errors import UserError, redact
from pico_ray.hardware import choose_device, keep_freed_memory
from pico_ray.paths import METRICS_FILE
from pico_ray.placement import Plan
from pico_ray.storage import Storage
from pico_ray.tracking import Run, tracking_uri
from pico_ray.training.checkpoints import Checkpoints
from pico_ray.training.events import Event, Saved, Started
from pico_ray.training.inputs import Inputs
from pico_ray.training.job import Job
from pico_ray.training.loop import Stopped, explain_memory, train_here
from pico_ray.training.runs import summary_with_threshold
from pico_ray.training.unfinished import HOW_TO_CONTINUE, Interruption
from pico_ray.training.validation import Validation
from pico_ray.tuning.ledger import Ledger, Result, Settings

_MOUNT = "Trials need --out on storage that every node mounts."

Keep = Callable[[Job, Validation, Path], None]
"""What a trial does once trained: store what is wanted of it in the given folder."""


def check_nodes(ledger: Ledger, storage: str | None) -> None:
    out = ledger.folder.parent
    preflight.check_storage(Storage(str(out)), _MOUNT)
    if storage:
        preflight.check_storage(Storage.for_run(storage, out))
    if not ledger.reached_mlflow:
        preflight.check_tracking(tracking_uri())


def measure_of(inputs: Inputs) -> str:
    """The name of what trials are compared on."""
    return "score" if any(record.spans is not None for record in inputs.records) else "micro_f1"


@dataclass
class _Live:
    result: Result
    run: Run
    earlier_seconds: float
    training: bool = False
    summary: str = ""
    outcome: str = "pruned"
    """Tune ends a trial that has reported no other outcome only when the scheduler says so."""


@dataclass
class Trials(tune.Callback):
    """Runs what `propose` gives until it gives None. Tune calls the `on_*` methods in this process."""

    ledger: Ledger
    parent: Run
    fixed: Settings
    propose: Callable[[], Settings | None]
    on_result: Callable[[Result], None] = lambda _: None
    _live: dict[str, _Live] = field(default_factory=dict)
    _show: Callable[[int], None] = lambda _: None
    _interruption: Interruption = field(default_factory=Interruption)

    def run(
        self,
        inputs: Inputs,
        thresholds: list[float] | None,
        keep: Keep,
        plan: Plan,
        scratch: Path,
        prune: bool,
        total: int | None,
    ) -> None:
        self._stop_file, self._measure = scratch / "stop", measure_of(inputs)
        shared = {"inputs": inputs, "thresholds": thresholds, "keep": keep, "plan": plan, "stop_file": self._stop_file}
        # The clock runs only while training is on real data alone, so the artificial half costs a trial nothing.
        asha = ASHAScheduler(time_attr="second_half_percent", max_t=100, grace_period=20, reduction_factor=2)
        os.environ.update(
            TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1", TUNE_DISABLE_SIGINT_HANDLER="1", RAY_CHDIR_TO_TRIAL_DIR="0"
        )
        # Tune logs and stores a trial's own arguments, so these, which may hold credentials, go with the shared ones.
        trainable = tune.with_parameters(_trial, fixed=self.fixed, storage=self.ledger.storage, **shared)
        restarts = build_config("finetune", {"strategy": "li"} | self.fixed).restarts
        tuner = tune.Tuner(
            tune.with_resources(trainable, {"cpu": plan.cpus, "gpu": plan.gpus}),
            tune_config=tune.TuneConfig(
                metric="score",
                mode="max",
                search_alg=_Proposer(self._begin),
                scheduler=asha if prune else None,
                num_samples=-1,
                max_concurrent_trials=plan.count,
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(
                name="tune",
                storage_path=str(scratch),
                callbacks=[self],
                failure_config=tune.FailureConfig(max_failures=restarts),
                verbose=0,
            ),
        )
        self._interruption.deferred = True
        try:
            with self._interruption.watch(), progress("Sweeping", total, "trials") as self._show:
                self._show(len(self.ledger.results))
                tuner.fit()
        finally:
            if self._interruption.wanted():
                say(f"Stopped. {HOW_TO_CONTINUE}")
                raise Stopped

    def __reduce__(self) -> Any:
        # Tune pickles its callbacks for a kind of restart that the ledger replaces.
        return tune.Callback, ()

    def _begin(self, trial_id: str) -> dict[str, Any] | None:
        if self._interruption.wanted() or (settings := self.propose()) is None:
            return None
        result = self.ledger.open(settings)
        folder = self.ledger.folder_of(result)
        if done := Checkpoints(self.ledger.storage_of(result), None).latest().real_done:
            say(f"Trial {result.number} goes on from its checkpoint at batch {done:,}.")
        run = self.parent.child(f"trial {result.number}", folder / METRICS_FILE)
        run.log(params=build_config("finetune", self.fixed | settings).model_dump(exclude={"threshold"}))
        self._live[trial_id] = _Live(result, run, result.seconds)
        return {"settings": json.dumps(settings), "folder": str(folder)}

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        if self._interruption.wanted():
            self._stop_file.touch()
            # Those that are still setting up have nothing to save.
            if self._live and not any(live.training for live in self._live.values()):
                raise Stopped

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any) -> None:
        live = self._live[trial.trial_id]
        entry, live.training, live.summary = live.result, True, result["summary"]
        entry.score, entry.threshold, entry.error = result["score"], result["threshold"], result.get("error", "")
        entry.seconds = live.earlier_seconds + result["time_total_s"]
        if "outcome" in result:
            live.outcome = result["outcome"]
        elif result["curves"]:
            entry.epochs = result["epochs"]
            live.run.log(result["curves"], round(entry.epochs))
        else:
            live.run.rewind(int(result["epochs"]))
        self.ledger.note(entry)

    def on_trial_recover(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        live = self._live[trial.trial_id]
        live.training, live.earlier_seconds = False, live.result.seconds
        say(f"Trial {live.result.number} was lost, and is taken up again from its last checkpoint.")

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._end(trial, self._live[trial.trial_id].outcome)

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._live[trial.trial_id].result.error = redact(str(trial.get_error()).strip().splitlines()[-1])
        self._end(trial, "interrupted" if self._interruption.wanted() else "failed")

    def _end(self, trial: Any, state: str) -> None:
        live = self._live.pop(trial.trial_id)
        entry, run = live.result, live.run
        if state == "interrupted":
            run.end(state)
            return
        entry.state = state
        self.ledger.close(entry)
        run.log(
            {} if state == "failed" else {f"best_{self._measure}": entry.score}, params={"threshold": entry.threshold}
        )
        if entry.error:
            run.log(error=entry.error[:500])
        run.end(state)
        self.on_result(entry)
        outcome = entry.error or f"validation {live.summary}"
        say(f"Trial {entry.number} {state} ({', '.join(f'{k}={v}' for k, v in entry.settings.items())}): {outcome}")
        self._show(len(self.ledger.results))


class _Proposer(Searcher):
    def __init__(self, begin: Callable[[str], dict[str, Any] | None]) -> None:
        super().__init__(metric="score", mode="max")
        self._begin = begin

    def suggest(self, trial_id: str) -> Any:
        return self._begin(trial_id) or Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """`Trials` hears of it."""

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_begin": None}


def _trial(
    arguments: dict[str, str],
    fixed: Settings,
    storage: Storage,
    inputs: Inputs,
    thresholds: list[float] | None,
    keep: Keep,
    plan: Plan,
    stop_file: Path,
) -> None:
    keep_freed_memory()
    torch.set_num_threads(plan.threads())
    folder, config = Path(arguments["folder"]), build_config("finetune", fixed | json.loads(arguments["settings"]))
    status: dict[str, Any] = {"score": 0.0, "threshold": None, "summary": "", "second_half_percent": 0}
    curves: dict[str, float] = {}

    def report(event: Event) -> None:
        best = event.best if isinstance(event, Started) else event
        if isinstance(best, Validation) and best.weights:
            status.update(score=best.score, threshold=best.threshold, summary=summary_with_threshold(best))
        epochs = event.real_done / stream.batches_per_epoch
        if isinstance(event, Started):
            tune.report(status | {"epochs": epochs, "curves": {}})
            return
        curves.update(event.metrics)
        if isinstance(event, Saved) and event.over and event.real_done < stream.real_batches:
            status["summary"] += f", stopped early after {epochs:.3g} epochs"
        if isinstance(event, Validation):
            # A trial that has done all its training has nothing to save by being pruned.
            percent = max(0, 200 * event.real_done / stream.real_batches - 100) % 100
            tune.report(status | {"epochs": epochs, "curves": dict(curves), "second_half_percent": percent})
            curves.clear()

    # Tune takes a trial up again if it raises, which is of no use for these.
    try:
        if not folder.exists():
            raise UserError(f"A trial cannot see {folder}. {_MOUNT}")
        os.chdir(folder)  # A node that joins on this machine would delete the job's working folder.
        job = Job(config, inputs, thresholds=thresholds)
        stream = job.stream()
        checkpoints = Checkpoints(storage / folder.name, config.checkpoint_seconds, stop_file.exists)
        with explain_memory(config):
            job.place(choose_device("cuda" if plan.gpus else "cpu"))
            keep(job, train_here(job, report, checkpoints), folder)
        outcome = {"outcome": "finished"}
    except Stopped:
        outcome = {"outcome": "interrupted"}
    except UserError as error:
        outcome = {"outcome": "failed", "error": str(error)}
    tune.report(status | outcome)
