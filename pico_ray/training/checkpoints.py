"""Checkpoints: one safetensors file each, named after its batch and its checksum, that suits any number of workers."""

import contextlib
import json
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import safetensors.torch
import torch

from pico_ray.console import say
from pico_ray.errors import UserError
from pico_ray.runtime.hashing import checksum
from pico_ray.runtime.paths import CHECKPOINT_FOLDER
from pico_ray.runtime.storage import Storage
from pico_ray.training.engines import part_of
from pico_ray.training.validation import Validation, Weights

FORMAT = 1
_STORED_STEP = "real_done"
_KEPT = 2
_NAME = re.compile(r"batch-\d+\.[0-9a-f]{8}\.safetensors")
_SHORTEST_SECONDS = 30
_TIME_SHARE = 0.01
_ASSUMED_BYTES_PER_SECOND = 2e8


@dataclass
class State:
    """All that the loop needs to go on. The order of batches, the rates and the random state follow from it."""

    step: int = 0
    best: Validation | None = None
    stale: int = 0
    """Validations since the best."""
    skipped: int = 0
    """Updates in a row that were skipped, since their loss was not finite."""
    over: bool = False
    engine: Weights | None = None
    """Weights and the optimiser's state, in a checkpoint of training that is not over."""


class Checkpoints:
    """Those of one run. `stop_wanted` tells the loop to take one now, and stop."""

    def __init__(self, run: Storage, seconds: float | None, stop_wanted: Callable[[], bool] = lambda: False) -> None:
        self.run, self.stop_wanted = run, stop_wanted
        self._folder, self._seconds = run / CHECKPOINT_FOLDER, seconds
        self._since = self._cost = 0.0

    def start_clock(self, size_bytes: int) -> None:
        self._since, self._cost = time.monotonic(), size_bytes / _ASSUMED_BYTES_PER_SECOND

    def due(self) -> bool:
        seconds = max(_SHORTEST_SECONDS, self._cost / _TIME_SHARE) if self._seconds is None else self._seconds
        return time.monotonic() - self._since >= seconds

    def save(self, state: State, gathering_seconds: float = 0.0) -> None:
        started, content = time.monotonic(), _encode(state)
        name = f"batch-{state.step:09}.{checksum(content)}.safetensors"
        try:
            self._folder.write(name, content)
        except UserError as error:
            raise UserError(f"{error} Put that right, and the same command goes on from its last checkpoint.") from None
        self.clear(keep=[name, *[other for other in self.names() if other != name][1 - _KEPT :]])
        self._since = time.monotonic()
        self._cost = self._since - started + gathering_seconds

    def latest(self) -> State:
        """The state in the newest sound checkpoint, or else that at the start."""
        for name in reversed(self.names()):
            content = self._folder.read(name)
            if checksum(content) == name.split(".")[1]:
                return _decode(content, f"{self._folder}/{name}")
            say(f"The checkpoint {self._folder}/{name} is damaged, so it is passed over.")
            self._folder.remove(name)
        return State()

    def copy_from(self, other: Checkpoints) -> None:
        for name in other.names():
            # Its owner may be running, and have deleted it since.
            with contextlib.suppress(UserError):
                self._folder.write(name, other._folder.read(name))

    def names(self) -> list[str]:
        """Oldest first."""
        return [name for name in self._folder.names() if _NAME.fullmatch(name)]

    def clear(self, keep: list[str] | None = None) -> None:
        """Delete checkpoints, and what a killed writer left of one."""
        for name in self._folder.names():
            if _NAME.search(name) and name not in (keep or ()):
                self._folder.remove(name)


def _encode(state: State) -> bytes:
    parts = {"engine": state.engine, "best": state.best and state.best.weights}
    tensors = {
        f"{part}/{name}": tensor.contiguous()
        for part, weights in parts.items()
        if weights
        for name, tensor in weights.items()
    }
    best = state.best and _renamed(vars(state.best), "step", _STORED_STEP) | {"weights": None}
    fields = json.dumps(
        {"format": FORMAT} | _renamed(vars(state), "step", _STORED_STEP) | {"engine": None, "best": best}
    )
    return safetensors.torch.save(tensors | {"state": torch.frombuffer(bytearray(fields.encode()), dtype=torch.uint8)})


def _decode(content: bytes, name: str) -> State:
    tensors = safetensors.torch.load(content)
    fields = json.loads(tensors["state"].numpy().tobytes())
    if (version := fields.pop("format")) > FORMAT:
        raise UserError(f"{name} has checkpoint format {version}, which needs a newer pico-ray.")
    state = State(**_renamed(fields, _STORED_STEP, "step"))
    state.engine = part_of(tensors, "engine")
    if best := fields["best"]:
        state.best = replace(Validation(**_renamed(best, _STORED_STEP, "step")), weights=part_of(tensors, "best"))
    return state


def _renamed(fields: dict[str, Any], old: str, new: str) -> dict[str, Any]:
    return {new if key == old else key: value for key, value in fields.items()}
