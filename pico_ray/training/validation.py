"""How well a network does on the held-out records."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pico_ray.evaluation.metrics import best_threshold, f1, mean_f1
from pico_ray.evaluation.spans import MEASURES, span_f1
from pico_ray.records import PICO_ASPECTS

Weights = dict[str, Tensor]
Metrics = dict[str, float]

_NAMES = {"micro": "micro-F1", "word": "word F1", "exact_span": "exact-span F1"}


@dataclass(frozen=True)
class Validation:
    step: int
    metrics: Metrics
    threshold: float
    weights: Weights | None = None
    """Given by the first worker when this is the best so far."""

    @property
    def score(self) -> float:
        """The mean over the heads: micro-F1 for concepts, and the mean of both measures for spans."""
        heads = (self._measures(names).values() for names in (["micro"], MEASURES))
        return float(np.mean([sum(values) / len(values) for values in heads if values]))

    @property
    def summary(self) -> str:
        return ", ".join(f"{_NAMES[name]} {value:.3f}" for name, value in self._measures(list(_NAMES)).items())

    @property
    def summary_with_threshold(self) -> str:
        if "validation_micro_f1" not in self.metrics:
            return self.summary
        # Micro-F1 comes first in a summary, and is the only measure that has a threshold.
        first, comma, rest = self.summary.partition(",")
        return f"{first} at threshold {self.threshold:g}{comma}{rest}"

    def _measures(self, names: Sequence[str]) -> Metrics:
        return {name: self.metrics[key] for name in names if (key := f"validation_{name}_f1") in self.metrics}


def concept_metrics(
    counts: NDArray[np.int64], aspects: Sequence[str], thresholds: Sequence[float]
) -> tuple[Metrics, float]:
    """At the best of the thresholds, and that threshold, from counts of [aspects, thresholds, 3]."""
    best = best_threshold(counts)
    return _metrics("micro", aspects, counts[:, best], mean_f1(counts)[best]), thresholds[best]


def span_metrics(counts: NDArray[np.int64]) -> Metrics:
    """From counts of [measures, aspects, 3]."""
    metrics: Metrics = {}
    for measure, rows, mean in zip(MEASURES, counts, span_f1(counts), strict=True):
        metrics |= _metrics(measure, PICO_ASPECTS, rows, mean)
    return metrics


def _metrics(measure: str, aspects: Sequence[str], counts: NDArray[np.int64], mean: float) -> Metrics:
    name = f"validation_{measure}_f1"
    by_aspect = {f"{name}_{aspect}": float(f1(row)) for aspect, row in zip(aspects, counts, strict=True) if row[2]}
    return by_aspect | {name: float(mean)}
