"""Finding the tags of an earlier `tag` in a record, and choosing which concepts to write."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from pico_ray.formats.writers.entries import TAG_COLUMNS, TAGS_KEY, Entry, Tags, tag_cells
from pico_ray.records import ASPECTS, PICO_ASPECTS, Record

_Score = Annotated[float, Field(ge=0, le=1)]


class _Words(BaseModel, extra="forbid"):
    start: int = Field(ge=0, lt=2**31)
    end: int = Field(gt=0, lt=2**31)
    text: str = Field(min_length=1)


class _Span(_Words):
    aspect: str = Field(pattern=f"^({'|'.join(PICO_ASPECTS)})$")
    score: _Score | None = None


class _Concept(BaseModel, extra="forbid"):
    aspect: str = Field(pattern=f"^({'|'.join(ASPECTS)})$")
    id: str
    name: str
    score: _Score
    evidence: _Words | None = None


class _Tags(BaseModel, extra="forbid"):
    concepts: list[_Concept]
    spans: list[_Span]


def split_tags(record: Record) -> Entry:
    """A `pico` that is anything but tags stays a field, and so does a column of tags that somebody has edited."""
    if not (value := record.fields.get(TAGS_KEY)):
        return Entry(record)
    try:
        parsed = _Tags.model_validate_json(value) if isinstance(value, str) else _Tags.model_validate(value)
    except ValidationError:
        return Entry(record)
    tags = parsed.model_dump(exclude_none=True)
    cells = tag_cells(tags) if isinstance(value, str) else None

    def others(items: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
        return [(key, cell) for key, cell in items if key != TAGS_KEY and not (cells and _is_derived(key, cell, cells))]

    original = record.original and record.original._replace(items=others(record.original.items))
    return Entry(replace(record, fields=dict(others(record.fields.items())), original=original), tags)


def _is_derived(column: str, cell: Any, cells: dict[str, str]) -> bool:
    # A spreadsheet reformats a lone score when it saves.
    return column in TAG_COLUMNS and (column.endswith("_scores") or str(cell or "") == cells.get(column, ""))


class Selection:
    """Concepts that reach `threshold` and are not excluded by id or name, and of those the best of each aspect.

    A span goes only if its text is an excluded name.
    """

    def __init__(self, threshold: float | None = None, top_k: int | None = None, exclude: Iterable[str] = ()) -> None:
        self.threshold, self.top_k = threshold or 0, top_k
        self.excluded = {name.strip().casefold(): name for name in exclude}
        self.unmatched = dict(self.excluded)

    def excludes(self, *names: str) -> bool:
        matches = self.excluded.keys() & map(str.casefold, names)
        for match in matches:
            self.unmatched.pop(match, None)
        return bool(matches)

    def __call__(self, tags: Tags) -> Tags:
        concepts = [c for c in tags["concepts"] if not self.excludes(c["id"], c["name"])]
        concepts = [c for c in concepts if c["score"] >= self.threshold]
        if self.top_k:
            seen: Counter[str] = Counter()
            ranked, concepts = sorted(concepts, key=lambda c: (ASPECTS.index(c["aspect"]), -c["score"])), []
            for concept in ranked:
                seen[concept["aspect"]] += 1
                if seen[concept["aspect"]] <= self.top_k:
                    concepts.append(concept)
        return {"concepts": concepts, "spans": [span for span in tags["spans"] if not self.excludes(span["text"])]}
