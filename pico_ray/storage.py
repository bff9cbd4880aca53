"""A folder on disk or in an object store, through which nodes share checkpoints and training data."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pyarrow.fs import FileSelector, FileSystem, LocalFileSystem

from pico_ray.errors import UserError, redact
from pico_ray.paths import output_path, replacing, run_format

_SUFFIX_FILE = ".storage"


@dataclass(frozen=True)
class Storage:
    """It travels as its location, so that each node connects with its own credentials."""

    location: str = field(repr=False)
    inner: str = ""

    @classmethod
    def for_run(cls, setting: str | None, out: Path) -> "Storage":
        """`out` itself, or else a folder that is its alone in the storage that the setting names."""
        return cls._root(setting) / (_stem(out) + _suffix(out)) if setting else cls(str(out))

    @classmethod
    def namesakes(cls, setting: str, out: Path) -> list["Storage"]:
        """The folders of runs whose --out had the same path, on another machine or before it was lost."""
        root, own = cls._root(setting), _stem(out) + _suffix(out)
        return [root / name for name in root.names() if name.startswith(_stem(out)) and name != own]

    @staticmethod
    def release(out: Path) -> None:
        """The next run in `out` gets a new folder."""
        (out / _SUFFIX_FILE).unlink(missing_ok=True)

    @classmethod
    def _root(cls, setting: str) -> "Storage":
        return cls(setting if "://" in setting else str(output_path(setting)))

    def __truediv__(self, name: str) -> "Storage":
        return Storage(self.location, f"{self.inner}/{name}")

    def __str__(self) -> str:
        return redact(self.location).replace("***@", "").partition("?")[0].rstrip("/") + self.inner

    def names(self) -> list[str]:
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
            if not isinstance(filesystem, LocalFileSystem):
                with filesystem.open_output_stream(f"{folder}/{name}", compression=None) as stream:
                    stream.write(content)
                return
            filesystem.create_dir(folder)
            # Several nodes may write one file at the same time.
            partial = Path(folder, f"{name}.{os.urandom(4).hex()}.partial")
            try:
                with partial.open("wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
                partial.replace(Path(folder, name))
            finally:
                partial.unlink(missing_ok=True)

    def remove(self, name: str) -> None:
        with self._opened("delete from") as (filesystem, folder), contextlib.suppress(FileNotFoundError):
            filesystem.delete_file(f"{folder}/{name}")

    def clear(self) -> None:
        with self._opened("delete from") as (filesystem, folder), contextlib.suppress(FileNotFoundError):
            filesystem.delete_dir(folder)

    @contextlib.contextmanager
    def _opened(self, verb: str) -> Iterator[tuple[FileSystem, str]]:
        try:
            filesystem, root = _connect(self.location)
            yield filesystem, root.rstrip("/") + self.inner
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot {verb} {self}: {str(error).splitlines()[0].rstrip('.')}.") from None


def _stem(out: Path) -> str:
    return f"{out.name}-{hashlib.sha256(bytes(out)).hexdigest()[:8]}"


def _suffix(out: Path) -> str:
    """Two machines may have an --out of one path, so each draws a suffix and keeps it there."""
    file = out / _SUFFIX_FILE
    if not file.exists():
        # What 0.2.0 began has its checkpoints in a folder without one.
        begun = run_format(out) == 1 or any(out.glob("trials/*/running.json"))
        suffix = "" if begun else f"-{os.urandom(4).hex()}"
        with replacing(file) as temporary:
            temporary.write_text(suffix, encoding="ascii")
    return file.read_text(encoding="ascii")


@functools.cache
def _connect(location: str) -> tuple[FileSystem, str]:
    return FileSystem.from_uri(location) if "://" in location else (LocalFileSystem(), location)
