"""From a trained network to a finished tagger: fitting its ranker, its thresholds and its span decoder."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pico_ray.evaluation.comparison import CURVE_FLOOR
from pico_ray.evaluation.metrics import count_by_threshold, f1, mean_f1, ratio
from pico_ray.evaluation.spans import span_f1
from pico_ray.model.decoder import Decoder
from pico_ray.ranking.scores import Scores
from pico_ray.records import Record
from pico_ray.tagger.tagger import Tagger
from pico_ray.training.job import Job
from pico_ray.training.ranker_fitting import FEWEST_RECORDS, fit_ranker, held_out
from pico_ray.training.validation import Metrics, Validation, concept_metrics, span_metrics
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


def calibrate(job: Job, best: Validation) -> Calibration:
    """Go back to the best weights, and finish `job.tagger`."""
    tagger = job.adopt(best.weights, best.threshold)
    metrics: Metrics = {}
    records, scores = list[Record](), Scores.empty()
    if tagger.vocabulary.aspects:
        records, scores = _fit_ranker(job)
        metrics |= _fit_thresholds(job, records, scores)
    if tagger.span_aspects:
        count = span_counter(job, job.data.span_validation)
        tagger.decoder = fitted_decoder(count(tagger))
        metrics |= span_metrics(count(tagger))
    plotted = scores.where((scores.records < _PLOTTED_RECORDS) & (scores.values >= CURVE_FLOOR))
    return Calibration(Validation(best.step, metrics, tagger.threshold), records[:_PLOTTED_RECORDS], plotted)


def fitted_decoder(counts: NDArray[np.int64]) -> Decoder:
    """For data on which spans score these counts of [measures, aspects, 3]."""
    word_threshold, span_threshold = _best_thresholds(span_f1(counts)).round(3).tolist()
    gold_words, gold_spans = counts[:, :, 2].sum(1)
    return Decoder(word_threshold, span_threshold, round(float(ratio(gold_words, gold_spans)), 2))


def _fit_ranker(job: Job) -> tuple[list[Record], Scores]:
    """Fit one if the head has one and there are records enough. Returns held-out records and their scores."""
    tagger, data = job.tagger, job.data
    sample = data.rows.sample() if job.config.ranked else []
    if sample and len(held_out(sample, job.config)) >= FEWEST_RECORDS:
        tagger.ranker, records, scores = fit_ranker(job.network, tagger.windower, data.vocabulary, sample, job.cache)
        if data.validation_fold == 0:
            return records, scores
    return data.validation, concept_scorer(job, data.validation)(tagger, min(job.thresholds[0], CURVE_FLOOR))


def _fit_thresholds(job: Job, records: list[Record], scores: Scores) -> Metrics:
    tagger, vocabulary = job.tagger, job.data.vocabulary
    counts = count_by_threshold(scores, records, vocabulary, job.thresholds)
    metrics, tagger.threshold = concept_metrics(counts, vocabulary.aspects, job.thresholds)
    if not (tagger.ranker and job.free_thresholds):
        return metrics
    has_gold = counts[:, 0, 2] > 0
    thresholds = _best_thresholds(np.where(has_gold, f1(counts).max(1), mean_f1(counts).max()))
    tagger.aspect_thresholds = dict(zip(vocabulary.aspects, thresholds.round(3).tolist(), strict=True))
    tagger.threshold = round(thresholds.mean().item(), 3)
    reported = count_by_threshold(tagger.reported(scores), records, vocabulary, [0.0])
    return concept_metrics(reported, vocabulary.aspects, [0.0])[0]


def _best_thresholds(best_f1: NDArray[np.float64]) -> NDArray[np.float64]:
    """For calibrated scores the best threshold is half the best F1, which is steadier than the peak itself."""
    return best_f1.clip(0.2) / 2
