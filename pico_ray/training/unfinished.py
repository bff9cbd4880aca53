"""Commands that can be continued: what an unfinished one was asked to do, and how it takes a signal to stop."""

import contextlib
import hashlib
import json
import signal
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pico_ray.config import RESOURCES
from pico_ray.errors import UserError
from pico_ray.paths import RUN_FILE, read_manifest, write_json
from pico_ray.storage import Storage

FORMAT = 2
HOW_TO_CONTINUE = "The same command continues it."


class RunFile:
    """It stands in --out until the command has finished. A copy in `storage` outlives the loss of that folder."""

    def __init__(self, out: Path, storage: str | None, overwrite: bool) -> None:
        self._path, self._storage, self._overwrite = out / RUN_FILE, storage, overwrite
        self._copy = Storage.for_run(storage, out) if storage else None
        self._earlier: dict[str, Any] = {}
        try:
            self._earlier = read_manifest(self._path, "training run", FORMAT) if self._path.exists() else {}
        except UserError:
            if not overwrite:
                raise
        self._now: dict[str, Any] = {"settings": {}, "data": {}}
        self.format: int = self._earlier.get("format", FORMAT)
        """A run keeps the format that it began with."""

    @property
    def continued(self) -> bool:
        """Whether all that `check` was given agrees with an unfinished run."""
        return bool(self._earlier)

    @property
    def mlflow_run(self) -> str | None:
        return self._earlier.get("mlflow_run")

    def check(self, settings: Mapping[str, Any] = {}, data: Mapping[str, str] = {}) -> None:
        """Refuse what differs from the unfinished run, or with `overwrite` give that run up."""
        decisive = {key: value for key, value in settings.items() if key not in RESOURCES}
        self._now["settings"] |= json.loads(json.dumps(decisive | {"storage": self._copy and str(self._copy)}))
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
        self._earlier, self.format = {}, FORMAT

    def namesakes(self) -> Iterator[tuple[Storage, int]]:
        """The other folders in `storage` that hold this very run, each with its format."""
        for folder in Storage.namesakes(self._storage, self._path.parent) if self._storage else ():
            with contextlib.suppress(UserError, ValueError):
                theirs = json.loads(folder.read(RUN_FILE))
                del theirs["settings"]["storage"]
                if theirs["format"] <= FORMAT and not self._differences(theirs):
                    yield folder, theirs["format"]

    def write(self, mlflow_run: str | None = None) -> None:
        write_json(self._path, {"format": self.format, **self._now, "mlflow_run": mlflow_run})
        if self._copy:
            self._copy.write(RUN_FILE, self._path.read_bytes())

    def withdraw(self) -> None:
        """There is nothing to continue. The shuffled data stays, for the next try."""
        if self._copy:
            self._copy.remove(RUN_FILE)
        self._path.unlink(missing_ok=True)

    def remove(self) -> None:
        """The run is over."""
        if self._copy:
            self._copy.clear()
        self._path.unlink(missing_ok=True)
        Storage.release(self._path.parent)

    def _differences(self, then: dict[str, Any]) -> list[str]:
        settings = then["settings"]
        if then["format"] == 1 and (settings.get("command"), settings.get("patience")) == ("pretrain", 5):
            settings = {key: value for key, value in settings.items() if key != "patience"}  # It was the default.
        # A setting that a later release adds is no difference.
        return [
            f"{key} was {_shown(settings[key])} and is now {_shown(value)}"
            for key, value in self._now["settings"].items()
            if settings.get(key, value) != value
        ] + [f"the {part} changed" for part, now in self._now["data"].items() if then["data"].get(part, now) != now]


def _shown(value: Any) -> str:
    return "unset" if value is None else str(value)


def digest(items: Iterable[Any]) -> str:
    """A fingerprint of plain values."""
    total = hashlib.sha256()
    for item in items:
        total.update(repr(item).encode())
    return total.hexdigest()[:16]


class Interruption:
    """SIGTERM and Ctrl-C. While `deferred` they only set `wanted`, so that a checkpoint can be taken first."""

    def __init__(self) -> None:
        self.deferred = False
        self._at: float | None = None

    def wanted(self) -> bool:
        return self._at is not None

    def seconds_since(self) -> float:
        return 0.0 if self._at is None else time.monotonic() - self._at

    @contextlib.contextmanager
    def watch(self) -> Iterator[None]:
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        earlier = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def _receive(self, number: int, frame: Any) -> None:
        # A second Ctrl-C will not wait. But `timeout` and others send one signal twice, by id and to the group.
        again, self._at = self.seconds_since(), self._at or time.monotonic()
        if (not self.deferred and not 0 < again < 1) or (number == signal.SIGINT and again >= 1):
            raise KeyboardInterrupt
