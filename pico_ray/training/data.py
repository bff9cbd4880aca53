"""The training set: records split into folds and chunks in one pass, whether they come from memory or from Ray."""

import hashlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from pico_ray.batching.examples import NO_FOLD, Example
from pico_ray.config import FOLDS, Config
from pico_ray.errors import UserError
from pico_ray.records import ASPECTS, Record
from pico_ray.vocabulary import Concept, Vocabulary, build_vocabulary

CHUNK_RECORDS = 2048
SAMPLE_RECORDS = 40_000
_SCHEMA = pa.schema(
    [("ids", pa.list_(pa.int32())), ("lengths", pa.list_(pa.int32())), ("fold", pa.int8())]
    + [(aspect, pa.list_(pa.string())) for aspect in ASPECTS]
)


@dataclass
class TrainingSet:
    vocabulary: Vocabulary
    chunks: list[pa.Table | str]
    """What the loop streams: tables, or the paths of Parquet files."""
    chunk_sizes: list[int]
    priors: NDArray[np.float32]
    """[members, outputs]: how common each label is among the records that the member learns from."""
    sample: list[tuple[Record, int]]
    """Records with their folds, for the ranker: all of them, or the first of a large corpus."""
    validation: list[Record]
    validation_fold: int
    """0 where validation is a fold of the training data, and NO_FOLD where the user gave it."""
    fingerprint: str

    def summary(self) -> str:
        labels = ", ".join(f"{count:,} {aspect}" for aspect, count in self.vocabulary.outputs.items())
        records = sum(self.chunk_sizes)
        summary = f"Training on {records:,} records with {labels} labels; validating on {len(self.validation):,}."
        spellings: dict[tuple[str | None, str], str] = {}
        for concept in (concept for concept in self.vocabulary.concepts if concept.count):
            if (other := spellings.setdefault((concept.aspect, concept.id.casefold()), concept.id)) != concept.id:
                return f"{summary}\nLetter case keeps some labels apart, such as '{other}' and '{concept.id}'."
        return summary


def assemble(
    rows: Iterable[tuple[Record, Example]],
    total: int,
    config: Config,
    validation: list[Record],
    concepts: list[Concept],
    thesaurus: list[Concept],
    folder: Path | None = None,
) -> TrainingSet:
    """Build the set from `total` shuffled rows. With a `folder` the chunks go there, and memory use stays bounded."""
    held = min(config.validation_limit, max(1, round(total * config.validation_fraction)))
    held *= config.ranked or not validation
    counts: dict[tuple[int, str], Counter[str]] = defaultdict(Counter)
    annotated: Counter[tuple[int, str]] = Counter()
    sample: list[tuple[Record, int]] = []
    fingerprint = 0

    def streamed() -> Iterable[dict[str, Any]]:
        nonlocal fingerprint
        fold, previous = 0, None
        for place, (record, example) in enumerate(rows):
            if record.text != previous:
                fold = 0 if place < held else 1 + (place - held) * (FOLDS - 1) // max(1, total - held)
            previous = record.text
            # A sum, so that it does not depend on the order, and so not on the seed.
            fingerprint += int(hashlib.sha256(repr((record.text, record.labels)).encode()).hexdigest(), 16)
            for aspect, labels in record.labels.items():
                counts[fold, aspect].update(labels)
                annotated[fold, aspect] += 1
            if fold == 0 or (config.ranked and len(sample) < SAMPLE_RECORDS):
                sample.append((replace(record, fields={}), fold))
            if fold or config.members > 1:
                yield {"ids": example.ids, "lengths": example.lengths, "fold": fold, **record.labels}

    chunks: list[pa.Table | str] = []
    sizes, stream = [], iter(streamed())
    while group := list(itertools.islice(stream, CHUNK_RECORDS)):
        table = pa.Table.from_pylist(group, _SCHEMA)
        sizes.append(len(group))
        chunks.append(str(folder / f"chunk-{len(chunks):06}.parquet") if folder else table)
        if folder:
            pq.write_table(table, chunks[-1])

    totals = {aspect: sum((counts[fold, aspect] for fold in range(FOLDS)), Counter()) for aspect in ASPECTS}
    if not any(totals.values()):
        raise UserError(f"No training record has a label under any of {', '.join(ASPECTS)}.")
    if not any(fold for fold, _ in annotated):
        raise UserError(f"The training data has {total} labelled record(s), too few to both learn and validate.")
    vocabulary = build_vocabulary(totals, concepts, thesaurus, output_for_every_row=not config.ranked)
    held_out = validation or [record for record, fold in sample if fold == 0]
    if not any(record.labels.get(aspect) for record in held_out for aspect in vocabulary.aspects):
        raise UserError(f"No validation record has a label under {' or '.join(vocabulary.aspects)}.")

    def prior(concept: Concept, member: int) -> float:
        keys = [(fold, str(concept.aspect)) for fold in range(FOLDS) if fold != member]
        return (sum(counts[key][concept.id] for key in keys) + 0.5) / (sum(annotated[key] for key in keys) + 1)

    outputs = vocabulary.concepts[: vocabulary.output_count]
    priors = np.array([[prior(concept, member) for concept in outputs] for member in range(config.members)], np.float32)
    fold = NO_FOLD if validation else 0
    return TrainingSet(vocabulary, chunks, sizes, priors, sample, held_out, fold, f"{fingerprint % 2**64:016x}")


def chunk_examples(table: pa.Table, vocabulary: Vocabulary) -> list[Example]:
    ids = table["ids"].to_numpy()
    examples = []
    for tokens, row in zip(ids, table.drop_columns("ids").to_pylist(), strict=True):
        labels = {aspect: row[aspect] for aspect in ASPECTS if row[aspect] is not None}
        examples.append(Example(tokens, row["lengths"], vocabulary.numbers(labels), list(labels), row["fold"]))
    return examples
