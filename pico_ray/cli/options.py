"""What several commands share."""

import contextlib
import functools
import inspect
from annotationlib import Format
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

if TYPE_CHECKING:
    from pico_ray.formats.readers.options import Purpose, ReadOptions
    from pico_ray.runtime.output_dir import OutputDir
    from pico_ray.tagger.tagger import Tagger

Command = Callable[..., None]

FILES = "Files in any supported format, folders, globs, object-store URIs, or - for standard input."
Inputs = Annotated[list[str], Argument(metavar="INPUT...", help=FILES)]
Model = Annotated[
    str,
    Argument(
        metavar="MODEL_DIR",
        help="A tagger: the --out of a training command, a Hugging Face Hub id or an MLflow model URI.",
    ),
]
OutFolder = Annotated[str, Option("--out", metavar="DIR", help="The folder to write.")]
Vocabulary = Annotated[
    str | None, Option(metavar="FILE", help="A table or JSON Lines of concepts with synonyms, or NLM's descriptor XML.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a finished result at --out.")]
Threshold = Annotated[float | None, Option(min=0, max=1, help="Lowest score to report, instead of the tagger's own.")]
Device = Annotated[str, Option(metavar="auto|cpu|cuda", help="Where to compute.")]


def _read_options(
    purpose: Purpose,
    column: Annotated[
        list[str] | None,
        Option(metavar="FIELD=NAME", help="The column that holds a field, such as title=Heading. May be repeated."),
    ] = None,
    label_separator: Annotated[
        str | None, Option(metavar="TEXT", help="What is between the labels in a cell, if not ; | or a line break.")
    ] = None,
    types: Annotated[
        list[str] | None,
        Option("--type", metavar="TYPE=ASPECT", help="The aspect of an annotation's type, such as Drug=intervention."),
    ] = None,
    encoding: Annotated[str, Option(metavar="NAME", help="The encoding of text files, such as cp1252.")] = "utf-8",
) -> ReadOptions:
    from pico_ray.formats.readers.options import ReadOptions

    return ReadOptions(purpose, _pairs("--column", column), _pairs("--type", types), label_separator, encoding)


def _pairs(option: str, values: list[str] | None) -> dict[str, str]:
    parts = [value.partition("=") for value in values or ()]
    if wrong := [left for left, sign, _ in parts if not sign]:
        raise BadParameter(f'"{wrong[0]}" has no "=".', param_hint=option)
    return {left.strip().lower(): right.strip() for left, _, right in parts}


def reads_files(purpose: Purpose) -> Callable[[Command], Command]:
    """Give a command the options for reading files. It receives them in its parameter `reading`."""
    return with_options("reading", functools.partial(_read_options, purpose))


def with_options(parameter: str, gather: Callable[..., Any]) -> Callable[[Command], Command]:
    """Give a command the parameters of `gather` as options. It receives what that returns, in this parameter."""

    def decorate(command: Command) -> Command:
        own = [p for name, p in _parameters(command).items() if name != parameter]
        added = _parameters(gather)

        @functools.wraps(command)
        def run(**given: Any) -> None:
            gathered = gather(**{name: given.pop(name) for name in added})
            command(**given, **{parameter: gathered})

        parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own, *added.values())]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {p.name: p.annotation for p in parameters}
        return run

    return decorate


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    # Types that are not options are imported for the type checker alone, so that the command starts quickly.
    return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters


def load(model: str, device: str) -> Tagger:
    from pico_ray.runtime.hardware import keep_freed_memory
    from pico_ray.tagger.folder import load_tagger

    keep_freed_memory()
    return load_tagger(model, device)


@contextlib.contextmanager
def writing(
    out: str, manifest: str, overwrite: bool, *inputs: str | None, resumes: bool = False
) -> Iterator[OutputDir]:
    """Claim the folder, and send the libraries' noise to its log."""
    from pico_ray.console import noise_to
    from pico_ray.runtime.output_dir import OutputDir
    from pico_ray.runtime.paths import LOG_FILE, output_path

    folder = OutputDir(output_path(out), overwrite)
    with folder.claim(manifest, filter(None, inputs), resumes), noise_to(folder.path / LOG_FILE):
        yield folder
