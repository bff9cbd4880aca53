"""The `pico-ray` command. Each command imports what it needs when it runs, so that `--help` is instant."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from pico_ray import UserError, __version__

if TYPE_CHECKING:
    from pico_ray.tagging.tagger import Tagger

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

_FILES = "JSON Lines, Parquet or PubMed XML: files, folders, globs or object-store URIs."
Inputs = Annotated[list[str], Argument(metavar="INPUT...", help=_FILES)]
Train = Annotated[list[str], Option(metavar="PATH...", help=f"Labelled records. {_FILES}")]
Model = Annotated[str, Argument(metavar="MODEL_DIR", help="The --out of a training command.")]
OutFolder = Annotated[str, Option("--out", metavar="DIR", help="The folder to write.")]
OutFile = Annotated[str, Option("--out", metavar="FILE", help="The JSON Lines file to write: .jsonl or .jsonl.gz.")]
Validation = Annotated[
    str | None, Option(metavar="PATH", help="Records to validate on, instead of a share of the data.")
]
Vocabulary = Annotated[
    str | None, Option(metavar="FILE", help="Concepts with names and synonyms, or NLM's descriptor XML.")
]
Encoder = Annotated[str | None, Option(metavar="NAME_OR_DIR", help="A Hugging Face encoder, or a tagger's folder.")]
ConfigFile = Annotated[
    Path | None, Option("--config", metavar="FILE.yaml", help="Settings, which the options override.")
]
Assignments = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="One setting. May be repeated.")]
Workers = Annotated[int | None, Option(metavar="N", help="DeepSpeed workers, or trials at a time.")]
Epochs = Annotated[int | None, Option(metavar="N", help="Passes over the data.")]
Seed = Annotated[int | None, Option(metavar="N", help="Seed of the split and of all else that is random.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a finished result at --out.")]
Threshold = Annotated[float | None, Option(min=0, max=1, help="Lowest score to report, instead of the tagger's own.")]
Device = Annotated[str, Option(metavar="auto|cpu|cuda", help="Where to compute.")]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Train and run taggers of clinical-trial text: population, intervention, outcome and MeSH."""


@app.command()
def convert(inputs: Inputs, out: OutFile, overwrite: Overwrite = False) -> None:
    """Write any supported files as records in JSON Lines."""
    from pico_ray.paths import output_file, write_json_lines
    from pico_ray.readers import read_records

    write_json_lines(output_file(out, overwrite), (record.fields for record in read_records(inputs)))


@app.command()
def prepare(inputs: Inputs, out: OutFolder, vocabulary: Vocabulary = None, overwrite: Overwrite = False) -> None:
    """Turn a corpus into Parquet shards, keeping the newest version of each record."""
    from pico_ray import cluster
    from pico_ray.console import say
    from pico_ray.corpus import prepare as corpus
    from pico_ray.paths import CORPUS_FILE
    from pico_ray.readers import read_concepts
    from pico_ray.readers.files import find_sources

    sources, concepts = find_sources(inputs), read_concepts(vocabulary) if vocabulary else []
    with _writing(out, CORPUS_FILE, overwrite, *inputs) as (folder, _), cluster.connect():
        say(f"{corpus.summary(corpus.prepare(sources, folder, concepts))} Saved {folder}.")


@app.command()
def pretrain(
    data: Annotated[list[str], Option(metavar="PATH...", help=f"A prepared corpus, or {_FILES}")],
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
) -> None:
    """Train an encoder on a MeSH-tagged corpus, with Ray and DeepSpeed."""
    from pico_ray.config import build_config, gather_settings
    from pico_ray.paths import TAGGER_FILE
    from pico_ray.readers.files import find_sources
    from pico_ray.training.inputs import read_inputs

    settings = gather_settings(config, assignments, encoder=encoder, workers=workers, epochs=epochs, seed=seed)
    resolved, _, inputs = (
        build_config("pretrain", settings),
        find_sources(data),
        read_inputs([], validation, vocabulary),
    )
    with _writing(out, TAGGER_FILE, overwrite, *data, resolved.encoder) as (folder, scratch):
        from pico_ray.training import runs

        runs.pretrain(resolved, data, inputs, folder, scratch)


@app.command()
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
) -> None:
    """Train a tagger on labelled trials."""
    from pico_ray.config import build_config, gather_settings
    from pico_ray.paths import TAGGER_FILE
    from pico_ray.training.inputs import read_inputs

    settings = gather_settings(config, assignments, encoder=encoder, workers=workers, epochs=epochs, seed=seed)
    resolved, inputs = build_config("finetune", settings), read_inputs(train, validation, vocabulary)
    with _writing(out, TAGGER_FILE, overwrite, *train, resolved.encoder) as (folder, scratch):
        from pico_ray.training import runs

        runs.finetune(resolved, inputs, folder, scratch)


@app.command()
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
) -> None:
    """Search settings with Ray Tune and keep the best tagger. The same command resumes."""
    from pico_ray.config import gather_settings
    from pico_ray.paths import TAGGER_FILE
    from pico_ray.training.inputs import read_inputs
    from pico_ray.tuning.space import load_space

    settings = gather_settings(None, assignments, encoder=encoder, workers=workers, epochs=epochs, seed=seed)
    loaded = load_space(space, gather_settings(config, []), settings)
    if trials or minutes:
        loaded.trials, loaded.minutes = trials, minutes
    inputs = read_inputs(train, validation, vocabulary)
    with _writing(out, TAGGER_FILE, overwrite, *train, loaded.config.get("encoder")) as (folder, scratch):
        from pico_ray.tuning import sweep as tuning

        tuning.sweep(loaded, inputs, folder, scratch, overwrite)


@app.command()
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
) -> None:
    """Run the paper's Tables 2 and 3 and its Figure 3. The same command resumes."""
    from pico_ray.config import gather_settings
    from pico_ray.paths import LOG_FILE
    from pico_ray.training.inputs import read_inputs, read_labelled

    settings = gather_settings(config, assignments, encoder=encoder, workers=workers, epochs=epochs, seed=seed)
    inputs, gold = read_inputs(train, validation, vocabulary), read_labelled([test])
    names = [name.strip() for name in rows.split(",") if name.strip()]
    with _writing(out, LOG_FILE, True, *train) as (folder, scratch):
        from pico_ray.tuning import experiments as paper

        report = paper.experiments(settings, inputs, gold, mesh_encoder, names, seeds, folder, scratch, overwrite)
    print(report)


@app.command()
def evaluate(
    model: Model,
    gold: Annotated[str, Argument(metavar="GOLD", help="Labelled records.")],
    as_json: Annotated[bool, Option("--json", help="Print every measure as JSON.")] = False,
    labels: Annotated[bool, Option("--labels", help="Add a table with a row per label.")] = False,
    threshold: Threshold = None,
    device: Device = "auto",
) -> None:
    """Score a tagger against labelled records."""
    from pico_ray.readers import read_records

    records = list(read_records([gold]))
    from pico_ray.tagging.commands import evaluate_records

    evaluate_records(_load(model, device), records, threshold, as_json, labels)


@app.command()
def tag(
    model: Model,
    inputs: Inputs,
    out: OutFile,
    vocabulary: Vocabulary = None,
    threshold: Threshold = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Write each record back with its tags."""
    from pico_ray.paths import output_file
    from pico_ray.readers import read_concepts, read_records

    path = output_file(out, overwrite)
    # Reading is far quicker than tagging, so a bad line is found now, not an hour in.
    total = sum(1 for _ in read_records(inputs))
    concepts = read_concepts(vocabulary) if vocabulary else []
    from pico_ray.tagging.commands import tag_records

    tagger = _load(model, device)
    if concepts:
        tagger.add_concepts(concepts)
    tag_records(tagger, read_records(inputs), total, threshold, path)


@app.command()
def add_concepts(
    model: Model,
    vocabulary: Annotated[str, Argument(metavar="VOCABULARY", help="The concepts to add.")],
    out: OutFolder,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Copy a tagger, with more concepts and synonyms. Nothing is trained."""
    from pico_ray.console import say
    from pico_ray.paths import TAGGER_FILE
    from pico_ray.readers import read_concepts

    concepts = read_concepts(vocabulary)
    with _writing(out, TAGGER_FILE, overwrite) as (folder, _):
        tagger = _load(model, device)
        added = tagger.add_concepts(concepts)
        tagger.save(folder)
        say(f"Added {added:,} concepts. Saved {folder}.")


def _load(model: str, device: str) -> "Tagger":
    from pico_ray.hardware import keep_freed_memory
    from pico_ray.tagging.store import load_tagger

    keep_freed_memory()
    return load_tagger(model, device)


@contextlib.contextmanager
def _writing(out: str, finished_file: str, overwrite: bool, *inputs: Any) -> Iterator[tuple[Path, Path]]:
    """Claim the folder and send the libraries' noise to its log. Yields it, and a scratch folder."""
    from pico_ray.console import noise_to
    from pico_ray.paths import LOG_FILE, claim, output_path

    folder = output_path(out)
    with claim(folder, finished_file, overwrite, filter(None, inputs)) as scratch, noise_to(folder / LOG_FILE):
        yield folder, scratch


def _spread_paths(arguments: list[str]) -> list[str]:
    """Rewrite `--train a b` as `--train a --train b`, since a shell's wildcards give the first form."""
    spread: list[str] = []
    for argument in arguments:
        if not argument.startswith("-") and len(spread) > 1 and spread[-2] in ("--train", "--data"):
            spread.append(spread[-2])
        spread.append(argument)
    return spread


def main(*command: str) -> None:
    """Run the command line, after the words in `command`."""
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(_spread_paths([*command, *sys.argv[1:]]), prog_name="pico-ray")
    except UserError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {error.filename}: {error.strerror}." if error.filename else f"Error: {error}")
