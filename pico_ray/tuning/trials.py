"""Running jobs as Ray Tune trials, each with a nested MLflow run and an entry in the ledger."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.schedulers import ASHAScheduler

from pico_ray.config import Settings, build_config
from pico_ray.console import progress, say
from pico_ray.errors import redact
from pico_ray.runtime import preflight
from pico_ray.runtime.interruption import Interruption
from pico_ray.runtime.paths import METRICS_FILE
from pico_ray.runtime.resume import HOW_TO_CONTINUE, RunFile
from pico_ray.runtime.storage import Storage
from pico_ray.runtime.tracking import Run, tracking_uri
from pico_ray.training.inputs import Inputs
from pico_ray.training.job import Job
from pico_ray.training.loop import Stopped
from pico_ray.tuning.ledger import Result
from pico_ray.tuning.search import Search
from pico_ray.tuning.trial import MOUNT_ADVICE, Shared, run_trial, trial_config


def check_nodes(out: Path, run_file: RunFile) -> None:
    mounted = Storage(str(out))
    preflight.check_storage(mounted, MOUNT_ADVICE)
    if run_file.storage != mounted:
        preflight.check_storage(run_file.storage)
    if not run_file.mlflow_run:
        preflight.check_tracking(tracking_uri())


def share_work(settings: Settings, inputs: Inputs, strategies: Iterable[str]) -> Job:
    """Set up one job here. That finds bad data early, and leaves tokens and synonyms in `inputs` for all trials."""
    strategy = "lis" if set(strategies) - {"none", "li"} else "li"
    job = Job(build_config("finetune", settings | {"strategy": strategy}), inputs)
    say(job.data.summary())
    return job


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


class Trials(tune.Callback, tune.Stopper):
    """Tune calls it in this process: to tell it of each trial, and to ask whether to stop."""

    def __init__(
        self, shared: Shared, parent: Run, scratch: Path, after_each: Callable[[], None] | None = None
    ) -> None:
        self._shared, self._ledger, self._parent, self._after_each = shared, shared.ledger, parent, after_each
        self._scratch, self._stop_file = scratch, scratch / "stop"
        self._live: dict[str, _Live] = {}
        self._interruption = Interruption()

    def run_each(self, settings: list[Settings]) -> None:
        trials = [trial_config(self._ledger.open(each)) for each in settings]
        self._fit(len(self._ledger.results) + len(trials), {"trial": tune.grid_search(trials)})

    def run_search(self, search: Search, budget: int | None, prune: bool) -> None:
        # The clock runs only while training is on real data alone, so the artificial half costs a trial nothing.
        asha = ASHAScheduler(time_attr="second_half_percent", max_t=100, grace_period=20, reduction_factor=2)
        self._fit(budget, {}, search_alg=search, scheduler=asha if prune else None, num_samples=-1)

    def __reduce__(self) -> Any:
        # Tune pickles its callbacks and its stopper for its own restore.
        return tune.Callback, ()

    def _fit(self, total: int | None, param_space: dict[str, Any], **tuning: Any) -> None:
        os.environ.update(
            TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1", TUNE_DISABLE_SIGINT_HANDLER="1", RAY_CHDIR_TO_TRIAL_DIR="0"
        )
        shared, plan = self._shared, self._shared.plan
        trainable = tune.with_parameters(run_trial, shared=shared, stop_file=self._stop_file)
        tuner = tune.Tuner(
            tune.with_resources(trainable, {"cpu": plan.cpus, "gpu": plan.gpus}),
            param_space=param_space,
            tune_config=tune.TuneConfig(
                metric="score",
                mode="max",
                max_concurrent_trials=plan.count,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
                **tuning,
            ),
            run_config=tune.RunConfig(
                name="tune",
                storage_path=str(self._scratch),
                callbacks=[self],
                stop=self,
                failure_config=tune.FailureConfig(max_failures=shared.config({"strategy": "li"}).restarts),
                verbose=0,
            ),
        )
        self._interruption.deferred = True
        try:
            with self._interruption.watch(), progress("Sweeping", total, "trials") as self._show:
                self._show(len(self._ledger.results))
                tuner.fit()
        finally:
            if self._interruption.wanted():
                say(f"Stopped. {HOW_TO_CONTINUE}")
                raise Stopped

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        """After a signal, once the trials have taken their checkpoints. Those that are still setting up have none."""
        if not self._interruption.wanted():
            return False
        self._stop_file.touch()
        return not any(live.training for live in self._live.values())

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._follow(trial)

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any) -> None:
        live = self._follow(trial)
        entry, live.training, live.summary = live.result, True, result["summary"]
        entry.score, entry.threshold, entry.error = result["score"], result["threshold"], result.get("error", "")
        entry.seconds = live.earlier_seconds + result["time_total_s"]
        if "outcome" in result:
            live.outcome = result["outcome"]
        elif "curves" in result:
            entry.epochs = result["epochs"]
            live.run.log(result["curves"], round(entry.epochs))
        else:
            live.run.rewind(int(result["epochs"]))
            if result["first_step"]:
                say(f"Trial {entry.number} goes on from its checkpoint at batch {result['first_step']:,}.")
        self._ledger.note(entry)

    def on_trial_recover(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        live = self._follow(trial)
        live.training, live.earlier_seconds = False, live.result.seconds
        say(f"Trial {live.result.number} was lost, and is taken up again from its last checkpoint.")

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._end(trial, self._follow(trial).outcome)

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._follow(trial).result.error = redact(str(trial.get_error()).strip().splitlines()[-1])
        self._end(trial, "interrupted" if self._interruption.wanted() else "failed")

    def _follow(self, trial: Any) -> _Live:
        """Its MLflow run begins with the first news of it."""
        if trial.trial_id not in self._live:
            entry = self._ledger.unfinished[trial.config["trial"]["number"]]
            run = self._parent.child(f"trial {entry.number}", self._ledger.folder_of(entry.number) / METRICS_FILE)
            run.log(params=self._shared.config(entry.settings).model_dump(exclude={"threshold"}))
            self._live[trial.trial_id] = _Live(entry, run, entry.seconds)
        return self._live[trial.trial_id]

    def _end(self, trial: Any, state: str) -> None:
        live = self._live.pop(trial.trial_id)
        entry, run = live.result, live.run
        if state == "interrupted":
            run.end(state)
            return
        entry.state = state
        self._ledger.close(entry)
        metrics = {} if state == "failed" else {f"best_{measure_of(self._shared.inputs)}": entry.score}
        run.log(metrics, params={"threshold": entry.threshold})
        if entry.error:
            run.log(error=entry.error[:500])
        run.end(state)
        if self._after_each:
            self._after_each()
        outcome = entry.error or f"validation {live.summary}"
        say(f"Trial {entry.number} {state} ({', '.join(f'{k}={v}' for k, v in entry.settings.items())}): {outcome}")
        self._show(len(self._ledger.results))
