"""Proposing a sweep's trials, with Tune's Optuna search."""

import itertools
import math
import time
from typing import Any

import optuna
from ray.tune.search import Searcher
from ray.tune.search.optuna import OptunaSearch

from pico_ray.config import Settings
from pico_ray.tuning.ledger import Ledger
from pico_ray.tuning.space import Dimension, Space
from pico_ray.tuning.trial import trial_config

_TRIES_FOR_NEW_SETTINGS = 50
_WHOLE_NUMBERS = (
    *("epochs", "batch_size", "trainable_layers", "window", "patience", "seed"),
    *("validate_every", "validation_limit"),
)


class _Sampler(optuna.samplers.TPESampler):
    """While `exploring` it draws at random, since TPE would keep proposing the best settings that it knows."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed=seed, n_startup_trials=6)
        self.exploring, self._random = False, optuna.samplers.RandomSampler(seed + 1)

    def infer_relative_search_space(self, study: optuna.Study, trial: optuna.trial.FrozenTrial) -> dict[str, Any]:
        return {} if self.exploring else super().infer_relative_search_space(study, trial)

    def sample_independent(self, *args: Any, **options: Any) -> Any:
        sample = self._random.sample_independent if self.exploring else super().sample_independent
        return sample(*args, **options)


class Search(OptunaSearch):
    """It knows the ledger's trials, proposes no settings twice, lets `grid` values take turns, and keeps the budget."""

    def __init__(self, space: Space, ledger: Ledger, defaults: Settings | None = None) -> None:
        """`defaults` are tried first. They may lie outside the space, so Optuna does not hear of them."""
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._sweep, self._ledger, self._defaults = space, ledger, defaults
        self._unfinished = list(ledger.unfinished.values())
        self._begun = len(ledger.results)
        self._deadline = time.monotonic() + 60 * (space.minutes or math.inf)
        self._tried = [trial.settings for trial in (*ledger.results, *self._unfinished)]
        proposed = [settings for settings in self._tried if settings != defaults]
        lists = {key: d.values for key, d in space.searched.items() if d.grid or space.search == "grid"}
        self._grid = [dict(zip(lists, row, strict=True)) for row in itertools.product(*lists.values())]
        self._turn = len(proposed)
        self._from_grid: Settings = {}
        self._proposals: dict[str, str] = {}
        """By the id of a trial, that of the proposal which it took."""
        self._draws = _Sampler(space.base.seed + len(ledger.results))
        super().__init__(self._define, "score", "max", points_to_evaluate=proposed, sampler=self._draws)
        for result in ledger.results:
            if result.settings != defaults:
                super().suggest(f"earlier {result.number}")
                super().on_trial_complete(f"earlier {result.number}", {"score": result.score})

    def suggest(self, trial_id: str) -> Any:
        if self._begun >= (self._sweep.budget or math.inf):
            return Searcher.FINISHED
        self._begun += 1
        if self._unfinished:
            trial = self._unfinished.pop(0)
            if trial.settings != self._defaults:
                super().suggest(trial_id)  # It is the next of `points_to_evaluate`.
                self._proposals[trial_id] = trial_id
            return {"trial": trial_config(trial)}
        if self._begun > 1 and time.monotonic() > self._deadline:
            return Searcher.FINISHED
        untried_defaults = self._defaults is not None and self._defaults not in self._tried
        settings = self._defaults if untried_defaults else self._new_settings(trial_id)
        if settings is None:
            return Searcher.FINISHED
        self._tried.append(settings)
        return {"trial": trial_config(self._ledger.open(settings))}

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        """Optuna needs only the last score, since pruning is the scheduler's."""

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        if trial_id in self._proposals:
            super().on_trial_complete(self._proposals[trial_id], result, error)

    def save(self, checkpoint_path: str) -> None:
        """The ledger is the search's state."""

    def __reduce__(self) -> Any:
        # Tune also pickles its searcher to a file, where the storage's credentials must not go.
        return Searcher, ()

    def _new_settings(self, trial_id: str) -> Settings | None:
        tries = 1 if self._sweep.search == "grid" else _TRIES_FOR_NEW_SETTINGS
        for _ in self._grid:
            self._from_grid = self._grid[self._turn % len(self._grid)]
            self._turn += 1
            for attempt in range(tries):
                proposal, self._draws.exploring = f"{trial_id} {self._turn} {attempt}", attempt > 0
                settings: Settings = super().suggest(proposal)
                if settings not in self._tried:
                    self._proposals[trial_id] = proposal
                    return settings
                # The sampler learns nothing from a trial that has failed.
                super().on_trial_complete(proposal, error=True)
        return None

    def _define(self, trial: optuna.Trial) -> Settings:
        def pick(key: str, dimension: Dimension) -> Any:
            if key in self._from_grid:
                return self._from_grid[key]
            if not dimension.bounds:
                return trial.suggest_categorical(key, dimension.values)
            low, high = dimension.bounds
            if key in _WHOLE_NUMBERS:
                return trial.suggest_int(key, int(low), int(high), log=bool(dimension.loguniform))
            return float(f"{trial.suggest_float(key, low, high, log=bool(dimension.loguniform)):.3g}")

        return self._sweep.settle(pick)
