"""Formats that hold only ids, texts and spans: token-level BIO, and brat."""

import bisect
import itertools
import re
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

from pico_ray.errors import UserError
from pico_ray.formats.writers.entries import ASPECT_NAMES, Entry, encodable
from pico_ray.records import PICO_ASPECTS, Span
from pico_ray.runtime.files import open_text
from pico_ray.runtime.hashing import fingerprint
from pico_ray.words import SPAN_WORD, split_words

_LINE = re.compile(r"[^\n\r\v\f\x1c-\x1e\x85\u2028\u2029]+")
_BRAT_CONFIGURATION_FILE = "annotation.conf"
_BRAT_CONFIGURATION = (
    "[entities]\n"
    + "".join(f"{ASPECT_NAMES[aspect]}\n" for aspect in PICO_ASPECTS)
    + "\n[relations]\n<OVERLAP>\tArg1:<ENTITY>, Arg2:<ENTITY>, <OVL-TYPE>:<ANY>\n\n[events]\n\n[attributes]\n"
)


def write_conll(path: Path, entries: Iterable[Entry]) -> None:
    """A word a line, with a column of labels for each aspect, since they overlap."""
    with open_text(path) as file:
        for entry in entries:
            text, spans = entry.record.text, _spans(entry)
            words = sorted(entry.record.tokens or _words(text, spans))
            labels = zip(*(_labels(words, spans, aspect) for aspect in PICO_ASPECTS), strict=True)
            lines, previous = [f"-DOCSTART- ({' '.join(entry.record.id.split())})\n"], None
            for (start, end), row in zip(words, labels, strict=True):
                within_span = any(label[0] == "I" for label in row)
                if previous is None or ("\n" in text[previous:start] and not within_span):
                    lines.append("\n")
                lines.append("\t".join(("_".join(text[start:end].split()) or "_", *row)) + "\n")
                previous = end
            file.write("".join(lines) + "\n")


def _words(text: str, spans: list[Span]) -> list[tuple[int, int]]:
    """Words and signs, also cut wherever a span starts or ends."""
    cuts = sorted({0, len(text), *(edge for span in spans for edge in (span.start, span.end))})
    pieces = (start + split_words(text[start:end], SPAN_WORD)[1] for start, end in itertools.pairwise(cuts))
    return [(start, end) for ranges in pieces for start, end in ranges.tolist()]


def _labels(words: list[tuple[int, int]], spans: list[Span], aspect: str) -> list[str]:
    """Spans of one aspect that share a word run together."""
    labels = ["O"] * len(words)
    for _, start, end in sorted(span for span in spans if span.aspect == aspect):
        first = bisect.bisect_right(words, start, key=lambda word: word[1])
        for number in range(first, bisect.bisect_left(words, end, key=lambda word: word[0])):
            if labels[number] == "O":
                labels[number] = f"{'B' if number == first else 'I'}-{aspect}"
    return labels


def write_brat(folder: Path, entries: Iterable[Entry]) -> None:
    folder.mkdir()
    for number, entry in enumerate(entries, 1):
        text, name = entry.record.text, re.sub(r"^\.", "%2E", quote(encodable(entry.record.id), safe=""))
        if len(name) > 200 or (folder / f"{name}.txt").exists():
            name = f"{name[:200]}+{number}"  # No other name has a plus, which `quote` escapes.
        lines: list[str] = []
        for aspect, start, end in _spans(entry):
            # An annotation is one line of the file, so brat wants a fragment for each line of the text.
            if parts := list(_LINE.finditer(text, start, end)):
                ranges, words = ";".join(f"{p.start()} {p.end()}" for p in parts), " ".join(p[0] for p in parts)
                lines.append(f"T{len(lines) + 1}\t{ASPECT_NAMES[aspect]} {ranges}\t{words}\n")
        (folder / f"{name}.txt").write_bytes(text.encode())
        (folder / f"{name}.ann").write_bytes("".join(lines).encode())
    (folder / _BRAT_CONFIGURATION_FILE).write_bytes(_signature(folder) + _BRAT_CONFIGURATION.encode())


def is_our_brat_folder(folder: Path) -> bool:
    """Whether it has just the files that `write_brat` put there, or none."""
    configuration = folder / _BRAT_CONFIGURATION_FILE
    if not configuration.is_file():
        return folder.is_dir() and not any(folder.iterdir())
    return _signature(folder) in configuration.read_bytes()


def _signature(folder: Path) -> bytes:
    names = sorted(path.name for path in folder.iterdir() if path.name != _BRAT_CONFIGURATION_FILE)
    return f"# pico-ray wrote this folder. The fingerprint of its file names: {fingerprint(names)}\n".encode()


def _spans(entry: Entry) -> list[Span]:
    if (spans := entry.spans()) is None:
        raise UserError(f"{entry.record.place}: the record has no spans, which are all that this format holds.")
    return spans
