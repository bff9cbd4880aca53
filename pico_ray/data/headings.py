"""MeSH headings. PubMed's XML gives them by id, and MEDLINE text and BioASQ by name."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from pico_ray.records import Record
from pico_ray.vocabulary import Concept

DESCRIPTOR_ID = re.compile(r"D\d{6}(\d{3})?")


def heading_ids(labels: Iterable[str], concepts: Sequence[Concept], names: Mapping[str, str]) -> dict[str, str]:
    """The id of each label that is not one already. `names` has the names, by id, that the data itself gives.

    NLM keeps a retired heading's name as an entry term of its successor, so that is where a retired id leads.
    """
    headings = [concept for concept in concepts if concept.aspect in ("mesh", None)]
    others = set(labels) - {concept.id for concept in headings}
    if not others:
        return {}
    by_term = {name.casefold(): id for id, name in sorted(names.items())}
    by_term |= {term.casefold(): concept.id for concept in headings for term in concept.synonyms}
    by_term |= {concept.name.casefold(): concept.id for concept in headings}
    ids = {label: by_term.get((names.get(label) or label).casefold(), label) for label in others}
    return {label: id for label, id in ids.items() if id != label}


def with_ids(labels: Iterable[str], ids: Mapping[str, str]) -> list[str]:
    return list(dict.fromkeys(ids.get(label, label) for label in labels))


def renamed(record: Record, ids: Mapping[str, str]) -> Record:
    if not any(label in ids for label in record.labels.get("mesh", ())):
        return record
    return replace(record, labels=record.labels | {"mesh": with_ids(record.labels["mesh"], ids)})


def in_terms_of(concepts: Sequence[Concept], records: Sequence[Record]) -> list[Record]:
    """Gold records, with each heading spelled as the tagger with these concepts gives it."""
    names = {id: name for record in records for id, name in record.history.label_names.items()}
    ids = heading_ids((label for record in records for label in record.labels.get("mesh", ())), concepts, names)
    return [renamed(record, ids) for record in records]
