import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pico_ray.ranking.lexicon import Lexicon
from pico_ray.ranking.stems import abbreviations, read_stems
from pico_ray.vocabulary import Concept

CONCEPTS = [
    Concept("0", "Diabetes Mellitus, Type 2", ("NIDDM",)),
    Concept("1", "Chronic Kidney Disease"),
    Concept("2", "Sjögren's Syndrome"),
    Concept("3", "of the"),
]
LEXICON = Lexicon(CONCEPTS, np.ones(1, np.float32))


def found(text, lexicon=LEXICON):
    words = read_stems(text)
    runs = zip(*lexicon.mentions(words), strict=True)
    return [(concept, text[words.ranges[start, 0] : words.ranges[end - 1, 1]]) for concept, start, end in runs]


def test_mentions_survive_order_case_inflection_and_accents():
    text = "In type-2 diabetes mellitus (or niddm) and SJOGREN syndromes"
    assert found(text) == [(0, "type-2 diabetes mellitus"), (0, "niddm"), (2, "SJOGREN syndromes")]


def test_an_abbreviation_that_the_text_defines_counts_as_its_long_form():
    assert found("Chronic kidney disease (CKD) is common. CKD hurts.") == [(1, "Chronic kidney disease"), (1, "CKD")]
    assert found("CKD hurts.") == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("we gave inhaled corticosteroids (ICS) daily", {"ICS": "inhaled corticosteroids"}),
        ("type 2 diabetes [T2D]", {"T2D": "type 2 diabetes"}),
        ("the drug (Pfizer) and (placebo)", {}),
    ],
)
def test_abbreviations(text, expected):
    assert abbreviations(text) == expected


def test_cover_is_the_share_of_the_best_term():
    counts = LEXICON.stem_counts(read_stems("NIDDM\n\nDisease of a kidney"))
    assert LEXICON.best_cover(counts[0]) == pytest.approx([1, 2 / 3, 0, 0])
    assert LEXICON.best_cover(counts[1]) == pytest.approx([1, 0, 0, 0])


phrases = st.lists(st.sampled_from(["red", "green", "blue", "pink"]), min_size=1, max_size=4)


@given(st.lists(phrases, min_size=1, max_size=5), phrases, phrases)
def test_mentions_equal_a_plain_search(names, first, second):
    words = first + second
    lexicon = Lexicon([Concept("", " ".join(name)) for name in names], np.ones(1, np.float32))
    expected = [
        (number, " ".join(run))
        for number, name in enumerate(names)
        for start in range(len(words))
        if sorted(run := words[start : start + len(name)]) == sorted(name)
    ]
    assert sorted(found(" ".join(words), lexicon)) == sorted(expected)
