"""Stops, checkpoints and faults, in one process and without Ray."""

import errno
import json
import os
import re
import signal
from pathlib import Path

import pytest
import safetensors.torch
import torch
from mlflow import MlflowClient

import pico_ray
from pico_ray import console
from pico_ray.config import build_config
from pico_ray.data.examples import example_records
from pico_ray.errors import UserError
from pico_ray.records import parse_record
from pico_ray.runtime.output_dir import OutputDir
from pico_ray.runtime.storage import Storage
from pico_ray.training import checkpoints as store
from pico_ray.training import engines, loop, runs
from pico_ray.training.checkpoints import Checkpoints, State
from pico_ray.training.engines import Engine
from pico_ray.training.inputs import Inputs
from pico_ray.training.stream import Step

# Three batches an epoch, with dropout, noise and artificial batches.
RANDOM = {"head": "paper", "strategy": "li", "noise_fraction": 0.3, "epochs": 4, "batch_size": 16, "patience": 1}


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def before_update(monkeypatch, act):
    """Call `act(step)` before each update."""
    update = Engine.update
    monkeypatch.setattr(Engine, "update", lambda engine, step, *rest: (act(step), update(engine, step, *rest))[1])


@pytest.fixture
def finetune(encoder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(out="out", count=60, overwrite=False, validation=0, **settings):
        config = build_config(
            "finetune", {"encoder": encoder, "device": "cpu", "precision": "fp32"} | RANDOM | settings
        )
        records, held = ([parse_record(row) for row in example_records(*how)] for how in ((count, 1), (validation, 2)))
        with (folder := OutputDir(tmp_path / out, overwrite)).lock():
            runs.finetune(config, Inputs(records, held, []), folder)
        return pico_ray.load(tmp_path / out, "cpu").network.state_dict()

    return run


@pytest.fixture
def interrupted(finetune, monkeypatch):
    def run(at=5, number=signal.SIGTERM, **settings):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            before_update(
                patch, lambda step: (step.number, step.artificial) == (at, False) and signal.raise_signal(number)
            )
            finetune(**settings)

    return run


@pytest.mark.parametrize("settings", [RANDOM, {"epochs": 2, "batch_size": 16, "trainable_layers": 1}])
def test_a_run_that_stops_after_every_batch_is_the_unbroken_run(make_job, tmp_path, settings):
    def sitting(checkpoints, events):
        job = make_job(example_records(60, 1, spans="head" not in settings), **settings)
        job.place(torch.device("cpu"))
        return loop.train_here(job, events.append, checkpoints), job

    unbroken, broken = [], []
    expected, job = sitting(None, unbroken)
    last, checkpoints = job.network.learnt_weights(), Checkpoints(Storage(str(tmp_path)), None, lambda: True)
    for _ in range(unbroken[-1].step - 1):
        with pytest.raises(loop.Stopped):
            sitting(checkpoints, broken)
    assert len(os.listdir(tmp_path / "checkpoint")) == 2
    checkpoints.stop_wanted = lambda: False
    assert same(sitting(checkpoints, broken)[1].network.learnt_weights(), last)
    # Once training is over, its checkpoint gives the result without another update.
    best, _ = sitting(checkpoints, broken)
    assert same(best.weights, expected.weights)
    scores = [[(e.step, e.metrics) for e in events if type(e) is loop.Validation] for events in (unbroken, broken)]
    assert scores[0] == scores[1]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_takes_a_checkpoint_and_the_same_mlflow_run_goes_on(finetune, interrupted, tmp_path, capfd, number):
    settings = {"experiment": f"signal-{number}", "validate_every": 2}
    interrupted(number=number, **settings)
    assert pico_ray.load(tmp_path / "out/checkpoint").tag(["asthma"])
    assert same(finetune(accumulation=1, restarts=9, **settings), finetune("unbroken", validate_every=2))
    assert "checkpoint at batch 5 of 12" in capfd.readouterr().err
    assert not {"checkpoint", "unfinished.json"} & set(os.listdir(tmp_path / "out"))

    client = MlflowClient(os.environ["MLFLOW_TRACKING_URI"])
    (run,) = client.search_runs([client.get_experiment_by_name(settings["experiment"]).experiment_id])
    assert run.info.status == "FINISHED"
    rows = [json.loads(line) for line in (tmp_path / "out/metrics.jsonl").read_text().splitlines()]
    in_file = [(row["step"], row["validation_micro_f1"]) for row in rows if "validation_micro_f1" in row]
    assert [(m.step, m.value) for m in client.get_metric_history(run.info.run_id, "validation_micro_f1")] == in_file
    assert [step for step, _ in in_file][:4] == [2, 3, 4, 6]


def test_other_data_or_settings_are_refused_by_name(finetune, interrupted, tmp_path, capfd):
    interrupted()
    for change, message in [
        ({"dropout": 0.2, "seed": 3}, r"dropout was 0\.1 and is now 0\.2; seed was 0 and is now 3"),
        ({"count": 59}, "the training data changed"),
        ({"validation": 9}, "the validation data changed"),
        ({"storage": str(tmp_path / "elsewhere")}, "storage was unset and is now"),
    ]:
        with pytest.raises(UserError, match=message):
            finetune(**change)
    # --overwrite gives up another run, but not its own.
    interrupted(at=7, seed=3, overwrite=True)
    assert "Resuming" not in capfd.readouterr().err
    assert same(finetune(seed=3, overwrite=True), finetune("unbroken", seed=3))
    assert "checkpoint at batch 7" in capfd.readouterr().err


def test_storage_carries_a_run_whose_out_is_lost(finetune, interrupted, tmp_path, capfd):
    interrupted(storage="store")
    (tmp_path / "out").rename(tmp_path / "lost")
    (theirs,) = (tmp_path / "store").iterdir()
    assert same(finetune(storage="store"), finetune("unbroken"))
    said = capfd.readouterr().err
    assert "checkpoint at batch 5" in said and f"of the same run in {theirs}" in said


@pytest.mark.parametrize("other", [{}, {"count": 59}, {"seed": 3, "overwrite": True}])
def test_two_machines_with_one_out_path_leave_each_others_checkpoints(finetune, interrupted, tmp_path, capfd, other):
    interrupted(storage="store")
    (tmp_path / "out").rename(tmp_path / "first machine")
    finetune(storage="store", **other)
    assert ("Resuming" in capfd.readouterr().err) == (not other)
    (tmp_path / "out").rename(tmp_path / "second machine")
    (tmp_path / "first machine").rename(tmp_path / "out")
    assert same(finetune(storage="store"), finetune("unbroken"))
    assert "checkpoint at batch 5" in capfd.readouterr().err
    assert not os.listdir(tmp_path / "store")


def test_an_early_stop_is_announced(finetune, capfd):
    finetune(strategy="none", noise_fraction=0, learning_rate=0, head_learning_rate=0)
    assert "Stopped early, at batch 6 of 12: 1 validation(s) brought no gain" in capfd.readouterr().err


def test_progress_lines_show_epoch_and_loss(finetune, monkeypatch, capfd):
    monkeypatch.setattr(console, "_SECONDS_BETWEEN_LINES", 0)
    finetune(patience=None)
    assert re.search(r"Training: 9 of 12 batches, epoch 3\.00, loss \d", capfd.readouterr().err)


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b[:-9] + bytes([b[-9] ^ 1]) + b[-8:], lambda b: b""])
def test_a_damaged_checkpoint_is_passed_over(tmp_path, capfd, damage):
    checkpoints = Checkpoints(Storage(str(tmp_path)), None)
    for done in (8, 9, 10):
        checkpoints.save(State(done, engine={"weights/a": torch.full([4], done)}))
    newest = tmp_path / "checkpoint" / checkpoints.names()[-1]
    newest.write_bytes(damage(newest.read_bytes()))
    assert checkpoints.latest().engine["weights/a"].tolist() == [9] * 4
    assert f"{newest} is damaged" in capfd.readouterr().err
    checkpoints.save(State(11))
    assert [name[:15] for name in checkpoints.names()] == ["batch-000000009", "batch-000000011"]


def test_a_stored_checkpoint_opens_whole(make_job):
    """The file was written at format 1, and is never rebuilt."""
    state = Checkpoints(Storage(str(Path(__file__).parents[1] / "stored/run-1")), None).latest()
    assert (state.step, state.stale, state.skipped, state.over) == (7, 2, 1, False)
    assert (state.best.step, state.best.score, state.best.threshold) == (3, 0.5, 0.25)
    assert state.best.weights["head.bias"].tolist() == [4.0]
    assert {name: tensor.item() for name, tensor in state.engine.items()} == {
        f"{part}/head.bias": number for number, part in enumerate(["weights", "exp_avg", "exp_avg_sq", "step"])
    }
    with pytest.raises(UserError, match="of another model"):
        Engine(make_job().network, state.engine)


def test_a_checkpoint_of_a_later_format_is_refused_and_kept(tmp_path, monkeypatch):
    checkpoints = Checkpoints(Storage(str(tmp_path)), None)
    with monkeypatch.context() as patch:
        patch.setattr(store, "FORMAT", 2)
        checkpoints.save(State(1))
    with pytest.raises(UserError, match="needs a newer"):
        checkpoints.latest()
    assert checkpoints.names()


def test_checkpoints_are_spaced_by_what_they_cost(tmp_path, monkeypatch):
    now, checkpoints = [0.0], Checkpoints(Storage(str(tmp_path)), None)
    monkeypatch.setattr(store.time, "monotonic", lambda: now[0])
    monkeypatch.setattr(os, "fsync", lambda _: now.__setitem__(0, now[0] + 5))
    checkpoints.start_clock(1000)
    times = []
    while now[0] < 1200:
        now[0] += 1
        if checkpoints.due():
            times.append(now[0])
            checkpoints.save(State(len(times)))
    assert times == [30, 535, 1040]


def test_a_full_disk_leaves_the_last_checkpoint_good(finetune, tmp_path, monkeypatch, capfd):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"No space left on device.*last checkpoint"):
        before_update(patch, lambda step: step.number == 6 and patch.setattr(os, "fsync", full))
        finetune(checkpoint_seconds=0)
    assert len(os.listdir(tmp_path / "out/checkpoint")) == 2
    assert same(finetune(), finetune("unbroken"))
    assert "checkpoint at batch 5" in capfd.readouterr().err


@pytest.mark.parametrize(
    "poison", [lambda loss: loss * torch.nan, lambda loss: loss + torch.inf, lambda loss: loss + (0 * loss).sqrt()]
)
def test_an_update_that_is_not_finite_changes_nothing(make_job, poison):
    job = make_job(head="paper")
    engine, step = Engine(job.network), Step([job.examples_in_memory()[:4]], 4, False, 1)
    assert engine.update(step, 1.0).isfinite()
    before = {name: tensor.clone() for name, tensor in engine.state().items()}
    job.network.register_forward_hook(lambda module, inputs, loss: poison(loss))
    assert not engine.update(step, 1.0).isfinite()
    assert same(engine.state(), before)


def test_one_bad_batch_is_skipped_and_a_diverged_run_stops(finetune, tmp_path, monkeypatch, capfd):
    with monkeypatch.context() as patch:
        share = Engine._pass
        patch.setattr(Engine, "_pass", lambda *a: share(*a) * (torch.nan if a[2].number == 7 else 1))
        assert all(tensor.isfinite().all() for tensor in finetune("once").values())
    assert "Skipped 1 update" in capfd.readouterr().err
    with pytest.raises(UserError, match="lower learning_rate"):
        finetune(head_learning_rate=1e30, learning_rate=1e30, strategy="none", noise_fraction=0, checkpoint_seconds=0)
    files = list((tmp_path / "out/checkpoint").glob("batch-*"))
    assert files
    assert all(tensor.isfinite().all() for file in files for tensor in safetensors.torch.load_file(file).values())


def test_loss_scaling_leaves_the_update_alone_and_backs_off(make_job, monkeypatch):
    def engine(saved=None):
        job = make_job(head="paper", dropout=0)
        return Engine(job.network, saved), Step([job.examples_in_memory()[:4]], 4, False, 1)

    plain, step = engine()
    monkeypatch.setattr(engines, "compute_dtype", lambda *_: torch.float16)
    monkeypatch.setattr(engines, "_UPDATES_TO_DOUBLE_SCALE", 2)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # So that both engines have the same GELU.
    scaled, _ = engine()
    with scaled.network.head.bias.register_hook(lambda gradient: gradient * torch.inf):
        assert scaled.update(step, 1.0).isfinite()
    assert scaled.state()["scale"].tolist() == [512, 0]
    for _ in range(3):
        assert plain.update(step, 1.0) == scaled.update(step, 1.0)
    assert same(plain.network.learnt_weights(), scaled.network.learnt_weights())
    assert engine(scaled.state())[0].state()["scale"].tolist() == [1024, 3]


def test_running_out_of_memory_names_the_settings_and_blocks_no_others(finetune, monkeypatch):
    def exhaust(_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"Lower batch_size \(now 16\)"):
        before_update(patch, exhaust)
        finetune()
    assert finetune(batch_size=8, epochs=1)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_an_update_does_not_wait_for_the_gpu(make_job, precision):
    job = make_job(device="cuda", precision=precision, trainable_layers="all")
    job.place(torch.device("cuda"))
    engine, step = Engine(job.network), Step([job.examples_in_memory()[:8]], 8, False, 1)
    first = engine.update(step, 0.1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = [engine.update(step, 0.1, batches) for step, batches in loop._prepared([step] * 20, engine)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses[-1] < first
