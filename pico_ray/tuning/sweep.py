"""`sweep`: search a space, and keep the best tagger."""

import csv
import functools
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import yaml

from pico_ray.console import say, waiting
from pico_ray.errors import UserError
from pico_ray.runtime import cluster, placement
from pico_ray.runtime.files import explain_write_errors, open_text, replacing, write_bytes
from pico_ray.runtime.output_dir import OutputDir
from pico_ray.runtime.paths import TAGGER_FILE
from pico_ray.runtime.tracking import Run, how_to_open, start_run
from pico_ray.tagger.mlflow_model import log_model
from pico_ray.training.calibration import calibrate
from pico_ray.training.inputs import Inputs
from pico_ray.training.job import Job
from pico_ray.training.runs import choose_encoder, located
from pico_ray.training.validation import Validation
from pico_ray.tuning.ledger import Ledger, Result
from pico_ray.tuning.migration import adopt_ledger_1, hash_of_data
from pico_ray.tuning.plots import plot_setting
from pico_ray.tuning.search import Search
from pico_ray.tuning.space import Space
from pico_ray.tuning.trial import Shared
from pico_ray.tuning.trials import Trials, check_nodes, measure_of, share_work

_WEIGHTS = "weights.safetensors"
_DECIDE_FOLDS = {"head", "ranker", "trainable_layers"}
"""Where these vary, some trials have only the first fold held out, so all are compared on that one."""


def sweep(space: Space, inputs: Inputs, out: OutputDir) -> None:
    base = located(space.base)
    run_file = out.resume(base.storage)
    adopt_ledger_1(out, run_file, space.config, space.search, space.space, hash_of_data(inputs))
    dimensions = {key: dimension.model_dump(exclude_defaults=True) for key, dimension in space.space.items()}
    asked = {"search": space.search, "space": dimensions, "strategy": space.config.get("strategy")}
    run_file.check({"command": "sweep"} | base.model_dump(exclude={"encoder"}) | asked)
    with cluster.connect(base.workers):
        plan = placement.acquire(base, base.workers, space.budget)
        fixed = space.config | {"encoder": choose_encoder(base, plan.gpus > 0).encoder}
        strategies = space.space["strategy"].values if "strategy" in space.space else [base.strategy]
        job = share_work(fixed, inputs, strategies)
        run_file.check({"encoder": fixed["encoder"]}, job.fingerprints(inputs))
        check_nodes(out.path, run_file)
        ledger = Ledger(out.path, run_file)
        with start_run(base.experiment, f"sweep {out.path.name}", run_file.mlflow_run) as parent:
            run_file.write(parent.id)
            parent.log(params={"data_fingerprint": job.data.fingerprint}, stage="sweep", out=str(out.path))
            parent.attach_yaml(space.model_dump(mode="json", exclude_defaults=True), "space.yaml")
            # A sweep of format 1 must go on as it began, or its trials could not be compared.
            defaults = space.defaults if run_file.format > 1 and space.budget != 1 else None
            every_fold = not space.space.keys() & _DECIDE_FOLDS
            finish = functools.partial(_finish_trial, every_fold) if run_file.format > 1 else _keep_weights
            shared = Shared(fixed, inputs, ledger, plan, finish, space.thresholds, defaults)
            trials = Trials(shared, parent, out.scratch, functools.partial(_drop_beaten_weights, ledger))
            trials.run_search(Search(space, ledger, defaults), space.budget, space.prune)
            _conclude(space, shared, parent, out)
    run_file.remove()
    say(how_to_open())


def _finish_trial(every_fold: bool, job: Job, best: Validation, folder: Path) -> Validation:
    return calibrate(job, _keep_weights(job, best, folder), every_fold).result


def _keep_weights(job: Job, best: Validation, folder: Path) -> Validation:
    with explain_write_errors(folder):
        write_bytes(folder / _WEIGHTS, safetensors.torch.save(best.weights or {}))
    return best


def _drop_beaten_weights(ledger: Ledger) -> None:
    for beaten in ledger.leaderboard()[1:]:
        (ledger.folder_of(beaten.number) / _WEIGHTS).unlink(missing_ok=True)


def _conclude(space: Space, shared: Shared, parent: Run, out: OutputDir) -> None:
    board = shared.ledger.leaderboard()
    best, tagger, plots = board[0], out.scratch / "tagger", out.scratch / "plots"
    if best.state != "finished":
        cause = next((result.error for result in board if result.error), "all were pruned")
        raise UserError(f"No trial finished: {cause}")
    say(f"Trial {best.number} won; building its tagger.")
    config = shared.config(best.settings)
    plots.mkdir()
    with waiting("Building the tagger"):
        build = functools.partial(_build, shared, best, tagger, plots)
        result = placement.run_alone(shared.plan, config.wait_minutes, build)

    chosen = config.model_dump(exclude={"workers", "gpus_per_worker"})
    if space.thresholds:
        chosen |= {"threshold": result.threshold, "vary_threshold": True}
    write_bytes(out.path / "best_config.yaml", yaml.safe_dump(chosen, sort_keys=False).encode())
    measure = measure_of(shared.inputs)
    rows = [_row(entry, space, measure) for entry in board]
    with replacing(out.path / "leaderboard.csv") as partial, open_text(partial) as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    for name in ("best_config.yaml", "leaderboard.csv"):
        parent.attach(out.path / name)
    for key, dimension in space.space.items():
        plot_setting(key, measure, rows, bool(dimension.loguniform)).savefig(plots / f"{key}.png")
    for plot in sorted(plots.iterdir()):
        parent.attach(plot, "plots")
    final = {f"final_{name}": value for name, value in result.metrics.items()}
    parent.log(final | {f"best_{measure}": best.score}, best_trial=str(best.number))
    uris: list[str] = []
    parent.call(lambda: uris.append(log_model(parent, tagger)))
    parent.flush()
    # The tagger arrives last, since it marks the sweep as finished.
    with out.commit(TAGGER_FILE) as staging:
        for path in tagger.iterdir():
            path.rename(staging / path.name)
    parent.log(params={key: chosen[key] for key in space.space})
    say(f"Saved {out.path}: validation {result.summary_with_threshold}.")
    say(f"MLflow model: {uris[0]}" if uris else f"MLflow has no model of it; `pico-ray share {out.path}` logs one.")


def _build(shared: Shared, best: Result, tagger: Path, plots: Path) -> Validation:
    job = Job(shared.config(best.settings), shared.inputs, thresholds=shared.thresholds)
    job.place(torch.device("cuda" if shared.plan.gpus else "cpu"))
    weights = safetensors.torch.load_file(shared.ledger.folder_of(best.number) / _WEIGHTS)
    calibration = calibrate(job, Validation(0, {}, best.threshold or 0.0, weights))
    job.tagger.save(tagger)
    calibration.draw(job.tagger, plots)
    return calibration.result


def _row(result: Result, space: Space, measure: str) -> dict[str, Any]:
    settings = {key: result.settings.get(key) for key in space.searched} | {"threshold": result.threshold}
    score = None if result.state == "failed" else round(result.score, 4)
    effort = {"epochs": result.epochs, "seconds": round(result.seconds, 1)}
    return {"trial": result.number, "state": result.state, measure: score} | settings | effort
