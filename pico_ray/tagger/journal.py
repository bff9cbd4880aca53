"""The tags found so far, kept so that an interrupted `tag` can go on."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pico_ray.formats.writers.entries import Tags
from pico_ray.runtime.resume import RunFile


class Journal:
    """A line of JSON for each group of records.

    Scores depend very slightly on which texts share a batch, so a run goes on only from the end of a whole group.
    """

    def __init__(self, path: Path, run_file: RunFile, settings: dict[str, Any], data: dict[str, str]) -> None:
        """Keep the tags that are there if they are of these settings and data."""
        self.path, self.groups, self.records, self._size = path, 0, 0, 0
        for line, length in self._lines():
            self._size += length
            if isinstance(line, list):
                self.groups, self.records = self.groups + 1, self.records + len(line)
            elif not run_file.continued:
                # At format 1, the first line says what the tags depend on.
                run_file.adopt({key: line.get(key) for key in settings}, {key: line.get(key) for key in data})
        if not self.groups:
            run_file.withdraw()
        run_file.check(settings, data)
        if not run_file.continued:
            path.unlink(missing_ok=True)
            self.groups = self.records = self._size = 0
        run_file.write()

    def append(self, tags: list[Tags]) -> None:
        with self.path.open("ab") as file:
            file.truncate(self._size)  # A kill may have left half a line.
            self._size += file.write(json.dumps(tags).encode() + b"\n")
        self.groups, self.records = self.groups + 1, self.records + len(tags)

    def __iter__(self) -> Iterator[Tags]:
        for line, _ in self._lines():
            if isinstance(line, list):
                yield from line

    def _lines(self) -> Iterator[tuple[Any, int]]:
        """With their lengths, up to the first that a crash has damaged."""
        with contextlib.suppress(FileNotFoundError, ValueError), self.path.open("rb") as file:
            for line in file:
                if line.endswith(b"\n"):
                    yield json.loads(line), len(line)
