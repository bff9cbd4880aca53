"""One input file, and its bytes."""

import contextlib
import io
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import fsspec
import numpy as np
from isal import igzip, isal_zlib

from pico_ray.errors import UserError
from pico_ray.formats.text import not_text
from pico_ray.records import Original

MAX_RECORD_BYTES = 20_000_000


class Row(NamedTuple):
    """What a reader finds of one record."""

    place: str
    value: Any
    """A row of the record format, or the ValueError that says why there is none."""
    original: Original | None = None
    raw: str = ""


class Stream(io.BufferedIOBase):
    """Bytes that know their line, and that stop when one record has taken too many of them."""

    def __init__(self, file: Any) -> None:
        self.file, self.line, self._record_bytes = file, 1, 0

    def readable(self) -> bool:
        return True

    def read(self, size: int | None = -1) -> bytes:
        data = self.file.read(MAX_RECORD_BYTES + 1 if size is None or not 0 <= size <= MAX_RECORD_BYTES else size)
        self._record_bytes += len(data)
        if self._record_bytes > MAX_RECORD_BYTES:
            raise ValueError(f"a record takes more than the limit of {MAX_RECORD_BYTES // 10**6} MB")
        self.line += int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))  # Quicker than bytes.count.
        return data

    read1 = read

    def next_record(self) -> None:
        self._record_bytes = 0


@dataclass(frozen=True)
class Source:
    name: str
    """For messages. It holds no credentials."""
    filesystem: fsspec.AbstractFileSystem
    path: str
    """A file, or the folder of an EBM-NLP release."""
    part: str = ""
    """The part of that release which the user named."""

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.path.lower().removesuffix(".gz")).suffix

    @property
    def is_local(self) -> bool:
        return "file" in self.filesystem.protocol

    def size(self) -> int:
        return self.filesystem.size(self.path) or 0

    def stamps(self) -> list[str]:
        """What changes when the content does: the size and times of each file that is read for it."""
        paths = [self.path, self.with_suffix(".txt").path] if self.suffix == ".ann" else [self.path]
        files = {name: info for path in paths for name, info in self.filesystem.find(path, detail=True).items()}
        keys = ("size", "mtime", "created")
        return [f"{name} {self.part} {[info.get(key) for key in keys]}" for name, info in sorted(files.items())]

    def with_suffix(self, suffix: str) -> Source:
        name, path = (text.removesuffix(PurePosixPath(self.path).suffix) + suffix for text in (self.name, self.path))
        return Source(name, self.filesystem, path)

    @contextlib.contextmanager
    def open(self) -> Iterator[Stream]:
        """Unzips as needed. A failure in the block, or a ValueError, becomes a UserError with the line reached."""
        stream = None
        try:
            with self.filesystem.open(self.path, "rb") as file:
                zipped = file.read(2) == b"\x1f\x8b"
                file.seek(0)
                yield (stream := Stream(igzip.IGzipFile(fileobj=file, mode="rb") if zipped else file))
        except (OSError, EOFError, zlib.error, isal_zlib.error) as error:  # type: ignore[misc]
            where = f" beyond line {stream.line}" if stream and stream.line > 1 else ""
            cause = "it is cut short" if isinstance(error, EOFError) else str(error).rstrip(".")
            raise UserError(f"{self.name} cannot be read{where}: {cause}.") from None
        except ValueError as error:
            line, cause = stream.line if stream else 1, str(error).rstrip(".")
            if isinstance(error, UnicodeDecodeError):
                line, cause = line - error.object.count(b"\n", error.start), not_text(error.encoding)
            raise UserError(f"{self.name}, line {line}: {cause}.") from None

    def head(self) -> bytes:
        with self.open() as stream:
            return stream.read(1 << 16)
