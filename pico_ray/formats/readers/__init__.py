"""Files to records."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from pico_ray.errors import UserError
from pico_ray.formats.readers.annotations import annotated_table
from pico_ray.formats.readers.columns import CONCEPT_COLUMNS
from pico_ray.formats.readers.ebm_nlp import PART_KEY, PARTS
from pico_ray.formats.readers.files import find_sources, note
from pico_ray.formats.readers.formats import EBM_NLP, XML, format_of
from pico_ray.formats.readers.keys import as_records
from pico_ray.formats.readers.options import DEFAULTS, ReadOptions, aspect_of
from pico_ray.formats.readers.source import Row, Source
from pico_ray.formats.readers.spans import OTHER_SPANS
from pico_ray.records import Record, parse_record
from pico_ray.vocabulary import Concept, parse_concept

__all__ = [
    "BadRecord",
    "ReadOptions",
    "Source",
    "find_sources",
    "other_span_types",
    "read_concepts",
    "read_records",
    "report_span_types",
    "source_records",
]


class BadRecord(NamedTuple):
    place: str
    reason: str
    raw: str
    """The record as text, or empty."""


OnBad = Callable[[BadRecord], None]


def _stop(bad: BadRecord) -> None:
    raise UserError(f"{bad.place}: {bad.reason}{'' if bad.reason.endswith('?') else '.'}") from None


def read_records(patterns: Iterable[str], options: ReadOptions = DEFAULTS) -> Iterator[Record]:
    """Every record of the files, folders, globs or URIs, in order. A missing file is reported at once."""
    return _records(find_sources(patterns), options)


def _records(sources: list[Source], options: ReadOptions) -> Iterator[Record]:
    empty, spans, unknown = True, False, Counter[str]()
    for source in sources:
        for record in source_records(source, options):
            if not record.history.deleted:
                empty, spans = False, spans or bool(record.spans)
                unknown.update(other_span_types(record))
                yield record
    if empty:
        raise UserError(f"There are no records in {', '.join(source.name for source in sources[:3])}.")
    report_span_types(unknown, spans, options)


def other_span_types(record: Record) -> list[str]:
    others = record.fields.get(OTHER_SPANS)
    return [str(span.get("type")) for span in others if isinstance(span, dict)] if isinstance(others, list) else []


def report_span_types(counts: Counter[str], any_spans: bool, options: ReadOptions) -> None:
    """Name the types that were left out. Labels with no other spans would teach or score nothing, and are refused."""
    types = [kind for kind, _ in counts.most_common(20) if aspect_of(kind, options) is None]
    if types and options.purpose != "tag":
        message = f"These span types are no aspect: {', '.join(types)}. To use one, add --type {types[0]}=ASPECT."
        if options.merges and not any_spans:
            raise UserError(message)
        note(message)


def source_records(source: Source, options: ReadOptions = DEFAULTS, on_bad: OnBad = _stop) -> Iterator[Record]:
    """One file's records, with PubMed's deletions. A fault that hides the rest of the file raises UserError."""
    kind = format_of(source, options)
    if source.part and kind is not EBM_NLP:
        raise UserError(f"{source.name} has no part {source.part}, since it is no EBM-NLP release.")

    def read(on_bad: OnBad) -> Iterator[Record]:
        rows = kind.rows(source, options)
        return _parsed(as_records(rows, options) if kind.keyed else rows, options, on_bad)

    if kind.table and options.purpose != "tag":
        return annotated_table(read(on_bad), read(lambda _: None), options)
    return read(on_bad)


def _parsed(rows: Iterable[Row], options: ReadOptions, on_bad: OnBad) -> Iterator[Record]:
    part = PARTS.get(options.purpose)
    for place, value, original, raw in rows:
        try:
            if isinstance(value, ValueError):
                raise value
            record = parse_record(value, place, original)
        except ValueError as error:
            raw = raw or (json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, dict) else "")
            on_bad(BadRecord(place, str(error), raw))
            continue
        if original and not value["id"]:
            value["id"] = record.id
        if not part or (value.get(PART_KEY) or part) == part:
            yield record


def read_concepts(pattern: str, options: ReadOptions = DEFAULTS) -> list[Concept]:
    """The rows of a vocabulary file, or the descriptors of NLM's MeSH XML."""
    concepts = []
    for source in find_sources([pattern]):
        for row in _concept_rows(source, options):
            try:
                if isinstance(row.value, ValueError):
                    raise row.value
                concepts.append(parse_concept(row.value))
            except ValueError as error:
                _stop(BadRecord(row.place, str(error), ""))
    if not concepts:
        raise UserError(f"There are no concepts in {source.name}.")
    return concepts


def _concept_rows(source: Source, options: ReadOptions) -> Iterator[Row]:
    # The names of id and aspect columns are those of the records, which the same command reads.
    own = {field: name for field, name in options.columns.items() if field in ("name", "synonyms")}
    options = ReadOptions(columns=own, types=options.types, encoding=options.encoding)
    kind = format_of(source, options, CONCEPT_COLUMNS)
    if kind.table:
        return kind.rows(source, options, CONCEPT_COLUMNS)
    if not (kind.keyed or kind is XML):
        raise UserError(f"{source.name} is no vocabulary. Give JSON Lines, Parquet, CSV, xlsx or MeSH descriptor XML.")
    return kind.rows(source, options)
