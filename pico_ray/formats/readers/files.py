"""Finding input files, on disk, in an object store or on standard input."""

import atexit
import functools
import glob
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import PurePosixPath

import fsspec

from pico_ray.console import say
from pico_ray.errors import UserError, redact
from pico_ray.formats.readers.ebm_nlp import is_release
from pico_ray.formats.readers.formats import FORMATS, PLAIN_TEXT, format_of
from pico_ray.formats.readers.source import Source
from pico_ray.formats.text import decode

_NOT_RECORDS = re.compile(r"(vocabulary|bad-records)\.|corpus\.json$|(readme|licen[cs]e)\b|~\$", re.IGNORECASE)
_JSON_RECORD = re.compile(r'"(text|title|abstract|abstractText|protocolSection)"\s*:', re.IGNORECASE)
_NLM_NAME = re.compile(r"(pubmed|medline)\d+n\d+\.xml")

note = functools.cache(say)
"""Says a thing once, however often the files are read."""


def find_sources(patterns: Iterable[str]) -> list[Source]:
    """Files in the order given, and by name within a folder or glob. NLM's numbered files go by their numbers."""
    found = (_brat_annotations(source) for pattern in patterns for source in _expand(str(pattern)))
    sources = list({(source.path, source.part): source for source in found}.values())
    if all(_NLM_NAME.match(PurePosixPath(source.path).name) for source in sources):
        sources.sort(key=lambda source: PurePosixPath(source.path).name)
    return sources


def _brat_annotations(source: Source) -> Source:
    """A brat document is two files, of which the annotations stand for both."""
    if source.suffix == ".txt" and source.filesystem.isfile((annotations := source.with_suffix(".ann")).path):
        return annotations
    return source


def _expand(pattern: str) -> list[Source]:
    pattern, part = re.fullmatch(r"(.*?)(?:#(train|test|test/gold|test/crowd))?", pattern, re.DOTALL).groups("")  # type: ignore[union-attr]
    name = redact(pattern)
    try:
        filesystem, path = _locate(pattern)
        if filesystem.isfile(path):
            return [Source("standard input" if name == "-" else name, filesystem, path, part)]
        matches = filesystem.glob(path) if glob.has_magic(path) and not filesystem.exists(path) else [path]
        if not matches or not filesystem.exists(matches[0]):
            raise UserError(f"{name} does not exist.")
        paths = [
            file
            for match in sorted(matches)
            if not PurePosixPath(match).name.startswith(".") or filesystem.isdir(match)
            for file in sorted(_walk(filesystem, match))
        ]
    except (OSError, ValueError) as error:
        # pyarrow's messages quote pieces of the URI, in which `redact` would not know the secret.
        cause = str(error).rstrip(".") if name == pattern else "check its form and its credentials"
        raise UserError(f"{name} cannot be opened: {cause}.") from None
    scheme = name.partition("://")[0] + "://" if "://" in name else ""
    if not (sources := _with_records([Source(scheme + path, filesystem, path) for path in paths])):
        raise UserError(f"{name} holds no files of records, such as .jsonl, .xml, .ris or .csv.")
    return [replace(source, part=part) for source in sources]


def _locate(pattern: str) -> tuple[fsspec.AbstractFileSystem, str]:
    if "://" in pattern:
        from fsspec.implementations.arrow import ArrowFSWrapper
        from pyarrow.fs import FileSystem

        # pyarrow brings its own S3 and GCS clients, and finds a file system from the part before any wildcard.
        location, wildcard, query = re.fullmatch(r"(.*?)(/[^/?]*[*\[].*?)?(\?\w+=.*)?", pattern, re.DOTALL).groups("")  # type: ignore[union-attr]
        store, path = FileSystem.from_uri(location + query)
        return ArrowFSWrapper(store), path + wildcard
    path = os.path.abspath(os.path.expanduser(pattern))
    if pattern == "-" or (os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)):
        path = _copy_of_pipe(pattern)
    return fsspec.filesystem("file"), path


@functools.cache
def _copy_of_pipe(name: str) -> str:
    """A pipe can be read only once, and telling the format already takes one reading."""
    with tempfile.NamedTemporaryFile(prefix="pico-ray-", delete=False) as copy:
        atexit.register(os.unlink, copy.name)
        with sys.stdin.buffer if name == "-" else open(name, "rb") as pipe:
            shutil.copyfileobj(pipe, copy)
    return copy.name


def _walk(filesystem: fsspec.AbstractFileSystem, top: str) -> Iterator[str]:
    if filesystem.isfile(top):
        yield top
        return
    for folder, folders, files in filesystem.walk(top):
        if "annotations" in folders and is_release(filesystem, folder):
            folders.clear()
            yield folder
        else:
            folders[:] = [name for name in folders if not name.startswith(".")]
            yield from (
                f"{folder}/{name}" for name in files if not name.startswith(".") and not _NOT_RECORDS.match(name)
            )


def _with_records(sources: list[Source]) -> list[Source]:
    """Notes and settings often lie beside data, so .txt and .json files are judged by what they hold."""
    kinds = [_kind(_brat_annotations(source)) for source in sources]
    unwanted = ("other", "text") if "records" in kinds else ("other",)
    if passed := [source.name for source, kind in zip(sources, kinds, strict=True) if kind in unwanted]:
        more = f" and {len(passed) - 1:,} more" if len(passed) > 1 else ""
        note(f"Passed over {passed[0]}{more}. To read such a file, name it.")
    return [source for source, kind in zip(sources, kinds, strict=True) if kind and kind not in unwanted]


def _kind(source: Source) -> str | None:
    if source.filesystem.isdir(source.path):
        return "records"
    if source.suffix in (".tar", ".tgz", ".zip"):
        return "records" if "ebm" in PurePosixPath(source.path).name.lower() else "other"
    if source.suffix == ".json":
        return "records" if _JSON_RECORD.search(decode(source.head(), "utf-8", "replace")) else "other"
    if source.suffix in (".txt", ".text"):
        try:
            return "text" if format_of(source) is PLAIN_TEXT else "records"
        except UserError:
            return "other"
    if any(source.suffix in kind.suffixes for kind in FORMATS):
        return "records"
    return "brat" if source.suffix == ".ann" else None
