"""`tag`: files of records to files with tags. Torch is imported only once the input has been checked."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from pico_ray.console import counting, noise_to, progress, say
from pico_ray.errors import UserError
from pico_ray.formats.writers import JOURNAL_FILE, Output
from pico_ray.formats.writers.entries import Entry, Tags
from pico_ray.formats.writers.spool import Spool
from pico_ray.formats.writers.tags import Selection, split_tags
from pico_ray.records import Record
from pico_ray.runtime.hashing import fingerprint
from pico_ray.runtime.paths import LOG_FILE, TAGGER_FILE
from pico_ray.tagger.journal import Journal
from pico_ray.tagger.manifest import tagger_files
from pico_ray.vocabulary import Concept

if TYPE_CHECKING:
    from pico_ray.tagger.tagger import Tagger


@dataclass(frozen=True)
class Setup:
    """What a process needs to tag as any other would."""

    folder: Path
    concepts: Sequence[Concept] = ()
    threshold: float | None = None
    device: str = "auto"
    precision: str = "auto"

    def files(self) -> list[Path]:
        if not (manifest := self.folder / TAGGER_FILE).is_file():
            raise UserError(f"{self.folder} is not a tagger: it has no {TAGGER_FILE}.")
        listed = [self.folder / name for name in tagger_files(manifest, str(self.folder))]
        return [manifest, *filter(Path.is_file, listed)]

    def fingerprints(self) -> dict[str, str]:
        return {
            "model": _fingerprint_texts(fingerprint([path.read_bytes()], 64) for path in self.files()),
            "--vocabulary": _fingerprint_texts(map(repr, self.concepts)),
        }

    def load(self) -> Tagger:
        from pico_ray.runtime.hardware import keep_freed_memory
        from pico_ray.tagger.folder import load_tagger

        keep_freed_memory()
        tagger = load_tagger(self.folder, self.device, self.precision)
        if self.concepts:
            tagger.add_concepts(self.concepts)
        return tagger


def tag_records(
    setup: Setup, records: Iterable[Record], selection: Selection, output: Output, workers: int | None = None
) -> None:
    """Read all, journal the tags, then write: a bad line is found before the slow part, and nothing is tagged twice."""
    output.spare(setup.files())
    with output.claimed():
        data, work = setup.fingerprints(), output.work
        with counting("Reading", map(split_tags, records)) as entries:
            spool = Spool((entry.record for entry in entries), work.scratch / "input")
        output.check_count(spool.count)
        data["input"] = _fingerprint_texts(record.text for record in spool)
        settings = {"--threshold": setup.threshold, "--precision": setup.precision}
        journal = Journal(work.path / JOURNAL_FILE, work.resume(), settings, data)
        if journal.records:
            say(f"Continuing after {journal.records:,} of {spool.count:,} records.")
        try:
            with _tagged_groups(setup, spool, journal.groups, selection, output, workers) as groups:
                _fill(journal, groups, spool.count)
            with counting("Writing", zip(spool, journal, strict=True), spool.count) as pairs:
                output.write(Entry(record, selection(tags)) for record, tags in pairs)
        except BaseException:
            if journal.records:
                say(f"The tags of {journal.records:,} records are kept; the same command goes on from there.")
            raise
        for name in (JOURNAL_FILE, LOG_FILE):
            (work.path / name).unlink(missing_ok=True)
        empty = sum(not record.text.strip() for record in spool)
    without = f", and kept {empty:,} without text untagged" if empty else ""
    say(f"Tagged {spool.count - empty:,} records{without}. Saved {output.path}.")


@contextlib.contextmanager
def _tagged_groups(
    setup: Setup, spool: Spool[Record], first: int, selection: Selection, output: Output, workers: int | None
) -> Iterator[Iterable[list[Tags]]]:
    """The tags of each group from `first` on, found in this process or by Ray's."""
    if not workers or first == len(spool.starts):
        tagger = _checked(setup.load(), selection, output)
        yield (tagger.tag([record.text for record in group], setup.threshold) for group in spool.groups(first))
        return
    from pico_ray.runtime.cluster import connect, user_errors
    from pico_ray.tagger.distributed import tag_groups

    _checked(replace(setup, device="cpu", precision="fp32").load(), selection, output)
    log = output.work.path / LOG_FILE
    try:
        with noise_to(log), connect(workers), user_errors():
            yield tag_groups(setup, spool, first, workers)
    except Exception:
        say(f"What Ray and the workers printed is in {log}.")
        raise


def _checked(tagger: Tagger, selection: Selection, output: Output) -> Tagger:
    if output.format.spans_only and not tagger.span_aspects:
        raise UserError(f"{output.path.name} would hold only spans, and this tagger was not trained to mark any.")
    concepts = tagger.vocabulary.concepts if selection.excluded else []
    for concept in concepts:
        selection.excludes(concept.id, concept.name)
    if concepts and selection.unmatched:
        name = next(iter(selection.unmatched.values()))
        near = difflib.get_close_matches(name, [concept.name for concept in concepts], 1)
        advice = f'; did you mean "{near[0]}"?' if near else "."
        raise UserError(f'The tagger has no concept "{name}" to exclude{advice}')
    return tagger


def _fill(journal: Journal, groups: Iterable[list[Tags]], total: int) -> None:
    with progress("Tagging", total, "records") as update:
        update(journal.records)
        for tags in groups:
            journal.append(tags)
            update(journal.records)


def _fingerprint_texts(texts: Iterable[str]) -> str:
    # Each ends in a byte that UTF-8 never has.
    return fingerprint((text.encode(errors="backslashreplace") + b"\xff" for text in texts), 64)
