"""`add-concepts`."""

from typing import Annotated

from typer import Argument

from pico_ray.cli.options import Device, Model, OutFolder, Overwrite, load, writing


def add_concepts(
    model: Model,
    vocabulary: Annotated[str, Argument(metavar="VOCABULARY", help="The concepts to add.")],
    out: OutFolder,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Copy a tagger, with more concepts and synonyms. Nothing is trained."""
    from pico_ray.console import say
    from pico_ray.formats.readers import read_concepts
    from pico_ray.runtime.paths import TAGGER_FILE

    concepts = read_concepts(vocabulary)
    with writing(out, TAGGER_FILE, overwrite) as folder:
        tagger = load(model, device)
        added = tagger.add_concepts(concepts)
        tagger.save(folder.path)
        say(f"Added {added:,} concepts. Saved {folder.path}.")
