"""A folder on disk or in an object store, through which nodes share checkpoints and training data."""

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pico_ray.errors import UserError, redact
from pico_ray.runtime.files import write_bytes
from pico_ray.runtime.hashing import fingerprint

_SUFFIX_FILE = ".storage"


@dataclass(frozen=True)
class Storage:
    """It travels as its location, so that each node connects with its own credentials."""

    location: str = field(repr=False)
    inner: str = ""

    def __truediv__(self, name: str) -> Storage:
        return Storage(self.location, f"{self.inner}/{name}")

    def __str__(self) -> str:
        return redact(self.location).replace("***@", "").partition("?")[0].rstrip("/") + self.inner

    def names(self) -> list[str]:
        from pyarrow.fs import FileSelector

        with self._opened("list") as (filesystem, folder):
            return sorted(info.base_name for info in filesystem.get_file_info(FileSelector(folder, True)))

    def exists(self, name: str) -> bool:
        with self._opened("read") as (filesystem, folder):
            return bool(filesystem.get_file_info(f"{folder}/{name}").is_file)

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        with self._opened("read") as (filesystem, folder), filesystem.open_input_file(f"{folder}/{name}") as file:
            if end is None:
                end = file.size()
            if len(content := bytes(file.read_at(end - start, start))) < end - start:
                raise OSError(f"{name} is cut short")
            return content

    def write(self, name: str, content: bytes) -> None:
        """The file appears whole or not at all, as an object in a store does by itself."""
        with self._opened("write to") as (filesystem, folder):
            if filesystem.type_name == "local":
                write_bytes(Path(folder, name), content)
            else:
                with filesystem.open_output_stream(f"{folder}/{name}", compression=None) as stream:
                    stream.write(content)

    def remove(self, name: str) -> None:
        with self._opened("delete from") as (filesystem, folder), contextlib.suppress(FileNotFoundError):
            filesystem.delete_file(f"{folder}/{name}")

    def clear(self) -> None:
        with self._opened("delete from") as (filesystem, folder), contextlib.suppress(FileNotFoundError):
            filesystem.delete_dir(folder)

    @contextlib.contextmanager
    def _opened(self, verb: str) -> Iterator[tuple[Any, str]]:
        try:
            filesystem, root = _connect(self.location)
            yield filesystem, root.rstrip("/") + self.inner
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot {verb} {self}: {str(error).splitlines()[0].rstrip('.')}.") from None


def run_folder(setting: str | None, out: Path, run_format: int) -> Storage:
    """`out` itself, or else a folder that is its alone in the storage that the setting names."""
    if not setting:
        return Storage(str(out))
    # Two machines may have an --out of one path, so each draws a suffix and keeps it there. Format 1 has none.
    file = out / _SUFFIX_FILE
    if not file.exists():
        write_bytes(file, f"-{os.urandom(4).hex()}".encode() if run_format > 1 else b"")
    return Storage(setting) / (_stem(out) + file.read_text(encoding="ascii"))


def namesake_folders(setting: str, out: Path) -> list[Storage]:
    """The folders of all runs whose --out has this path, on any machine."""
    root = Storage(setting)
    return [root / name for name in root.names() if name.startswith(_stem(out))]


def release_folder(out: Path) -> None:
    """The next run in `out` gets a new folder."""
    (out / _SUFFIX_FILE).unlink(missing_ok=True)


def _stem(out: Path) -> str:
    return f"{out.name}-{fingerprint([bytes(out)], 8)}"


@functools.cache
def _connect(location: str) -> tuple[Any, str]:
    from pyarrow.fs import FileSystem, LocalFileSystem  # Not at the top, since tagging does without pyarrow.

    return FileSystem.from_uri(location) if "://" in location else (LocalFileSystem(), location)
