"""The training commands."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from typer import Option

from pico_ray.cli.options import (
    FILES,
    Assignments,
    ConfigFile,
    Encoder,
    Epochs,
    OutFolder,
    Overwrite,
    Seed,
    Train,
    Validation,
    Vocabulary,
    Workers,
    reads_files,
    writing,
)

if TYPE_CHECKING:
    from pico_ray.formats.readers.options import ReadOptions


def _as_begun(reading: "ReadOptions", out: str, overwrite: bool) -> "ReadOptions":
    """An unfinished run of format 1 has outputs for its MeSH headings as the files spell them."""
    from pico_ray.runtime.paths import output_path
    from pico_ray.runtime.resume import begun_at_format_1

    return replace(reading, reconcile_headings=overwrite or not begun_at_format_1(output_path(out)))


@reads_files("train")
def pretrain(
    data: Annotated[list[str], Option(metavar="PATH...", help=f"A prepared corpus, or {FILES}")],
    out: OutFolder,
    validation: Validation = None,
    vocabulary: Vocabulary = None,
    encoder: Encoder = None,
    config: ConfigFile = None,
    workers: Workers = None,
    epochs: Epochs = None,
    seed: Seed = None,
    assignments: Assignments = None,
    overwrite: Overwrite = False,
    *,
    reading: "ReadOptions",
) -> None:
    """Train an encoder on a MeSH-tagged corpus, with Ray and DeepSpeed. The same command resumes."""
    from pico_ray.config import build_config, gather_settings
    from pico_ray.formats.readers.files import find_sources
    from pico_ray.runtime.paths import TAGGER_FILE
    from pico_ray.training.inputs import read_inputs

    settings = gather_settings(config, assignments, encoder=encoder, workers=workers, epochs=epochs, seed=seed)
    resolved = build_config("pretrain", settings)
    reading = _as_begun(reading, out, overwrite)
    find_sources(data)  # A missing file is refused before --out is made.
    inputs = read_inputs([], validation, vocabulary, resolved, reading)
    with writing(out, TAGGER_FILE, overwrite, *data, resolved.encoder, resumes=True) as folder:
        from pico_ray.training import runs

        runs.pretrain(resolved, data, inputs, folder)


@reads_files("train")
def finetune(
    train: Train,
    out: OutFolder,
    validation: Validation = None,
    vocabulary: Vocabulary = None,
    encoder: Encoder = None,
    config: ConfigFile = None,
    workers: Workers = None,
    epochs: Epochs = None,
    seed: Seed = None,
    assignments: Assignments = None,
    overwrite: Overwrite = False,
    *,
    reading: "ReadOptions",
) -> None:
    """Train a tagger on labelled trials. The same command resumes."""
    from pico_ray.config import build_config, gather_settings
    from pico_ray.runtime.paths import TAGGER_FILE
    from pico_ray.training.inputs import read_inputs

    settings = gather_settings(config, assignments, encoder=encoder, workers=workers, epochs=epochs, seed=seed)
    resolved = build_config("finetune", settings)
    inputs = read_inputs(train, validation, vocabulary, resolved, _as_begun(reading, out, overwrite))
    with writing(out, TAGGER_FILE, overwrite, *train, resolved.encoder, resumes=True) as folder:
        from pico_ray.training import runs

        runs.finetune(resolved, inputs, folder)


@reads_files("train")
def sweep(
    train: Train,
    space: Annotated[str, Option(metavar="FILE", help="A search space: a YAML file, or quick, paper or full.")],
    out: OutFolder,
    trials: Annotated[int | None, Option(min=1, help="Budget in trials, instead of the space's.")] = None,
    minutes: Annotated[float | None, Option(min=0.001, help="Start no trial after this long.")] = None,
    validation: Validation = None,
    vocabulary: Vocabulary = None,
    encoder: Encoder = None,
    config: ConfigFile = None,
    workers: Workers = None,
    epochs: Epochs = None,
    seed: Seed = None,
    assignments: Assignments = None,
    overwrite: Overwrite = False,
    *,
    reading: "ReadOptions",
) -> None:
    """Search settings with Ray Tune and keep the best tagger. The same command resumes."""
    from pico_ray.config import gather_settings
    from pico_ray.runtime.paths import TAGGER_FILE
    from pico_ray.training.inputs import read_inputs
    from pico_ray.tuning.space import load_space

    settings = gather_settings(None, assignments, encoder=encoder, workers=workers, epochs=epochs, seed=seed)
    loaded = load_space(space, gather_settings(config, []), settings)
    if trials or minutes:
        loaded.trials, loaded.minutes = trials, minutes
    inputs = read_inputs(train, validation, vocabulary, loaded.base, _as_begun(reading, out, overwrite))
    given = *train, loaded.config.get("encoder")
    with writing(out, TAGGER_FILE, overwrite, *given, resumes=True) as folder:
        from pico_ray.tuning import sweep as tuning

        tuning.sweep(loaded, inputs, folder)


@reads_files("train")
def experiments(
    train: Train,
    test: Annotated[str, Option(metavar="PATH", help="Records to report on. They decide nothing.")],
    mesh_encoder: Annotated[
        str, Option(metavar="DIR", help="The --out of pretrain, for BERT-MeSH and the rows below it.")
    ],
    out: OutFolder,
    seeds: Annotated[int, Option(min=1, help="Runs per row.")] = 3,
    rows: Annotated[str, Option(metavar="A,B", help="Only these rows, such as BERT-MeSH,LI,+Noise.")] = "",
    validation: Validation = None,
    vocabulary: Vocabulary = None,
    encoder: Encoder = None,
    config: ConfigFile = None,
    workers: Workers = None,
    epochs: Epochs = None,
    seed: Seed = None,
    assignments: Assignments = None,
    overwrite: Overwrite = False,
    *,
    reading: "ReadOptions",
) -> None:
    """Run the paper's Tables 2 and 3 and its Figure 3. The same command resumes."""
    from pico_ray.config import build_config, gather_settings
    from pico_ray.runtime.paths import EXPERIMENTS_FILE
    from pico_ray.training.inputs import read_inputs, read_labelled

    settings = gather_settings(config, assignments, encoder=encoder, workers=workers, epochs=epochs, seed=seed)
    base = build_config("finetune", settings | {"head": "paper", "strategy": "li"})
    reading = _as_begun(reading, out, overwrite)
    inputs, gold = read_inputs(train, validation, vocabulary, base, reading), read_labelled([test], reading)
    names = [name.strip() for name in rows.split(",") if name.strip()]
    with writing(out, EXPERIMENTS_FILE, overwrite, *train) as folder:
        from pico_ray.tuning import experiments as paper

        report = paper.experiments(settings, inputs, gold, mesh_encoder, names, seeds, folder)
    print(report)
