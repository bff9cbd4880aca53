"""A file that is one text."""

from collections.abc import Iterator

from pico_ray.formats.readers.options import ReadOptions
from pico_ray.formats.readers.source import Row, Source
from pico_ray.formats.text import decode
from pico_ray.records import made_up_id


def text_rows(source: Source, options: ReadOptions) -> Iterator[Row]:
    with source.open() as stream:
        text = decode(stream.read(), options.encoding).rstrip()
    if text:
        name = source.path.rpartition("/")[2].removesuffix(".gz").rpartition(".")[0]
        yield Row(source.name, {"id": name or made_up_id(text), "text": text})
