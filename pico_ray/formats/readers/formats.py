"""The table of input formats. A file's first bytes tell its format, since its extension can lie."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pico_ray.errors import UserError
from pico_ray.formats.readers.citations import FIRST_TAG, medline_rows, ris_rows
from pico_ray.formats.readers.columns import RECORD_COLUMNS, Columns
from pico_ray.formats.readers.ebm_nlp import release_rows
from pico_ray.formats.readers.json_files import json_rows
from pico_ray.formats.readers.nlm import xml_rows
from pico_ray.formats.readers.options import DEFAULTS, ReadOptions
from pico_ray.formats.readers.parquet import parquet_rows
from pico_ray.formats.readers.plain_text import text_rows
from pico_ray.formats.readers.source import Row, Source
from pico_ray.formats.readers.spans import brat_rows, conll_rows, looks_like_conll
from pico_ray.formats.readers.tables import csv_rows, looks_like_table, xlsx_rows
from pico_ray.formats.text import decode


@dataclass(frozen=True)
class Head:
    """The start of a file."""

    source: Source
    content: bytes
    text: str | None
    """None if it is binary, or in another encoding."""
    columns: Columns

    def starts(self, pattern: str) -> bool:
        return bool(re.match(pattern, (self.text or "").lstrip()))


@dataclass(frozen=True)
class Format:
    name: str
    rows: Callable[..., Iterator[Row]]
    """A function of the source and the options."""
    matches: Callable[[Head], bool]
    suffixes: tuple[str, ...] = ()
    """A folder's files with these are read."""
    by_suffix: bool = False
    """Its reader also gets a file with its suffix that matches no format, to say what is wrong with it."""
    keyed: bool = False
    """Its rows have keys that other programs chose."""
    table: bool = False
    """Its rows have columns, and its reader also takes the columns to look for."""


def _is_release(head: Head) -> bool:
    is_zip = head.content.startswith(b"PK\x03\x04") and head.source.suffix == ".zip"
    return is_zip or head.content[257:262] == b"ustar"


def _is_xml(head: Head) -> bool:
    if head.text is None:
        return head.source.suffix == ".xml"
    return head.starts(r"<(\?xml|!DOCTYPE|Pubmed|Medline|Descriptor)")


def _is_table(head: Head) -> bool:
    return looks_like_table(FIRST_TAG.split(head.text or "", 1)[0], head.columns)


def _first_tag(head: Head) -> str:
    tag = FIRST_TAG.search(head.text or "")
    return tag[0].upper() if tag else ""


def _is_plain_text(head: Head) -> bool:
    return head.source.suffix in (".txt", ".text", ".md", "") and head.text is not None and "\0" not in head.text


EBM_NLP = Format("EBM-NLP", release_rows, _is_release)
XML = Format("PubMed XML", xml_rows, _is_xml, (".xml",), by_suffix=True)
PLAIN_TEXT = Format("plain text in a .txt file", text_rows, _is_plain_text)
# The first that matches wins.
FORMATS = [
    Format("brat", brat_rows, lambda head: head.source.suffix == ".ann"),
    Format("Parquet", parquet_rows, lambda head: head.content.startswith(b"PAR1"), (".parquet",), keyed=True),
    EBM_NLP,
    Format("xlsx", xlsx_rows, lambda head: head.content.startswith(b"PK\x03\x04"), (".xlsx",), table=True),
    XML,
    Format(
        "JSON, JSON Lines",
        json_rows,
        lambda head: head.starts(r"""\{\s*["'}]|\[\s*[{\]]"""),
        (".jsonl", ".ndjson", ".json"),
        by_suffix=True,
        keyed=True,
    ),
    Format("CoNLL", conll_rows, lambda head: looks_like_conll(head.text or ""), (".conll", ".bio"), by_suffix=True),
    Format("CSV, TSV", csv_rows, _is_table, (".csv", ".tsv"), by_suffix=True, table=True),
    Format("MEDLINE", medline_rows, lambda head: _first_tag(head).startswith("PMID"), (".nbib",)),
    Format("RIS", ris_rows, lambda head: _first_tag(head).startswith("TY"), (".ris",)),
    PLAIN_TEXT,
]

_OTHER_BINARY_FORMATS = {
    rb"\xd0\xcf\x11\xe0": "an .xls, .doc or encrypted Office file; save it as .xlsx or CSV",
    rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!|\x1f\x8b": "compressed, and not by gzip alone; unpack it",
}
_OTHER_TEXT_FORMATS = {
    r"%PDF-|{\\rtf": "a PDF or RTF document; save its text as .txt",
    r"(?i)<(!doctype html|html)": "a web page; export the records as RIS or CSV",
    r"(?i)(\s|%.*\n)*+@\w+\s*{": "BibTeX; export the records as RIS or CSV",
    r"%0 |FN (Clarivate|Thomson)": "EndNote's or Web of Science's own tagged text; export it as RIS or CSV",
    r"(?s)1[.:] (?=.*\sPMID: \d).*\n2[.:] ": "PubMed's text for reading; save the results in the format PubMed",
}


def format_of(source: Source, options: ReadOptions = DEFAULTS, columns: Columns = RECORD_COLUMNS) -> Format:
    if source.filesystem.isdir(source.path):
        return EBM_NLP
    head = _head(source, options.encoding, columns.named(options))
    others = [what for pattern, what in _OTHER_BINARY_FORMATS.items() if re.match(pattern, head.content)]
    others += [what for pattern, what in _OTHER_TEXT_FORMATS.items() if head.starts(pattern)]
    if others:
        raise UserError(f"{source.name} is {others[0]}.")
    for kind in FORMATS:
        if kind.matches(head):
            return kind
    if head.text is not None:
        for kind in FORMATS:
            if kind.by_suffix and source.suffix in kind.suffixes:
                return kind
        if not head.text.strip():
            return PLAIN_TEXT
    if re.match(rb"\xff\xfe|\xfe\xff|([^\0]\0){4}", head.content):
        raise UserError(f"{source.name} is not UTF-8 but UTF-16 text; save it as UTF-8, or add --encoding utf-16.")
    names = [kind.name for kind in FORMATS]
    raise UserError(f"{source.name} is in no format that pico-ray reads: {', '.join(names[:-1])}, or {names[-1]}.")


def _head(source: Source, encoding: str, columns: Columns) -> Head:
    content = source.head()
    try:
        text = decode(content, encoding, "replace")
    except UnicodeError:
        return Head(source, content, None, columns)
    is_binary = "\0" in text[:8] or text.startswith("\ufffd\ufffd")
    return Head(source, content, None if is_binary else text, columns)
