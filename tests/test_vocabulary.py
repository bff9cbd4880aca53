from collections import Counter

from pico_ray.vocabulary import Concept, build_vocabulary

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
    vocabulary = build_vocabulary(COUNTS, ROWS, [], False)
    assert vocabulary.extended(ROWS) == vocabulary
