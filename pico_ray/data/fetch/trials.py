"""ClinicalTrials.gov: pages of its API, to records with labels."""

import json
import shutil
from pathlib import Path
from typing import Any

from pico_ray.console import progress, say
from pico_ray.data.fetch.labels import FEWEST_TRIALS, shared_labels
from pico_ray.data.fetch.request import Request
from pico_ray.data.fetch.service import Refused, Service
from pico_ray.errors import UserError
from pico_ray.formats.readers.services import trial_row
from pico_ray.records import PICO_ASPECTS
from pico_ray.runtime.files import read_manifest, write_json, write_json_lines

FORMAT = 1
_API = "https://clinicaltrials.gov/api/v2/"
_LARGEST_PAGE = 1000
_SECONDS_BETWEEN_REQUESTS = 60 / 50
_FIELDS = "NCTId,BriefTitle,BriefSummary,Condition,InterventionName,PrimaryOutcomeMeasure,SecondaryOutcomeMeasure"


def clinicaltrials(request: Request) -> str:
    target, work = request.out / "clinicaltrials.jsonl.gz", request.work
    manifest, pages = work.path / "trials.json", work.path / "pages"
    wanted = {"trials": request.trials, "query": request.query}
    finished = {"format": FORMAT, **wanted, "finished": True}
    earlier = read_manifest(manifest, "download", FORMAT) if manifest.exists() else {}
    if target.exists() and not request.overwrite:
        if earlier == finished:
            return f"ClinicalTrials.gov: {target}."
        raise UserError(f"{target} was not fetched with this --trials and --query; add --overwrite to replace it.")
    run_file = work.resume()
    if earlier and not earlier.get("finished") and not run_file.continued:
        run_file.adopt(earlier, {})
    run_file.check(wanted)
    if not run_file.continued:
        shutil.rmtree(pages, ignore_errors=True)
    run_file.write()
    service, resumed = Service(_API, _SECONDS_BETWEEN_REQUESTS, request.mirror), pages.exists()
    try:
        rows = _trials(service, request, pages)
    except Refused as error:
        if not resumed or error.status != 400:
            raise
        say("ClinicalTrials.gov no longer accepts the place where the download stopped, so it starts again.")
        shutil.rmtree(pages)
        rows = _trials(service, request, pages)
    if not rows:
        shutil.rmtree(pages)
        raise UserError("ClinicalTrials.gov has no trial for this --query.")
    counts = []
    for aspect in PICO_ASPECTS:
        # A trial that registered nothing for an aspect is not annotated for it, rather than known to have none.
        annotated = [row for row in rows if aspect in row]
        for row, labels in zip(annotated, shared_labels(aspect, [row[aspect] for row in annotated]), strict=True):
            row[aspect] = labels
        counts.append(f"{len({label for row in annotated for label in row[aspect]}):,} {aspect}s")
    manifest.unlink(missing_ok=True)
    write_json_lines(target, rows)
    write_json(manifest, finished)
    run_file.remove()
    shutil.rmtree(pages)
    return f"ClinicalTrials.gov: {len(rows):,} trials in {target}. {FEWEST_TRIALS} or more share {', '.join(counts)}."


def _trials(service: Service, request: Request, pages: Path) -> list[dict[str, Any]]:
    """Each page is saved as it arrives, and is read from there by a later run."""
    search = {
        "filter.advanced": "AREA[StudyType]INTERVENTIONAL",
        "query.term": request.query or None,
        "fields": _FIELDS,
    }
    rows: dict[str, dict[str, Any]] = {}
    tokens: list[str | None] = [None]
    with progress("ClinicalTrials.gov", request.trials, "trials") as update:
        while len(rows) < request.trials:
            path = pages / f"{len(tokens)}.json"
            if path.exists():
                page = read_manifest(path, "download", FORMAT)
            else:
                place = {"pageSize": min(_LARGEST_PAGE, request.trials - len(rows)), "pageToken": tokens[-1]}
                page = service.read("studies", _parse_page, search | place)
                write_json(path, page)
            rows |= {row["id"]: row for row in page["rows"]}
            update(len(rows))
            # The last page has no token, which is how the first was asked for. A page before it may be empty.
            if page["next"] in tokens:
                break
            tokens.append(page["next"])
    return list(rows.values())[: request.trials]


def _parse_page(text: str) -> dict[str, Any]:
    try:
        page = json.loads(text)
        rows = [_row(study) for study in page["studies"]]
    except ValueError, KeyError, TypeError:
        raise ValueError("the answer is not a page of studies") from None
    return {"format": FORMAT, "rows": rows, "next": page.get("nextPageToken") or None}


def _row(study: dict[str, Any]) -> dict[str, Any]:
    row = trial_row(study)
    registered = {aspect: row[aspect] for aspect in PICO_ASPECTS if row.get(aspect)}
    return {key: row[key] for key in ("id", "title", "abstract")} | registered
