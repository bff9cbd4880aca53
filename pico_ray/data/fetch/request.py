"""What `fetch` was asked for."""

from dataclasses import dataclass
from pathlib import Path

from pico_ray.runtime.output_dir import OutputDir


@dataclass(frozen=True)
class Request:
    out: Path
    abstracts: int
    trials: int
    query: str
    mirror: str | None
    overwrite: bool

    @property
    def work(self) -> OutputDir:
        """For all that is unfinished, which another request replaces. It is hidden, so no command takes it for data."""
        return OutputDir(self.out / ".fetch", overwrite=True)
