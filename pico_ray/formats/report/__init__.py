"""The HTML report: one file with its style, its script and its data, which fetches nothing."""

import base64
import csv
import gzip
import hashlib
import html
import io
import re
from collections.abc import Iterable
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

from pico_ray.formats.writers.entries import Entry, cell_text, encodable, to_json
from pico_ray.formats.writers.ris import citation, lacks_concepts, ris_text
from pico_ray.formats.writers.spool import Spool
from pico_ray.formats.writers.tables import Column, columns_of, csv_cells, table_row
from pico_ray.records import ASPECTS, known_keys
from pico_ray.runtime.files import open_text

_ASTRAL = re.compile("[\U00010000-\U0010ffff]")
_LONGEST_TITLE = 600


def write_report(path: Path, entries: Iterable[Entry]) -> None:
    spool = Spool(entries, path.with_name("entries"))
    columns, with_phrases = columns_of(map(table_row, spool)), lacks_concepts(spool)
    concepts: dict[tuple[int, str, str], int] = {}
    page, style, script = (
        resources.files(__name__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    checksum = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    with open_text(path) as file:
        file.write(Template(page).substitute(name=html.escape(path.stem), style=style, checksum=checksum))
        for group in spool.groups():
            file.write(_data("records", [_shown(entry, concepts) for entry in group]))
            file.write(_data("exports", _exports(group, columns, with_phrases)))
        header = _csv_line(name for name, _ in columns)
        file.write(_data("about", {"name": path.stem, "concepts": list(concepts), "header": header}))
        file.write(f"<script>{script}</script>\n</body>\n</html>\n")


def _data(kind: str, content: Any) -> str:
    """Without a `<`, no text can end the element."""
    text = to_json(content).replace("<", "\\u003c")
    return f'<script type="application/json" class="{kind}">{text}</script>\n'


def _shown(entry: Entry, concepts: dict[tuple[int, str, str], int]) -> dict[str, Any]:
    """What the page shows and searches. Aspects and concepts go by number, and offsets count UTF-16 units."""
    text = entry.record.text
    astral = _ASTRAL.search(text)

    def units(*offsets: int) -> list[int]:
        return [len(text[:offset].encode("utf-16-le")) // 2 if astral else offset for offset in offsets]

    tags = []
    if entry.tags is not None:
        for tag in entry.tags["concepts"]:
            number = concepts.setdefault((ASPECTS.index(tag["aspect"]), tag["id"], tag["name"]), len(concepts))
            evidence = units(*entry.characters(tag["evidence"])) if "evidence" in tag else []
            tags.append([number, tag["score"], *evidence])
    else:
        names = entry.record.history.label_names
        for aspect, labels in entry.record.labels.items():
            keys = ((ASPECTS.index(aspect), label, names.get(label, label)) for label in labels)
            tags += [[concepts.setdefault(key, len(concepts)), None] for key in keys]
    spans = [[ASPECTS.index(aspect), *units(start, end)] for aspect, start, end in entry.spans() or ()]
    (title,) = units(_title_length(entry))
    return {"id": entry.record.id, "text": text, "title": title, "tags": tags, "spans": spans} | _source(entry)


def _title_length(entry: Entry) -> int:
    title, text = known_keys(entry.record.fields, ("title",)).get("title"), entry.record.text
    if title and text.startswith(title):
        return len(title)
    return max(text.find("\n\n", 0, _LONGEST_TITLE), 0)


def _source(entry: Entry) -> dict[str, str]:
    """A line of author, journal and year, and an address that is built from a checked identifier alone."""
    first = {tag: value.strip() for tag, value in reversed(citation(entry.record)) if value.strip()}
    author, journal, date = (
        next((first[tag] for tag in tags if tag in first), "")
        for tags in (("AU", "A1"), ("T2", "JF", "JO", "JA"), ("PY", "Y1", "DA"))
    )
    year = re.search(r"\d{4}", date)
    source = {"source": " · ".join(filter(None, (author, journal, year and year[0])))}
    pmid = cell_text(known_keys(entry.record.fields, ("pmid",)).get("pmid"))
    if doi := re.search(r"10\.\d+/[\w./()<>:;-]+", first.get("DO", "")):
        source["link"] = f"https://doi.org/{doi[0]}"
    elif re.fullmatch(r"NCT\d{8}", entry.record.id):
        source["link"] = f"https://clinicaltrials.gov/study/{entry.record.id}"
    elif pmid.isdecimal():
        source["link"] = f"https://pubmed.ncbi.nlm.nih.gov/{pmid}/"
    return source


def _exports(group: list[Entry], columns: list[Column], with_phrases: bool) -> str:
    """Each record as the other writers give it, so that the page only joins lines. The copies compress to little."""
    lines = [
        {
            "jsonl": to_json(entry.row()) + "\n",
            "csv": _csv_line(map(table_row(entry).get, columns)),
            "ris": ris_text(entry, with_phrases),
        }
        for entry in group
    ]
    content = to_json([{kind: encodable(line) for kind, line in record.items()} for record in lines])
    return base64.b64encode(gzip.compress(content.encode(), 4, mtime=0)).decode()


def _csv_line(values: Iterable[Any]) -> str:
    csv.writer(line := io.StringIO()).writerow(csv_cells(values))
    return line.getvalue()
