"""`fetch`."""

import enum
from typing import Annotated
from urllib.parse import urlsplit

from typer import Argument, Option

from pico_ray.cli.options import OutFolder
from pico_ray.errors import UserError


class Source(enum.StrEnum):
    CLINICALTRIALS = "clinicaltrials"
    EBM_NLP = "ebm-nlp"
    PUBMED = "pubmed"
    MESH = "mesh"


def fetch(
    sources: Annotated[
        list[Source], Argument(metavar="SOURCE...", case_sensitive=False, help=f"Any of {', '.join(Source)}.")
    ],
    out: OutFolder,
    trials: Annotated[int, Option(min=1, metavar="N", help="clinicaltrials: the number of trials.")] = 10_000,
    query: Annotated[
        str,
        Option(metavar="TEXT", help="clinicaltrials: only trials that this search finds, such as 'asthma OR COPD'."),
    ] = "",
    abstracts: Annotated[
        int, Option(min=1, metavar="N", help="pubmed: stop with the file that reaches this many abstracts.")
    ] = 100_000,
    mirror: Annotated[
        str | None,
        Option(metavar="URL", envvar="PICO_RAY_MIRROR", help="A server to ask instead, with the services' own paths."),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Download again what is there already.")] = False,
) -> None:
    """Download public training data. The same command resumes."""

    from pico_ray.console import say
    from pico_ray.data.fetch.files import ebm_nlp, mesh, pubmed
    from pico_ray.data.fetch.request import Request
    from pico_ray.data.fetch.trials import clinicaltrials
    from pico_ray.runtime.paths import output_path

    if mirror is not None and not _is_web_address(mirror):
        raise UserError("--mirror must be an address that starts with https:// or http://.")
    if query and Source.CLINICALTRIALS not in sources:
        raise UserError("--query searches clinicaltrials, and no other source.")
    request = Request(output_path(out), abstracts, trials, query.strip(), mirror, overwrite)
    if request.out.is_file():
        raise UserError(f"--out must be a folder, and {request.out} is a file.")
    fetchers = {
        Source.CLINICALTRIALS: clinicaltrials,
        Source.EBM_NLP: ebm_nlp,
        Source.PUBMED: pubmed,
        Source.MESH: mesh,
    }
    with request.work.lock(request.out):
        for source in dict.fromkeys(sources):
            say(fetchers[source](request))


def _is_web_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and not parts.query
    except ValueError:
        return False
