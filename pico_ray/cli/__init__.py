"""The `pico-ray` command. Each command imports what it needs when it runs, so that `--help` is instant."""

import os
import signal
import sys
from typing import Annotated

import typer
from typer import Option

from pico_ray import UserError, __version__
from pico_ray.cli import concepts, evaluate, fetch, prepare, share, tag, train
from pico_ray.errors import redact

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

for _command in (
    fetch.fetch,
    tag.convert,
    prepare.prepare,
    train.pretrain,
    train.finetune,
    train.sweep,
    train.experiments,
    evaluate.evaluate,
    tag.tag,
    concepts.add_concepts,
    share.share,
):
    app.command()(_command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Train and run taggers of clinical-trial text: population, intervention, outcome and MeSH."""


def _spread_paths(arguments: list[str]) -> list[str]:
    """Rewrite `--train a b` as `--train a --train b`, since a shell's wildcards give the first form."""
    spread: list[str] = []
    for argument in arguments:
        if not argument.startswith("-") and len(spread) > 1 and spread[-2] in ("--train", "--data", "--validation"):
            spread.append(spread[-2])
        spread.append(argument)
    return spread


def main(*command: str) -> None:
    """Run the command line, after the words in `command`."""
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    from pico_ray.runtime.cluster import use_all_cores_in_a_job

    use_all_cores_in_a_job()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(_spread_paths([*command, *sys.argv[1:]]), prog_name="pico-ray")
    except UserError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(redact(f"Error: {error.filename}: {error.strerror}." if error.filename else f"Error: {error}"))
