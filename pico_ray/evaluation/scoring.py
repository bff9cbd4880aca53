"""What `evaluate` does with a loaded tagger."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pico_ray.console import counting, say
from pico_ray.data.headings import in_terms_of
from pico_ray.errors import UserError
from pico_ray.evaluation.comparison import CALIBRATION_FLOOR, CURVE_FLOOR, evaluate, evaluate_spans
from pico_ray.records import Record
from pico_ray.tagger.tagger import Tagger


def evaluate_records(tagger: Tagger, records: Sequence[Record], plots: Path | None = None) -> dict[str, Any]:
    """The measures of each head that the records have labels for. With `plots`, draw the concepts' curves there."""
    aspects, concepts = tagger.vocabulary.aspects, tagger.vocabulary.concepts
    of_concepts = any(record.labels.get(aspect) for record in records for aspect in aspects)
    of_spans = bool(tagger.span_aspects) and any(record.spans for record in records)
    if not (of_concepts or of_spans):
        gives = [f"labels under {' or '.join(aspects)}"] if aspects else []
        if tagger.span_aspects:
            gives.append("spans")
        raise UserError(f"The gold records have no {' and no '.join(gives)}, which this tagger gives.")
    if plots and not of_concepts:
        raise UserError("--plots draws concepts, which this tagger and these gold records do not share.")
    floor = min(tagger.lowest_threshold, CURVE_FLOOR if plots else CALIBRATION_FLOOR)
    with counting("Tagging", records, len(records)) as counted:
        tags = tagger.tag((record.text for record in counted), floor)
    results = evaluate_spans(records, tags) if of_spans else {}
    if of_concepts:
        records = in_terms_of(concepts, records)
        results |= evaluate(records, tags, concepts, tagger.threshold_of) | {"threshold": tagger.threshold}
    if plots:
        from pico_ray.evaluation.plots import draw_plots

        say(f"Saved {' and '.join(map(str, draw_plots(records, tags, concepts, tagger.threshold_of, plots)))}.")
    return results | {"records": len(records)}
