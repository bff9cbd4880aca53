"""Finding input files, on disk or in an object store."""

import contextlib
import glob
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO

import fsspec
from fsspec.implementations.arrow import ArrowFSWrapper
from pyarrow.fs import FileSystem

from pico_ray.errors import UserError

_SUFFIXES = (".jsonl", ".ndjson", ".parquet", ".xml")
_NLM_NAME = re.compile(r"(pubmed|medline)\d+n\d+\.xml")


@dataclass(frozen=True)
class Source:
    name: str
    """For messages."""
    filesystem: fsspec.AbstractFileSystem
    path: str

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.path.lower().removesuffix(".gz")).suffix

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        compression = "gzip" if self.path.lower().endswith(".gz") else None
        try:
            with self.filesystem.open(self.path, "rb", compression=compression) as file:
                yield file
        except (OSError, EOFError, zlib.error) as error:
            raise UserError(f"{self.name} cannot be read: {error}.") from None


def find_sources(patterns: Iterable[str]) -> list[Source]:
    """Files in the order given, and by name within a folder or glob. NLM's numbered files go by their numbers."""
    found = {source.path: source for pattern in patterns for source in _expand(str(pattern))}
    sources = list(found.values())
    if all(_NLM_NAME.match(PurePosixPath(path).name) for path in found):
        sources.sort(key=lambda source: PurePosixPath(source.path).name)
    return sources


def _expand(pattern: str) -> list[Source]:
    if "://" in pattern:
        # pyarrow brings its own S3 and GCS clients, and finds a file system from the part before any wildcard.
        location, wildcard = re.fullmatch(r"(.*?)((?:/[^/]*[*\[].*)?)", pattern, re.DOTALL).groups()  # type: ignore[union-attr]
        try:
            store, path = FileSystem.from_uri(location)
        except (OSError, ValueError) as error:
            raise UserError(f"{pattern} cannot be opened: {error}.") from None
        filesystem, path, scheme = ArrowFSWrapper(store), path + wildcard, pattern.split("://")[0] + "://"
    else:
        filesystem, path, scheme = fsspec.filesystem("file"), os.path.abspath(os.path.expanduser(pattern)), ""
    if filesystem.isfile(path):
        return [Source(pattern, filesystem, path)]
    matches = filesystem.glob(path) if glob.has_magic(path) and not filesystem.exists(path) else [path]
    if not matches or not filesystem.exists(matches[0]):
        raise UserError(f"{pattern} does not exist.")
    sources = [
        source
        for match in sorted(matches)
        for file in sorted(filesystem.find(match))
        if _holds_records(
            source := Source(scheme + file, filesystem, file), file.removeprefix(match.rpartition("/")[0])
        )
    ]
    if not sources:
        raise UserError(f"{pattern} holds no {', '.join(_SUFFIXES)} files.")
    return sources


def _holds_records(source: Source, relative_path: str) -> bool:
    *folders, name = relative_path.strip("/").split("/")
    hidden = any(part.startswith(".") for part in (*folders[1:], name))
    return source.suffix in _SUFFIXES and not hidden and not (folders and name.startswith("vocabulary."))
