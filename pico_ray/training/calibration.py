"""From a trained network to a finished tagger: fitting its ranker, its thresholds and its span decoder."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pico_ray.evaluation.comparison import CURVE_FLOOR
from pico_ray.evaluation.metrics import best_thresholds, ratio
from pico_ray.evaluation.spans import span_f1, tidied
from pico_ray.model.decoder import Decoder
from pico_ray.ranking.scores import Scores
from pico_ray.records import Record
from pico_ray.tagger.tagger import Tagger
from pico_ray.training.forgetting import forget_rare_tokens
from pico_ray.training.job import Job
from pico_ray.training.ranker_fitting import FEWEST_RECORDS, fit_ranker, held_out
from pico_ray.training.thresholds import delivered_metrics, with_thresholds
from pico_ray.training.validation import Metrics, Validation, span_metrics
from pico_ray.training.validator import concept_scorer, span_counter

_PLOTTED_RECORDS = 3000


@dataclass(frozen=True)
class Calibration:
    result: Validation
    """Of the finished tagger."""
    records: list[Record] = field(default_factory=list)
    scores: Scores = field(default_factory=Scores.empty)
    """Of the records' concepts, as if the records were new."""

    def draw(self, tagger: Tagger, folder: Path) -> list[Path]:
        if not self.records:
            return []
        from pico_ray.evaluation.plots import draw_plots

        tags = tagger.concept_tags([record.text for record in self.records], self.scores)
        return draw_plots(self.records, tags, tagger.vocabulary.concepts, tagger.threshold_of, folder)


def adopt(job: Job, best: Validation) -> Tagger:
    """The tagger with the weights of that validation, as they are saved, and without a ranker."""
    job.network.load_state_dict(best.weights or {}, strict=False)
    forget_rare_tokens(job)
    job.tagger.threshold = best.threshold
    return job.tagger


def calibrate(job: Job, best: Validation, every_fold: bool = True) -> Calibration:
    """Go back to the best weights, and finish `job.tagger`. Without `every_fold`, only the first is validated on."""
    tagger = adopt(job, best)
    metrics: Metrics = {}
    records, scores = list[Record](), Scores.empty()
    if tagger.vocabulary.aspects:
        records, scores = _fit_ranker(job, every_fold)
        job.tagger = tagger = with_thresholds(job, records, scores)
        metrics |= delivered_metrics(tagger, records, scores)
    if tagger.span_aspects:
        gold, tidy = job.data.span_validation, job.config.tidy_spans
        # The decoder aims at clean phrases, but is scored on the spans as they were labelled, as `evaluate` would.
        counts = span_counter(job, list(map(tidied, gold)) if tidy else gold)(tagger)
        tagger.decoder = fitted_decoder(counts)._replace(tidy=tidy)
        metrics |= span_metrics(span_counter(job, gold)(tagger))
    plotted = scores.where((scores.records < _PLOTTED_RECORDS) & (scores.values >= CURVE_FLOOR))
    return Calibration(Validation(best.step, metrics, tagger.threshold), records[:_PLOTTED_RECORDS], plotted)


def fitted_decoder(counts: NDArray[np.int64]) -> Decoder:
    """For data on which spans score these counts of [measures, aspects, 3]."""
    word_threshold, span_threshold = best_thresholds(span_f1(counts)).round(3).tolist()
    gold_words, gold_spans = counts[:, :, 2].sum(1)
    return Decoder(word_threshold, span_threshold, round(float(ratio(gold_words, gold_spans)), 2))


def _fit_ranker(job: Job, every_fold: bool) -> tuple[list[Record], Scores]:
    """Fit one if the head has one and there are records enough. Returns held-out records and their scores."""
    tagger, data = job.tagger, job.data
    sample = data.rows.sample() if job.config.ranked else []
    if sample and len(held_out(sample, job.config)) >= FEWEST_RECORDS:
        tagger.ranker, records, scores = fit_ranker(job, sample)
        if data.validation_fold == 0:
            records = records if every_fold else records[: len(data.validation)]
            return records, scores.where(scores.records < len(records))
    lowest = 0.0 if tagger.ranker else min(job.thresholds[0], CURVE_FLOOR)
    return data.validation, concept_scorer(job, data.validation)(tagger, lowest)
