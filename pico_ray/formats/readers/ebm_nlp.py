"""The official release of EBM-NLP, as a folder or an archive."""

import itertools
import re
import tarfile
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import fsspec

from pico_ray.console import say
from pico_ray.errors import UserError
from pico_ray.formats.readers.options import ReadOptions
from pico_ray.formats.readers.source import Row, Source, Stream
from pico_ray.formats.readers.spans import span_fields
from pico_ray.formats.text import decode, readings

PART_KEY = "ebm_nlp_part"
"""Where both parts are read together, each record names its own, so that a converted file keeps them apart."""
PARTS = {"train": "train", "evaluate": "test/gold"}
MAX_RELEASE_BYTES = 500_000_000
_LABELS = "annotations/aggregated/starting_spans"
_TYPES = ("participants", "interventions", "outcomes")
_FILE = re.compile(
    rf"(?:^|/)(?:documents/(?P<document>[^/.]+)\.(?P<kind>tokens|te?xt)|"
    rf"{_LABELS}/(?P<type>{'|'.join(_TYPES)})/(?P<part>train|test/gold|test/crowd)/(?P<id>[^/._]+)[^/]*\.ann)$"
)
# How Penn Treebank tokenisers respell punctuation.
_RESPELLED = {"``": '"', "''": '"', "-LRB-": "(", "-RRB-": ")", "-LSB-": "[", "-RSB-": "]", "-LCB-": "{", "-RCB-": "}"}


def is_release(filesystem: fsspec.AbstractFileSystem, folder: str) -> bool:
    return bool(filesystem.isdir(f"{folder}/{_LABELS}"))


def release_rows(source: Source, options: ReadOptions) -> Iterator[Row]:
    asked = "test/gold" if source.part == "test" else source.part or PARTS.get(options.purpose)
    if asked == "test/crowd" and options.purpose == "evaluate":
        raise UserError(f"The test of {source.name} is its expert labels, test/gold, not test/crowd.")
    documents, labels = _contents(source)
    if not (parts := [part for part in ([asked] if asked else PARTS.values()) if labels.get(part)]):
        has = f"it has {', '.join(sorted(labels))}" if labels else "it is no EBM-NLP release; unpack other archives"
        raise UserError(f"{source.name} has no labels in {_LABELS}/*/{asked or 'train'}: {has}.")
    tested = labels.get("test/gold", {}).keys() | labels.get("test/crowd", {}).keys()
    incomplete = 0
    for part in parts:
        for identifier, by_type in sorted(labels[part].items()):
            if part == "train" and identifier in tested:
                continue
            # A record cannot say that only some aspects were annotated.
            if len(by_type) < len(_TYPES) and options.merges:
                incomplete += 1
                continue
            place = f"{source.name}, {part}, abstract {identifier}"
            try:
                row = {"id": identifier} | _fields(documents[identifier], by_type, options)
                yield Row(place, row | ({PART_KEY: part} if len(parts) > 1 else {}))
            except ValueError as error:
                yield Row(place, error)
    if incomplete:
        say(f"Left out {incomplete:,} abstracts of {source.name} that are not annotated for all three aspects.")


def _contents(source: Source) -> tuple[dict[str, dict[str, bytes]], dict[str, dict[str, dict[str, bytes]]]]:
    """Texts and tokens by id, and labels by part, id and type. An archive has them in no useful order."""
    documents: dict[str, dict[str, bytes]] = defaultdict(dict)
    labels: dict[str, dict[str, dict[str, bytes]]] = {}
    size = 0
    for name, content in _files(source):
        if (size := size + len(content) + 1000) > MAX_RELEASE_BYTES:
            raise UserError(f"{source.name} unpacks to over the limit of {MAX_RELEASE_BYTES // 10**6} MB.")
        if name["document"]:
            documents[name["document"]]["tokens" if name["kind"] == "tokens" else "text"] = content
        else:
            labels.setdefault(name["part"], {}).setdefault(name["id"], {})[name["type"]] = content
    return documents, labels


def _files(source: Source) -> Iterator[tuple[re.Match[str], bytes]]:
    if source.filesystem.isdir(source.path):
        for folder in ("documents", _LABELS):
            for path in source.filesystem.find(f"{source.path}/{folder}"):
                if name := _FILE.search(path):
                    with Source(source.name + path.removeprefix(source.path), source.filesystem, path).open() as stream:
                        yield name, stream.read()
        return
    last = "its start"
    with source.open() as stream:
        try:
            for last, file in _zip_files(stream) if source.suffix == ".zip" else _tar_files(stream):
                if name := _FILE.search(last):
                    yield name, Stream(file()).read()
        except (EOFError, ValueError, RuntimeError, tarfile.TarError, zipfile.BadZipFile) as error:
            raise UserError(f"{source.name} is damaged or cut short after {last}: {str(error).rstrip('.')}.") from None


def _zip_files(stream: Stream) -> Iterator[tuple[str, Any]]:
    archive = zipfile.ZipFile(stream.file)
    return ((name, lambda name=name: archive.open(name)) for name in archive.namelist())


def _tar_files(stream: Stream) -> Iterator[tuple[str, Any]]:
    with tarfile.open(fileobj=stream, mode="r|") as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # The release has some 200,000.
            stream.next_record()
            if member.isfile():
                yield member.name, lambda member=member: archive.extractfile(member)
    # tarfile takes a missing header for the end, where a whole archive has a second block of zeros.
    if stream.read().strip(b"\0") or stream.file.tell() < archive.offset + 2 * tarfile.BLOCKSIZE:
        raise EOFError("the archive has no proper end")


def _fields(document: dict[str, bytes], by_type: dict[str, bytes], options: ReadOptions) -> dict[str, Any]:
    if "tokens" not in document:
        raise ValueError("its .tokens file is missing")
    # Release 2.00 has a word or label a line. Release 1.00 separates words by spaces and labels by commas.
    listed = decode(document["tokens"], "utf-8").removesuffix("\n")
    words = listed.split("\n") if "\n" in listed else listed.split(" ")
    text = readings(document.get("text", b""), "utf-8")[0]
    if not (ranges := _aligned(words, text)):
        text = " ".join(words)
        ranges = _aligned(words, text)
    if len(by_type) < len(_TYPES):
        return {"text": text}
    marked = []
    for kind, content in by_type.items():
        flags = decode(content, "utf-8").replace(",", " ").split()
        if len(flags) != len(words):
            raise ValueError(f"it has {len(words)} words, but {len(flags)} labels for {kind}")
        pairs = ((flag, token) for flag, token in zip(flags, ranges, strict=True) if token[0] < token[1])
        for inside, group in itertools.groupby(pairs, lambda pair: pair[0] != "0"):
            if inside and (run := [token for _, token in group]):
                marked.append((kind, run[0][0], run[-1][1]))
    return {"text": text, **span_fields(marked, options), "tokens": [token for token in ranges if token[0] < token[1]]}


def _aligned(words: list[str], text: str) -> list[list[int]]:
    """Each word's characters, or nothing if these are not the words of the text."""
    ranges, at = [], 0
    for word in map(str.strip, words):
        while text[at : at + 1].isspace():
            at += 1
        if not text.startswith(word, at) and not text.startswith(word := _RESPELLED.get(word, word), at):
            return []
        ranges.append([at, at + len(word)])
        at += len(word)
    return ranges
