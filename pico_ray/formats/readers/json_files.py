"""JSON and JSON Lines.

A document is cut into records here, and the standard library decodes each. ijson would refuse the NaN that pandas and
Python write, overflow on long numbers, turn half a surrogate pair into "?", and give no line numbers.
"""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from pico_ray.errors import UserError
from pico_ray.formats.readers.options import ReadOptions
from pico_ray.formats.readers.source import Row, Source, Stream
from pico_ray.formats.text import BYTE_ORDER_MARK, decode, decoded, lines, not_text

MAX_NESTING = 100
_TOO_DEEP = f"the record is nested deeper than the limit of {MAX_NESTING} levels"
# ClinicalTrials.gov's pages and BioASQ's files hold their records in one list.
_LIST = re.compile(
    r"""\[|\{\s*("(totalCount|nextPageToken)"\s*:\s*[^\s,]+\s*,\s*)*["'](studies|articles|documents|records)["']\s*[:=]\s*\["""
)
_SPACE = re.compile(rf"[\s{BYTE_ORDER_MARK}]*")


def json_rows(source: Source, options: ReadOptions) -> Iterator[Row]:
    head = decode(source.head(), options.encoding, "replace").lstrip()
    with source.open() as stream:
        if _LIST.match(head) or re.match(r"\{\s*?\n", head) or source.suffix == ".json":
            yield from _Document(source.name, stream, decoded(stream, options.encoding)).rows()
        else:
            yield from _json_lines(source.name, stream, options.encoding)


def _json_lines(name: str, stream: Stream, encoding: str) -> Iterator[Row]:
    # The escapes keep a line that is not text from hiding the lines after it.
    for number, line in enumerate(lines(stream, encoding, "surrogateescape"), 1):
        if not (line := line.strip()):
            continue
        stream.next_record()
        try:
            line.encode()
            value = _shallow(json.loads(line), line)
        except UnicodeEncodeError:
            value = ValueError(not_text(encoding))
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
            value = ValueError(f"expected one JSON object per line ({cause})")
        except (RecursionError, ValueError) as error:
            value = ValueError(_TOO_DEEP if isinstance(error, RecursionError) else error)
        yield Row(f"{name}, line {number}", value, raw=line)


def _shallow(value: Any, text: str) -> Any:
    """The value, or a ValueError if it is nested too deeply."""
    level = [value] if text.count("[") + text.count("{") > MAX_NESTING else []
    for _ in range(MAX_NESTING + 1):
        if not (level := [item for item in level if isinstance(item, list | dict)]):
            return value
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return ValueError(_TOO_DEEP)


class _Document:
    """JSON of any size and layout, decoded one record at a time."""

    def __init__(self, name: str, stream: Stream, file: IO[str]) -> None:
        self.name, self.stream, self.file = name, stream, file
        self.text, self.at, self.line = "", 0, 1

    def rows(self) -> Iterator[Row]:
        while self._next_character():
            if not (start := _LIST.match(self.text, self.at)):
                yield self._row()
                continue
            self._advance(start.end())
            while not self._take("]"):
                yield self._row()
                if self._next_character() != "]":
                    self._expect(",")
            if start[0] != "[":
                while self._take(","):
                    self._row()
                    self._expect(":")
                    self._row()
                self._expect("}")

    def _more(self) -> bool:
        # Doubling keeps the repeated attempts at a long record linear.
        more = self.file.read(min(max(1 << 16, len(self.text) - self.at), 1 << 21))
        self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)

    def _advance(self, to: int) -> None:
        self.line, self.at = self.line + self.text.count("\n", self.at, to), to

    def _next_character(self) -> str:
        while True:
            self._advance(_SPACE.match(self.text, self.at).end())  # type: ignore[union-attr]
            if len(self.text) - self.at > 1000 or not self._more():
                return self.text[self.at : self.at + 1]

    def _take(self, character: str) -> bool:
        if found := self._next_character() == character:
            self.at += 1
        return found

    def _expect(self, character: str) -> None:
        if not self._take(character):
            raise self._invalid(f"Expecting '{character}'")

    def _invalid(self, cause: str) -> UserError:
        cause = cause.removesuffix(" at") if self._next_character() else "the file is cut short"
        return UserError(f"{self.name}, line {self.line}: this is not valid JSON ({cause}).")

    def _row(self) -> Row:
        self._next_character()
        place = f"{self.name}, line {self.line}"
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self.text, self.at)
                break
            except RecursionError:
                raise UserError(f"{place}: {_TOO_DEEP}.") from None
            except json.JSONDecodeError as error:
                offset = error.pos - self.at
                unfinished = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if not (unfinished and self._more()):
                    self._advance(self.at + offset)
                    raise self._invalid(error.msg) from None
        raw = self.text[self.at : end]
        self._advance(end)
        self.stream.next_record()
        return Row(place, _shallow(value, raw), raw=raw)
