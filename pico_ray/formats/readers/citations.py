"""Tagged citations: RIS, and PubMed's MEDLINE text.

rispy and Biopython give dictionaries, without the line numbers and the order of tags that messages and writing a
citation back unchanged need.
"""

import re
from collections.abc import Iterator
from typing import Any

from pico_ray.formats.readers.columns import split_labels
from pico_ray.formats.readers.options import ReadOptions
from pico_ray.formats.readers.source import Row, Source
from pico_ray.formats.text import lines
from pico_ray.records import ASPECTS, HISTORY_KEY, History, Original

MAX_LINES = 100_000
FIRST_TAG = re.compile(r"^(TY {1,2}- |PMID- )", re.MULTILINE | re.IGNORECASE)
_RIS_TAG = re.compile(r"([A-Za-z][A-Za-z0-9]{1,4})[ \xa0]{2}[-\u2013](?:\s|$)")
# Where tags have both spaces, a line such as "HR - hazard ratio" continues a value.
_NARROW_RIS_TAG = re.compile(r"([A-Z][A-Z0-9]) {1,2}-(?: |$)")
_MEDLINE_TAG = re.compile(r"([A-Z][A-Z0-9 ]{3})-(?: |$)")

Tags = dict[str, list[str]]


class _Citation:
    def __init__(self, place: str) -> None:
        self.place = place
        self.lines: list[tuple[str, list[str]]] = []
        self.count = 0

    def add(self, tag: str, text: str) -> None:
        """Without a tag, the line continues the last value."""
        self.count += 1
        if self.count > MAX_LINES:
            raise ValueError(f"a citation has more than the limit of {MAX_LINES:,} lines")
        if tag:
            self.lines.append((tag, [text]))
        else:
            self.lines[-1][1].append(text)

    def items(self) -> list[tuple[str, str]]:
        return [(tag, "\n".join(parts).strip()) for tag, parts in self.lines]

    def unfinished(self) -> Row:
        raw = "".join(f"{tag}  - {value}\n" for tag, value in self.items())
        return Row(self.place, ValueError('the citation is cut short: it has no "ER  -" line'), raw=raw)


def ris_rows(source: Source, options: ReadOptions) -> Iterator[Row]:
    citation, pattern, typed = None, _RIS_TAG, False
    with source.open() as stream:
        for number, line in enumerate(lines(stream, options.encoding), 1):
            line = line.rstrip("\n")
            if citation is None and (first := FIRST_TAG.match(line)):
                pattern = _NARROW_RIS_TAG if first[1] == "TY - " else _RIS_TAG
            match = pattern.match(line)
            tag = match[1].upper() if match else ""
            if citation and tag == "TY" and typed:
                yield citation.unfinished()
                citation = None
            if tag == "ER":
                if citation:
                    yield _ris_row(citation, options)
                citation = None
                stream.next_record()
            elif citation or tag:  # Cochrane and Ovid write other lines between citations.
                if citation is None:
                    citation, typed = _Citation(f"{source.name}, line {number}"), False
                typed = typed or tag == "TY"
                citation.add(tag, line[match.end() :] if match else line)
    if citation:
        yield citation.unfinished()


def medline_rows(source: Source, options: ReadOptions) -> Iterator[Row]:
    citation = None
    with source.open() as stream:
        for number, line in enumerate(lines(stream, options.encoding), 1):
            match = _MEDLINE_TAG.match(line := line.rstrip("\n"))
            tag = match[1].strip() if match else ""
            if tag == "PMID":
                if citation:
                    yield _medline_row(citation, options)
                citation = _Citation(f"{source.name}, line {number}")
                stream.next_record()
            if citation:
                citation.add(tag, line[match.end() :] if match else line)
    if citation:
        yield _medline_row(citation, options)


def _by_tag(items: list[tuple[str, str]]) -> Tags:
    tags: Tags = {}
    for tag, value in items:
        tags.setdefault(tag, []).append(value)
    return tags


def _unwrapped(value: str) -> str:
    return " ".join(filter(None, map(str.strip, value.split("\n")))) if "\n" in value else value


def _first(tags: Tags, *names: str) -> str:
    """The text of the first of these tags that has any."""
    return next((text for name in names if name in tags and (text := _unwrapped("\n".join(tags[name])))), "")


def _named(tags: Tags, options: ReadOptions) -> dict[str, Any]:
    """The fields for which the user named a tag, such as one of EndNote's custom fields."""
    row: dict[str, Any] = {}
    for field, name in options.columns.items():
        if (tag := name.upper()) in tags and field in ASPECTS:
            row[field] = split_labels("\n".join(tags[tag]), options.label_separator)
        elif tag in tags:
            row[field] = _first(tags, tag)
    return row


def _ris_id(tags: Tags) -> str:
    """The PMID where an exporter is known to put it. `ID` is often only a number within one library."""
    if cochrane := re.search(r"\bPUBMED (\d+)", _first(tags, "C3")):
        return cochrane[1]
    databases = _first(tags, "DB") + " " + _first(tags, "DP")
    for tag, database in (("C5", "(?i)embase|medline"), ("AN", "(?i)nlm|pubmed|^medline")):
        if (number := _first(tags, tag)).isdigit() and re.search(database, databases):
            return number
    return next((value.split("\n")[0] for tag in ("ID", "AN", "U2", "DO") for value in tags.get(tag, ()) if value), "")


def _ris_row(citation: _Citation, options: ReadOptions) -> Row:
    tags = _by_tag(items := citation.items())
    title, abstract = _first(tags, "TI", "T1", "CT", "BT", "ST"), _first(tags, "AB", "N2")
    row = {"id": _ris_id(tags), "title": title, "abstract": abstract, **_named(tags, options), "ris": tags}
    return Row(citation.place, row, Original("ris", items))


def _medline_row(citation: _Citation, options: ReadOptions) -> Row:
    items = citation.items()
    tags = _by_tag([(tag, _unwrapped(value)) for tag, value in items])
    title, abstract = _first(tags, "TI", "BTI", "TT"), _first(tags, "AB") or tags.get("OAB", [""])[0]
    row: dict[str, Any] = {"id": _first(tags, "PMID"), "title": title, "abstract": abstract}
    if "MH" in tags:
        # A heading is written as "*Asthma/drug therapy".
        row["mesh"] = list(dict.fromkeys(heading.partition("/")[0].lstrip("*") for heading in tags["MH"]))
    row |= {**_named(tags, options), "medline": tags, HISTORY_KEY: History(1, _first(tags, "LR"))}
    return Row(citation.place, row, Original("medline", items))
