"""The owner of a folder that a command writes to. It locks the folder, continues what was begun there, and commits."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from pico_ray.errors import UserError
from pico_ray.runtime.files import PARTIAL, explain_write_errors, move_into_place, partial_name, write_json
from pico_ray.runtime.paths import CHECKPOINT_FOLDER, CORPUS_FILE, EXPERIMENTS_FILE, LOG_FILE, RUN_FILE, TAGGER_FILE
from pico_ray.runtime.resume import RunFile

LOCK_FILE = ".pico-ray.lock"
_MANIFESTS = (TAGGER_FILE, CORPUS_FILE, EXPERIMENTS_FILE)
_COMMIT_FILE = ".pico-ray.commit"
"""While a result replaces another, and so neither manifest is there, this lists the files of both."""


@dataclass(frozen=True)
class OutputDir:
    path: Path
    overwrite: bool = False
    """Whether a finished result may be replaced, and an unfinished run with other data or settings given up."""

    @property
    def scratch(self) -> Path:
        """An empty folder, for as long as the lock is held."""
        return self.path / f"{PARTIAL}scratch"

    @contextlib.contextmanager
    def claim(self, manifest: str, inputs: Iterable[str] = (), resumes: bool = False) -> Iterator[None]:
        """Lock the folder for a command whose result has this manifest. One with others' files is always refused."""
        path = self.path
        if any(Path(name).resolve() == path for name in inputs):
            raise UserError(f"{path} is also an input; give another --out.")
        if path.exists() and not (path.is_dir() and self._is_ours()):
            raise UserError(f"{path} holds files that this command did not write; give a new or empty --out.")
        if any((path / other).exists() for other in _MANIFESTS if other != manifest):
            raise UserError(f"{path} holds the result of another kind of command; give another --out.")
        if not self.overwrite and not (resumes and (path / RUN_FILE).exists()):
            # `experiments` is never finished: it can be given more rows and seeds.
            if (path / manifest).exists() and manifest != EXPERIMENTS_FILE:
                raise UserError(f"{path} already holds a finished result; give another --out, or add --overwrite.")
            if (path / RUN_FILE).exists() or (path / CHECKPOINT_FOLDER / TAGGER_FILE).exists():
                raise UserError(
                    f"{path} holds an unfinished run that this command cannot continue; give another --out, or add "
                    "--overwrite."
                )
        path.mkdir(parents=True, exist_ok=True)
        (path / LOG_FILE).touch()  # It marks the folder as ours.
        with self.lock():
            yield

    @contextlib.contextmanager
    def lock(self, result: Path | None = None) -> Iterator[None]:
        """Keep other commands out. `result` names the folder in messages, if it only holds work towards that."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.path / LOCK_FILE).acquire(blocking=False)
        except Timeout:
            raise UserError(f"Another command is writing to {result or self.path}.") from None
        with held:
            for left_by_a_kill in (*self.path.glob(f"{PARTIAL}*"), *self.path.glob(f"{CHECKPOINT_FOLDER}/{PARTIAL}*")):
                _remove(left_by_a_kill)
            self.scratch.mkdir()
            try:
                yield
            finally:
                _remove(self.scratch)

    def resume(self, storage: str | None = None, name: str = RUN_FILE) -> RunFile:
        """The record of the run in this folder, to check the command's data and settings against."""
        return RunFile(self.path / name, self.overwrite, storage)

    @contextlib.contextmanager
    def commit(self, manifest: str) -> Iterator[Path]:
        """Yield a folder to write a result to, `manifest` included. An earlier result stays whole until that is done.

        Only the files that the earlier manifest lists are replaced or deleted.
        """
        staging = self.path / partial_name("result")
        with explain_write_errors(self.path):
            staging.mkdir(parents=True)
        try:
            yield staging
            with explain_write_errors(self.path):
                self._replace_result(staging, manifest)
        finally:
            _remove(staging)

    def _replace_result(self, staging: Path, manifest: str) -> None:
        new = sorted(set(os.listdir(staging)) - {manifest})
        old = [*self._listed_in(manifest), *self._listed_in(_COMMIT_FILE)]
        if foreign := [name for name in (*new, manifest) if name not in old and os.path.lexists(self.path / name)]:
            raise UserError(f"{self.path} has a {foreign[0]} that pico-ray did not write; move it, or save elsewhere.")
        write_json(staging / manifest, json.loads((staging / manifest).read_bytes()) | {"files": new})
        write_json(self.path / _COMMIT_FILE, {"format": 1, "files": sorted({*old, *new})})
        for name in (manifest, *old):
            if name != _COMMIT_FILE:
                (self.path / name).unlink(missing_ok=True)
        for name in new:
            shutil.copymode(staging / manifest, staging / name)  # safetensors ignores the umask.
            move_into_place(staging / name, self.path / name)
        move_into_place(staging / manifest, self.path / manifest)
        (self.path / _COMMIT_FILE).unlink()

    def _listed_in(self, manifest: str) -> list[str]:
        """The manifest and its files. Nothing, if it is missing or some other program's file of that name."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            content = json.loads((self.path / manifest).read_bytes())
            if isinstance(content["format"], int):
                return [manifest, *(Path(name).name for name in content["files"])]
        return []

    def _is_ours(self) -> bool:
        """Whether it is empty, a command's, or a result that was saved or copied there."""
        names = os.listdir(self.path)
        if not names or LOG_FILE in names or LOCK_FILE in names:
            return True
        # A command deletes its working folders, which somebody else's may be named like.
        has_folders = any((self.path / name).is_dir() for name in names if not name.startswith("."))
        return not has_folders and any(map(self._listed_in, (*_MANIFESTS, _COMMIT_FILE)))


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
