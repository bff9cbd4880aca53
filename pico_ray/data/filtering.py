"""Which records may be learnt from. `prepare` and the training commands differ only in how many bad ones they bear.

Records pass twice: as they are read, and then sorted by id. Between the passes, the counts of all labels decide the
rules for them. Each pass can be shared among tasks, whose `Findings` are added up.
"""

import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pico_ray.console import say
from pico_ray.data.entries import ANNOTATIONS, Faults
from pico_ray.data.headings import DESCRIPTOR_ID, heading_ids
from pico_ray.errors import UserError
from pico_ray.formats.readers import BadRecord, ReadOptions, report_span_types
from pico_ray.formats.schema import RECORD_SCHEMA
from pico_ray.records import TEXT_KEYS, Record, parse_record
from pico_ray.vocabulary import Concept

DEFINING_SHARE = 0.9
"""A vocabulary defines an aspect if this share of the labels given under it are its ids."""
_SHOWN = 3


@dataclass
class Findings:
    read: int = 0
    broken_files: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    """Records, by reason."""
    spans: int = 0
    span_types: Counter[str] = field(default_factory=Counter)
    uses: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    """Of each label, by aspect."""
    names: dict[str, str] = field(default_factory=dict)
    """Of labels, by id, where the files give them."""
    unknown_labels: bool = False
    retired: set[str] = field(default_factory=set)
    """MeSH headings that were kept, though the vocabulary lacks them."""
    messages: list[str] = field(default_factory=list)
    """About the first bad records."""
    bad: list[BadRecord] = field(default_factory=list)
    """Those that have not been written anywhere yet."""

    def see(self, records: list[Record], faults: Faults) -> None:
        self.read += len(records) + len(faults.records)
        self.span_types += faults.span_types
        self.set_aside(faults.records)
        if faults.file:
            self.broken_files += 1
            self.bad.append(faults.file)
            self._note([faults.file.reason])
        for record in records:
            self.spans += len(record.spans or ())
            self.names |= record.history.label_names
            for aspect, labels in record.labels.items():
                self.uses[aspect].update(labels)

    def set_aside(self, bad: list[BadRecord]) -> None:
        self.dropped["bad"] += len(bad)
        self.bad += bad
        self._note([f"{fault.place}: {fault.reason}" for fault in bad[:_SHOWN]])

    def add(self, later: Findings) -> None:
        self.read += later.read
        self.broken_files += later.broken_files
        self.dropped += later.dropped
        self.spans += later.spans
        self.span_types += later.span_types
        for aspect, uses in later.uses.items():
            self.uses[aspect].update(uses)
        self.names |= later.names
        self.unknown_labels |= later.unknown_labels
        self.retired |= later.retired
        self._note(later.messages)

    def summary(self, kept: int) -> str:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in sorted(self.dropped.items()) if count)
        return f"Kept {kept:,} records and dropped {self.dropped.total():,}{f' ({reasons})' if reasons else ''}."

    def _note(self, messages: list[str]) -> None:
        self.messages += [m if m.endswith((".", "?")) else f"{m}." for m in messages[: _SHOWN - len(self.messages)]]


@dataclass(frozen=True)
class LabelRules:
    unknown: dict[str, list[str]]
    """By aspect, the labels that a vocabulary which defines that aspect has as no id, name or synonym."""
    heading_ids: dict[str, str]


@dataclass(frozen=True)
class RecordFilter:
    """What the user allows."""

    concepts: list[Concept]
    max_bad_share: float = 0.0
    keep_unknown_labels: bool = False
    bad_file: Path | None = None
    """Where bad records are listed."""

    @property
    def stop_at_first(self) -> bool:
        return not self.max_bad_share and not self.bad_file

    def label_rules(self, found: Findings, reading: ReadOptions) -> LabelRules:
        ids = heading_ids(found.uses["mesh"], self.concepts, found.names)
        unknown = {}
        for aspect, uses in found.uses.items():
            if self.keep_unknown_labels or not uses:
                continue
            concepts = [concept for concept in self.concepts if concept.aspect in (None, aspect)]
            others = uses.keys() - {concept.id for concept in concepts}
            if others and uses.total() - sum(uses[label] for label in others) >= DEFINING_SHARE * uses.total():
                terms = {term.casefold() for concept in concepts for term in (concept.name, *concept.synonyms)}
                if aspect == "mesh":
                    others -= {label for label in ids if found.names.get(label, label).casefold() in terms}
                unknown[aspect] = sorted(label for label in others if label.casefold() not in terms)
        return LabelRules(unknown, ids if reading.reconcile_labels else {})

    def check(self, found: Findings) -> None:
        """Stop, if there is a bad record and none is allowed."""
        if self.stop_at_first and found.messages:
            raise UserError(found.messages[0] + self._advice(found))

    def judge(self, found: Findings, files: int, reading: ReadOptions) -> None:
        """Report the bad records, and fail if they are too many. A broken file counts as a whole file's worth."""
        self.check(found)
        report_span_types(found.span_types, found.spans > 0, reading)
        if found.retired:
            first = min(found.retired)
            say(
                f"Kept {len(found.retired):,} MeSH heading(s) that the vocabulary lacks, as from another year's MeSH. "
                f"The first: {found.names.get(first) or first}."
            )
        if not found.messages:
            return
        counts = {"bad record(s)": found.dropped["bad"], "file(s) that cannot be read whole": found.broken_files}
        kinds = " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
        listed = f"; all are in {self.bad_file}" if self.bad_file else ""
        report = "\n  ".join([f"Found {kinds}{listed}. The first:", *found.messages]) + self._advice(found)
        share = min(1, found.dropped["bad"] / max(1, found.read) + found.broken_files / files)
        if share > self.max_bad_share:
            option = "--max-bad-share" if self.bad_file else "the setting max_bad_share"
            limit = f"over the limit of {100 * self.max_bad_share:.3g}%. Mend them, or raise {option}"
            raise UserError(f"{report}\nThat is {100 * share:.3g}% of the input, which is {limit}.")
        say(report)

    def concepts_for(self, labels: set[tuple[str, str]], found: Findings, reading: ReadOptions) -> list[Concept]:
        """The vocabulary, and a row for each of these (aspect, label) that it lacks and the files give a name."""
        if not reading.reconcile_labels:
            return self.concepts
        given = {concept.id for concept in self.concepts}
        named = sorted((aspect, id) for aspect, id in labels if id not in given and found.names.get(id))
        return self.concepts + [Concept(id, found.names[id], aspect=aspect) for aspect, id in named]

    def _advice(self, found: Findings) -> str:
        option = "--keep-unknown-labels" if self.bad_file else "--set keep_unknown_labels=true"
        return f"\nTo keep labels that the vocabulary lacks, add {option}." if found.unknown_labels else ""


def kept_rows(table: pa.Table, rules: LabelRules, found: Findings) -> pa.Table:
    """The rows that stay. Those with one id must be adjacent, in order of arrival."""
    same = pc.equal(table["id"][1:], table["id"][:-1]).to_numpy()
    shared = np.append(same, False)[: len(table)] | np.append(False, same)[: len(table)]
    keep = ~shared & ~table["deleted"].to_numpy()
    reasons: dict[int, str] = {}
    for _, group in itertools.groupby(_rows(table, np.flatnonzero(shared)), lambda row: row["id"]):
        keep[_survivors(list(group), reasons, found.dropped)] = True
    citations = table["version"].to_numpy() > 0
    for aspect, unknown in rules.unknown.items():
        for number, label in _uses(table[aspect], unknown):
            if not keep[number]:
                continue
            if aspect == "mesh" and (citations[number] or DESCRIPTOR_ID.fullmatch(label)):
                found.retired.add(rules.heading_ids.get(label, label))
            else:
                reasons[number] = f'the {aspect} label "{label}" is not in the vocabulary'
                found.unknown_labels = True
    bad = np.fromiter(reasons, np.int64)
    keep[bad] = False
    in_order = bad[table["arrival"].to_numpy()[bad].argsort()]
    found.set_aside([_bad(row, reasons[row["number"]]) for row in _rows(table, in_order)])
    return table if keep.all() else table.filter(keep)


def _survivors(group: list[dict[str, Any]], reasons: dict[int, str], dropped: Counter[str]) -> list[int]:
    """Of the rows with one id, the newest for each kind of annotation that no later deletion removes."""
    deletions = [place for place, row in enumerate(group) if row["deleted"]]
    start = deletions[-1] + 1 if deletions else 0
    dropped["deleted"] += start - len(deletions)
    kept: list[int] = []
    owners: list[dict[str, Any]] = []
    for row in sorted(group[start:], key=lambda row: (row["version"], row["revised"], row["arrival"]))[::-1]:
        if not _claims_id(row):
            kept.append(row["number"])
        elif not (newer := next((other for other in owners if _rivals(row, other)), None)):
            kept.append(row["number"])
            owners.append(row)
        elif newer["version"]:
            dropped["superseded"] += 1
        else:
            reasons[row["number"]] = f'the id "{row["id"]}" is repeated at {newer["place"]}'
    return kept


def _uses(column: pa.ChunkedArray, wanted: list[str]) -> Iterator[tuple[int, str]]:
    """Each use of one of the wanted labels, with the number of its row."""
    labels = pc.list_flatten(column)
    chosen = pc.is_in(labels, pa.array(wanted, pa.string()))
    return zip(
        pc.list_parent_indices(column).filter(chosen).to_pylist(), labels.filter(chosen).to_pylist(), strict=True
    )


def _rows(table: pa.Table, numbers: np.ndarray) -> Iterator[dict[str, Any]]:
    for start in range(0, len(numbers), 1000):
        some = numbers[start : start + 1000]
        yield from table.take(some).append_column("number", pa.array(some)).to_pylist()


def _rivals(row: dict[str, Any], other: dict[str, Any]) -> bool:
    """Concepts in one file and spans in another are no repeat. PubMed's versions replace each other whole."""
    both_citations = row["version"] and other["version"]
    return bool(both_citations) or any(row[key] is not None and other[key] is not None for key in ANNOTATIONS)


def _claims_id(row: dict[str, Any]) -> bool:
    """Any citation does. Another record does if it has labels, and its id was not made from its text."""
    labelled = any(row[key] is not None for key in ANNOTATIONS)
    return bool(row["version"] or (labelled and row["id"] != parse_record({key: row[key] for key in TEXT_KEYS}).id))


def _bad(row: dict[str, Any], reason: str) -> BadRecord:
    record = {key: row[key] for key in RECORD_SCHEMA.names if row[key] is not None}
    return BadRecord(row["place"], reason, json.dumps(record, ensure_ascii=False))
