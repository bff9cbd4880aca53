"""The figures of an evaluation."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from pico_ray.evaluation.comparison import Comparison, Threshold, compare
from pico_ray.evaluation.metrics import f1, ratio
from pico_ray.records import Record
from pico_ray.vocabulary import Concept

_BAND_STARTS = (0, 1, 3, 6, 21, 101)
_BAND_NAMES = ("0", "1-2", "3-5", "6-20", "21-100", "101+")
_STYLES: dict[str, dict[str, Any]] = {
    "population": {"color": "#0072b2", "linestyle": "-", "marker": "o"},
    "intervention": {"color": "#d55e00", "linestyle": "--", "marker": "s"},
    "outcome": {"color": "#009e73", "linestyle": ":", "marker": "^"},
    "mesh": {"color": "#555555", "linestyle": "-.", "marker": "D"},
}


def draw_plots(
    records: Sequence[Record],
    tags: Sequence[dict[str, Any]],
    concepts: Sequence[Concept],
    threshold_of: Threshold,
    folder: Path,
) -> list[Path]:
    """Save both figures of the concepts in `folder`. A curve ends at the lowest score that `tags` holds."""
    comparisons = compare(records, tags, threshold_of)
    figures = {
        folder / "precision_recall.png": _plot_curves(comparisons),
        folder / "f1_by_frequency.png": _plot_bands(comparisons, concepts),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for path, figure in figures.items():
        figure.savefig(path, dpi=150)
    return list(figures)


def precision_recall(comparison: Comparison) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """At each distinct score, falling. Gold labels that were never scored count as misses."""
    scores, right = np.array(sorted(comparison.scored, reverse=True), float).reshape(-1, 2).T
    last_of_tie = np.flatnonzero(np.diff(scores, append=-np.inf))
    found = right.cumsum()[last_of_tie]
    return found / (last_of_tie + 1), ratio(found, comparison.by_label[:, 2].sum())


def counts_by_band(comparison: Comparison, aspect: str, concepts: Sequence[Concept]) -> NDArray[np.int64]:
    """[bands of training count, (right, predicted, gold)]."""
    trained = {concept.id: concept.count for concept in concepts if concept.aspect == aspect}
    bands = np.searchsorted(_BAND_STARTS, [trained.get(label, 0) for label in comparison.labels], side="right") - 1
    return np.array([comparison.by_label[bands == band].sum(0) for band in range(len(_BAND_STARTS))])


def _plot_curves(comparisons: Mapping[str, Comparison]) -> Figure:
    figure = Figure(figsize=(5.5, 4.5), layout="constrained")
    axes = figure.subplots()
    for aspect, comparison in comparisons.items():
        precision, recall = precision_recall(comparison)
        right, predicted, gold = counts = comparison.by_label.sum(0)
        axes.plot(recall, precision, color=_STYLES[aspect]["color"], linestyle=_STYLES[aspect]["linestyle"])
        label = f"{aspect}, F1 {f1(counts):.3f}"
        axes.plot(ratio(right, gold), ratio(right, predicted), label=label, clip_on=False, **_STYLES[aspect])
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02))
    axes.grid(alpha=0.3)
    axes.legend(title="at the thresholds in use", loc="lower left", handlelength=3.5)
    return figure


def _plot_bands(comparisons: Mapping[str, Comparison], concepts: Sequence[Concept]) -> Figure:
    figure = Figure(figsize=(1 + 3.8 * len(comparisons), 3.8), layout="constrained")
    panels = figure.subplots(1, len(comparisons), sharey=True, squeeze=False)[0]
    for axes, (aspect, comparison) in zip(panels, comparisons.items(), strict=True):
        counts = counts_by_band(comparison, aspect, concepts)
        bars = axes.bar(_BAND_NAMES, f1(counts), color=_STYLES[aspect]["color"])
        axes.bar_label(bars, [f"n={gold:,}" for gold in counts[:, 2]], fontsize=8)
        axes.set(title=aspect, ylim=(0, 1.08))
    panels[0].set_ylabel("micro-F1")
    figure.supxlabel("training records with the label (n: gold tags in the band)", fontsize=10)
    return figure
