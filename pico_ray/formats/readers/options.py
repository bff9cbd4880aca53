"""What the user says about files beyond their names."""

import re
import unicodedata
from dataclasses import dataclass, field
from typing import Literal

from pico_ray.errors import UserError
from pico_ray.records import ASPECTS, TEXT_KEYS

Purpose = Literal["tag", "convert", "train", "evaluate"]
FIELDS = ("id", *TEXT_KEYS, *ASPECTS, "comparator", "aspect", "label", "name", "synonyms")
_USUAL_TYPES = {
    "population": "p par pop population participant patient problem condition",
    "intervention": "i int intervention treatment c com comp comparator comparison control",
    "outcome": "o out outcome outcomemeasure",
    "mesh": "mesh",
}
_ASPECT_OF = {name: aspect for aspect, names in _USUAL_TYPES.items() for name in names.split()}


@dataclass(frozen=True)
class ReadOptions:
    purpose: Purpose = "tag"
    columns: dict[str, str] = field(default_factory=dict)
    """The column, JSON key or RIS tag that holds a field, by field. An empty name: none does."""
    types: dict[str, str] = field(default_factory=dict)
    """The aspect of an annotation's type, by type in lower case. An empty aspect: the type is left out."""
    label_separator: str | None = None
    encoding: str = "utf-8"
    reconcile_labels: bool = True
    """Turn the names of MeSH headings into ids, and keep a class in the vocabulary apart from its members.

    A run of format 1 goes on with the labels that it began with.
    """

    def __post_init__(self) -> None:
        if wrong := [name for name in self.columns if name not in FIELDS]:
            raise UserError(
                f'--column has no field "{wrong[0]}". It takes FIELD=NAME, with one of {", ".join(FIELDS)}.'
            )
        if wrong := [aspect for aspect in self.types.values() if aspect and aspect.lower() not in ASPECTS]:
            raise UserError(
                f'--type has no aspect "{wrong[0]}". It takes TYPE=ASPECT, with one of {", ".join(ASPECTS)}.'
            )
        try:
            "".encode(self.encoding)
        except LookupError, UnicodeError:
            raise UserError(f'"{self.encoding}" is no encoding. Usual ones are utf-8, utf-16 and cp1252.') from None

    @property
    def merges(self) -> bool:
        """Whether the labels are to be used: a table's rows for one record are then merged."""
        return self.purpose in ("train", "evaluate")


DEFAULTS = ReadOptions()


def plain_name(name: str) -> str:
    """Without case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold()) or name.strip()


def aspect_of(kind: str, options: ReadOptions) -> str | None:
    """The aspect of an annotation's type. Empty if the user left it out, and None if it is unknown."""
    if (given := options.types.get(kind.strip().lower())) is not None:
        return given.lower()
    return _ASPECT_OF.get(plain_name(kind).removesuffix("s"))
