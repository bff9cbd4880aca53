"""RIS, with the tags as keywords. It is written here because rispy's writer drops fields that it has no name for."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pico_ray.formats.writers.entries import ASPECT_NAMES, Entry, Tags, cell_text, flat_fields, phrases
from pico_ray.formats.writers.spool import Spool
from pico_ray.records import PICO_ASPECTS, Record
from pico_ray.runtime.files import open_text

Item = tuple[str, str]

_FIELDS = {
    "ID": ("id",),
    "TI": ("title",),
    "AB": ("abstract", "text"),
    "AU": ("authors", "author", "medline_fau", "medline_au"),
    "PY": ("year", "publication year", "publication_year"),
    "DA": ("date", "medline_dp"),
    "T2": ("journal", "journal/book", "source title", "publication title", "medline_jt"),
    "J2": ("medline_ta",),
    "VL": ("volume", "medline_vi"),
    "IS": ("issue", "medline_ip"),
    "SP": ("pages", "medline_pg"),
    "SN": ("issn", "medline_is"),
    "DO": ("doi",),
    "AN": ("pmid", "pubmed id", "accession number", "medline_pmid"),
    "UR": ("url", "link", "study url"),
    "LA": ("language", "medline_la"),
    "AD": ("affiliations", "medline_ad"),
    "KW": ("keywords", "author keywords", "medline_mh", "medline_ot"),
}
_TAG_OF = {name: tag for tag, names in _FIELDS.items() for name in names}
_REPEATED = ("A1", "A2", "A3", "A4", "AU", "KW", "N1", "UR")
_TAG = re.compile("(?!ER$)[A-Z][A-Z0-9]{1,4}")
_LIKE_A_TAG = re.compile(r"\S{2,5}\s\s[-\u2013]")


def write_ris(path: Path, entries: Iterable[Entry]) -> None:
    spool = Spool(entries, path.with_name("entries"))
    with_phrases = lacks_concepts(spool)
    with open_text(path) as file:
        file.writelines(ris_text(entry, with_phrases) for entry in spool)


def lacks_concepts(entries: Iterable[Entry]) -> bool:
    """Then the marked phrases stand in as keywords. Beside concepts, they would swamp a screening tool's filters."""
    return not any(entry.tags and entry.tags["concepts"] for entry in entries)


def ris_text(entry: Entry, with_phrases: bool) -> str:
    items = citation(entry.record)
    kind = next((item for item in items if item[0] == "TY"), ("TY", "JOUR"))
    items = [kind, *(item for item in items if item is not kind)]
    if entry.tags:
        present = {line.strip() for tag, value in items if tag == "KW" for line in value.split("\n")}
        items += [("KW", keyword) for keyword in _keywords(entry.tags, with_phrases) if keyword not in present]
    lines = []
    for tag, value in items:
        first, *rest = re.split("\r\n?|\n", value)
        # Further lines go out as they came, unless they could pass for a tag.
        lines += [f"{tag}  - {first}", *(f" {line}" if _LIKE_A_TAG.match(line) else line for line in rest)]
    return "\r\n".join([*lines, "ER  - ", "", ""])


def citation(record: Record) -> list[Item]:
    """Tags and values. A field that RIS has no tag for becomes a note that starts with its name."""
    if record.original and record.original.format == "ris":
        return record.original.items
    items = _stored_items(record.fields.get("ris"))
    stored = " ".join(" ".join(value for _, value in items).split())
    fields = {key: value for key, value in flat_fields(record).items() if not (items and key.startswith("ris_"))}
    owners = {tag: "ris" for tag, _ in items}
    for key, value in _split_text(fields).items():
        if not (text := _one_line(value)) or (key in ("id", "title", "abstract") and " ".join(text.split()) in stored):
            continue
        tag = key[4:] if key.startswith("ris_") and _TAG.fullmatch(key[4:]) else _TAG_OF.get(key.strip().lower())
        # Readers keep only one value of most tags.
        if tag is None or (owners.setdefault(tag, key) != key and tag not in ("KW", "N1", "UR")):
            items.append(("N1", f"{_one_line(key)}: {text}"))
        elif tag in _REPEATED:
            parts = value if isinstance(value, list) else text.split(" | " if " | " in text else "; ")
            items += [(tag, _one_line(part)) for part in parts]
        else:
            items.append((tag, text))
    items += [(tag, value) for tag, value in _from_medline(fields) if tag not in owners]
    return items


def _stored_items(tags: Any) -> list[Item]:
    """The citation that `convert` or `tag` kept under the key `ris`."""
    if isinstance(tags, dict) and all(_TAG.fullmatch(tag) and isinstance(v, list | None) for tag, v in tags.items()):
        return [(tag, cell_text(value)) for tag, values in tags.items() for value in values or ()]
    return []


def _split_text(fields: dict[str, Any]) -> dict[str, Any]:
    """Screening tools need a title, and a text's first paragraph is one."""
    text = fields.get("text")
    match = isinstance(text, str) and re.fullmatch(r"(.{1,500})\n\n((?s:.*))", text)
    if not match or {"title", "abstract"} & {key.strip().lower() for key in fields}:
        return fields
    return {key: value for key, value in fields.items() if key != "text"} | {"title": match[1], "abstract": match[2]}


def _from_medline(fields: dict[str, Any]) -> Iterator[Item]:
    """The year and the DOI, which MEDLINE keeps inside other fields."""
    if year := re.match(r"\d{4}", cell_text(fields.get("medline_DP"))):
        yield "PY", year[0]
    if doi := re.search(r"(10\.\S+)\s+\[doi]", f"{fields.get('medline_AID')} {fields.get('medline_LID')}"):
        yield "DO", doi[1]


def _keywords(tags: Tags, with_phrases: bool) -> list[str]:
    if with_phrases:
        return [f"{ASPECT_NAMES[a]} phrase: {phrase}" for a in PICO_ASPECTS for phrase in phrases(tags, a)]
    return list(dict.fromkeys(f"{ASPECT_NAMES[c['aspect']]}: {_one_line(c['name'])}" for c in tags["concepts"]))


def _one_line(value: Any) -> str:
    text = cell_text(value)
    return " ".join(filter(None, map(str.strip, text.splitlines())))
