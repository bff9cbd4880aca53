"""The queue of calls to MLflow, which outlasts an outage of its store."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from pico_ray.console import say
from pico_ray.errors import redact

_SECONDS_BETWEEN_TRIES = 10


class Outbox:
    """Makes calls in order. While `probe` fails, the store is down, and they wait."""

    def __init__(self, probe: Callable[[], Any]) -> None:
        self._probe = probe
        self._calls: deque[Callable[[], Any]] = deque()
        self._changed, self._failures, self._closed = threading.Condition(), 0, False
        threading.Thread(target=self._work, daemon=True).start()

    def send(self, call: Callable[[], Any]) -> None:
        with self._changed:
            self._calls.append(call)
            if len(self._calls) == 1:
                self._changed.notify_all()

    def flush(self) -> bool:
        """Wait until all calls are made, or the store is found to be down. Returns whether they were."""
        with self._changed:
            failures = self._failures
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._calls or self._failures > failures)
            return not self._calls

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _work(self) -> None:
        down = False
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._calls or self._closed)
                if self._closed:
                    return
            # The first failure may be the last of an outage, so only a second is the call's own fault.
            error = _failure(self._calls[0])
            was_down, down = down, bool(error and _failure(self._probe))
            if error and not down:
                error = _failure(self._calls[0])
            with contextlib.suppress(OSError):
                if down != was_down:
                    say("MLflow does not answer; its entries are kept until it does." if down else "MLflow is back.")
                if error and not down:
                    say(f"MLflow refused an entry: {error}")
            with self._changed:
                self._failures += down
                if not down:
                    self._calls.popleft()
                self._changed.notify_all()
                if down:
                    self._changed.wait(_SECONDS_BETWEEN_TRIES)


def _failure(call: Callable[[], Any]) -> str | None:
    try:
        call()
    except Exception as error:  # Each store raises its own client's errors.
        return redact(f"{str(error).strip() or type(error).__name__}".splitlines()[0])
    return None
