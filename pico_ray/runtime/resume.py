"""What an unfinished command was asked to do, so that only the same command continues it.

Training, sweeps, experiments, `tag` and `fetch` all keep this record. Beside it each keeps what it has done so far:
checkpoints, trials, tags or pages.
"""

import contextlib
import functools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pico_ray.config import RESOURCES
from pico_ray.errors import UserError
from pico_ray.runtime.files import read_manifest, write_json
from pico_ray.runtime.paths import EXPERIMENTS_FILE, LEDGER_1_FILE, RUN_FILE, output_path
from pico_ray.runtime.storage import Storage, namesake_folders, release_folder, run_folder

FORMAT = 2
HOW_TO_CONTINUE = "The same command continues it."


class RunFile:
    """It stands in --out until the command has finished. A copy in `storage` outlives the loss of that folder."""

    def __init__(self, path: Path, overwrite: bool, storage: str | None = None) -> None:
        self._path, self._overwrite = path, overwrite
        self._storage = storage if not storage or "://" in storage else str(output_path(storage))
        self._earlier: dict[str, Any] = {}
        try:
            self._earlier = read_manifest(path, "run", FORMAT) if path.exists() else {}
        except UserError:
            if not overwrite:
                raise
        self._now: dict[str, Any] = {"settings": {}, "data": {}}
        self.format: int = self._earlier.get("format", FORMAT)
        """A run keeps the format that it began with."""
        self.mlflow_run: str | None = self._earlier.get("mlflow_run")

    @functools.cached_property
    def storage(self) -> Storage:
        """Where its checkpoints go."""
        return run_folder(self._storage, self._path.parent, self.format)

    @property
    def continued(self) -> bool:
        """Whether all that `check` was given agrees with an unfinished run."""
        return bool(self._earlier)

    def adopt(self, settings: Mapping[str, Any], data: Mapping[str, str], mlflow_run: str | None = None) -> None:
        """Continue a run of format 1 that keeps this record in a file of its own."""
        self._earlier = {"format": 1, "settings": dict(settings), "data": dict(data)}
        self.format, self.mlflow_run = 1, mlflow_run

    def check(self, settings: Mapping[str, Any] = {}, data: Mapping[str, str] = {}) -> None:
        """Refuse what differs from the unfinished run, or with `overwrite` give that run up. `data` has hashes."""
        decisive = {key: value for key, value in settings.items() if key not in RESOURCES}
        decisive["storage"] = str(self.storage) if self._storage else None
        self._now["settings"] |= json.loads(json.dumps(decisive))
        self._now["data"] |= data
        if not self._earlier or not (differences := self._differences(self._earlier)):
            return
        if not self._overwrite:
            # Another command has other defaults, which are not worth naming.
            named = differences[:1] if differences[0].startswith("command ") else differences
            raise UserError(
                f"{self._path.parent} holds an unfinished run with other data or settings: {'; '.join(named)}. "
                "Go back to those to continue it, give another --out, or add --overwrite."
            )
        self._earlier, self.format, self.mlflow_run = {}, FORMAT, None

    def namesakes(self) -> Iterator[tuple[Storage, int]]:
        """The other folders in `storage` that hold this very run, each with its format."""
        if not self._storage:
            return
        for folder in namesake_folders(self._storage, self._path.parent):
            with contextlib.suppress(UserError, ValueError):
                theirs = json.loads(folder.read(RUN_FILE))
                del theirs["settings"]["storage"]
                if folder != self.storage and theirs["format"] <= FORMAT and not self._differences(theirs):
                    yield folder, theirs["format"]

    def write(self, mlflow_run: str | None = None) -> None:
        parts = {part: self._earlier.get(part, {}) | now for part, now in self._now.items()}
        write_json(self._path, {"format": self.format, **parts, "mlflow_run": mlflow_run})
        if self._storage:
            self.storage.write(RUN_FILE, self._path.read_bytes())

    def withdraw(self) -> None:
        """There is nothing to continue. The shuffled data stays, for the next try."""
        if self._storage:
            self.storage.remove(RUN_FILE)
        self._path.unlink(missing_ok=True)
        self._earlier, self.format = {}, FORMAT

    def remove(self) -> None:
        """The run is over."""
        if self._storage:
            self.storage.clear()
        self._path.unlink(missing_ok=True)
        release_folder(self._path.parent)

    def _differences(self, then: dict[str, Any]) -> list[str]:
        settings = then["settings"]
        if then["format"] == 1 and (settings.get("command"), settings.get("patience")) == ("pretrain", 5):
            settings = {key: value for key, value in settings.items() if key != "patience"}  # It was the default.
        # A setting that a later release adds is no difference.
        changed_settings = [
            f"{key} was {_shown(settings[key])} and is now {_shown(value)}"
            for key, value in self._now["settings"].items()
            if settings.get(key, value) != value
        ]
        changed_data = [
            f"the {part} changed" for part, now in self._now["data"].items() if then["data"].get(part, now) != now
        ]
        return changed_settings + changed_data


def begun_at_format_1(out: Path) -> bool:
    for name in (RUN_FILE, EXPERIMENTS_FILE):
        with contextlib.suppress(UserError):
            return bool(read_manifest(out / name, "run", FORMAT)["format"] == 1)
    return (out / LEDGER_1_FILE).exists()


def _shown(value: Any) -> str:
    return "unset" if value is None else str(value)
