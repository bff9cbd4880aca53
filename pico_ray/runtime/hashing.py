"""Fingerprints, which tell whether inputs have changed, and checksums, which tell whether a file is damaged."""

import hashlib
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def fingerprint(items: Iterable[Any], digits: int = 16) -> str:
    """Of bytes as they are, and of other values as `repr` shows them. Unfinished runs store it, so it cannot change."""
    total = hashlib.sha256()
    for item in items:
        total.update(item if isinstance(item, bytes | memoryview) else repr(item).encode())
    return total.hexdigest()[:digits]


def checksum(content: bytes | Path) -> str:
    """CRC-32, which is several times as fast as a fingerprint."""
    if isinstance(content, bytes):
        return f"{zlib.crc32(content):08x}"
    total = 0
    with content.open("rb") as file:
        while block := file.read(1 << 20):
            total = zlib.crc32(block, total)
    return f"{total:08x}"
