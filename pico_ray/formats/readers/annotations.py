"""A table's annotations as a whole: one record may take many rows."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from pico_ray.errors import UserError
from pico_ray.formats.readers.options import ReadOptions
from pico_ray.records import ASPECTS, Record, made_up_id


def annotated_table(records: Iterable[Record], again: Iterable[Record], options: ReadOptions) -> Iterator[Record]:
    """The records, merged if they are to train or evaluate. `again` is a first pass, so that few wait in memory."""
    rows: Counter[str] = Counter()
    labels: dict[str, dict[str, str]] = defaultdict(dict)
    separated = set()
    for key, record in _keyed(again):
        if not (rows or options.merges or record.fields.keys() & ASPECTS):
            break  # There is no column of labels to check.
        rows[key] += 1
        for aspect, ids in record.labels.items():
            if len(ids) > 1:
                separated.add(aspect)
            for label in ids:
                labels[aspect].setdefault(label, record.place)
    for aspect, places in labels.items():
        if not (aspect in separated or options.label_separator):
            _check_commas(places)
    if not options.merges:
        yield from records
        return
    waiting = defaultdict(list)
    for key, record in _keyed(records):
        waiting[key].append(record)
        if len(waiting[key]) >= rows[key]:
            yield from _merged(waiting.pop(key), [aspect for aspect in ASPECTS if labels.get(aspect)])


def _keyed(records: Iterable[Record]) -> Iterator[tuple[str, Record]]:
    """A row with labels but neither id nor text belongs to the one above, as below merged cells."""
    key = ""
    for record in records:
        if record.text.strip() or not record.labels or record.id != made_up_id(record.text):
            key = record.id
        yield key, record


def _merged(rows: list[Record], aspects: list[str]) -> Iterator[Record]:
    """Rows may leave out the text, or the abstract. One with another text stays a record of its own."""
    whole = max(rows, key=lambda row: len(row.text))
    same, others = list[Record](), list[Record]()
    for row in rows:
        (same if whole.text.strip().startswith(row.text.strip()) else others).append(row)
    labels = {
        aspect: list(dict.fromkeys(label for row in same for label in row.labels.get(aspect, ()))) for aspect in aspects
    }
    labels = labels if any(row.labels for row in same) else {}
    fields = {key: value for key, value in whole.fields.items() if key not in ASPECTS} | labels
    yield replace(whole, labels=labels, fields=fields)
    yield from others


def _check_commas(places: dict[str, str]) -> None:
    """Where nothing else separates labels, refuse commas that seem to: each part also starts a cell somewhere."""
    starts = {label.partition(",")[0].strip() for label in places}
    for label, place in places.items():
        if "," in label and all(part.strip() in starts for part in label.split(",")):
            raise UserError(
                f'{place}: is "{label}" one label or several? '
                'Add --label-separator "," if commas separate labels, and --label-separator ";" if they do not.'
            )
