import json
from collections import Counter

import pytest

from pico_ray.vocabulary import Concept, build_vocabulary, parse_concept, stored_concept

COUNTS = {"population": Counter({"D1": 3, "heart attack": 2}), "outcome": Counter({"Pain": 1})}
ROWS = [
    Concept("D1", "Asthma", ("Wheeze",)),
    Concept("D2", "Myocardial Infarction", ("Heart Attack",)),
    Concept("D3", "Gout"),
    Concept("D4", "Aspirin", aspect="intervention"),
]


def test_rows_describe_labels_by_id_or_by_term():
    vocabulary = build_vocabulary(
        COUNTS, ROWS, [Concept("T", "pain", ("Ache",)), Concept("D1", "Another thing")], False
    )
    assert vocabulary.outputs == {"population": 2, "outcome": 1}
    assert vocabulary.concepts == [
        Concept("D1", "Asthma", ("Wheeze",), "population", 3),
        Concept("heart attack", "heart attack", ("Myocardial Infarction", "Heart Attack"), "population", 2),
        Concept("Pain", "Pain", ("pain", "Ache"), "outcome", 1),
        Concept("D3", "Gout"),
    ]
    assert vocabulary.numbers({"outcome": ["Pain", "D1"], "population": ["D1"]}) == [2, 0]


def test_the_papers_head_has_an_output_for_every_row():
    vocabulary = build_vocabulary(COUNTS, ROWS, [], True)
    assert [concept.id for concept in vocabulary.concepts] == ["D1", "heart attack", "D3", "Pain", "D3"]
    assert vocabulary.outputs == {"population": 3, "outcome": 2}


def test_adding_the_same_rows_again_changes_nothing():
    vocabulary, _ = build_vocabulary(COUNTS, [], [], False).extended(ROWS)
    assert vocabulary.extended(ROWS) == (vocabulary, [])


DRUGS = {"intervention": Counter(["Atenolol", "Metoprolol", "Propranolol"])}


@pytest.mark.parametrize("members", [("atenolol", "metoprolol", "propranolol"), ("atenolol", "sotalol")])
def test_an_added_class_is_a_concept_of_its_own(members):
    before, row = build_vocabulary(DRUGS, [], [], False), Concept("BB", "Beta blockers", members)
    after, merges = before.extended([row])
    assert (after.concepts, merges) == ([*before.concepts, row], [])


def test_in_training_too_a_class_does_not_make_its_members_synonyms():
    row = Concept("BB", "Beta blockers", ("atenolol", "metoprolol"))
    alone = build_vocabulary(DRUGS, [], [], False).concepts
    assert build_vocabulary(DRUGS, [row], [], False).concepts == [*alone, row]
    assert build_vocabulary(DRUGS, [], [row], False).concepts == alone


def test_tree_numbers_are_stored_but_do_not_stop_an_earlier_run_from_continuing():
    plain, placed = parse_concept({"name": "Gout"}), parse_concept({"name": "Gout", "tree_numbers": ["C05.550"]})
    assert stored_concept(json.loads(json.dumps(placed.row()))) == placed != plain
    assert (repr(placed), placed.identity()) == (repr(plain), plain.row())
