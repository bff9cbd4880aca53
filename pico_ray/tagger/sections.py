"""A very long text is tagged in sections, so that its length does not decide the memory that tagging takes."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pico_ray.ranking.stems import title_end
from pico_ray.records import ASPECTS

SECTION_CHARACTERS = 50_000


class Section(NamedTuple):
    title: str
    """The text's own, which later sections repeat. Their first line would otherwise be taken for one."""
    body: str
    start: int
    """Of the body, in the text."""

    @property
    def text(self) -> str:
        return self.title + self.body

    def placed(self, found: dict[str, Any]) -> dict[str, Any]:
        """A span or a piece of evidence, with its offsets in the whole text."""
        shift = self.start - len(self.title)
        return found | {"start": found["start"] + shift, "end": found["end"] + shift}

    def has(self, found: dict[str, Any]) -> bool:
        return bool(found["start"] >= len(self.title))


def split_sections(text: str) -> Iterator[Section]:
    """Each ends with a line, or else a sentence, or else a word."""
    title, start = "", 0
    while len(text) - start > SECTION_CHARACTERS:
        earliest, latest = start + SECTION_CHARACTERS // 2, start + SECTION_CHARACTERS
        ends = (text.rfind(gap, earliest, latest) + 1 for gap in ("\n", ". ", " "))
        end = next(filter(None, ends), latest)
        yield Section(title, text[start:end], start)
        title, start = title or text[: title_end(text)].strip() + "\n\n", end
    yield Section(title, text[start:], start)


def joined_tags(sections: Sequence[Section], tags: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """All the spans, and each concept with its highest score and its first evidence."""
    if len(tags) == 1:
        return tags[0]
    concepts: dict[tuple[str, str], dict[str, Any]] = {}
    spans = []
    for section, pico in zip(sections, tags, strict=True):
        spans += [section.placed(span) for span in pico["spans"] if section.has(span)]
        for concept in pico["concepts"]:
            evidence = concept.pop("evidence", None)
            kept = concepts.setdefault((concept["aspect"], concept["id"]), concept)
            kept["score"] = max(kept["score"], concept["score"])
            if evidence and section.has(evidence):
                kept.setdefault("evidence", section.placed(evidence))
    in_order = sorted(concepts.values(), key=lambda concept: (ASPECTS.index(concept["aspect"]), -concept["score"]))
    return {"concepts": in_order, "spans": spans}
