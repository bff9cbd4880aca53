import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import precision_recall_fscore_support
from sklearn.preprocessing import MultiLabelBinarizer

from pico_ray.evaluation import comparison
from pico_ray.evaluation.comparison import calibration_error, evaluate
from pico_ray.evaluation.metrics import count_by_threshold, f1
from pico_ray.ranking.scores import Scores
from pico_ray.records import Record
from pico_ray.vocabulary import Concept, Vocabulary

LABELS = "abcdef"
CONCEPTS = [
    Concept(label, label, (), "outcome", count) for label, count in zip(LABELS, (0, 1, 5, 6, 9, 0), strict=True)
]
scores = st.dictionaries(st.sampled_from(LABELS), st.sampled_from([0.125, 0.25, 0.5, 0.75]))
rows = st.lists(st.tuples(st.none() | st.sets(st.sampled_from(LABELS)), scores), max_size=12).map(
    lambda r: [({"a"}, {}), *r]
)


def inputs(table):
    records = [Record("", "", {} if gold is None else {"outcome": list(gold)}, {}) for gold, _ in table]
    tags = [{"concepts": [{"aspect": "outcome", "id": k, "score": v} for k, v in found.items()]} for _, found in table]
    return records, tags


@pytest.fixture(scope="module", autouse=True)
def few_resamples():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(comparison, "RESAMPLES", 50)
        yield


@given(rows)
def test_measures_equal_scikit_learns(table):
    results = evaluate(*inputs(table), CONCEPTS, lambda *_: 0.25)
    binarise = MultiLabelBinarizer(classes=list(LABELS)).fit_transform
    gold = binarise([gold for gold, _ in table if gold is not None])
    found = binarise([[k for k, v in found.items() if v >= 0.25] for gold, found in table if gold is not None])
    for average, labels in (("micro", None), ("macro", np.flatnonzero(gold.any(0)))):
        expected = precision_recall_fscore_support(gold, found, average=average, labels=labels, zero_division=0)[:3]
        assert [results[f"{average}_{name}"]["outcome"] for name in ("precision", "recall", "f1")] == pytest.approx(
            expected
        )


@given(rows)
def test_one_set_of_scores_serves_every_threshold(table):
    records, tags = inputs(table)
    pairs = [(row, LABELS.index(k), 0, v) for row, (_, found) in enumerate(table) for k, v in found.items()]
    *indices, values = np.array(pairs).reshape(-1, 4).T
    found = Scores(*(column.astype(int) for column in indices), values, np.zeros((len(pairs), 2)))
    thresholds = [0.1, 0.25, 0.6, 0.9]
    counts = count_by_threshold(found, records, Vocabulary(CONCEPTS, {"outcome": 6}), thresholds)
    assert f1(counts[0]) == pytest.approx(
        [evaluate(records, tags, [], lambda *_, t=t: t)["micro_f1"]["mean"] for t in thresholds]
    )


def test_bands_labels_and_intervals():
    results = evaluate(*inputs([({"a", "b", "d"}, {"b": 1, "c": 1, "d": 1}), ({"d"}, {})] * 20), CONCEPTS)
    bands = [results[f"micro_f1_{band}"]["outcome"] for band in ("unseen", "1_to_5", "over_5")]
    assert bands == pytest.approx([0, 2 / 3, 2 / 3])
    first = results["labels"][0]
    assert (first["id"], first["training_count"], first["precision"], first["recall"]) == ("d", 6, 1, 0.5)
    low, high = results["micro_f1_interval"]["mean"]
    assert low < results["micro_f1"]["mean"] < high


def test_calibration_error():
    assert calibration_error([(0.75, True)] * 3 + [(0.75, False), (0.05, True)]) == pytest.approx(0)
    assert calibration_error([(0.95, False), (0.25, True)]) == pytest.approx(0.85)
