"""The labelled data that a training command is given."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import pyarrow as pa

from pico_ray.console import say
from pico_ray.data.entries import ANNOTATIONS, entry_table, read_batches
from pico_ray.data.filtering import Findings, RecordFilter, kept_rows
from pico_ray.data.headings import renamed
from pico_ray.data.sorting import ORDER
from pico_ray.errors import UserError
from pico_ray.formats.readers import ReadOptions, find_sources, read_concepts
from pico_ray.records import Record, shuffle_key
from pico_ray.runtime.hashing import fingerprint
from pico_ray.training.dataset import Shuffled
from pico_ray.training.rows import RowsInMemory
from pico_ray.training.split import SplitRules, split_records
from pico_ray.vocabulary import Concept

if TYPE_CHECKING:
    from pico_ray.config import Config
    from pico_ray.data.tokens import Example, Windower

TRAINING = ReadOptions("train")


@dataclass
class Inputs:
    """What the user gave, and the work on it that jobs with different settings share."""

    records: list[Record]
    validation: list[Record]
    concepts: list[Concept]
    reading: ReadOptions = TRAINING
    tokens: dict[tuple[str | None, int], list[Example]] = field(default_factory=dict)
    variants: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def shuffled(self, config: Config, windower: Windower) -> Shuffled:
        key = (config.encoder, config.window)
        if key not in self.tokens:
            self.tokens[key] = windower([record.text for record in self.records])
        pairs = zip(self.records, self.tokens[key], strict=True)
        in_order = sorted(pairs, key=lambda pair: (shuffle_key(pair[0].text, config.seed), pair[0].id))
        split = split_records(in_order, SplitRules.of(config, len(in_order), self.validation), windower)
        held = [record for record, fold in split.sample if fold == 0]
        return Shuffled(len(in_order), RowsInMemory(split), split.tally, held, split.held_spans)

    def validation_keys(self, seed: int) -> set[int]:
        return {shuffle_key(record.text, seed) for record in self.validation}

    def keep_out_of_validation(self, training_keys: set[int], seed: int) -> None:
        """Trials are often exported twice, and one that is in both sets would flatter every validation score."""
        repeated = [record for record in self.validation if shuffle_key(record.text, seed) in training_keys]
        if not repeated:
            return
        if len(repeated) == len(self.validation):
            raise UserError("Every text of --validation is also in the training data; leave it out to hold some out.")
        say(
            f"Kept {len(repeated):,} record(s) out of validation, because their text is also in the training data. "
            f"The first: {repeated[0].place}."
        )
        self.validation = [record for record in self.validation if shuffle_key(record.text, seed) not in training_keys]


def records_fingerprint(records: list[Record]) -> str:
    return fingerprint((record.text, record.labels, record.spans) for record in records)


def read_inputs(
    train: list[str],
    validation: list[str] | str | None,
    vocabulary: str | None,
    config: Config | None = None,
    reading: ReadOptions = TRAINING,
) -> Inputs:
    concepts = read_concepts(vocabulary, reading) if vocabulary else []
    record_filter = (
        RecordFilter(concepts, config.max_bad_share, config.keep_unknown_labels) if config else RecordFilter(concepts)
    )
    records, named = _read(train, reading, record_filter) if train else ([], concepts)
    held_out: list[Record] = []
    if validation:
        # These are spelled as the training data is, once that is known.
        patterns = [validation] if isinstance(validation, str) else validation
        held_out, _ = _read(patterns, replace(reading, reconcile_labels=False), record_filter)
    inputs = Inputs(records, held_out, named, reading)
    if held_out:
        inputs.keep_out_of_validation({shuffle_key(record.text, 0) for record in records}, 0)
    return inputs


def read_labelled(patterns: list[str], reading: ReadOptions = TRAINING) -> list[Record]:
    """The records with text and labels, in order. A bad one raises UserError."""
    return _read(patterns, reading, RecordFilter([]))[0]


def _read(patterns: list[str], reading: ReadOptions, record_filter: RecordFilter) -> tuple[list[Record], list[Concept]]:
    """The records that pass the filter, and its vocabulary with the names that the files add."""
    sources, names, found = find_sources(patterns), ", ".join(patterns), Findings()
    records: list[Record] = []
    tables = []
    for source in sources:
        for batch, faults in read_batches(source, reading, record_filter.stop_at_first):
            found.see(batch, faults)
            record_filter.check(found)
            tables.append(entry_table(batch, len(records)))
            records += batch
    rules = record_filter.label_rules(found, reading)
    kept = sorted(kept_rows(pa.concat_tables(tables).sort_by(ORDER), rules, found)["arrival"].to_pylist())
    record_filter.judge(found, len(sources), reading)
    usable = [renamed(r, rules.heading_ids) for r in map(records.__getitem__, kept) if r.annotated and r.text.strip()]
    if not usable:
        raise UserError(f"No record in {names} has both text and labels ({', '.join(ANNOTATIONS)}).")
    found.dropped["without text or labels"] = len(kept) - len(usable)
    if found.dropped.total():
        say(f"{names}: {found.summary(len(usable))}")
    headings = {("mesh", label) for record in usable for label in record.labels.get("mesh", ())}
    return usable, record_filter.concepts_for(headings, found, reading)
