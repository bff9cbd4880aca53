"""`convert`: records, with any tags that they have, to another format."""

from collections.abc import Iterable

from pico_ray.console import counting, say
from pico_ray.formats.writers import Output
from pico_ray.formats.writers.entries import Entry
from pico_ray.formats.writers.tags import Selection, split_tags
from pico_ray.records import Record


def convert_records(records: Iterable[Record], selection: Selection, output: Output) -> None:
    with output.claimed(), counting("Converting", map(split_tags, records)) as entries:
        count = output.write(Entry(record, tags and selection(tags)) for record, tags in entries)
    for name in selection.unmatched.values():
        say(f'No record had the concept "{name}" to exclude.')
    say(f"Saved {count:,} records in {output.path}.")
