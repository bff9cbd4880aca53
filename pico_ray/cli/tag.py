"""The commands that write records: `convert` and `tag`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from pico_ray.cli.options import Device, Inputs, Model, Overwrite, Threshold, Vocabulary, reads_files

if TYPE_CHECKING:
    from pico_ray.formats.readers import ReadOptions

OutFile = Annotated[
    str,
    Option(
        "--out",
        metavar="FILE",
        help="Its extension gives the format: .jsonl, .parquet, .csv, .tsv, .xlsx, .ris, .html, .conll or .brat.",
    ),
]
TopK = Annotated[int | None, Option(min=1, metavar="K", help="Keep at most the K best concepts of each aspect.")]
Exclude = Annotated[
    list[str] | None, Option(metavar="CONCEPT", help="Leave out the concept with this name or id. May be repeated.")
]


@reads_files("convert")
def convert(
    inputs: Inputs,
    out: OutFile,
    threshold: Annotated[float | None, Option(min=0, max=1, help="Drop concepts with a lower score.")] = None,
    top_k: TopK = None,
    exclude: Exclude = None,
    overwrite: Overwrite = False,
    *,
    reading: ReadOptions,
) -> None:
    """Write records in another format, with any tags that they have."""
    from pico_ray.formats.convert import convert_records
    from pico_ray.formats.readers import read_records
    from pico_ray.formats.writers import Output
    from pico_ray.formats.writers.tags import Selection

    output = Output(out, overwrite, _files(inputs))
    convert_records(read_records(inputs, reading), Selection(threshold, top_k, exclude or ()), output)


@reads_files("tag")
def tag(
    model: Model,
    inputs: Inputs,
    out: OutFile,
    vocabulary: Vocabulary = None,
    threshold: Threshold = None,
    top_k: TopK = None,
    exclude: Exclude = None,
    device: Device = "auto",
    precision: Annotated[str, Option(metavar="TYPE", help="The numbers to compute in, such as fp32.")] = "auto",
    workers: Annotated[int | None, Option(min=1, metavar="N", help="Tag in N processes, through Ray Data.")] = None,
    overwrite: Overwrite = False,
    *,
    reading: ReadOptions,
) -> None:
    """Write each record back with its tags. After an interruption, the same command goes on."""
    from pico_ray.formats.readers import read_concepts, read_records
    from pico_ray.formats.writers import Output
    from pico_ray.formats.writers.tags import Selection
    from pico_ray.tagger.batch_tagging import Setup, tag_records
    from pico_ray.tagger.locate import locate

    output = Output(out, overwrite, _files([*inputs, vocabulary]))
    concepts = read_concepts(vocabulary, reading) if vocabulary else []
    setup = Setup(locate(model), concepts, threshold, device, precision)
    tag_records(setup, read_records(inputs, reading), Selection(None, top_k, exclude or ()), output, workers)


def _files(patterns: Sequence[str | None]) -> list[Path]:
    from pico_ray.formats.readers import find_sources

    return [Path(source.path) for source in find_sources(filter(None, patterns))]
