"""Dividing shuffled records into folds. It runs on all of them in memory, or on one part in each of Ray's tasks."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from pico_ray.config import FOLDS, Config
from pico_ray.data.tokens import Example, Windower
from pico_ray.records import Record, plain_text
from pico_ray.runtime.hashing import fingerprint

SAMPLE_RECORDS = 40_000
SPAN_VALIDATION_RECORDS = 400
"""Each has hundreds of labelled words, so more would only be missed in training."""

Row = dict[str, Any]
"""What the loop learns of a record: ids, lengths, fold and labels, and with spans also words and spans."""
Sample = list[tuple[Record, int]]
"""Records with their folds."""


@dataclass(frozen=True)
class SplitRules:
    total: int
    held: int
    """Records in fold 0."""
    learn_fold_0: bool
    """The head has a member for each fold, and all but one learn from fold 0."""
    hold_concepts: bool
    hold_spans: bool
    ranked: bool

    @classmethod
    def of(cls, config: Config, total: int, validation: list[Record]) -> SplitRules:
        """Concepts and spans are each validated on the `validation` records that have them, or else on fold 0."""
        return cls(
            total=total,
            held=min(config.validation_limit, max(1, round(total * config.validation_fraction))),
            learn_fold_0=config.members > 1,
            hold_concepts=config.ranked or not any(record.labels for record in validation),
            hold_spans=all(record.spans is None for record in validation),
            ranked=config.ranked,
        )

    def fold_at(self, place: int) -> int:
        if place < self.held:
            return 0
        return 1 + (place - self.held) * (FOLDS - 1) // max(1, self.total - self.held)


@dataclass
class Tally:
    """Counts, which add up over parts."""

    labels: dict[str, list[Counter[str]]] = field(default_factory=dict)
    """By aspect and fold: the uses of each label."""
    annotated: dict[str, list[int]] = field(default_factory=dict)
    """By aspect and fold: the records."""
    span_records: int = 0
    spans: int = 0
    fingerprint: int = 0
    """A sum, so that it does not depend on the order, and so not on the seed."""

    def count(self, aspect: str, fold: int, labels: Iterable[str], records: int = 1) -> None:
        if aspect not in self.labels:
            self.labels[aspect], self.annotated[aspect] = [Counter() for _ in range(FOLDS)], [0] * FOLDS
        self.labels[aspect][fold].update(labels)
        self.annotated[aspect][fold] += records

    def add(self, other: Tally) -> None:
        for aspect, folds in other.labels.items():
            for fold, uses in enumerate(folds):
                self.count(aspect, fold, uses, other.annotated[aspect][fold])
        self.span_records += other.span_records
        self.spans += other.spans
        self.fingerprint = (self.fingerprint + other.fingerprint) % 2**64


@dataclass
class Split:
    rows: list[Row] = field(default_factory=list)
    sample: Sample = field(default_factory=list)
    """Fold 0, and for the ranker the first of the other records with labels."""
    held_spans: list[Record] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)


def split_records(
    records: Iterable[tuple[Record, Example]], rules: SplitRules, windower: Windower, first: int = 0
) -> Split:
    """`first` is the place of these records among all. The part that starts at 0 must hold the whole of fold 0."""
    split, previous, fold, hold_spans = Split(), None, 0, False
    tally = split.tally
    for place, (record, example) in enumerate(records, first):
        room_for_spans = rules.hold_spans and len(split.held_spans) < SPAN_VALIDATION_RECORDS
        due = rules.fold_at(place), place < rules.held and room_for_spans
        # Copies of a text are adjacent, and must stay on one side.
        if due != (fold, hold_spans) and (previous is None or plain_text(record.text) != plain_text(previous)):
            fold, hold_spans = due
        previous = record.text

        content = (record.text, record.labels, *(record.spans or ()))
        tally.fingerprint = (tally.fingerprint + int(fingerprint([content], 64), 16)) % 2**64
        label_fold = fold if rules.hold_concepts else max(1, fold)
        for aspect, labels in record.labels.items():
            tally.count(aspect, label_fold, labels)
        if record.labels and (label_fold == 0 or (rules.ranked and first + len(split.sample) < SAMPLE_RECORDS)):
            split.sample.append((replace(record, fields={}, original=None), label_fold))

        learnt = record.labels if label_fold or rules.learn_fold_0 else {}
        row: Row = {"ids": example.ids, "lengths": example.lengths, "fold": label_fold, "labels": learnt}
        if record.spans is not None and hold_spans:
            split.held_spans.append(record)
        elif record.spans is not None and (words := windower.with_words([record.text])[0].words):
            row |= {"words": words.packed(), "spans": words.covering(record.spans).ravel()}
            tally.span_records += 1
            tally.spans += len(record.spans)
        if learnt or "words" in row:
            split.rows.append(row)
    return split
