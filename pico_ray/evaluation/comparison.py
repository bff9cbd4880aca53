"""Comparing tags with gold labels."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pico_ray.errors import UserError
from pico_ray.evaluation.metrics import f1, ratio
from pico_ray.evaluation.spans import MEASURES, count_spans, span_f1, tidied
from pico_ray.records import ASPECTS, PICO_ASPECTS, Record, Span
from pico_ray.vocabulary import Concept

RESAMPLES = 1000
_BANDS = {"unseen": (0, 0), "1_to_5": (1, 5), "over_5": (6, np.inf)}
CALIBRATION_FLOOR = 0.1
CURVE_FLOOR = 0.05

Threshold = Callable[[str, str], float]
"""The score that a tag needs, by aspect and label."""


def _keep_all(aspect: str, label: str) -> float:
    return 0


class Comparison:
    """Counts of (right, predicted, gold) for one aspect, by record and by label."""

    def __init__(
        self, aspect: str, records: Sequence[Record], tags: Sequence[dict[str, Any]], threshold: Threshold
    ) -> None:
        numbers: dict[str, int] = {}
        cells: list[tuple[int, int, int]] = []
        self.scored: list[tuple[float, bool]] = []
        for row, (record, pico) in enumerate(zip(records, tags, strict=True)):
            if aspect in record.labels:
                gold = record.labels[aspect]
                scores = {c["id"]: c["score"] for c in pico["concepts"] if c["aspect"] == aspect}
                found = [label for label, score in scores.items() if score >= threshold(aspect, label)]
                self.scored += [(score, label in gold) for label, score in scores.items()]
                for column, labels in enumerate(([label for label in found if label in gold], found, gold)):
                    cells += [(row, numbers.setdefault(label, len(numbers)), column) for label in labels]
        self.labels = list(numbers)
        self._rows, self._labels, self._columns = np.array(cells, np.int64).reshape(-1, 3).T
        self.by_label = self.resampled(np.ones(len(records), np.int64))

    def resampled(self, repeats: NDArray[np.int64]) -> NDArray[np.int64]:
        """[labels, 3], with each record counted as often as `repeats` says."""
        counts = np.bincount(3 * self._labels + self._columns, repeats[self._rows], 3 * len(self.labels))
        return counts.astype(np.int64).reshape(-1, 3)


def compare(
    records: Sequence[Record], tags: Sequence[dict[str, Any]], threshold: Threshold = _keep_all
) -> dict[str, Comparison]:
    """For each aspect that has gold labels."""
    aspects = [aspect for aspect in ASPECTS if any(record.labels.get(aspect) for record in records)]
    if not aspects:
        raise UserError(f"The gold records have no labels under any of {', '.join(ASPECTS)}.")
    return {aspect: Comparison(aspect, records, tags, threshold) for aspect in aspects}


def resamples(count: int) -> Iterable[NDArray[np.int64]]:
    """How often each record is drawn, per bootstrap sample. They are always the same, so comparisons are paired."""
    random = np.random.default_rng(0)
    return (np.bincount(random.integers(count, size=count), minlength=count) for _ in range(RESAMPLES))


def bootstrap_micro_f1(comparisons: dict[str, Comparison], count: int) -> NDArray[np.float64]:
    """[resamples, aspects]."""
    return np.array([[f1(c.resampled(repeats).sum(0)) for c in comparisons.values()] for repeats in resamples(count)])


def interval(samples: NDArray[np.float64]) -> list[float]:
    return list(np.percentile(samples, [2.5, 97.5]).tolist())


def evaluate(
    records: Sequence[Record],
    tags: Sequence[dict[str, Any]],
    concepts: Sequence[Concept],
    threshold: Threshold = _keep_all,
) -> dict[str, Any]:
    """All measures, as `{measure: {aspect or "mean": value}}`. Tags below `threshold` count for calibration only."""
    comparisons = compare(records, tags, threshold)
    known = {(concept.aspect, concept.id): concept for concept in concepts}
    # The paper's code averages each aspect over the labels of all three, in training and test data alike.
    all_labels = {c.id for c in concepts if c.count} | {
        label for r in records for ids in r.labels.values() for label in ids
    }
    results: dict[str, Any] = {}
    labels = []
    for aspect, comparison in comparisons.items():
        counts = comparison.by_label
        described = [known.get((aspect, id)) or known.get((None, id)) or Concept(id, id) for id in comparison.labels]
        trained = np.array([concept.count for concept in described])
        values = {f"micro_{name}": float(value) for name, value in _measures(counts.sum(0)).items()}
        values |= {f"macro_{name}": float(value.mean()) for name, value in _measures(counts[counts[:, 2] > 0]).items()}
        values["paper_macro_f1"] = float(f1(counts).sum() / len(all_labels))
        for band, (low, high) in _BANDS.items():
            if (total := counts[(trained >= low) & (trained <= high)].sum(0))[2]:
                values[f"micro_f1_{band}"] = float(f1(total))
        for name, value in values.items():
            results.setdefault(name, {})[aspect] = value
        for concept, row in sorted(zip(described, counts, strict=True), key=lambda pair: (-pair[1][2], pair[0].id)):
            names = {"aspect": aspect, "id": concept.id, "name": concept.name, "training_count": concept.count}
            numbers = dict(zip(("right", "predicted", "gold"), row.tolist(), strict=True))
            labels.append(names | numbers | {name: float(value) for name, value in _measures(row).items()})
    for values in results.values():
        values["mean"] = sum(values.values()) / len(values)
    samples = bootstrap_micro_f1(comparisons, len(records))
    columns = zip((*comparisons, "mean"), (*samples.T, samples.mean(1)), strict=True)
    results["micro_f1_interval"] = {name: interval(column) for name, column in columns}
    results["calibration_error"] = calibration_error([pair for c in comparisons.values() for pair in c.scored])
    return results | {"records": len(records), "labels": labels}


def evaluate_spans(records: Sequence[Record], tags: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Word-level and exact-span measures, as `{measure: {aspect or "mean": value}}`, over the records with `spans`."""
    gold = [record for record in records if record.spans is not None]
    found = [
        [Span(span["aspect"], span["start"], span["end"]) for span in pico["spans"]]
        for record, pico in zip(records, tags, strict=True)
        if record.spans is not None
    ]
    counts = count_spans(gold, found)
    totals = counts.sum(0)
    samples = np.array([span_f1(np.tensordot(repeats, counts, 1)) for repeats in resamples(len(counts))])

    def by_aspect(values: NDArray[np.float64]) -> dict[str, float]:
        named = {aspect: float(values[row]) for row, aspect in enumerate(PICO_ASPECTS) if totals[-1, row, 2]}
        return named | {"mean": sum(named.values()) / len(named)}

    results: dict[str, Any] = {}
    for number, measure in enumerate(MEASURES):
        results |= {f"{measure}_{name}": by_aspect(values) for name, values in _measures(totals[number]).items()}
        results[f"{measure}_f1_interval"] = {"mean": interval(samples[:, number])}
    phrases = (tidied(replace(record, spans=spans)).spans or () for record, spans in zip(gold, found, strict=True))
    return results | {"exact_phrase_f1": by_aspect(f1(count_spans(list(map(tidied, gold)), phrases).sum(0)[-1]))}


def calibration_error(scored: Sequence[tuple[float, bool]]) -> float:
    """Expected calibration error of the scores above 0.1, in bins of width 0.1."""
    scores, right = np.array([pair for pair in scored if pair[0] > CALIBRATION_FLOOR], float).reshape(-1, 2).T
    bins = np.minimum(scores * 10, 9).astype(int)
    return float(ratio(np.abs(np.bincount(bins, scores - right)).sum(), len(scores)))


def _measures(counts: NDArray[np.int64]) -> dict[str, NDArray[np.float64]]:
    return {
        "precision": ratio(counts[..., 0], counts[..., 1]),
        "recall": ratio(counts[..., 0], counts[..., 2]),
        "f1": f1(counts),
    }
