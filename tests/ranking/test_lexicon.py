import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pico_ray.ranking.lexicon import Lexicon
from pico_ray.ranking.stems import abbreviations, read_stems
from pico_ray.ranking.wording import _nested
from pico_ray.vocabulary import Concept

CONCEPTS = [
    Concept("0", "Diabetes Mellitus, Type 2", ("NIDDM",)),
    Concept("1", "Chronic Kidney Disease"),
    Concept("2", "Sjögren's Syndrome"),
    Concept("3", "of the"),
]
LEXICON = Lexicon(CONCEPTS)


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


@given(st.lists(st.tuples(st.integers(0, 8), st.integers(1, 4), st.integers(0, 1)), max_size=12))
def test_nested_mentions_equal_a_comparison_of_all_pairs(runs):
    starts, sizes, aspects = np.array(runs, np.int64).reshape(-1, 3).T
    expected = [any(c == k and a <= s and a + b >= s + n and b > n for a, b, c in runs) for s, n, k in runs]
    assert _nested(starts, starts + sizes, aspects).tolist() == expected


def test_the_work_on_a_repeated_abbreviation_grows_with_its_length_alone():
    def bytes_per_mention(repeats):
        found = LEXICON.mentions(read_stems("Chronic kidney disease (CKD). " + "CKD " * repeats))
        tracemalloc.start()
        nested = _nested(found.starts, found.ends, np.zeros_like(found.starts))
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert len(nested) > repeats and not nested.any()
        return size / len(nested)

    assert bytes_per_mention(25_000) < 1.2 * bytes_per_mention(2500) < 200


def test_cover_is_the_share_of_the_best_term():
    counts = LEXICON.stem_counts(read_stems("NIDDM\n\nDisease of a kidney"))
    assert LEXICON.best_cover(counts[0]) == pytest.approx([1, 2 / 3, 0, 0])
    assert LEXICON.best_cover(counts[1]) == pytest.approx([1, 0, 0, 0])


phrases = st.lists(st.sampled_from(["red", "green", "blue", "pink"]), min_size=1, max_size=4)


@given(st.lists(phrases, min_size=1, max_size=5), phrases, phrases)
def test_mentions_equal_a_plain_search(names, first, second):
    words = first + second
    lexicon = Lexicon([Concept("", " ".join(name)) for name in names])
    expected = [
        (number, " ".join(run))
        for number, name in enumerate(names)
        for start in range(len(words))
        if sorted(run := words[start : start + len(name)]) == sorted(name)
    ]
    assert sorted(found(" ".join(words), lexicon)) == sorted(expected)
