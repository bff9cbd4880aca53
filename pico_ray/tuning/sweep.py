"""`sweep`: search a space, and keep the best tagger."""

import csv
import functools
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import yaml
from safetensors.torch import load_file, save_file

from pico_ray import cluster, placement
from pico_ray.config import Config, build_config
from pico_ray.console import say, waiting
from pico_ray.errors import UserError
from pico_ray.paths import move_tagger
from pico_ray.tracking import Run, how_to_open
from pico_ray.training.inputs import Inputs
from pico_ray.training.job import Job
from pico_ray.training.runs import choose_encoder, fingerprints, summary_with_threshold
from pico_ray.training.unfinished import RunFile
from pico_ray.training.validation import Validation
from pico_ray.tuning.ledger import Ledger, Result
from pico_ray.tuning.plots import plot_setting
from pico_ray.tuning.space import Search, Settings, Space
from pico_ray.tuning.trials import Trials, check_nodes, measure_of

DEFAULT_TRIALS = 20
_WEIGHTS = "weights.safetensors"


def sweep(space: Space, inputs: Inputs, out: Path, scratch: Path, overwrite: bool) -> None:
    base = space.base.located()
    budget = space.trials or (None if space.minutes or space.search == "grid" else DEFAULT_TRIALS)
    deadline = time.monotonic() + 60 * (space.minutes or float("inf"))
    run_file = RunFile(out, base.storage, overwrite)
    dimensions = {key: dimension.model_dump(exclude_defaults=True) for key, dimension in space.space.items()}
    asked = {"search": space.search, "space": dimensions, "strategy": space.config.get("strategy")}
    run_file.check({"command": "sweep"} | base.model_dump(exclude={"encoder"}) | asked)
    with cluster.connect(base.workers):
        plan = placement.acquire(base, base.workers, budget)
        fixed = space.config | {"encoder": choose_encoder(base, plan.gpus > 0).encoder}
        strategies = space.space["strategy"].values if "strategy" in space.space else [base.strategy]
        job = share_work(fixed, inputs, strategies)
        run_file.check({"encoder": fixed["encoder"]}, fingerprints(job, inputs))
        identity = space.search, space.space, inputs.fingerprint()
        ledger = Ledger(out, space.config, overwrite, *identity, same=run_file.continued)
        check_nodes(ledger, base.storage)
        with ledger.parent_run(base.experiment, f"sweep {out.name}") as parent:
            run_file.write()
            parent.log(params={"data_fingerprint": job.data.fingerprint}, stage="sweep", out=str(out))
            parent.attach_yaml(space.model_dump(mode="json", exclude_defaults=True), "space.yaml")
            trials = Trials(ledger, parent, fixed, *_search(space, base.seed, ledger, budget, deadline))
            trials.run(inputs, space.thresholds, _keep_weights, plan, scratch, space.prune, budget)
            _conclude(space, inputs, fixed, ledger, parent, plan, out, scratch)
    run_file.remove()
    say(how_to_open())


def _search(
    space: Space, seed: int, ledger: Ledger, budget: int | None, deadline: float
) -> tuple[Callable[[], Settings | None], Callable[[Result], None]]:
    """What proposes each trial's settings, first those of the unfinished ones, and what learns of its result."""
    search, begun = Search(space, seed + len(ledger.results)), len(ledger.results)
    for result in ledger.results:
        search.tell(result.settings, result.score)
    unfinished = [trial.settings for trial in ledger.unfinished]
    for settings in unfinished:
        search.take_up(settings)

    def propose() -> Settings | None:
        nonlocal begun
        begun += 1
        if begun > (budget or begun):
            return None
        if unfinished:
            return unfinished.pop(0)
        return search.ask() if begun == 1 or time.monotonic() < deadline else None

    def learn(result: Result) -> None:
        search.tell(result.settings, result.score)
        for beaten in _leaderboard(ledger)[1:]:
            (ledger.folder_of(beaten) / _WEIGHTS).unlink(missing_ok=True)

    return propose, learn


def share_work(fixed: Settings, inputs: Inputs, strategies: Sequence[str]) -> Job:
    """Set up one job here. That finds bad data early, and leaves tokens and synonyms in `inputs` for all trials."""
    strategy = "lis" if set(strategies) - {"none", "li"} else "li"
    job = Job(build_config("finetune", fixed | {"strategy": strategy}), inputs)
    say(job.data.summary())
    return job


def _keep_weights(job: Job, best: Validation, folder: Path) -> None:
    save_file(best.weights or {}, folder / _WEIGHTS)


def _leaderboard(ledger: Ledger) -> list[Result]:
    return sorted(ledger.results, key=lambda result: (result.state != "finished", -result.score, result.number))


def _conclude(
    space: Space,
    inputs: Inputs,
    fixed: Settings,
    ledger: Ledger,
    parent: Run,
    plan: placement.Plan,
    out: Path,
    scratch: Path,
) -> None:
    # Not at the top: `tracking` must be the first to import MLflow, to turn its telemetry off.
    from pico_ray.serving import log_model

    board = _leaderboard(ledger)
    best = board[0]
    if best.state != "finished":
        raise UserError(
            f"No trial finished: {next((result.error for result in board if result.error), 'all were pruned')}"
        )
    (scratch / "plots").mkdir()
    say(f"Trial {best.number} won; building its tagger.")
    config = build_config("finetune", fixed | best.settings)
    weights = ledger.folder_of(best) / _WEIGHTS
    build = functools.partial(
        _build, config, inputs, space.thresholds, weights, best, scratch / "tagger", plan.gpus > 0
    )
    with waiting("Building the tagger"):
        result = placement.run_alone(plan, config.wait_minutes, build)

    chosen = config.model_dump(exclude={"workers", "gpus_per_worker"}) | (
        {"threshold": result.threshold} if space.thresholds else {}
    )
    (out / "best_config.yaml").write_text(yaml.safe_dump(chosen, sort_keys=False), encoding="utf-8")
    measure = measure_of(inputs)
    rows = [_row(entry, space, measure) for entry in board]
    with (out / "leaderboard.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    for name in ("best_config.yaml", "leaderboard.csv"):
        parent.attach(out / name)
    for key, dimension in space.space.items():
        plot_setting(key, measure, rows, bool(dimension.loguniform)).savefig(scratch / "plots" / f"{key}.png")
    for plot in sorted((scratch / "plots").glob("*")):
        parent.attach(plot, "plots")
    final = {f"final_{name}": value for name, value in result.metrics.items()}
    parent.log(final | {f"best_{measure}": best.score}, best_trial=str(best.number))
    uris: list[str] = []
    parent.call(lambda: uris.append(log_model(parent, scratch / "tagger")))
    parent.flush()
    # The tagger arrives last, since it marks the sweep as finished.
    move_tagger(scratch / "tagger", out)
    parent.log(params={key: chosen[key] for key in space.space})
    say(f"Saved {out}: validation {summary_with_threshold(result)}.")
    say(f"MLflow model: {uris[0]}" if uris else f"MLflow has no model of it; `pico-ray share {out}` logs one.")


def _build(
    config: Config, inputs: Inputs, thresholds: list[float] | None, weights: Path, best: Result, out: Path, gpu: bool
) -> Validation:
    job = Job(config, inputs, thresholds=thresholds)
    job.place(torch.device("cuda" if gpu else "cpu"))
    result = job.finish(Validation(0, {"validation_micro_f1": best.score}, best.threshold or 0.0, load_file(weights)))
    job.tagger.save(out)
    job.plots(out.with_name("plots"))
    return Validation(0, result.metrics, result.threshold)


def _row(result: Result, space: Space, measure: str) -> dict[str, Any]:
    settings = {key: result.settings.get(key) for key in space.searched} | {"threshold": result.threshold}
    score = None if result.state == "failed" else round(result.score, 4)
    effort = {"epochs": result.epochs, "seconds": round(result.seconds, 1)}
    return {"trial": result.number, "state": result.state, measure: score} | settings | effort
