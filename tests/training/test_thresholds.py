import pytest

from pico_ray.data.examples import example_records
from pico_ray.training.validator import concept_scorer
from pico_ray.vocabulary import Concept


def test_searching_the_threshold_loses_neither_f1_nor_the_thresholds_per_aspect(make_job, train):
    default, searched = (make_job(example_records(80, 1), epochs=2) for _ in range(2))
    searched.searched_thresholds = [0.05 * step for step in range(1, 20)]
    before, after = train(default).metrics, train(searched).metrics
    assert all(after[name] >= before[name] for name in ("validation_micro_f1", "validation_macro_f1"))
    assert len(set(searched.tagger.aspect_thresholds.values())) > 1


@pytest.mark.parametrize("vary", [False, True])
def test_a_given_threshold_holds_for_all_unless_it_is_to_vary(make_job, train, vary):
    job = make_job(example_records(80, 1), epochs=2, threshold=0.6, vary_threshold=vary)
    train(job)
    assert job.tagger.threshold == 0.6
    assert sum(job.tagger.aspect_thresholds.values()) == pytest.approx(1.8 * vary, abs=0.01)


@pytest.mark.parametrize("listed", [False, True])
def test_a_label_that_only_validation_has_earns_nothing_unless_the_vocabulary_lists_it(make_job, listed):
    rows = [row | {"population": [f"Only {number}"]} for number, row in enumerate(example_records(20, 1))]
    concepts = [Concept(row["population"][0], row["population"][0]) for row in rows] if listed else []
    job = make_job(rows, concepts=concepts, head="paper", strategy="li", window=64)
    scored = {
        job.data.vocabulary.concepts[n].id for n in concept_scorer(job, job.data.validation)(job.tagger, 0).concepts
    }
    held = {record.labels["population"][0] for record in job.data.validation}
    assert len(held) == 4 and (held & scored) == (held if listed else set())
