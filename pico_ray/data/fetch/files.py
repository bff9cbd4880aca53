"""The sources that are published as files. They are kept as they come, and no archive is unpacked."""

import gzip
import re
from pathlib import Path

from pico_ray.console import say
from pico_ray.data.fetch.request import Request
from pico_ray.data.fetch.service import Service, damage
from pico_ray.errors import UserError

_PUBMED = "https://ftp.ncbi.nlm.nih.gov/pubmed/baseline/"
_MESH = "https://nlmpubs.nlm.nih.gov/projects/mesh/MESH_FILES/xmlmesh/"
_EBM_NLP = "https://github.com/bepnye/EBM-NLP/raw/master/"
_EBM_NLP_FILE = "ebm_nlp_2_00.tar.gz"
# NCBI allows its E-utilities three requests a second, which the file servers are granted too.
_SECONDS_BETWEEN_REQUESTS = 1 / 3


def pubmed(request: Request) -> str:
    service = Service(_PUBMED, _SECONDS_BETWEEN_REQUESTS, request.mirror)
    names = _newest_first(service, r"pubmed\d\dn\d{4}\.xml\.gz")
    # While NLM replaces the baseline, its folder can list two years.
    names = [name for name in names if name[:8] == names[0][:8]]
    abstracts = files = 0
    while abstracts < request.abstracts and files < len(names):
        name, files = names[files], files + 1
        md5 = service.read(f"{name}.md5", lambda text: _find(r"\b[0-9a-f]{32}\b", text.lower(), "checksum")[0])
        abstracts += _indexed_abstracts(_keep(service, name, request.out / name, request, md5))
        say(f"{name}: {abstracts:,} abstracts so far")
    return f"PubMed: {abstracts:,} abstracts with MeSH headings, in {files:,} of {len(names):,} files in {request.out}."


def mesh(request: Request) -> str:
    service = Service(_MESH, _SECONDS_BETWEEN_REQUESTS, request.mirror)
    name = _newest_first(service, r"desc\d{4}\.gz")[0]
    # Under this name, it is not taken for records when its folder is read.
    return f"MeSH descriptors: {_keep(service, name, request.out / 'vocabulary.xml.gz', request)}."


def ebm_nlp(request: Request) -> str:
    service = Service(_EBM_NLP, _SECONDS_BETWEEN_REQUESTS, request.mirror)
    return f"EBM-NLP: {_keep(service, _EBM_NLP_FILE, request.out / _EBM_NLP_FILE, request)}."


def _keep(service: Service, name: str, target: Path, request: Request, md5: str | None = None) -> Path:
    if request.overwrite or not target.exists():
        service.download(name, target, request.work.path / f"{name}.part", md5)
    elif fault := damage(target, md5):
        raise UserError(f"{target} exists already and {fault}; delete it, or add --overwrite.")
    return target


def _newest_first(service: Service, pattern: str) -> list[str]:
    """The names in the service's listing, which start with the year."""
    return sorted(set(service.read("", lambda page: _find(pattern, page, "file to download"))), reverse=True)


def _find(pattern: str, text: str, what: str) -> list[str]:
    if not (found := re.findall(pattern, text)):
        raise ValueError(f"the answer names no {what}")
    return found


def _indexed_abstracts(path: Path) -> int:
    """Citations that pre-training can use. They are only counted here, which needs no parsing."""
    count, rest = 0, b""
    with gzip.open(path) as file:
        while chunk := file.read(1 << 22):
            *citations, rest = (rest + chunk).split(b"</MedlineCitation>")
            count += sum(b"<Abstract>" in citation and b"<MeshHeadingList>" in citation for citation in citations)
    return count
