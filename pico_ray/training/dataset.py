"""The training set: its rows, its vocabulary and what is held out, whether the rows are in memory or on storage."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pico_ray.config import Config
from pico_ray.data.headings import in_terms_of
from pico_ray.data.tokens import NO_FOLD, Example
from pico_ray.data.word_features import Words
from pico_ray.errors import UserError
from pico_ray.records import ASPECTS, Record
from pico_ray.training.rows import Rows
from pico_ray.training.split import Row, Tally
from pico_ray.vocabulary import Concept, Vocabulary, build_vocabulary


@dataclass(frozen=True)
class Shuffled:
    """All records, once shuffled, tokenised and split."""

    total: int
    rows: Rows
    tally: Tally
    held_concepts: list[Record]
    held_spans: list[Record]


@dataclass
class TrainingSet:
    vocabulary: Vocabulary
    rows: Rows
    priors: NDArray[np.float32]
    """[members, outputs]: the share of the records that the member learns from which have the label."""
    validation: list[Record]
    validation_fold: int
    """0 where validation is a fold of the training data, and NO_FOLD where the user gave it."""
    fingerprint: str
    span_records: int
    span_validation: list[Record]
    listed: NDArray[np.bool_]
    """The concepts whose id the vocabulary file has."""
    given_away: NDArray[np.int64]
    """The outputs that exist only because validation records have them. A new text's labels would have none."""

    def example(self, row: Row) -> Example:
        labels = row["labels"]
        ids = np.asarray(row["ids"], np.int32)
        example = Example(ids, row["lengths"], self.vocabulary.numbers(labels), list(labels), row["fold"])
        if "words" in row:
            example.words = Words.unpacked(np.asarray(row["words"], np.int32))
            example.spans = np.asarray(row["spans"], np.int32).reshape(-1, 3)
        return example

    def summary(self) -> str:
        labels = ", ".join(f"{count:,} {aspect}" for aspect, count in self.vocabulary.outputs.items())
        concepts = f"{labels} labels; validating on {len(self.validation):,}"
        spans = f"spans in {self.span_records:,}; validating on {len(self.span_validation):,}"
        tasks = ". Also ".join(task for task, present in ((concepts, labels), (spans, self.span_records)) if present)
        summary = f"Training on {len(self.rows):,} records with {tasks}."
        spellings: dict[tuple[str | None, str], str] = {}
        for concept in (concept for concept in self.vocabulary.concepts if concept.count):
            if (other := spellings.setdefault((concept.aspect, concept.id.casefold()), concept.id)) != concept.id:
                return f"{summary}\nLetter case keeps some labels apart, such as '{other}' and '{concept.id}'."
        return summary


def assemble(
    shuffled: Shuffled,
    config: Config,
    validation: list[Record],
    concepts: list[Concept],
    thesaurus: list[Concept],
    keep_classes_apart: bool = True,
) -> TrainingSet:
    tally = shuffled.tally
    totals = {aspect: sum(folds, Counter[str]()) for aspect, folds in tally.labels.items()}
    has_concepts, has_spans = any(totals.values()), tally.spans > 0
    if not (has_concepts or has_spans or any(record.spans for record in shuffled.held_spans)):
        raise UserError(f"No training record has spans, or a label under any of {', '.join(ASPECTS)}.")
    beyond_fold_0 = any(any(folds[1:]) for folds in tally.annotated.values())
    if not (beyond_fold_0 if has_concepts else has_spans):
        raise UserError(
            f"The training data has {shuffled.total} labelled record(s), too few to both learn and validate."
        )
    vocabulary = build_vocabulary(totals, concepts, thesaurus, not config.ranked, keep_classes_apart)

    given = in_terms_of(vocabulary.concepts, [record for record in validation if record.labels])
    held_out = given or shuffled.held_concepts
    if has_concepts and not any(record.labels.get(aspect) for record in held_out for aspect in vocabulary.aspects):
        raise UserError(f"No validation record has a label under {' or '.join(vocabulary.aspects)}.")
    span_validation = [record for record in validation if record.spans is not None] or shuffled.held_spans
    if has_spans and not any(record.spans for record in span_validation):
        raise UserError("No validation record has spans; give more records with spans, or some as --validation.")

    def by_member(folds: list[int]) -> list[int]:
        return [sum(folds) - folds[member] for member in range(config.members)]

    rows = {(concept.aspect, concept.id) for concept in concepts}
    listed = np.array([(None, c.id) in rows or (c.aspect, c.id) in rows for c in vocabulary.concepts], bool)
    outputs = vocabulary.concepts[: vocabulary.output_count]
    uses = np.array([by_member([fold[c.id] for fold in tally.labels[str(c.aspect)]]) for c in outputs], np.int64).T
    annotated = np.array([by_member(tally.annotated[str(c.aspect)]) for c in outputs], np.int64).T
    only_held = np.array([not given and c.count == tally.labels[str(c.aspect)][0][c.id] for c in outputs], bool)
    return TrainingSet(
        vocabulary=vocabulary,
        rows=shuffled.rows,
        priors=((uses + 0.5) / (annotated + 1)).astype(np.float32),
        validation=held_out if has_concepts else [],
        validation_fold=NO_FOLD if given else 0,
        fingerprint=f"{tally.fingerprint:016x}",
        span_records=tally.span_records if has_spans else 0,
        span_validation=span_validation if has_spans else [],
        listed=listed,
        given_away=np.flatnonzero(only_held & ~listed[: len(outputs)]),
    )
