"""The record on disk of a sweep's trials.

Tune's own `restore` would not do. Its state is a pickle, which runs code and need not open with another Ray; it is a
snapshot, so a kill can lose a finished trial; and it allows neither another budget nor more rows.
"""

import json
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

from pico_ray.config import Settings
from pico_ray.console import say
from pico_ray.runtime.files import write_json
from pico_ray.runtime.paths import CHECKPOINT_FOLDER, TRIALS_FOLDER
from pico_ray.runtime.resume import RunFile
from pico_ray.runtime.storage import Storage

_RUNNING, _RESULT = "running.json", "result.json"


@dataclass
class Result:
    number: int
    settings: Settings
    state: str = "running"
    score: float = 0.0
    threshold: float | None = None
    epochs: float = 0.0
    seconds: float = 0.0
    error: str = ""


class Ledger:
    """A folder per trial. A trial is over once its result.json is there, so even a hard kill loses no finished one."""

    def __init__(self, out: Path, run_file: RunFile) -> None:
        """The trials that are there are kept if `run_file` has found them to be of the same data and settings."""
        self.folder, self._storage = out / TRIALS_FOLDER, run_file.storage / TRIALS_FOLDER
        if not run_file.continued:
            shutil.rmtree(self.folder, ignore_errors=True)
        self.results = [result for result in self._read(_RESULT) if result.state != "failed"]
        running = (trial for trial in self._read(_RUNNING) if not (self.folder_of(trial.number) / _RESULT).exists())
        self.unfinished = {trial.number: trial for trial in running}
        self._last = max((int(path.name) for path in self.folder.glob("[0-9]*")), default=0)
        if self.results:
            say(f"Resuming after {len(self.results)} trials.")

    def open(self, settings: Settings) -> Result:
        """The unfinished trial with these settings, or else a new one."""
        for trial in self.unfinished.values():
            if trial.settings == settings:
                return trial
        self._last += 1
        trial = self.unfinished[self._last] = Result(self._last, settings)
        self.storage_of(trial.number).clear()
        self.note(trial)
        return trial

    def note(self, trial: Result) -> None:
        write_json(self.folder_of(trial.number) / _RUNNING, asdict(trial))

    def close(self, trial: Result) -> None:
        write_json(self.folder_of(trial.number) / _RESULT, asdict(trial))
        (self.folder_of(trial.number) / _RUNNING).unlink()
        (self.storage_of(trial.number) / CHECKPOINT_FOLDER).clear()
        self.results.append(self.unfinished.pop(trial.number))

    def folder_of(self, number: int) -> Path:
        return self.folder / f"{number:04}"

    def storage_of(self, number: int) -> Storage:
        """Where its checkpoints go."""
        return self._storage / self.folder_of(number).name

    def leaderboard(self) -> list[Result]:
        return sorted(self.results, key=lambda result: (result.state != "finished", -result.score, result.number))

    def _read(self, name: str) -> list[Result]:
        return [Result(**json.loads(path.read_bytes())) for path in sorted(self.folder.glob(f"*/{name}"))]
