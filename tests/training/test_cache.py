import pytest
import torch

from pico_ray.data.examples import example_records
from pico_ray.model.batch import Batch
from pico_ray.training import cache

TEXTS = [record["abstract"] for record in example_records(40, 5)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PICO_RAY_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "_PIECE_TOKENS", 100)
    return tmp_path / "states"


def attach(job, texts=TEXTS):
    examples = job.tagger.windower(texts)
    job.cache.attach(examples)
    return examples


@pytest.mark.parametrize("layers", [0, 1])
def test_cached_states_give_the_same_vectors(make_job, layers):
    job = make_job(trainable_layers=layers)
    cached, fresh = (Batch(examples, job.network.device) for examples in (attach(job), job.tagger.windower(TEXTS)))
    assert cached.states is not None
    torch.testing.assert_close(job.network.eval().encode(cached), job.network.encode(fresh), atol=5e-3, rtol=0)


def test_other_settings_and_orders_compute_nothing_again(make_job, monkeypatch):
    attach(make_job())
    job = make_job(dropout=0.6, seed=3, strategy="li")
    monkeypatch.setattr(job.network.encoder, "frozen", None)
    assert all(example.states is not None for example in attach(job, TEXTS[::-1]))


def test_other_weights_or_depths_do_not_share_states(make_job, make_encoder):
    jobs = (make_job(), make_job(encoder=make_encoder(seed=1)), make_job(trainable_layers=1))
    assert len({attach(job)[0].states.tobytes() for job in jobs}) == 3


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_file_that_is_empty_or_cut_short_is_computed_again(make_job, folder, kept):
    before = [example.states.tolist() for example in attach(make_job())]
    for path in folder.glob("*.npy"):
        path.write_bytes(path.read_bytes()[:kept])
    assert [example.states.tolist() for example in attach(make_job())] == before


@pytest.mark.parametrize("fault", ["full", "unusable"])
def test_training_goes_on_without_a_cache(make_job, train, folder, largest_file, capsys, fault):
    if fault == "unusable":
        folder.touch()  # Permissions would not hold root back.
    job = make_job(strategy="lis")
    with largest_file(1000):
        assert train(job).score > 0.3
    assert capsys.readouterr().err.count("Cannot write to the cache") == 1
    assert not list(folder.parent.rglob("*.npy"))


def test_the_cache_keeps_within_its_limit(make_job, folder):
    for texts in (TEXTS, [f"{text} again" for text in TEXTS]):
        examples = attach(make_job(cache_gigabytes=30e-6), texts)
        assert 0 < sum(path.stat().st_size for path in folder.glob("*.npy")) <= 30_000
        assert {example.states is None for example in examples} == {True, False}
