"""Where results go, and how they get there without harming what is there already."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pico_ray.errors import UserError

TAGGER_FILE = "tagger.json"
CORPUS_FILE = "corpus.json"
CHECKPOINT_FOLDER = "checkpoint"
RUN_FILE = "unfinished.json"
METRICS_FILE = "metrics.jsonl"
LOG_FILE = "pico-ray.log"
_LOCK_FILE = ".lock"
_STAGED = ".staged-"


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pico-ray"
    return Path(os.environ.get("PICO_RAY_CACHE") or default)


def results_folder() -> Path:
    """The base of relative outputs: the working folder, unless that is a Ray job's copy, which Ray deletes."""
    here = Path.cwd()
    return Path.home() / "pico-ray" if "working_dir_files" in here.parts else here


def output_path(out: str) -> Path:
    if "://" in out:
        raise UserError(f"--out must be a local or mounted path, not {out}. For checkpoints there, set storage=URI.")
    return (results_folder() / Path(out).expanduser()).resolve()


def is_unfinished(out: str) -> bool:
    """Whether a training command has begun there. Whether another may continue it is for that one to find out."""
    return (output_path(out) / RUN_FILE).exists()


def run_format(out: Path) -> int | None:
    """The format of the unfinished run there, if there is one."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return int(json.loads((out / RUN_FILE).read_bytes())["format"])
    return None


@contextlib.contextmanager
def claim(out: Path, finished_file: str, overwrite: bool, inputs: Iterable[str] = ()) -> Iterator[Path]:
    """Reserve `out` for one command, and yield an empty scratch folder inside it.

    A folder with somebody else's files is always refused, and one with a result is refused unless `overwrite`.
    """
    if any(Path(name).resolve() == out for name in inputs):
        raise UserError(f"{out} is also an input; give another --out.")
    ours = {finished_file, LOG_FILE, _LOCK_FILE}
    if out.exists() and (not out.is_dir() or ((names := set(os.listdir(out))) and not names & ours)):
        raise UserError(f"{out} holds files that this command did not write; give a new or empty --out.")
    if any((out / name).exists() for name in {TAGGER_FILE, CORPUS_FILE} - ours):
        raise UserError(f"{out} holds the result of another kind of command; give another --out.")
    if (out / finished_file).exists() and not overwrite:
        raise UserError(f"{out} already holds a finished result; give another --out, or add --overwrite.")
    if any((out / name).exists() for name in (RUN_FILE, f"{CHECKPOINT_FOLDER}/{TAGGER_FILE}")) and not overwrite:
        raise UserError(
            f"{out} holds an unfinished run that this command cannot continue; give another --out, or add --overwrite."
        )
    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(out / _LOCK_FILE).acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another command is writing to {out}.") from None
    scratch = out / ".scratch"
    with lock:
        for left_by_a_kill in (scratch, *out.glob(f"{_STAGED}*"), *out.glob(f"{CHECKPOINT_FOLDER}/{_STAGED}*")):
            shutil.rmtree(left_by_a_kill, ignore_errors=True)
        scratch.mkdir()
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def staged(out: Path, finished_file: str) -> Iterator[Path]:
    """Yield a folder whose files then move into `out`. What was there stays whole until they are all written."""
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_STAGED, dir=out) as name:
        yield Path(name)
        # The manifest lists its files, so that none of an earlier result outlives it.
        manifest, marker = Path(name, finished_file), out / finished_file
        files = sorted(set(os.listdir(name)) - {finished_file})
        write_json(manifest, json.loads(manifest.read_bytes()) | {"files": files})
        for file in files:
            shutil.copymode(manifest, Path(name, file))  # safetensors ignores the umask, and would shut out colleagues.
        old = json.loads(marker.read_bytes()).get("files", []) if marker.exists() else []
        for file in (finished_file, *old):
            (out / Path(file).name).unlink(missing_ok=True)
        for file in (*files, finished_file):
            os.replace(Path(name, file), out / file)


def move_tagger(source: Path, out: Path) -> None:
    with staged(out, TAGGER_FILE) as folder:
        for file in source.iterdir():
            os.replace(file, folder / file.name)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_STAGED, dir=path.parent) as name:
        yield Path(name, path.name)
        os.replace(Path(name, path.name), path)


def write_json(path: Path, content: Any) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def write_json_lines(path: Path, rows: Iterable[Any]) -> None:
    import fsspec

    # A lone surrogate goes back out as the JSON escape that it came in as.
    options = {"compression": "infer", "encoding": "utf-8", "errors": "backslashreplace"}
    with (
        replacing(path) as temporary,
        fsspec.core.OpenFile(fsspec.filesystem("file"), str(temporary), "wt", **options) as file,
    ):
        for row in rows:
            file.write(json.dumps(row, ensure_ascii=False, default=str) + "\n")


def read_manifest(path: Path, kind: str, newest_format: int) -> dict[str, Any]:
    """Read the JSON file that marks a stored result, and check its format version."""
    if not path.is_file():
        raise UserError(f"{path.parent} is not a {kind}: it has no {path.name}.")
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        newer = manifest["format"] > newest_format
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged.") from None
    if newer:
        raise UserError(f"{path.parent} has {kind} format {manifest['format']}, which needs a newer pico-ray.")
    if missing := [name for name in manifest.get("files", []) if not (path.parent / name).exists()]:
        raise UserError(f"The {kind} {path.parent} has lost its file {missing[0]}.")
    return manifest
