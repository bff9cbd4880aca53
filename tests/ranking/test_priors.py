from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from pico_ray.data.examples import example_records
from pico_ray.evaluation.scoring import evaluate_records
from pico_ray.ranking.priors import Priors, estimate_priors
from pico_ray.records import parse_record
from pico_ray.vocabulary import Concept, build_vocabulary


def branch(number, size):
    return [Concept(f"{number}.{n}", f"{number}.{n}", tree_numbers=(f"{number}.{n}",)) for n in range(size)]


def test_the_tree_gives_a_concept_its_aspect_and_holds_back_a_kind_that_is_never_a_label():
    diseases, drugs, organs = branch("C08", 20), branch("D02", 20), branch("A04", 20)
    counts = {"population": Counter(c.id for c in diseases[:15]), "intervention": Counter(c.id for c in drugs[:5])}
    vocabulary = build_vocabulary(counts, diseases + drugs + organs, [], False)
    priors = estimate_priors(vocabulary, torch.ones(60, 2), vocabulary.output_count)
    ids = [concept.id for concept in vocabulary.concepts]
    disease, drug, organ = (ids.index(kind[-1].id) for kind in (diseases, drugs, organs))
    assert priors.aspects[[disease, drug]].tolist() == [0, 1]
    assert np.exp(priors.log_shares[[disease, drug, organ]]) == pytest.approx([15 / 19, 5 / 19, 0], abs=0.03)


@pytest.mark.parametrize(("named", "rate", "expected"), [(True, 0.2, 0.2), (False, 0, 1 / 17), (True, 0, 1 / 3)])
def test_offsets_are_fitted_to_how_often_untrained_candidates_were_right(named, rate, expected):
    priors = Priors(np.zeros(1, int), np.log([0.5], dtype=np.float32), np.array([named]))
    offsets = priors.fitted_offsets(np.zeros(100, int), np.zeros(100, np.float32), np.arange(100) < 100 * rate)
    assert torch.from_numpy(offsets).sigmoid().item() == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("thesaurus", [False, True])
def test_the_reported_score_is_that_of_the_saved_tagger_with_its_untrained_concepts(make_job, train, thesaurus):
    """Rows that name an aspect are taken at their word, and cost much. The tree holds those of a thesaurus back."""
    words = ["randomised trial", "weeks", "volunteers", "adults", "patients", "main measure"]
    rows = [Concept(f"X{n}", name, aspect="intervention") for n, name in enumerate(words)]
    if thesaurus:
        rows = [replace(row, aspect=None, tree_numbers=(f"V01.{row.id}",)) for row in rows]
        rows += [Concept(name, name, tree_numbers=(f"C.{name}",)) for name in ("Asthma", "Metformin", "Pain")]
    job = make_job(example_records(240, 1), concepts=rows, epochs=4)
    reported, test = train(job).score, [parse_record(row) for row in example_records(200, 2)]
    assert reported == pytest.approx(evaluate_records(job.tagger, test)["micro_f1"]["mean"], abs=0.035)
    found = {concept["id"] for pico in job.tagger.tag(record.text for record in test) for concept in pico["concepts"]}
    assert any(id.startswith("X") for id in found) != thesaurus
