"""What every writer is given: a record, and apart from it its tags."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from pico_ray.errors import UserError
from pico_ray.records import ASPECTS, PICO_ASPECTS, Record, Span
from pico_ray.runtime.files import open_text

TAGS_KEY = "pico"
ASPECT_NAMES = {aspect: aspect.capitalize() for aspect in PICO_ASPECTS} | {"mesh": "MeSH"}
TAG_COLUMNS = (
    *(f"pico_{aspect}" for aspect in ASPECTS),
    *(f"pico_{aspect}_spans" for aspect in PICO_ASPECTS),
    *(f"pico_{aspect}_scores" for aspect in ASPECTS),
    TAGS_KEY,
)
Tags = dict[str, Any]


class Entry(NamedTuple):
    record: Record
    tags: Tags | None = None

    def row(self) -> dict[str, Any]:
        """In the record format."""
        fields = self.record.fields
        if self.tags is None:
            return fields
        return {free_name(key, (TAGS_KEY,), fields): value for key, value in fields.items()} | {TAGS_KEY: self.tags}

    def spans(self) -> list[Span] | None:
        """The tagger's, or without tags the record's own."""
        if self.tags is None:
            return self.record.spans
        return [Span(span["aspect"], *self.characters(span)) for span in self.tags["spans"]]

    def characters(self, mark: dict[str, Any]) -> tuple[int, int]:
        """The range of a span or of evidence."""
        if self.record.text[mark["start"] : mark["end"]] != mark["text"]:
            raise UserError(f"{self.record.place}: the text has changed since it was tagged; tag it again.")
        return mark["start"], mark["end"]


def free_name(name: str, taken: tuple[str, ...], others: Iterable[str]) -> str:
    """A user's field gives way to ours of the same name, and is kept under another."""
    if name in taken:
        name += "_input"
        while name in others:
            name += "_input"
    return name


def tag_cells(tags: Tags) -> dict[str, str]:
    """The tags as columns: those to read, then all of them as JSON."""
    cells = {f"pico_{aspect}": "" for aspect in PICO_ASPECTS}
    for aspect in ASPECTS:
        if concepts := [concept for concept in tags["concepts"] if concept["aspect"] == aspect]:
            cells[f"pico_{aspect}"] = cell_text([concept["name"] for concept in concepts])
            cells[f"pico_{aspect}_scores"] = "; ".join(f"{concept['score']:.2f}" for concept in concepts)
        if words := phrases(tags, aspect):
            cells[f"pico_{aspect}_spans"] = cell_text(words)
    return cells | {TAGS_KEY: to_json(tags)}


def phrases(tags: Tags, aspect: str) -> list[str]:
    """The marked words, without repeats."""
    return list(dict.fromkeys(" ".join(span["text"].split()) for span in tags["spans"] if span["aspect"] == aspect))


def flat_fields(record: Record) -> dict[str, Any]:
    """The fields, with a key such as `ris_AU` for each tag of a citation that is not its title or abstract again."""
    flat: dict[str, Any] = {}
    repeats = ([record.fields.get("title")], [record.fields.get("abstract")])
    for key, value in record.fields.items():
        if key in ("ris", "medline") and isinstance(value, dict):
            flat |= {f"{key}_{tag}": values for tag, values in value.items() if values not in repeats}
        else:
            flat[key] = value
    return flat


def cell_text(value: Any) -> str:
    """A list of strings is joined by a sign that none of them holds. Any other structure is JSON."""
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        signs = "".join(value)
        if "|" not in signs and "\n" not in signs and (len(value) > 1 or ";" not in signs):
            return (" | " if ";" in signs else "; ").join(value)
    if isinstance(value, list | tuple | dict):
        return to_json(value)
    return "" if value is None else str(value)


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def encodable(text: str) -> str:
    """Half a surrogate pair goes back out as the JSON escape that it came in as."""
    return text.encode(errors="backslashreplace").decode()


def write_rows(path: Path, entries: Iterable[Entry]) -> None:
    with open_text(path) as file:
        file.writelines(to_json(entry.row()) + "\n" for entry in entries)
