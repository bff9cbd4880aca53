"""A small example set for the demo, the smoke job and the tests.

It is synthetic and model-labelled: a language model wrote the phrases and paired them with labels, and
`write_examples` combines them at random. No trial in it is real, and its scores say nothing about real data.
"""

import random
import re
from pathlib import Path
from typing import Any

from pico_ray.runtime.files import write_json_lines

# Each label, with the ways in which a text may put it.
_CONDITIONS = {
    "Asthma": ["asthma", "persistent wheeze and reversible airway obstruction"],
    "Type 2 Diabetes": ["type 2 diabetes", "non-insulin-dependent diabetes"],
    "Depression": ["depression", "a major depressive episode"],
    "Hypertension": ["hypertension", "high blood pressure"],
    "Migraine": ["migraine", "recurrent migraine headaches"],
    "Chronic Kidney Disease": ["chronic kidney disease (CKD)", "long-standing renal failure"],
    "Knee Osteoarthritis": ["osteoarthritis of the knee", "worn, arthritic knee joints"],
    "Insomnia": ["insomnia", "lasting trouble falling asleep"],
}
_TREATMENTS = {
    "Budesonide": ["inhaled budesonide"],
    "Metformin": ["metformin", "slow-release metformin"],
    "Sertraline": ["sertraline"],
    "Exercise Therapy": ["exercise therapy", "supervised aerobic training"],
    "Acupuncture": ["acupuncture", "weekly needling by an acupuncturist"],
    "Cognitive Behavioural Therapy": ["cognitive behavioural therapy (CBT)"],
    "Dietary Advice": ["dietary advice", "counselling by a dietitian"],
    "Vitamin D": ["vitamin D", "cholecalciferol"],
}
_CONTROLS = {"Placebo": ["placebo", "a dummy treatment"], "Usual Care": ["usual care", "routine care"]}
_OUTCOMES = {
    "Quality of Life": ["quality of life", "self-rated well-being"],
    "Pain": ["pain", "pain intensity"],
    "Mortality": ["mortality", "death from any cause"],
    "Hospital Admission": ["hospital admission", "unplanned stays in hospital"],
    "Adverse Events": ["adverse events", "side effects"],
    "Physical Function": ["physical function", "walking distance"],
}
_ASPECT_OF_SLOT = {
    "condition": "population",
    "treatment": "intervention",
    "control": "intervention",
    "outcome": "outcome",
}
_TITLES = [
    "{treatment} for {condition}: a randomised trial",
    "A trial of {treatment} in people with {condition}",
    "Does {treatment} help adults with {condition}?",
]
_ABSTRACTS = [
    "We assigned {count} adults with {condition} to {treatment} or {control}. "
    "After {weeks} weeks we assessed {outcome}.",
    "Patients with {condition} (n = {count}) received {treatment} or {control} for {weeks} weeks. "
    "The main measure was {outcome}.",
    "To learn its effect on {outcome}, {treatment} was compared with {control} in {count} volunteers with {condition}.",
]


def example_records(count: int, seed: int, mesh: bool = False, spans: bool = False) -> list[dict[str, Any]]:
    """Invented trials. With `mesh` their labels stand in for MeSH headings; they are not real descriptors."""
    choose = random.Random(seed)
    records: list[dict[str, Any]] = []
    for number in range(count):
        tables = {"condition": _CONDITIONS, "treatment": _TREATMENTS, "control": _CONTROLS, "outcome": _OUTCOMES}
        labels = {slot: choose.choice(list(table)) for slot, table in tables.items()}
        words = {slot: choose.choice(tables[slot][label]) for slot, label in labels.items()}
        title = choose.choice(_TITLES).format(**words)
        abstract = choose.choice(_ABSTRACTS).format(**words, count=choose.randint(20, 900), weeks=choose.randint(4, 52))
        pico = {
            "population": [labels["condition"]],
            "intervention": [labels["treatment"], labels["control"]],
            "outcome": [labels["outcome"]],
        }
        text = {"id": f"example-{seed}-{number}", "title": title[0].upper() + title[1:], "abstract": abstract}
        records.append(text | ({"mesh": list(labels.values())} if mesh else pico))
        if spans:
            records[-1]["spans"] = [
                {"aspect": aspect, "start": match.start(), "end": match.end()}
                for slot, aspect in _ASPECT_OF_SLOT.items()
                for match in re.finditer(re.escape(words[slot]), f"{title}\n\n{abstract}")
            ]
    return records


def write_examples(folder: Path) -> None:
    write_json_lines(folder / "mesh.jsonl", example_records(320, 0, mesh=True))
    write_json_lines(folder / "train.jsonl", example_records(160, 1, spans=True))
    write_json_lines(folder / "test.jsonl", example_records(60, 2, spans=True))
