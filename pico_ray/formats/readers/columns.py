"""What a table's columns mean, and its cells as a row of the record format."""

import ast
import contextlib
import json
import re
from dataclasses import dataclass, replace
from typing import Any

from pico_ray.formats.readers.options import ReadOptions, aspect_of, plain_name
from pico_ray.formats.readers.services import TRIAL_COLUMNS, trial_labels
from pico_ray.records import ASPECTS, RECORD_KEYS, TEXT_KEYS

_IDS = (
    "id, record id, pmid, pubmed id, medline pmid, nct number, nct id, central id, pui, accession number, "
    "ut unique wos id, eid, key, covidence, ref id, article id, document id, doc id, study id, trial id, doi"
)
_LISTS = (*ASPECTS, "comparator", "synonyms", "tree_numbers")
_NUMBERED = re.compile(r"(labels?|concepts?|terms?)?\d*$")
# A "P" alone is more often a p-value.
_INITIALS = {"p": "population", "i": "intervention", "c": "comparator", "o": "outcome"}
_LIST_MARK = re.compile(r"^ *(?:[•▪] *|(?:[*\u2013-]|\d\d?[.)]) +)", re.MULTILINE)
_NO_VALUE = re.compile(r"[\u2013\u2014-]+|NA|NR|(?i:#?n/a|not (?:applicable|reported|stated))")


@dataclass(frozen=True)
class Columns:
    """The names that each field goes by, best first."""

    names: dict[str, list[str]]
    needed: tuple[str, ...]
    """A header has one of these fields at least."""
    chosen: dict[str, str]
    """The names that the user gave, by field."""

    def named(self, options: ReadOptions) -> Columns:
        """With the user's names in place of the usual ones."""
        chosen = {field: name for field, name in options.columns.items() if field in self.names}
        taken = set(map(plain_name, chosen.values()))
        names = {field: [name for name in usual if name not in taken] for field, usual in self.names.items()}
        names |= {field: [plain_name(name)] if name else [] for field, name in chosen.items()}
        if "intervention" in chosen and "comparator" not in chosen:
            names["comparator"] = []
        return replace(self, names=names, chosen=chosen)

    def find(self, header: list[str]) -> dict[str, list[int]]:
        """The positions of each field's columns. Labels may have several: "Outcome 1", "Outcome 2"."""
        exact = [plain_name(name) for name in header]
        stems = [_NUMBERED.sub("", name[:100]) for name in exact]
        if {"p", "i", "o"} <= set(exact):
            chosen = set(map(plain_name, self.chosen.values()))
            stems = [stem if stem in chosen else _INITIALS.get(stem, stem) for stem in stems]
        found: dict[str, list[int]] = {}
        for field, names in self.names.items():
            for name in names:
                places = [i for i, own in enumerate(exact) if own == name or (field in _LISTS and stems[i] == name)]
                if places and (field in ("id", "outcome") or field not in found):
                    found[field] = found.get(field, []) + places
        return found


def _columns(needed: tuple[str, ...], **names: str) -> Columns:
    return Columns(
        {field: [plain_name(name) for name in usual.split(",")] for field, usual in names.items()}, needed, {}
    )


RECORD_COLUMNS = _columns(
    TEXT_KEYS,
    id=_IDS,
    text="text",
    title="title, article title, study title, document title, primary title, brief title, public title, ti, t1",
    abstract="abstract, abstract note, abstract text, notes abstract, brief summary, summary, ab, n2",
    population="population, populations, population p, condition, conditions, participants",
    intervention="intervention, interventions, intervention i, intervention comparator, intervention and comparator",
    comparator="comparator, comparators, comparator c, comparison, comparison c, control",
    outcome="outcome, outcomes, outcome o, outcomes o, outcome measures, "
    "primary outcome, primary outcomes, secondary outcome, secondary outcomes",
    mesh="mesh, mesh headings, mesh major",
    aspect="aspect, pico element, pico aspect, pico type, pico, element, category, type",
    label="label, concept, term, labels, concepts, annotation, tag",
    spans="spans",
    tokens="tokens",
)
CONCEPT_COLUMNS = _columns(
    ("name", "id"),
    id="id, concept id, code, ui, descriptor ui, mesh id, unique id",
    name="name, preferred term, concept name, descriptor name, label, term, concept, heading",
    synonyms="synonyms, synonym, entry terms, aliases",
    tree_numbers="tree numbers, tree number",
    aspect="aspect, pico element, pico",
)


def split_labels(cell: str, separator: str | None) -> list[str]:
    """Commas separate nothing by default, since they are common within names: "Diabetes Mellitus, Type 2"."""
    if (cell := cell.strip()).startswith("[") and cell.endswith("]"):
        for parse in (json.loads, ast.literal_eval):  # pandas writes a list as Python shows it.
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                if isinstance(items := parse(cell), list):
                    return items
    parts = cell.replace(separator or ("|" if "|" in cell else ";"), "\n").split("\n")
    return [label for part in parts if (label := " ".join(part.split()))]


class Header:
    """Turns the rows below it into rows of the record format, or of a vocabulary."""

    def __init__(self, names: list[str], columns: Columns, options: ReadOptions) -> None:
        self.options, self.found = options, columns.find(names)
        if missing := [name for field, name in columns.chosen.items() if name and field not in self.found]:
            raise ValueError(f'there is no column "{missing[0]}" (the columns: {", ".join(filter(None, names))})')
        plain = [plain_name(name) for name in names]
        self.trial = [i for i, name in enumerate(plain) if name in TRIAL_COLUMNS] if "nctnumber" in plain else []
        self.plain = plain
        self.vocabulary = "name" in columns.names
        # Beside a column per aspect, or our own tags, "Type" and "Label" mean something else.
        wide = self.found.keys() & ASPECTS or {f"pico{aspect}" for aspect in ASPECTS} & set(plain)
        self.long = {"aspect", "label"} <= self.found.keys() and (
            not wide or "aspect" in plain or "aspect" in columns.chosen
        )
        self.keys = self._other_keys(names)

    def _other_keys(self, names: list[str]) -> list[tuple[int, str, bool]]:
        """Each column's key, and whether it has a name. One that is a field under the field's own name needs none."""
        keys, taken = [], set(RECORD_KEYS)
        for position, name in enumerate(name.strip() for name in names):
            if name.lower() in RECORD_KEYS and self.found.get(name.lower(), [-1])[0] == position:
                continue
            key = name or f"column {position + 1}"
            while key.lower() in taken:
                key = f"{key} (column {position + 1})"
            taken.add(key.lower())
            keys.append((position, key, bool(name)))
        return keys

    def _cell(self, cells: list[str], field: str) -> str:
        return next((cells[i] for i in self.found.get(field, ()) if cells[i].strip()), "")

    def _list(self, cells: list[str], *fields: str) -> list[str]:
        places = (i for field in fields for i in self.found.get(field, ()))
        return [label for i in places for label in split_labels(cells[i], self.options.label_separator)]

    def row(self, cells: list[str]) -> dict[str, Any]:
        """Raises ValueError with the reason."""
        if self.vocabulary:
            values = {field: self._cell(cells, field) for field in ("id", "name", "aspect")}
            aspect = aspect_of(values["aspect"], self.options) or values["aspect"]
            return values | {"aspect": aspect} | {key: self._list(cells, key) for key in ("synonyms", "tree_numbers")}
        if "spans" not in self.found:  # Those count the characters as they are.
            cells = [re.sub(r"\r\n?", "\n", cell) if "\r" in cell else cell for cell in cells]
            for position in (i for field in TEXT_KEYS for i in self.found.get(field, ())):
                cells[position] = cells[position].strip()
        # Cochrane writes "PUBMED 21314913".
        row: dict[str, Any] = {"id": self._cell(cells, "id").strip().removeprefix("PUBMED ")}
        row |= {field: self._cell(cells, field) for field in TEXT_KEYS if field in self.found}
        row |= self._labels(cells)
        for key in self.found.keys() & {"spans", "tokens"}:
            row[key] = self._cell(cells, key) or None
            with contextlib.suppress(ValueError, TypeError, RecursionError):
                row[key] = json.loads(row[key])
        return row | {key: cells[i] for i, key, named in self.keys if named or cells[i]}

    def _labels(self, cells: list[str]) -> dict[str, Any]:
        if self.options.merges:
            cells = list(cells)
            for position in (i for field in (*_LISTS, "label") for i in self.found.get(field, ())):
                cell = _LIST_MARK.sub("", cells[position]).strip()
                cells[position] = "" if _NO_VALUE.fullmatch(cell) else cell
        fields = {aspect: (aspect, "comparator") if aspect == "intervention" else (aspect,) for aspect in ASPECTS}
        labels = {aspect: self._list(cells, *own) for aspect, own in fields.items() if self.found.keys() & own}
        if self.trial:
            return labels | trial_labels((self.plain[i], cells[i]) for i in self.trial)
        if self.long and (given := self._list(cells, "label")):
            name = self._cell(cells, "aspect")
            if aspect := aspect_of(name, self.options):
                labels[aspect] = labels.get(aspect, []) + given
            elif aspect is None and self.options.merges:
                raise ValueError(f'"{name}" is no aspect; add --type "{name}=ASPECT", or "{name}=" to skip it')
        # Beside a label, an empty cell says "none". A row without any has not been annotated.
        annotated = any(labels.values()) or any(self._cell(cells, aspect) for aspect in labels)
        return labels if annotated else dict.fromkeys(labels)
