"""What people see: messages and progress on the terminal, and everything else in a log file."""

import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from pico_ray.errors import redact

_SECONDS_BETWEEN_LINES = 15
_SECONDS_OF_SILENCE = 20
_terminal: TextIO | None = None
_activities: list[Activity] = []
_last_shown = time.monotonic()
_bar: Progress | None = None


def say(message: str) -> None:
    global _last_shown
    message, _last_shown = redact(message), time.monotonic()
    if _bar:
        _bar.console.print(message, markup=False, highlight=False, emoji=False, soft_wrap=True)
    else:
        print(message, file=_terminal or sys.stderr, flush=True)


class Activity:
    """What a command is busy with."""

    def __init__(self, title: str) -> None:
        self.change(title)

    def change(self, title: str) -> None:
        self.title, self.since = title, time.monotonic()


@contextlib.contextmanager
def waiting(title: str) -> Iterator[Activity]:
    """Say what the innermost such block is busy with, whenever nothing else has been shown for a while."""
    activity, over = Activity(title), threading.Event()

    def remind() -> None:
        while not over.wait(1):
            if _activities[-1:] == [activity] and time.monotonic() - _last_shown > _SECONDS_OF_SILENCE:
                seconds = time.monotonic() - activity.since
                say(f"{activity.title} ({duration(seconds)} so far)." if seconds >= 1 else f"{activity.title}.")

    reminder = threading.Thread(target=remind, daemon=True)
    _activities.append(activity)
    reminder.start()
    try:
        yield activity
    finally:
        over.set()
        reminder.join()
        _activities.remove(activity)


@contextlib.contextmanager
def noise_to(log: Path) -> Iterator[None]:
    """Send what libraries print, from C and child processes too, to `log`. `say` and `progress` still show."""
    global _terminal

    def point(targets: list[int]) -> None:
        for number, stream in enumerate((sys.stdout, sys.stderr)):
            with contextlib.suppress(OSError):  # On a full disk, the error that says so must still reach the terminal.
                stream.flush()
            os.dup2(targets[number], number + 1)

    def redacted_record(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        record = make_record(*arguments, **keywords)
        with contextlib.suppress(TypeError, ValueError):  # Logging has its own answer to a malformed call.
            record.msg, record.args = redact(record.getMessage()), ()
        if record.exc_info:
            record.exc_text = redact(logging.Formatter().formatException(record.exc_info))
        return record

    make_record = logging.getLogRecordFactory()
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as file, open(os.dup(1), "wb") as output, open(os.dup(2), "w", errors="replace") as _terminal:
        point([file.fileno(), file.fileno()])
        logging.setLogRecordFactory(redacted_record)
        try:
            yield
        finally:
            logging.setLogRecordFactory(make_record)
            point([output.fileno(), _terminal.fileno()])
            _terminal = None


@contextlib.contextmanager
def progress(title: str, total: int | None, unit: str) -> Iterator[Callable[..., None]]:
    """Yield a function of the number done so far, and a note. Without a terminal, it prints a line now and then.

    After an update that is `starting`, the rate counts anew from the next one.
    """
    global _bar
    console, outer = Console(file=_terminal or sys.stderr), _bar
    columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TextColumn("{task.fields[status]}"))
    bar = outer or Progress(*columns, console=console, redirect_stdout=False, redirect_stderr=False, transient=True)
    task = bar.add_task(title, total=total, status="")
    printed = time.monotonic()
    first: tuple[float, int] | None = None

    def update(done: int, note: str = "", starting: bool = False) -> None:
        global _last_shown
        nonlocal printed, first
        # The rate counts from the first update, because what comes before it is mostly start-up.
        now = time.monotonic()
        first = first or (now, done)
        rate = (done - first[1]) / max(now - first[0], 1e-9)
        if starting:
            first, rate = None, 0
        status = f"{rate:,.3g} {unit}/s" if rate < 100 else f"{rate:,.0f} {unit}/s"
        status += f", {duration((total - done) / rate)} left" if total and rate else ""
        status = f"{note}, {status}" if note else status
        bar.update(task, completed=done, status=status if rate else note)
        if console.is_terminal:
            _last_shown = now
        elif rate and now - printed > _SECONDS_BETWEEN_LINES:
            printed = now
            say(f"{title}: {done:,}{f' of {total:,}' if total else ''} {unit}, {status}")

    with bar if console.is_terminal and not outer else contextlib.nullcontext():
        _bar = bar if console.is_terminal else None
        try:
            yield update
        finally:
            bar.remove_task(task)
            _bar = outer


@contextlib.contextmanager
def counting[Item](title: str, records: Iterable[Item], total: int | None = None) -> Iterator[Iterator[Item]]:
    """The records, with a progress bar that moves as they are taken."""

    def counted() -> Iterator[Item]:
        for number, record in enumerate(records):
            if not number % 256:
                update(number)
            yield record

    with progress(title, total, "records") as update:
        yield counted()


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
