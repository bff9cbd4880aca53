"""Bytes to text, for every reader but that of XML, which declares its own encoding."""

import io
from collections.abc import Iterator
from typing import Any, TextIO

BYTE_ORDER_MARK = "\ufeff"


def decoded(file: Any, encoding: str, errors: str = "strict", newline: str | None = None) -> TextIO:
    return io.TextIOWrapper(file, encoding, errors, newline)


def lines(file: Any, encoding: str, errors: str = "strict", newline: str | None = None) -> Iterator[str]:
    """Without byte-order marks, which in files that were joined are not only on the first line."""
    return (line.lstrip(BYTE_ORDER_MARK) for line in decoded(file, encoding, errors, newline))


def decode(content: bytes, encoding: str, errors: str = "strict") -> str:
    """With plain line ends."""
    return "".join(lines(io.BytesIO(content), encoding, errors))


def readings(content: bytes, encoding: str) -> list[str]:
    """The texts that offsets may count in: an editor or git may since have added a mark or Windows line ends."""
    exact = decoded(io.BytesIO(content), encoding, newline="").read()
    return list(dict.fromkeys([exact.lstrip(BYTE_ORDER_MARK), exact, decode(content, encoding)]))


def not_text(encoding: str) -> str:
    return (
        f'this is not {encoding.upper()} text; save it as UTF-8 ("CSV UTF-8" in Excel), '
        "or name its encoding with --encoding"
    )
