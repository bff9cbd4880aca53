"""Concepts, and their order in a tagger."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from pico_ray.records import ASPECTS, known_keys, strings


@dataclass(frozen=True, slots=True)
class Concept:
    id: str
    name: str
    synonyms: tuple[str, ...] = ()
    aspect: str | None = None
    """None: it may be given under any aspect."""
    count: int = 0
    """Training records that carry it."""

    def for_any_aspect(self) -> "Concept":
        return replace(self, aspect=None, count=0)

    def row(self) -> dict[str, Any]:
        row = {"id": self.id, "name": self.name, "synonyms": self.synonyms, "aspect": self.aspect, "count": self.count}
        return {key: value for key, value in row.items() if value}


def parse_concept(row: Any) -> Concept:
    """Check a vocabulary row. Raises ValueError with the reason."""
    values = known_keys(row, ("id", "name", "synonyms", "aspect"))
    identifier, name = (str(values.get(key, "")).strip() for key in ("id", "name"))
    if not name and (not identifier or any(key.lower() in ("text", "abstract") for key in row)):
        raise ValueError('a vocabulary row needs a "name"')
    aspect = str(values.get("aspect", "")).strip().lower() or None
    if aspect not in (*ASPECTS, None):
        raise ValueError(f'"aspect" is "{aspect}", but must be one of {", ".join(ASPECTS)}')
    return Concept(
        identifier or name, name or identifier, tuple(strings("synonyms", values.get("synonyms", []))), aspect
    )


@dataclass(frozen=True)
class Vocabulary:
    concepts: list[Concept]
    """First those with an output in the head, grouped by aspect. The ranker finds the rest by their text."""
    outputs: dict[str, int]
    """Number of outputs by aspect."""

    @property
    def aspects(self) -> list[str]:
        return list(self.outputs)

    @property
    def output_count(self) -> int:
        return sum(self.outputs.values())

    @cached_property
    def _index(self) -> dict[tuple[str | None, str], int]:
        return {(c.aspect, c.id): number for number, c in enumerate(self.concepts[: self.output_count])}

    def numbers(self, labels: Mapping[str, Iterable[str]]) -> list[int]:
        """The outputs for these labels. A label without one is left out."""
        pairs = ((aspect, label) for aspect, ids in labels.items() for label in ids)
        return [self._index[pair] for pair in pairs if pair in self._index]

    def extended(self, rows: Iterable[Concept]) -> "Vocabulary":
        """With `rows` added after the outputs. A row that describes a known concept only lends it synonyms."""
        concepts, rest = _describe(self.concepts, rows)
        return Vocabulary(concepts + [row for row in rest if row.aspect in (None, *self.outputs)], self.outputs)


def build_vocabulary(
    counts: Mapping[str, Counter[str]], rows: list[Concept], thesaurus: list[Concept], output_for_every_row: bool
) -> Vocabulary:
    """From label counts by aspect, the vocabulary file's rows, and a thesaurus that only lends names and synonyms."""
    aspects = [aspect for aspect in ASPECTS if counts.get(aspect)]
    seen = [Concept(id, id, (), aspect, n) for aspect in aspects for id, n in sorted(counts[aspect].items())]
    seen, unseen = _describe(seen, rows)
    # An id that the user's vocabulary defines may mean something else in the thesaurus.
    defined = {row.id for row in rows}
    seen, _ = _describe(seen, (replace(row, id=row.name) if row.id in defined else row for row in thesaurus))
    unseen = [row for row in unseen if row.aspect in (None, *aspects)]
    if output_for_every_row:
        seen += [replace(row, aspect=aspect) for aspect in aspects for row in unseen if row.aspect in (None, aspect)]
        seen, unseen = sorted(seen, key=lambda concept: aspects.index(str(concept.aspect))), []
    return Vocabulary(seen + unseen, {aspect: sum(c.aspect == aspect for c in seen) for aspect in aspects})


def _describe(concepts: list[Concept], rows: Iterable[Concept]) -> tuple[list[Concept], list[Concept]]:
    """Give each concept the terms of its row, found by id, else by name, else by synonym. Also return unused rows."""
    by_id: dict[tuple[str | None, str], Concept] = {}
    for row in rows:
        first = by_id.get((row.aspect, row.id))
        by_id[row.aspect, row.id] = _merge(first, row) if first else row
    by_term = {(row.aspect, term.casefold()): row for row in by_id.values() for term in row.synonyms}
    by_term |= {(row.aspect, row.name.casefold()): row for row in by_id.values()}
    described, unused = [], dict(by_id)
    for concept in concepts:
        lookups = ((by_id, concept.id), (by_term, concept.name.casefold()))
        match = next(
            (table[a, key] for table, key in lookups for a in (concept.aspect, None) if (a, key) in table), None
        )
        if match:
            unused.pop((match.aspect, match.id), None)
            if match.id == concept.id == concept.name:
                concept = replace(concept, name=match.name)
            concept = _merge(concept, match)
        described.append(concept)
    return described, list(unused.values())


def _merge(concept: Concept, row: Concept) -> Concept:
    terms = dict.fromkeys((*concept.synonyms, row.name, *row.synonyms))
    return replace(concept, synonyms=tuple(term for term in terms if term != concept.name))
