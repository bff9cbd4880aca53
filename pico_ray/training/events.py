"""What the loop reports. Workers send these to the command as plain values, without any weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pico_ray.training.validation import Validation


@dataclass(frozen=True)
class Started:
    """Training starts, or starts again, from here. What was reported beyond it no longer counts."""

    step: int
    best: Validation | None = None


@dataclass(frozen=True)
class Progress:
    step: int
    metrics: dict[str, float]
    validating: bool = False
    """A validation comes next."""


@dataclass(frozen=True)
class Saved:
    """A checkpoint is on storage."""

    step: int
    metrics: dict[str, float]
    over: bool
    best_at: int | None
    """The batch of its best weights."""


Event = Started | Progress | Validation | Saved
Report = Callable[[Event], None]

_KINDS: dict[str, Callable[..., Event]] = {kind.__name__: kind for kind in (Started, Progress, Validation, Saved)}


def as_plain(event: Event) -> dict[str, Any]:
    fields = {name: value for name, value in vars(event).items() if name not in ("best", "weights")}
    return {"event": type(event).__name__, "fields": fields}


def from_plain(message: dict[str, Any]) -> Event:
    return _KINDS[message["event"]](**message["fields"])


def activity_after(event: Event) -> str:
    """What to tell a user who hears nothing more for a while."""
    return "Validating" if isinstance(event, Progress) and event.validating else "Taking a training step"
