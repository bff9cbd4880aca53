"""Records and their tags to files, in the format that the name of the file asks for."""

import contextlib
import pkgutil
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pico_ray.errors import UserError
from pico_ray.formats.writers.entries import Entry
from pico_ray.formats.writers.spans import is_our_brat_folder
from pico_ray.runtime.files import move_into_place
from pico_ray.runtime.output_dir import OutputDir
from pico_ray.runtime.paths import LOG_FILE, output_path

JOURNAL_FILE = "journal"
SHEET_RECORDS = 1_048_575


@dataclass(frozen=True)
class Format:
    writer: str
    """A function of a path and entries, imported when it is needed. It may keep scratch files beside the path."""
    gzip: bool = False
    spans_only: bool = False
    most_records: int | None = None


_JSON_LINES = Format("writers.entries:write_rows", gzip=True)
_CONLL = Format("writers.spans:write_conll", gzip=True, spans_only=True)
_BRAT = Format("writers.spans:write_brat", spans_only=True)
_REPORT = Format("report:write_report")
FORMATS = {
    ".jsonl": _JSON_LINES,
    ".ndjson": _JSON_LINES,
    ".json": _JSON_LINES,
    ".parquet": Format("writers.parquet:write_parquet"),
    ".csv": Format("writers.tables:write_csv", gzip=True),
    ".tsv": Format("writers.tables:write_tsv", gzip=True),
    ".xlsx": Format("writers.tables:write_xlsx", most_records=SHEET_RECORDS),
    ".ris": Format("writers.ris:write_ris", gzip=True),
    ".html": _REPORT,
    ".htm": _REPORT,
    ".conll": _CONLL,
    ".bio": _CONLL,
    ".brat": _BRAT,
}


class Output:
    """The --out of `tag` or `convert`. It is made in a hidden folder beside its place, and moved there when whole."""

    def __init__(self, out: str, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
        self.path = path = output_path(out)
        self.work = OutputDir(path.with_name(f".{path.name}.unfinished"), overwrite)
        name = Path(out).name.lower()
        suffix = Path(name.removesuffix(".gz")).suffix
        if suffix not in FORMATS:
            raise UserError(f"The extension of --out gives its format, so {out} must end in {', '.join(FORMATS)}.")
        self.format, self._draft = FORMATS[suffix], self.work.scratch / name
        if name.endswith(".gz") and not self.format.gzip:
            raise UserError(f"A {suffix} output cannot be gzipped; leave .gz off --out.")
        self.spare(inputs)
        self._check_replaceable()

    def spare(self, inputs: Iterable[Path]) -> None:
        """Refuse to replace any of these files, under whatever name."""
        if not self.path.exists():
            return
        for file in filter(Path.exists, inputs):
            if file.samefile(self.path) or file.resolve().is_relative_to(self.path):
                raise UserError(f"{self.path} exists already, and is an input; give another --out.")

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Reserve the work folder for one command. It stays afterwards only if there is a journal or a log in it."""
        work = self.work.path
        with self.work.lock(self.path):
            try:
                yield
            finally:
                if not any((work / name).exists() for name in (JOURNAL_FILE, LOG_FILE)):
                    shutil.rmtree(work, ignore_errors=True)

    def check_count(self, records: int) -> None:
        if (most := self.format.most_records) and records > most:
            raise UserError(f"A sheet holds at most {most:,} records; write .csv or .parquet instead.")

    def write(self, entries: Iterable[Entry]) -> int:
        """Returns the number of records."""
        count = 0

        def counted() -> Iterator[Entry]:
            nonlocal count
            for count, entry in enumerate(entries, 1):
                self.check_count(count)
                yield entry

        pkgutil.resolve_name(f"pico_ray.formats.{self.format.writer}")(self._draft, counted())
        self._check_replaceable()  # Something may have appeared meanwhile.
        if self.path.is_dir():
            self.path.rename(self.work.scratch / "replaced")
        move_into_place(self._draft, self.path)
        return count

    def _check_replaceable(self) -> None:
        path = self.path
        if not path.exists():
            return
        if self.format is not _BRAT and not path.is_file():
            raise UserError(f"{path} is not a file; give another --out.")
        if self.format is _BRAT and not is_our_brat_folder(path):
            raise UserError(f"{path} holds other files than pico-ray wrote there; give another --out, or delete it.")
        if not self.work.overwrite:
            raise UserError(f"{path} exists already; give another --out, or add --overwrite.")
