"""`prepare`."""

import gc
from typing import TYPE_CHECKING, Annotated

from typer import Option

from pico_ray.cli.options import Inputs, OutFolder, Overwrite, Vocabulary, reads_files, writing

if TYPE_CHECKING:
    from pico_ray.formats.readers import ReadOptions


@reads_files("train")
def prepare(
    inputs: Inputs,
    out: OutFolder,
    vocabulary: Vocabulary = None,
    max_bad_share: Annotated[
        float, Option(min=0, max=1, metavar="SHARE", help="Fail if more of the input than this is bad.")
    ] = 0.05,
    keep_unknown_labels: Annotated[
        bool, Option("--keep-unknown-labels", help="Accept labels that --vocabulary lacks.")
    ] = False,
    workers: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Ray Data's tasks at a time. 1 starts no Ray, nor does a small input."),
    ] = None,
    overwrite: Overwrite = False,
    *,
    reading: ReadOptions,
) -> None:
    """Turn a corpus into Parquet shards, keeping the newest version of each record and setting bad ones aside."""
    # Records come and go by the million and form no cycles, so looking for those every 700 objects is wasted.
    gc.set_threshold(100_000)
    from pico_ray.console import say
    from pico_ray.data import prepare as corpus
    from pico_ray.data.filtering import RecordFilter
    from pico_ray.data.tasks import pool_for
    from pico_ray.formats.readers import find_sources, read_concepts
    from pico_ray.runtime.paths import CORPUS_FILE

    sources, concepts = find_sources(inputs), read_concepts(vocabulary, reading) if vocabulary else []
    with writing(out, CORPUS_FILE, overwrite, *inputs) as folder, pool_for(sources, workers) as pool:
        (folder.path / corpus.BAD_FILE).unlink(missing_ok=True)
        record_filter = RecordFilter(concepts, max_bad_share, keep_unknown_labels, folder.path / corpus.BAD_FILE)
        say(f"{corpus.prepare(sources, folder, record_filter, reading, pool)} Saved {folder.path}.")
