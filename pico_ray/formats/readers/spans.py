"""Corpora of marked words: brat and CoNLL."""

import re
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote

from pico_ray.errors import UserError
from pico_ray.formats.readers.options import ReadOptions, aspect_of
from pico_ray.formats.readers.source import Row, Source
from pico_ray.formats.text import decode, lines, readings
from pico_ray.records import MAX_TEXT_CHARACTERS, PICO_ASPECTS, made_up_id

OTHER_SPANS = "other_spans"
"""The key of the spans whose type is no aspect."""
_BRAT_SPAN = re.compile(r"T\S*\s+(\S+) (\d{1,9} \d{1,9}(?:;\d{1,9} \d{1,9})*+)(?:\s(.*))?")
_TAG = re.compile(r"([BIESLU])[-_](\S+)")
_DOCUMENT_START = "-DOCSTART-"

Marked = tuple[str, int, int]
"""A type, and a range of characters."""


def span_fields(marked: Iterable[Marked], options: ReadOptions) -> dict[str, Any]:
    spans, others = [], []
    for kind, start, end in sorted(marked, key=lambda span: span[1:]):
        if (aspect := aspect_of(kind, options)) in PICO_ASPECTS:
            spans.append({"aspect": aspect, "start": start, "end": end})
        else:
            others.append({"type": kind, "start": start, "end": end})
    return {"spans": spans} | ({OTHER_SPANS: others} if others else {})


def brat_rows(source: Source, options: ReadOptions) -> Iterator[Row]:
    if not source.filesystem.isfile((document := source.with_suffix(".txt")).path):
        raise UserError(f"{source.name} has brat annotations, but their text, {document.name}, is missing.")
    with document.open() as stream:
        versions = readings(stream.read(), options.encoding)
    with source.open() as stream:
        annotations = decode(stream.read(), options.encoding).split("\n")
    span_lines = [(number, line) for number, line in enumerate(annotations, 1) if line.startswith("T")]
    failure = None
    for version in versions:
        marked: list[Marked] = []
        for number, line in span_lines:
            try:
                marked += _brat_spans(line, version)
            except ValueError as error:
                failure = failure or Row(f"{source.name}, line {number}", error, raw=line)
                break
        else:
            row = {"id": unquote(PurePosixPath(source.path).stem), "text": version}
            yield Row(source.name, row | span_fields(marked, options))
            return
    if failure:
        yield failure


def _brat_spans(line: str, text: str) -> list[Marked]:
    """One span for each fragment, unless only white space is between them, as at a line end."""
    if not (match := _BRAT_SPAN.fullmatch(line)):
        raise ValueError("expected an id, a type, a start, an end and the words")
    kind, offsets, words = match.groups()
    spans: list[Marked] = []
    for start, end in (map(int, fragment.split()) for fragment in offsets.split(";")):
        if not start < end <= len(text):
            raise ValueError(f"the span from {start} to {end} is not within the text's {len(text):,} characters")
        if spans and spans[-1][2] <= start and not text[spans[-1][2] : start].strip():
            start = spans.pop()[1]
        spans.append((kind, start, end))
    found = " ".join(text[start:end] for _, start, end in spans)
    if words and "".join(words.split()) != "".join(found.split()):
        raise ValueError(f'the span is of "{words[:80]}", but at {offsets} the text has "{found[:80]}"')
    return spans


def looks_like_conll(head: str) -> bool:
    rows = [line.split() for line in head.split("\n")[:200] if line.strip() and not line.startswith("# ")]
    tagged = sum(len(line) > 1 and (line[-1] == "O" or bool(_TAG.fullmatch(line[-1]))) for line in rows)
    return head.lstrip().startswith(_DOCUMENT_START) or tagged > max(1, 0.7 * len(rows))


class _Document:
    """Words are joined by spaces, and sentences by line breaks."""

    def __init__(self, place: str, identifier: str) -> None:
        self.place, self.identifier = place, identifier
        self.parts: list[str] = []
        self.tokens: list[list[int]] = []
        self.marked: list[Marked] = []
        self.open: dict[int, int] = {}
        """By column, the index of the span that the next word may continue."""
        self.gap = ""
        self.failure: Row | None = None

    def end_sentence(self) -> None:
        self.open, self.gap = {}, "\n" if self.tokens else ""

    def add(self, word: str, tags: list[str]) -> None:
        start = self.tokens[-1][1] + 1 if self.tokens else 0
        if (end := start + len(word)) > MAX_TEXT_CHARACTERS:
            raise ValueError(f"a document has more than the limit of {MAX_TEXT_CHARACTERS:,} characters")
        self.parts.append(self.gap + word)
        self.tokens.append([start, end])
        before, self.open, self.gap = self.open, {}, " "
        for column, tag in enumerate(tags):
            # Other columns hold parts of speech and the like, but the last may hold a bare type.
            if not (match := _TAG.fullmatch(tag)) and (column < len(tags) - 1 or tag in ("O", "_", "0")):
                continue
            prefix, kind = match.groups() if match else ("I", tag)
            index = before.get(column)
            if prefix in "IEL" and index is not None and self.marked[index][0] == kind:
                self.marked[index] = (kind, self.marked[index][1], end)
            else:
                index = len(self.marked)
                self.marked.append((kind, start, end))
            if prefix in "BI":
                self.open[column] = index

    def row(self, number: int, options: ReadOptions) -> Row:
        text = "".join(self.parts)
        row = {"id": self.identifier or f"{number}-{made_up_id(text)[:8]}", "text": text}
        return self.failure or Row(self.place, row | span_fields(self.marked, options) | {"tokens": self.tokens})


def conll_rows(source: Source, options: ReadOptions) -> Iterator[Row]:
    """A record for each -DOCSTART- line, or without those for each sentence."""
    document, whole_documents, count = None, False, 0
    with source.open() as stream:
        for number, line in enumerate(lines(stream, options.encoding), 1):
            line = line.strip(" \t\n")
            starts = line.startswith(_DOCUMENT_START)
            if document and (starts or not (line or whole_documents)):
                count += 1
                yield document.row(count, options)
                document = None
                stream.next_record()
            word, *tags = re.split(r" *\t *" if "\t" in line else " +", line)
            if starts:
                named = re.search(r"\((.+)\)", line)
                document, whole_documents = _Document(f"{source.name}, line {number}", named[1] if named else ""), True
            elif not line:
                if document:
                    document.end_sentence()
            elif not (line.startswith("# ") and tags[-1] != "O" and not _TAG.fullmatch(tags[-1])):  # Not a comment.
                document = document or _Document(f"{source.name}, line {number}", "")
                document.add(word, tags)
                if not tags and not document.failure:
                    document.failure = Row(
                        f"{source.name}, line {number}", ValueError("expected a word and its tag"), raw=line
                    )
    if document:
        yield document.row(count + 1, options)
