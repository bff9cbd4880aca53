"""Scoring a job's network on its held-out records."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from pico_ray.evaluation.metrics import count_by_threshold
from pico_ray.evaluation.spans import count_spans
from pico_ray.ranking.scores import Scores
from pico_ray.records import Record
from pico_ray.tagger.tagger import Tagger
from pico_ray.training.engines import Engine
from pico_ray.training.job import Job
from pico_ray.training.validation import Validation, concept_metrics, span_metrics

Counts = NDArray[np.int64]


def validator(job: Job, engine: Engine) -> Callable[[int], Validation]:
    """A function of the step, which all workers call together, each to score its share of the records."""
    share, vocabulary = slice(engine.rank, None, engine.world), job.data.vocabulary
    records = job.data.validation[share]
    score, count = concept_scorer(job, records), span_counter(job, job.data.span_validation[share])

    def total(counts: Counts) -> Counts:
        return engine.total(torch.from_numpy(counts)).numpy()

    def validate(step: int) -> Validation:
        tagger = Tagger(engine.whole_network(), None, job.tagger.windower, vocabulary, decoder=job.tagger.decoder)
        metrics = span_metrics(total(count(tagger))) if tagger.span_aspects else {}
        if not vocabulary.aspects:
            return Validation(step, metrics, tagger.threshold)
        counts = total(count_by_threshold(score(tagger, job.thresholds[0]), records, vocabulary, job.thresholds))
        of_concepts, threshold = concept_metrics(counts, vocabulary.aspects, job.thresholds)
        return Validation(step, metrics | of_concepts, threshold)

    return validate


def concept_scorer(job: Job, records: list[Record]) -> Callable[[Tagger, float], Scores]:
    """Tokenises once. The function gives a tagger's scores for the records, down to the lowest that is wanted."""
    texts = [record.text for record in records]
    examples = job.tagger.examples(texts) if job.tagger.ranker else job.tagger.windower(texts)
    for example in examples:
        example.fold = job.data.validation_fold
    job.cache.recall(examples)

    def score(tagger: Tagger, lowest: float) -> Scores:
        scores, _ = tagger.read(texts, examples, lowest)
        return scores.where(~np.isin(scores.concepts, job.data.given_away))

    return score


def span_counter(job: Job, records: list[Record]) -> Callable[[Tagger], Counts]:
    """Tokenises once. The function counts a tagger's right, predicted and gold spans in the records."""
    texts = [record.text for record in records]
    examples = job.tagger.windower.with_words(texts)
    job.cache.recall(examples)

    def count(tagger: Tagger) -> Counts:
        _, found = tagger.read(texts, examples, None)
        return count_spans(records, ([span for span, _ in spans] for spans in found)).sum(0)

    return count
