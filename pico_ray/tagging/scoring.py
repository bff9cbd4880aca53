"""What `evaluate` does with a loaded tagger."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from pico_ray.console import say
from pico_ray.errors import UserError
from pico_ray.headings import in_terms_of
from pico_ray.records import ASPECTS, Record
from pico_ray.tagging.commands import tagged
from pico_ray.tagging.evaluation import CALIBRATION_FLOOR, CURVE_FLOOR, evaluate, evaluate_spans
from pico_ray.tagging.tagger import Tagger


def evaluate_records(tagger: Tagger, records: Sequence[Record], plots: Path | None = None) -> dict[str, Any]:
    """The measures of each head that the records have labels for. With `plots`, draw the concepts' curves there."""
    aspects, concepts = tagger.vocabulary.aspects, tagger.vocabulary.concepts
    of_concepts = any(record.labels.get(aspect) for record in records for aspect in aspects)
    of_spans = bool(tagger.span_aspects) and any(record.spans for record in records)
    if not (of_concepts or of_spans):
        gives = [f"labels under {' or '.join(aspects)}"] * bool(aspects) + ["spans"] * bool(tagger.span_aspects)
        raise UserError(f"The gold records have no {' and no '.join(gives)}, which this tagger gives.")
    if plots and not of_concepts:
        raise UserError("--plots draws concepts, which this tagger and these gold records do not share.")
    floor = min(tagger.lowest_threshold, CURVE_FLOOR if plots else CALIBRATION_FLOOR)
    tags = [pico for _, pico in tagged(tagger, records, len(records), floor)]
    results = evaluate_spans(records, tags) if of_spans else {}
    if of_concepts:
        records = in_terms_of(concepts, records)
        results |= evaluate(records, tags, concepts, tagger.threshold_of) | {"threshold": tagger.threshold}
    if plots:
        from pico_ray.tagging.plots import draw_plots

        say(f"Saved {' and '.join(map(str, draw_plots(records, tags, concepts, tagger.threshold_of, plots)))}.")
    return results | {"records": len(records)}


def print_results(results: dict[str, Any], labels: bool) -> None:
    measures = {name: values for name, values in results.items() if isinstance(values, dict)}
    aspects = [a for a in (*ASPECTS, "mean") if any(a in values for values in measures.values())]
    _print_table(["", *aspects], [[name, *map(values.get, aspects)] for name, values in measures.items()])
    calibration = f", calibration error {results['calibration_error']:.3f}" if "labels" in results else ""
    print(f"{results['records']:,} records{calibration}")
    if labels and "labels" in results:
        _print_table(list(results["labels"][0]), [list(row.values()) for row in results["labels"]])


def _print_table(header: list[str], rows: list[list[Any]]) -> None:
    def show(value: Any) -> str:
        if isinstance(value, list):
            return "-".join(map(show, value))
        return f"{value:.3f}" if isinstance(value, float) else "" if value is None else str(value)

    table = Table(*(Column(name, overflow="fold") for name in header), box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*map(show, row))
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = console.width if console.is_terminal else 250
    console.print(table)
