"""The US National Library of Medicine's XML: PubMed citations and MeSH descriptors.

Most of a citation is authors, references and history, and a tree of those costs more than all the rest of `prepare`.
So libxml2 only checks that the file is well-formed, and the few elements that we use are then cut out of its bytes.
Patterns look behind for "<" because a search is fastest when it starts with a rare character.
"""

import codecs
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from html import escape
from typing import IO, Any

import numpy as np
from lxml import etree

from pico_ray.errors import UserError
from pico_ray.formats.readers.options import ReadOptions
from pico_ray.formats.readers.source import Row, Source
from pico_ray.records import HISTORY_KEY, History

MAX_DEPTH = 256
_BLOCK_BYTES = 128 << 10
_ROOTS = ("PubmedArticleSet", "PubmedBookArticleSet", "MedlineCitationSet", "DescriptorRecordSet", "PubmedArticle")
_SAFE = {"resolve_entities": False, "load_dtd": False, "no_network": True}
_ENTITIES = {"amp": "&", "lt": "<", "gt": ">", "quot": '"', "apos": "'"}

_ATTRIBUTES = rb"""(?:[^>"'/]++|"[^"]*+"|'[^']*+')*+"""
_RECORD = re.compile(rb"<(MedlineCitation|BookDocument|DeleteCitation|DeleteDocument|DescriptorRecord)[\s/>]")
_TAG = re.compile(rb"</?%b/?>" % _ATTRIBUTES)
_ATTRIBUTE = re.compile(rb"""([^\s=]+)\s*=\s*("[^"]*"|'[^']*')""")
_REFERENCE = re.compile(r"&(?:#x(\w+)|#(\d+)|(amp|lt|gt|quot|apos));")
# Comments, instructions, declarations and CDATA: the places where "<" starts no tag. The last group is one cut short.
_ASIDE = re.compile(
    rb"""<!--.*?-->|<\?.*?\?>|<![A-Z](?:[^>\["']|"[^"]*"|'[^']*')*+[>\[]|<!\[CDATA\[(.*?)]]>|(<[!?].*)""", re.DOTALL
)


def xml_rows(source: Source, options: ReadOptions) -> Iterator[Row]:
    with source.open() as stream:
        try:
            for number, row in nlm_rows(stream):  # type: ignore[arg-type]
                stream.next_record()
                yield Row(f"{source.name}, line {number}", row)
        except etree.XMLSyntaxError as error:
            raise UserError(f"{source.name}, line {error.lineno}: this is not valid XML ({error.msg}).") from None


def nlm_rows(file: IO[bytes]) -> Iterator[tuple[int, Any]]:
    """Each row with its line. A citation that cannot be used gives a ValueError in place of its row."""
    for line, tag, xml in _records(_checked_blocks(file)):
        if tag == b"DescriptorRecord":
            yield line, _descriptor(xml)
        elif tag.startswith(b"Delete"):
            for _, pmid in _element("PMID").findall(xml):
                yield line, {"id": _text(pmid), "text": "", HISTORY_KEY: History(deleted=True)}
        else:
            try:
                yield line, _citation(xml)
            except ValueError as error:
                yield line, error


class _NoTree:
    """A parser target that asks for no events."""

    def close(self) -> None:
        pass


def _checked_blocks(file: IO[bytes]) -> Iterator[bytes]:
    """The file in UTF-8, as far as it is well-formed."""
    checker = etree.XMLParser(target=_NoTree(), **_SAFE)

    def read() -> Iterator[bytes]:
        while block := file.read(_BLOCK_BYTES):
            checker.feed(block)
            yield block
        checker.close()

    blocks = read()
    head = next(blocks)
    root = etree.fromstring(head, etree.XMLParser(recover=True, **_SAFE))
    if root is None or root.tag not in _ROOTS:
        found = "missing" if root is None else f"<{root.tag}>"
        raise ValueError(f"the root element is {found}, so this is neither PubMed nor MeSH XML")
    # libxml2 names only a declared encoding, and UTF-16 needs no declaration.
    encoding = "UTF-16" if b"\0" in head else root.getroottree().docinfo.encoding
    whole = itertools.chain([head], blocks)
    return whole if encoding.upper() == "UTF-8" else map(str.encode, codecs.iterdecode(whole, encoding))


def _records(blocks: Iterable[bytes]) -> Iterator[tuple[int, bytes, bytes]]:
    """The line, tag and bytes of each citation, list of deletions or descriptor."""
    rest, line, searched = b"", 1, 0
    for block in itertools.chain(blocks, [b""]):
        # A huge record is searched again only once it has grown by half, so that the time stays linear.
        if len(rest := rest + block) < 1.5 * searched and block:
            continue
        xml, unfinished = _only_elements(rest)
        line_ends = np.frombuffer(xml, np.uint8) == ord("\n")
        counted = done = 0
        while (start := _RECORD.search(xml, done)) and (end := _end(xml, start)):
            line += int(np.count_nonzero(line_ends[counted : start.start()]))
            counted, done = start.start(), end
            yield line, start[1], xml[counted:end]
        cut = start.start() if start else max(done, xml.rfind(b"<", -32), len(xml) - 32)
        line += int(np.count_nonzero(line_ends[counted:cut]))
        searched = len(rest := xml[cut:] + unfinished)


def _end(xml: bytes, start: re.Match[bytes]) -> int:
    """Where the element that begins at `start` ends, or 0 if that has not been read yet."""
    tag = _TAG.match(xml, start.start())
    if tag and tag[0].endswith(b"/>"):
        return tag.end()
    closing = xml.find(b"</" + start[1], start.end())
    return xml.find(b">", closing) + 1 if closing >= 0 else 0


def _only_elements(xml: bytes) -> tuple[bytes, bytes]:
    """`xml` with every "<" starting a tag and its lines unmoved, and the end of it that cannot be judged yet."""
    unfinished = b""

    def plain(aside: re.Match[bytes]) -> bytes:
        nonlocal unfinished
        if aside[2]:
            unfinished = aside[2]
            return b""
        if aside[1] is not None:
            return escape(aside[1].decode()).encode()
        # Inside a tag, line ends count as lines and add nothing to the text.
        return b"<_%b/>" % (b"\n" * aside[0].count(b"\n"))

    if _follows_bracket(xml, b"!") or _follows_bracket(xml, b"?"):
        xml = _ASIDE.sub(plain, xml)
    return xml, unfinished


def _follows_bracket(xml: bytes, mark: bytes) -> bool:
    """`b"<" + mark in xml`, but many times faster, since the search is for one rare byte."""
    place = 0
    while (place := xml.find(mark, place + 1)) > 0 and xml[place - 1] != ord("<"):
        pass
    return place > 0


@functools.cache
def _element(tag: str) -> re.Pattern[bytes]:
    """Matches an element that holds none of its own name. The groups are its attributes and its content."""
    pattern = rb"TAG(?<=<TAG)(?=[\s/>])(%b)(?:/>|>((?:[^<]++|<(?!/TAG[\s>]))*+))" % _ATTRIBUTES
    return re.compile(pattern.replace(b"TAG", tag.encode()))


def _content(xml: bytes, tag: str) -> bytes:
    """What is inside the first such element."""
    found = _element(tag).search(xml)
    return (found and found[2]) or b""


def _unescape(xml: bytes) -> str:
    text = xml.decode()
    if "&" not in text:
        return text
    return _REFERENCE.sub(lambda m: _ENTITIES[m[3]] if m[3] else chr(int(m[1], 16) if m[1] else int(m[2])), text)


def _without_tags(content: bytes) -> bytes:
    steps = (-1 if tag.startswith(b"</") else not tag.endswith(b"/>") for tag in _TAG.findall(content))
    if max(itertools.accumulate(steps)) > MAX_DEPTH:
        raise ValueError(f"markup is nested deeper than the limit of {MAX_DEPTH}")
    return _TAG.sub(b"", content)


def _text(content: bytes) -> str:
    text = _unescape(_without_tags(content) if b"<" in content else content)
    # Most texts need not be taken apart. XML allows three control characters, and no other white space is printable.
    blanks_only = not ("\n" in text or "\t" in text or "\r" in text) if text.isascii() else text.isprintable()
    return text.strip() if blanks_only and "  " not in text else " ".join(text.split())


def _text_of(xml: bytes, tag: str) -> str:
    return _text(_content(xml, tag))


@functools.lru_cache(1024)
def _attribute(attributes: bytes, name: bytes) -> str | None:
    value = dict(_ATTRIBUTE.findall(attributes)).get(name)
    return None if value is None else _text(value[1:-1])


@functools.lru_cache(1 << 16)
def _heading(element: tuple[bytes, bytes]) -> tuple[str, str]:
    name = _text(element[1])
    return _attribute(element[0], b"UI") or name, name


@functools.lru_cache(1 << 14)
def _date(content: bytes) -> str:
    return b"".join(part.zfill(2) for part in re.findall(rb"\d+", content)).decode()


def _citation(xml: bytes) -> dict[str, Any]:
    pmid = _element("PMID").search(xml)
    # Later PMIDs are those of the papers that it comments on or cites.
    if not pmid or b"</Article" in xml[: pmid.start()] or not (identifier := _text(pmid[2] or b"")):
        raise ValueError("the citation has no PMID")
    if not (version := _attribute(pmid[1], b"Version") or "1").isdecimal() or len(version) > 9:
        raise ValueError(f'the version of PMID {identifier} is "{version}", but must be a small number')
    title = _text_of(xml, "ArticleTitle") or _text_of(xml, "BookTitle") or _text_of(xml, "VernacularTitle")
    sections = _element("AbstractText").findall(_content(xml, "Abstract") or _other_abstract(xml))
    names = dict(map(_heading, _element("DescriptorName").findall(xml)))
    row = {
        "id": identifier,
        "title": title,
        "abstract": " ".join(filter(None, itertools.starmap(_section, sections))),
        HISTORY_KEY: History(max(1, int(version)), _date(_content(xml, "DateRevised")), label_names=names),
    }
    # A citation without headings has not been indexed yet, which is not the same as having none.
    return row | {"mesh": list(names)} if names else row


def _other_abstract(xml: bytes) -> bytes:
    others = _element("OtherAbstract").findall(xml)
    return next(
        (content for attributes, content in others if _attribute(attributes, b"Language") in (None, "eng")), b""
    )


def _section(attributes: bytes, content: bytes) -> str:
    label, text = _attribute(attributes, b"Label"), _text(content)
    return f"{label}: {text}" if text and label and label != "UNLABELLED" else text


def _descriptor(xml: bytes) -> dict[str, Any]:
    name = _text_of(xml, "DescriptorName")
    terms = (_text_of(term, "String") for _, term in _element("Term").findall(xml))
    return {
        "id": _text_of(xml, "DescriptorUI"),
        "name": name,
        "synonyms": [term for term in terms if term != name],
        "tree_numbers": [_text(number) for _, number in _element("TreeNumber").findall(xml)],
    }
