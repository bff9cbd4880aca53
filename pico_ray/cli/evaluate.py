"""`evaluate`."""

import json
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from pico_ray.cli.options import Device, Model, Threshold, load, reads_files
from pico_ray.records import ASPECTS

if TYPE_CHECKING:
    from pico_ray.formats.readers import ReadOptions


@reads_files("evaluate")
def evaluate(
    model: Model,
    gold: Annotated[str, Argument(metavar="GOLD", help="Records with concepts, spans or both.")],
    as_json: Annotated[bool, Option("--json", help="Print every measure as JSON.")] = False,
    labels: Annotated[bool, Option("--labels", help="Add a table with a row per label.")] = False,
    plots: Annotated[
        str | None, Option(metavar="DIR", help="Draw precision-recall curves and F1 by label frequency there.")
    ] = None,
    threshold: Threshold = None,
    device: Device = "auto",
    *,
    reading: ReadOptions,
) -> None:
    """Score a tagger against labelled records."""
    from pico_ray.formats.readers import read_records
    from pico_ray.runtime.paths import output_path

    records, folder = list(read_records([gold], reading)), output_path(plots) if plots else None
    from pico_ray.evaluation.scoring import evaluate_records

    results = evaluate_records(load(model, device).at(threshold), records, folder)
    if as_json:
        print(json.dumps(results, indent=1))
    else:
        _print_results(results, labels)


def _print_results(results: dict[str, Any], labels: bool) -> None:
    measures = {name: values for name, values in results.items() if isinstance(values, dict)}
    aspects = [a for a in (*ASPECTS, "mean") if any(a in values for values in measures.values())]
    _print_table(["", *aspects], [[name, *map(values.get, aspects)] for name, values in measures.items()])
    calibration = f", calibration error {results['calibration_error']:.3f}" if "labels" in results else ""
    print(f"{results['records']:,} records{calibration}")
    if labels and "labels" in results:
        _print_table(list(results["labels"][0]), [list(row.values()) for row in results["labels"]])


def _print_table(header: list[str], rows: list[list[Any]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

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
