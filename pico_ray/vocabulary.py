"""Concepts, and their order in a tagger."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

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
    tree_numbers: tuple[str, ...] = field(default=(), repr=False)  # Unfinished runs store a hash of the repr.
    """Its places in a hierarchy, as paths with dots: "C08.127.108" is under "C08.127"."""

    @property
    def title(self) -> str:
        """For messages."""
        return f'"{self.name}"' + (f" ({self.id})" if self.id != self.name else "")

    def for_any_aspect(self) -> Concept:
        return replace(self, aspect=None, count=0)

    def row(self) -> dict[str, Any]:
        return self.identity() | ({"tree_numbers": self.tree_numbers} if self.tree_numbers else {})

    def identity(self) -> dict[str, Any]:
        """What must stay the same for an unfinished run to continue."""
        row = {"id": self.id, "name": self.name, "synonyms": self.synonyms, "aspect": self.aspect, "count": self.count}
        return {key: value for key, value in row.items() if value}


def parse_concept(row: Any) -> Concept:
    """Check a vocabulary row. Raises ValueError with the reason."""
    values = known_keys(row, ("id", "name", "synonyms", "aspect", "tree_numbers"))
    identifier, name = (str(values.get(key, "")).strip() for key in ("id", "name"))
    if not name and (not identifier or any(key.lower() in ("text", "abstract") for key in row)):
        raise ValueError('a vocabulary row needs a "name"')
    aspect = str(values.get("aspect", "")).strip().lower() or None
    if aspect not in (*ASPECTS, None):
        raise ValueError(f'"aspect" is "{aspect}", but must be one of {", ".join(ASPECTS)}')
    synonyms, tree_numbers = (tuple(strings(key, values.get(key, []))) for key in ("synonyms", "tree_numbers"))
    return Concept(identifier or name, name or identifier, synonyms, aspect, tree_numbers=tree_numbers)


def stored_concept(row: Mapping[str, Any]) -> Concept:
    """The reverse of `Concept.row`, once it has been through JSON."""
    values: dict[str, Any] = {key: tuple(value) if isinstance(value, list) else value for key, value in row.items()}
    return Concept(**values)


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

    @property
    def aspect_of_output(self) -> NDArray[np.int64]:
        return np.arange(len(self.outputs)).repeat(list(self.outputs.values()))

    @cached_property
    def _index(self) -> dict[tuple[str | None, str], int]:
        return {(c.aspect, c.id): number for number, c in enumerate(self.concepts[: self.output_count])}

    def numbers(self, labels: Mapping[str, Iterable[str]]) -> list[int]:
        """The outputs for these labels. A label without one is left out."""
        pairs = ((aspect, label) for aspect, ids in labels.items() for label in ids)
        return [self._index[pair] for pair in pairs if pair in self._index]

    def extended(self, rows: Iterable[Concept]) -> tuple[Vocabulary, list[tuple[Concept, Concept]]]:
        """With `rows` added after the outputs, and each (row, concept) where a row has a known id or name instead."""
        rows = _distinct(rows)
        matches = _match(self.concepts, rows)
        concepts, rest = _describe(self.concepts, rows, matches)
        merges = [
            (row, before)
            for before, row, after in zip(self.concepts, matches, concepts, strict=True)
            if row and (row.id, before.synonyms) != (after.id, after.synonyms)
        ]
        return Vocabulary(concepts + [row for row in rest if row.aspect in (None, *self.outputs)], self.outputs), merges


def build_vocabulary(
    counts: Mapping[str, Counter[str]],
    rows: list[Concept],
    thesaurus: list[Concept],
    output_for_every_row: bool,
    keep_classes_apart: bool = True,
) -> Vocabulary:
    """From label counts by aspect, the vocabulary file's rows, and a thesaurus that only lends names and synonyms."""

    def described(labels: list[Concept], rows: Iterable[Concept]) -> tuple[list[Concept], list[Concept]]:
        rows = _distinct(rows)
        matches = _match(labels, rows, by_synonym=True)
        return _describe(labels, rows, _without_classes(labels, matches) if keep_classes_apart else matches)

    aspects = [aspect for aspect in ASPECTS if counts.get(aspect)]
    seen = [Concept(id, id, (), aspect, n) for aspect in aspects for id, n in sorted(counts[aspect].items())]
    seen, unseen = described(seen, rows)
    # An id that the user's vocabulary defines may mean something else in the thesaurus.
    defined = {row.id for row in rows}
    seen, _ = described(seen, (replace(row, id=row.name) if row.id in defined else row for row in thesaurus))
    unseen = [row for row in unseen if row.aspect in (None, *aspects)]
    if output_for_every_row:
        seen += [replace(row, aspect=aspect) for aspect in aspects for row in unseen if row.aspect in (None, aspect)]
        seen, unseen = sorted(seen, key=lambda concept: aspects.index(str(concept.aspect))), []
    return Vocabulary(seen + unseen, {aspect: sum(c.aspect == aspect for c in seen) for aspect in aspects})


def _distinct(rows: Iterable[Concept]) -> list[Concept]:
    by_id: dict[tuple[str | None, str], Concept] = {}
    for row in rows:
        first = by_id.get((row.aspect, row.id))
        by_id[row.aspect, row.id] = _merge(first, row) if first else row
    return list(by_id.values())


def _match(concepts: list[Concept], rows: list[Concept], by_synonym: bool = False) -> list[Concept | None]:
    """Each concept's row: the one with its id, or else with its name."""
    by_id = {(row.aspect, row.id): row for row in rows}
    by_term = {(row.aspect, term.casefold()): row for row in rows if by_synonym for term in row.synonyms}
    by_term |= {(row.aspect, row.name.casefold()): row for row in rows}

    def row_of(concept: Concept) -> Concept | None:
        lookups = ((by_id, concept.id), (by_term, concept.name.casefold()))
        return next(filter(None, (table.get((a, key)) for table, key in lookups for a in (concept.aspect, None))), None)

    return list(map(row_of, concepts))


def _without_classes(concepts: list[Concept], matches: list[Concept | None]) -> list[Concept | None]:
    """A row whose terms name several labels may be a class of them, so those that are only its synonyms lose it."""
    names: dict[Concept | None, set[str]] = defaultdict(set)
    for concept, row in zip(concepts, matches, strict=True):
        names[row].add(concept.name.casefold())

    def kept(concept: Concept, row: Concept) -> bool:
        return len(names[row]) == 1 or row.id == concept.id or row.name.casefold() == concept.name.casefold()

    return [row if row and kept(concept, row) else None for concept, row in zip(concepts, matches, strict=True)]


def _describe(
    concepts: list[Concept], rows: list[Concept], matches: list[Concept | None]
) -> tuple[list[Concept], list[Concept]]:
    """The concepts with the terms of their rows, and the rows that are left."""
    described = []
    for concept, row in zip(concepts, matches, strict=True):
        if row and row.id == concept.id == concept.name:
            concept = replace(concept, name=row.name)
        described.append(_merge(concept, row) if row else concept)
    used = set(matches)
    return described, [row for row in rows if row not in used]


def _merge(concept: Concept, row: Concept) -> Concept:
    terms = dict.fromkeys((*concept.synonyms, row.name, *row.synonyms))
    synonyms = tuple(term for term in terms if term != concept.name)
    return replace(concept, synonyms=synonyms, tree_numbers=concept.tree_numbers or row.tree_numbers)
