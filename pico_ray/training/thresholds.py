"""Choosing a tagger's thresholds on held-out records, and scoring the tags that it then gives them."""

from dataclasses import replace

import numpy as np

from pico_ray.evaluation.comparison import compare
from pico_ray.evaluation.metrics import THRESHOLDS, best_threshold, best_thresholds, count_by_threshold, f1, mean_f1
from pico_ray.ranking.scores import Scores
from pico_ray.records import Record
from pico_ray.tagger.tagger import Tagger
from pico_ray.training.job import Job
from pico_ray.training.validation import Metrics

_MICRO, _MACRO = "validation_micro_f1", "validation_macro_f1"


def with_thresholds(job: Job, records: list[Record], scores: Scores) -> Tagger:
    tagger, given = job.tagger, job.config.threshold
    if not tagger.ranker or (given is not None and not job.config.vary_threshold):
        counts = count_by_threshold(scores, records, tagger.vocabulary, job.thresholds)
        return tagger.at(job.thresholds[best_threshold(counts)])

    counts = count_by_threshold(scores, records, tagger.vocabulary, THRESHOLDS)
    has_gold = counts[:, 0, 2] > 0
    fitted = best_thresholds(np.where(has_gold, f1(counts).max(1), mean_f1(counts).max()))

    def around(mean: float) -> Tagger:
        scaled = (fitted * mean / fitted.mean()).clip(max=1).round(3).tolist()
        return replace(
            tagger, threshold=mean, aspect_thresholds=dict(zip(tagger.vocabulary.aspects, scaled, strict=True))
        )

    default = around(round(fitted.mean().item(), 3) if given is None else given)
    if not job.searched_thresholds:
        return default
    # A higher threshold can always buy a little micro-F1 with much macro-F1, so none may lose any of that.
    options = [default, *map(around, job.searched_thresholds)]
    results = [delivered_metrics(option, records, scores) for option in options]
    gains = [result[_MICRO] if result[_MACRO] >= results[0][_MACRO] else 0 for result in results]
    return options[np.argmax(gains)]


def delivered_metrics(tagger: Tagger, records: list[Record], scores: Scores) -> Metrics:
    """What `evaluate` would give for the tags that these scores lead to."""
    tags = tagger.concept_tags([record.text for record in records], tagger.reported(scores))
    counts = {a: c.by_label for a, c in compare(records, tags).items() if a in tagger.vocabulary.aspects}
    micro = {f"{_MICRO}_{aspect}": float(f1(rows.sum(0))) for aspect, rows in counts.items()}
    macro = [f1(rows[rows[:, 2] > 0]).mean() for rows in counts.values()]
    return micro | {_MICRO: float(np.mean(list(micro.values()))), _MACRO: float(np.mean(macro))}
