"""How a command that can be continued takes a signal to stop."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any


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
