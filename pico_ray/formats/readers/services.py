"""The records of ClinicalTrials.gov and BioASQ."""

import re
from collections.abc import Iterable
from typing import Any

TRIAL_COLUMNS = {
    "conditions": "population",
    "interventions": "intervention",
    "primaryoutcomemeasures": "outcome",
    "secondaryoutcomemeasures": "outcome",
    "otheroutcomemeasures": "outcome",
    "outcomemeasures": "outcome",
}
_INTERVENTION_TYPE = re.compile(r"^[A-Za-z_ ]+: ")
_MARKDOWN_ESCAPE = re.compile(r"\\(?=[<>\[\]*_^~&#`])")
# The CSV file joins a measure, its description and its time frame with commas.
_MEASURE = re.compile(r"(?:\([^()]*\)|\[[^\[\]]*\]|[^,]|,(?! ))*+")


def trial_row(study: dict[str, Any]) -> dict[str, Any]:
    """From a study of API version 2. An aspect whose module was not exported is not annotated."""
    try:
        protocol = study["protocolSection"]
        names, description = protocol.get("identificationModule", {}), protocol.get("descriptionModule", {})
        summary = description.get("briefSummary") or description.get("detailedDescription") or ""
        row = {
            "id": names.get("nctId", ""),
            "title": names.get("briefTitle") or names.get("officialTitle", ""),
            "abstract": _MARKDOWN_ESCAPE.sub("", summary),
        }
        if (module := protocol.get("conditionsModule")) is not None:
            row["population"] = module.get("conditions", [])
        if (module := protocol.get("armsInterventionsModule")) is not None:
            row["intervention"] = [entry["name"] for entry in module.get("interventions", ()) if "name" in entry]
        if (module := protocol.get("outcomesModule")) is not None:
            entries = (
                entry for kind in ("primary", "secondary", "other") for entry in module.get(f"{kind}Outcomes", ())
            )
            row["outcome"] = [entry["measure"] for entry in entries if "measure" in entry]
    except AttributeError, TypeError:
        raise ValueError('"protocolSection" is not as ClinicalTrials.gov writes it') from None
    return row | study


def trial_labels(cells: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """From the cells of the web site's CSV file, each with its name in TRIAL_COLUMNS."""
    labels: dict[str, list[str]] = {}
    for column, cell in cells:
        aspect, entries = TRIAL_COLUMNS[column], [entry for entry in cell.split("|") if entry.strip()]
        if aspect == "intervention":
            entries = [_INTERVENTION_TYPE.sub("", entry) for entry in entries]
        elif aspect == "outcome":
            entries = [_MEASURE.match(entry)[0] for entry in entries]  # type: ignore[index]
        labels.setdefault(aspect, []).extend(entries)
    return labels


def bioasq_row(article: dict[str, Any]) -> dict[str, Any]:
    keys = {"id": "pmid", "abstract": "abstractText", "mesh": "meshMajor"}
    own = {key.strip().lower() for key in article}
    return {key: article[name] for key, name in keys.items() if name in article and key not in own} | article
