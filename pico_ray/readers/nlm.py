"""The US National Library of Medicine's XML: PubMed citations and MeSH descriptors."""

from collections.abc import Iterator
from typing import IO, Any

from lxml import etree

from pico_ray.records import HISTORY_KEY, History

_CITATIONS = ("MedlineCitation", "BookDocument")
_DELETIONS = ("DeleteCitation", "DeleteDocument")
_ROOTS = ("PubmedArticleSet", "PubmedBookArticleSet", "MedlineCitationSet", "DescriptorRecordSet", "PubmedArticle")


def nlm_rows(file: IO[bytes]) -> Iterator[tuple[int, Any]]:
    tags = (*_CITATIONS, *_DELETIONS, "DescriptorRecord")
    parser = etree.iterparse(file, tag=tags, resolve_entities=False, remove_comments=True)
    for _, element in parser:
        if element.tag in _CITATIONS:
            yield element.sourceline, _citation(element)
        elif element.tag in _DELETIONS:
            for pmid in element.iter("PMID"):
                yield pmid.sourceline, {"id": _text(pmid), "text": "", HISTORY_KEY: History(deleted=True)}
        else:
            yield element.sourceline, _descriptor(element)
        for finished in (element, *element.iterancestors()):
            while finished.getprevious() is not None and finished.getparent() is not None:
                del finished.getparent()[0]
    if parser.root.tag not in _ROOTS:
        raise ValueError(f"the root element is <{parser.root.tag}>, so this is neither PubMed nor MeSH XML")


def _text(element: Any) -> str:
    return "" if element is None else " ".join("".join(element.itertext()).split())


def _citation(element: Any) -> dict[str, Any]:
    pmid = element.find("PMID")
    if not _text(pmid):
        raise ValueError(f"the citation on line {element.sourceline} has no PMID")
    titles = ("Article/ArticleTitle", "ArticleTitle", "Book/BookTitle", "Article/VernacularTitle")
    sections = (
        element.findall("Article/Abstract/AbstractText")
        or element.findall("Abstract/AbstractText")
        or element.xpath("OtherAbstract[not(@Language) or @Language='eng'][1]/AbstractText")
    )
    headings = element.iterfind("MeshHeadingList/MeshHeading/DescriptorName")
    names = {heading.get("UI") or _text(heading): _text(heading) for heading in headings}
    revised = "".join(_text(part).zfill(2) for part in element.iterfind("DateRevised/*"))
    row = {
        "id": _text(pmid),
        "title": next((title for path in titles if (title := _text(element.find(path)))), ""),
        "abstract": " ".join(filter(None, map(_section, sections))),
        HISTORY_KEY: History(int(pmid.get("Version", 1)), revised, label_names=names),
    }
    # A citation without headings has not been indexed yet, which is not the same as having none.
    return row | ({"mesh": list(names)} if names else {})


def _section(element: Any) -> str:
    label, text = element.get("Label"), _text(element)
    return f"{label}: {text}" if text and label and label != "UNLABELLED" else text


def _descriptor(element: Any) -> dict[str, Any]:
    name = _text(element.find("DescriptorName/String"))
    terms = map(_text, element.iterfind("ConceptList/Concept/TermList/Term/String"))
    return {"id": _text(element.find("DescriptorUI")), "name": name, "synonyms": [t for t in terms if t != name]}
