import random

import pytest
from matplotlib.image import imread
from sklearn.metrics import precision_recall_curve

from pico_ray.evaluation.comparison import compare
from pico_ray.evaluation.plots import counts_by_band, draw_plots, precision_recall
from pico_ray.records import parse_record
from pico_ray.vocabulary import Concept


def outcomes(scores):
    return {"concepts": [{"aspect": "outcome", "id": id, "score": score} for id, score in scores.items()]}


def test_the_curve_is_scikit_learns_with_unscored_labels_as_misses():
    choose = random.Random(0)
    pairs = [(choose.random() < 0.4, round(choose.random(), 1)) for _ in range(200)]
    records = [parse_record({"text": "t", "outcome": ["a", "never"] * right}) for right, _ in pairs]
    precision, recall = precision_recall(compare(records, [outcomes({"a": score}) for _, score in pairs])["outcome"])
    expected = precision_recall_curve(*zip(*pairs, strict=True))
    assert precision == pytest.approx(expected[0][-2::-1])
    assert recall == pytest.approx(expected[1][-2::-1] / 2)


def test_labels_fall_in_the_band_of_their_training_count_and_are_drawn(tmp_path):
    records = [parse_record({"text": "t", "outcome": ["new", "rare", "common"], "population": ["never"]})]
    tags = [outcomes({"rare": 0.2, "common": 0.9, "wrong": 0.8})]
    concepts = [Concept(id, id, (), "outcome", count) for id, count in {"rare": 2, "wrong": 100, "common": 101}.items()]
    counts = counts_by_band(compare(records, tags, lambda *_: 0.5)["outcome"], "outcome", concepts)
    assert counts.tolist() == [[0, 0, 1], [0, 0, 1], [0, 0, 0], [0, 0, 0], [0, 1, 0], [1, 1, 1]]
    paths = draw_plots(records, tags, concepts, lambda *_: 0.5, tmp_path / "plots")
    assert [imread(path).std() > 0 for path in paths] == [True, True]
