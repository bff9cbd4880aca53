import pytest

from pico_ray.training.artificial import LEAD_INS, artificial_texts, name_variants
from pico_ray.vocabulary import Concept, Vocabulary

NAMES = [("population", "Diabetes"), ("population", "Pain"), ("outcome", "Pain")]
VOCABULARY = Vocabulary([Concept(name, name, (), aspect) for aspect, name in NAMES], {"population": 2, "outcome": 1})
VARIANTS = {"Diabetes": (), "Pain": ("Hurting",)}
PEOPLE, OUTCOME = "The population of the trial consists of patients with", LEAD_INS["outcome"]


def with_aspects(people, outcome):
    texts = {f"{people} Diabetes": [0], f"{people} Pain": [1], f"{people} Hurting": [1]}
    return texts | {f"{outcome} Pain": [2], f"{outcome} Hurting": [2]}


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("none", {}),
        ("li", {"Diabetes": [0], "Pain": [1, 2]}),
        ("lis", {"Diabetes": [0], "Pain": [1, 2], "Hurting": [1, 2]}),
        ("lisa", with_aspects("Population", "Outcome")),
        ("lisaas", with_aspects(PEOPLE, OUTCOME)),
    ],
)
def test_inputs_and_targets(strategy, expected):
    assert artificial_texts(VOCABULARY, strategy, VARIANTS) == expected


def test_the_other_heads_are_trained_towards_zero(make_job):
    for example in make_job(strategy="lisa").artificial:
        assert len(example.labels) == 1
        assert example.aspects == ["population", "intervention", "outcome"]


def test_each_variant_replaces_one_word_from_wordnet():
    variants = name_variants("Finding Relating To Institutionalization")
    assert len(set(variants)) == 4
    for variant in variants:
        assert variant.endswith(" To Institutionalization")
        assert variant.startswith("Finding ") != (" Relating To " in variant)
    assert name_variants("Hypertension") == ("High blood pressure",)
    assert name_variants("Xqzt in A") == ()
