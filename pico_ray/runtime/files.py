"""Files that appear whole or not at all, whenever the process or the machine stops."""

import contextlib
import gzip
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from pico_ray.errors import UserError

PARTIAL = ".partial-"
"""It starts the name of whatever is still being written."""


def partial_name(name: str) -> str:
    """Each writer gets another, since several nodes may write one file at the same time."""
    return f"{PARTIAL}{os.urandom(4).hex()}-{name}"


def move_into_place(finished: Path, path: Path) -> None:
    if finished.is_file():
        with finished.open("r+b") as file:
            os.fsync(file.fileno())
    os.replace(finished, path)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(partial_name(path.name))
    try:
        yield partial
        move_into_place(partial, path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def explain_write_errors(place: Path) -> Iterator[None]:
    """safetensors and tokenizers report a full disk with their own exceptions, which end in Rust's "(os error N)"."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write to {place}: {error.strerror or error}.") from None
    except Exception as error:
        if number := re.search(r"\(os error (\d+)\)", str(error)):
            raise UserError(f"Cannot write to {place}: {os.strerror(int(number[1]))}.") from None
        raise


def open_text(path: Path, encoding: str = "utf-8") -> TextIO:
    """For writing, gzipped if the name says so. Half a surrogate pair goes out as the JSON escape that it was."""
    options: dict[str, Any] = {"encoding": encoding, "errors": "backslashreplace", "newline": ""}
    return gzip.open(path, "wt", 6, **options) if path.suffix == ".gz" else path.open("w", **options)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_json(path: Path, content: Any) -> None:
    write_bytes(path, (json.dumps(content, indent=1) + "\n").encode())


def write_json_lines(path: Path, rows: Iterable[Any]) -> None:
    with replacing(path) as partial, open_text(partial) as file:
        file.writelines(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)


def read_manifest(path: Path, kind: str, newest_format: int) -> dict[str, Any]:
    """Read the JSON file that marks a stored result. Check its format version, and the files that it lists."""
    if not path.is_file():
        raise UserError(f"{path.parent} is not a {kind}: it has no {path.name}.")
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        newer = manifest["format"] > newest_format
    except ValueError, KeyError, TypeError:
        raise UserError(f"{path} is damaged.") from None
    if newer:
        raise UserError(f"{path.parent} has {kind} format {manifest['format']}, which needs a newer pico-ray.")
    if missing := [name for name in manifest.get("files", []) if not (path.parent / name).exists()]:
        raise UserError(f"The {kind} {path.parent} has lost its file {missing[0]}.")
    return manifest
