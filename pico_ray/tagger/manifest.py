"""A tagger's `tagger.json`, which lists its files with their checksums. Reading it needs no torch."""

import json
import re
from pathlib import Path
from typing import Any

from pico_ray.errors import UserError
from pico_ray.runtime.files import read_manifest
from pico_ray.runtime.hashing import checksum
from pico_ray.runtime.paths import TAGGER_FILE

FORMAT = 3
# Weights, settings and tokenisers, in the folder itself: nothing that could be imported or unpickled.
_DATA_FILE = re.compile(r"\w[\w.-]*\.(json|jsonl|safetensors|txt|model|codes)")


def read_tagger_manifest(folder: Path) -> dict[str, Any]:
    """It is refused if any file is missing or has changed. A tagger may have been saved without checksums."""
    manifest = read_manifest(folder / TAGGER_FILE, "tagger", FORMAT)
    checksums = manifest.get("checksums", {})
    for name in tagger_files(folder / TAGGER_FILE, str(folder)):
        if name in checksums and checksum(folder / name) != checksums[name]:
            raise UserError(f"The tagger {folder} is damaged: {name} has changed since it was saved.")
    return manifest


def tagger_files(manifest: Path, location: str) -> list[str]:
    """The names of the files that a tagger's manifest lists."""
    try:
        files = list(json.loads(manifest.read_bytes())["files"])
        others = [file for file in files if not _DATA_FILE.fullmatch(file)]
    except ValueError, KeyError, TypeError:
        raise UserError(f"The {TAGGER_FILE} of {location} is damaged.") from None
    if others:
        raise UserError(f"{location} lists {others[0]!r}, which is not a tagger's file.")
    return files
