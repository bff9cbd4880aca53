"""What the keys of JSON and Parquet rows mean."""

import itertools
from collections.abc import Iterable, Iterator

from pico_ray.errors import UserError
from pico_ray.formats.readers.columns import split_labels
from pico_ray.formats.readers.options import ReadOptions, plain_name
from pico_ray.formats.readers.services import bioasq_row, trial_row
from pico_ray.formats.readers.source import Row
from pico_ray.records import ASPECTS, RECORD_KEYS, TEXT_KEYS

_ROWS_TO_FIND_TEXT = 1000


def as_records(rows: Iterable[Row], options: ReadOptions) -> Iterator[Row]:
    """With other programs' keys, and those that the user named, as fields. Refuses a file in which none holds text."""
    translated = (_translated(row, options) for row in rows)
    top = []
    for row in itertools.islice(translated, _ROWS_TO_FIND_TEXT):
        if isinstance(row.value, dict) and not any(key.strip().lower() in TEXT_KEYS for key in row.value):
            top.append(row)
        else:
            yield from itertools.chain(top, [row], translated)
            return
    if top:
        keys = ", ".join(top[0].value) or "none"
        raise UserError(
            f'{top[0].place}: the record has no "text", "title" or "abstract" (its keys: {keys}). '
            "Name one, as in --column text=KEY."
        )


def _translated(row: Row, options: ReadOptions) -> Row:
    if not isinstance(value := row.value, dict):
        return row
    try:
        if "protocolSection" in value:
            value = trial_row(value)
        elif "abstractText" in value or "meshMajor" in value:
            value = bioasq_row(value)
    except ValueError as error:
        return row._replace(value=error)
    for field, name in options.columns.items():
        key = next((key for key in value if plain_name(key) == plain_name(name)), None)
        if field in RECORD_KEYS and (key or not name):
            given = value.get(key)
            if field in ASPECTS and isinstance(given, str):
                given = split_labels(given, options.label_separator)
            # What had the field's name is kept under another.
            kept = {f"{k} (original)" if k.strip().lower() == field else k: v for k, v in value.items() if k != key}
            value = {field: given} | kept | ({key: value[key]} if key and key.strip().lower() != field else {})
    return row if value is row.value else row._replace(value=value)
