from dataclasses import replace

import pytest
import torch

import pico_ray
from pico_ray.config import build_config
from pico_ray.data.examples import example_records
from pico_ray.errors import UserError
from pico_ray.evaluation.comparison import evaluate
from pico_ray.model.batch import Batch
from pico_ray.records import parse_record
from pico_ray.training import loop
from pico_ray.training.engines import Engine

TEST = [parse_record(row) for row in example_records(40, 2)]


@pytest.mark.parametrize(
    "settings",
    [
        {"head": "paper", "strategy": "li", "noise_fraction": 0.3},
        {"head": "dense"},
        {"head": "cnn", "epochs": 8, "learning_rate": 1e-3, "head_learning_rate": 1e-3},
        {"head": "label", "trainable_layers": "all", "epochs": 4},
    ],
    ids=lambda settings: settings["head"],
)
def test_each_head_learns_and_survives_saving(make_job, train, tmp_path, settings):
    job = make_job(
        example_records(200, 1),
        **{"learning_rate": 2e-3, "epochs": 30, "dropout": 0, "head_learning_rate": 5e-3} | settings,
    )
    train(job)
    texts = [record.text for record in TEST]
    tags = job.tagger.tag(texts)
    # Always giving the commonest labels scores about 0.3.
    assert evaluate(TEST, tags, [])["micro_f1"]["mean"] > 0.55
    job.tagger.save(tmp_path)
    loaded = pico_ray.load(tmp_path, "cpu", precision="fp32")
    for then, now in zip(tags, loaded.tag(texts), strict=True):
        assert now["concepts"] == [c | {"score": pytest.approx(c["score"], abs=1e-3)} for c in then["concepts"]]


@pytest.mark.parametrize(
    ("settings", "last_epoch"),
    [
        ({}, 3),
        ({"strategy": "li"}, 7),
        ({"warmup_fraction": 0.4}, 6),
        ({"patience": build_config("pretrain", {}).patience}, 10),
    ],
    ids=["patience", "artificial half", "warm-up", "default of pretrain"],
)
def test_when_a_run_that_only_gets_worse_stops(make_job, monkeypatch, settings, last_epoch):
    job, events = make_job(**{"head": "paper", "epochs": 10, "patience": 2, "batch_size": 48} | settings), []

    def ever_worse(done):
        return loop.Validation(done, {"validation_micro_f1": 1 / done}, 0.5)

    monkeypatch.setattr(loop, "validator", lambda job, engine: ever_worse)
    best = loop.train(job, Engine(job.network), job.stream(), job.examples_in_memory() * 10, events.append)
    assert (best.step, events[-1].step) == (1, last_epoch)


def test_a_fifth_is_held_out_and_copies_of_a_text_stay_together(make_job):
    rows = example_records(50, 1)
    data = make_job(rows + [row | {"id": row["id"] + "copy"} for row in rows], head="paper").data
    assert (len(data.validation), len(data.rows)) == (20, 80)
    assert len({record.text for record in data.validation}) == 10


def test_the_fingerprint_follows_the_data_and_not_the_seed(make_job):
    jobs = (make_job(), make_job(seed=1), make_job(example_records(59, 1)))
    first, reseeded, other = (job.data.fingerprint for job in jobs)
    assert first == reseeded != other


def test_a_member_learns_nothing_from_its_own_fold(make_job):
    job = make_job()
    job.place(torch.device("cpu"))
    example = job.examples_in_memory()[0]
    job.network(Batch([replace(example, fold=3)], job.network.device)).backward()
    assert job.network.head.bias.grad.flatten(1).any(1).tolist() == [True, True, True, False, True]


def test_given_validation_is_scored_as_evaluate_does_and_never_learnt(make_job, train):
    rows = [row | {"outcome": [*row["outcome"], "Only Here"]} for row in example_records(40, 2)]
    job = make_job(validation=rows, epochs=2)
    result, gold = train(job), [parse_record(row) for row in rows]
    assert "Only Here" not in {concept.id for concept in job.tagger.vocabulary.concepts}
    assert job.tagger.ranker and len(job.data.rows.sample()) == 60
    scores = evaluate(gold, job.tagger.tag(record.text for record in gold), [])
    assert result.score == pytest.approx(scores["micro_f1"]["mean"], abs=0.005)


def test_the_same_seed_gives_the_same_tagger(make_job, train):
    jobs = [make_job(epochs=1, strategy="li", noise_fraction=1) for _ in range(2)]
    assert train(jobs[0]).metrics == train(jobs[1]).metrics
    assert jobs[0].tagger.tag([TEST[0].text]) == jobs[1].tagger.tag([TEST[0].text])


def test_data_that_cannot_be_learnt_from_is_refused(make_job):
    with pytest.raises(UserError, match="too few"):
        make_job(example_records(1, 1))
    with pytest.raises(UserError, match="No training record has spans, or a label"):
        make_job([{"text": str(number), "mesh": []} for number in range(9)])


def test_labels_that_differ_only_in_case_are_pointed_out(make_job):
    rows = [*example_records(30, 1), {"text": "x", "intervention": ["placebo"]}]
    assert "'Placebo' and 'placebo'" in make_job(rows).data.summary()
