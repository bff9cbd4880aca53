"""Real Ray Train and DeepSpeed, on a tiny model."""

import contextlib
import threading

import psutil
import pytest
import ray
import torch

from pico_ray.data.examples import example_records
from pico_ray.errors import UserError
from pico_ray.runtime.placement import Plan
from pico_ray.runtime.storage import Storage
from pico_ray.training.calibration import calibrate
from pico_ray.training.checkpoints import Checkpoints
from pico_ray.training.events import Progress, Saved, Started
from pico_ray.training.loop import Stopped, train_here
from pico_ray.training.ray_train import group
from pico_ray.training.ray_train.group import train_on_workers

pytestmark = pytest.mark.usefixtures("ray_cluster")
# 49 of them are trained on, which neither 2 nor 3 divides, and the last batch has a single record.
ROWS = example_records(61, 1)
# Some batches then give one of the two heads nothing to learn from.
WITH_SPANS = [*ROWS, *example_records(6, 3, spans=True)]


def processes(title):
    return [process for process in psutil.Process().children(recursive=True) if title in process.name()]


def placement_groups():
    return [entry for entry in ray.util.placement_group_table().values() if entry["state"] != "REMOVED"]


@pytest.mark.parametrize(
    ("workers", "settings"),
    [
        (2, {"head": "paper", "strategy": "li", "zero_stage": 2, "accumulation": 2}),
        (2, {"head": "label", "trainable_layers": "all", "zero_stage": 3, "validation_fraction": 0.45}),
    ],
)
def test_a_run_moves_between_one_process_and_workers(make_job, tmp_path, workers, settings):
    rows = WITH_SPANS if settings["head"] == "label" else ROWS
    settings = settings | {"dropout": 0, "epochs": 1, "batch_size": 8, "learning_rate": 1e-3, "checkpoint_seconds": 0}

    def alone(checkpoints=None):
        job = make_job(rows, **settings)
        job.place(torch.device("cpu"))
        with contextlib.suppress(Stopped):
            return job, calibrate(job, train_here(job, lambda event: None, checkpoints)).result

    start, (unbroken, expected) = make_job(rows, **settings).network.learnt_weights(), alone()
    checkpoints, events = Checkpoints(Storage(str(tmp_path)), None, lambda: True), []
    alone(checkpoints), alone(checkpoints)
    checkpoints.stop_wanted = lambda: False
    together = make_job(rows, **settings)
    calibration = train_on_workers(Plan(workers), "test", tmp_path, together, events.append, checkpoints)
    result = calibration.result
    assert events[0].step == 2
    # Without their last checkpoint, one process does the workers' last batch again.
    (tmp_path / "checkpoint" / checkpoints.names()[-1]).unlink()
    assert checkpoints.latest().step == expected.step - 1

    for job in (together, alone(checkpoints)[0]):
        for name, weights in unbroken.network.learning_parameters():
            # Softmax ignores a key's bias, so its gradient is rounding error, which Adam blows up.
            if not name.endswith("key.bias"):
                difference = job.network.get_parameter(name) - weights
                assert difference.norm() <= 0.01 * (weights - start[name]).norm() + 1e-7, name
    assert result.score == pytest.approx(expected.score, abs=0.03)
    assert together.tagger.threshold == result.threshold and calibration.records
    assert (together.tagger.ranker is None) == (settings["head"] == "paper")
    assert {"loss", "tokens_per_second", "data_wait_share"} <= next(
        e for e in events if type(e) is Progress
    ).metrics.keys()


def test_a_group_that_dies_with_its_controller_is_replaced(make_job, tmp_path, monkeypatch, capfd):
    """The group takes every CPU, so a new one fits only if the dead one's placement group is given back."""
    job, events = make_job(ROWS, head="paper", epochs=40, patience=None, checkpoint_seconds=0), []
    whole_cluster = Plan(1, int(ray.cluster_resources()["CPU"]))

    def report(event):
        if type(event) is Saved and not any(type(earlier) is Saved for earlier in events):
            for process in processes("ray::TrainContr") + processes("ray::RayTrainW"):
                process.kill()
        events.append(event)

    held = []
    monkeypatch.setattr(group, "calibrate", lambda *given: (held.extend(placement_groups()), calibrate(*given))[1])
    train_on_workers(whole_cluster, "test", tmp_path, job, report, Checkpoints(Storage(str(tmp_path)), None))
    first, second = (event.step for event in events if type(event) is Started)
    assert first == 0 < second and events[-1].over
    assert "A worker was lost" in capfd.readouterr().err
    assert held == [], "the tagger is calibrated after the group has let go"


def test_a_stop_takes_a_checkpoint_and_frozen_layers_are_encoded_once(make_job, tmp_path):
    job, events = make_job(ROWS, epochs=2000, patience=None, batch_size=64), []
    frozen, log = job.network.encoder.frozen, tmp_path / "encoded"

    def counted(batch):
        with log.open("a") as file:
            file.write("x" * len(batch.examples))
        return frozen(batch)

    job.network.encoder.frozen = counted
    checkpoints = Checkpoints(Storage(str(tmp_path)), None, lambda: any(event.step >= 3 for event in events))
    log.touch()
    with pytest.raises(Stopped):
        train_on_workers(Plan(2), "test", tmp_path, job, events.append, checkpoints)
    assert 3 <= checkpoints.latest().step == events[-1].step < 2000
    assert len(log.read_text()) <= len(ROWS) + job.data.vocabulary.output_count


def test_workers_that_die_as_they_start_count_against_restarts(make_job, tmp_path, capfd):
    job, over = make_job(ROWS, restarts=1), threading.Event()

    def kill_on_sight():
        while not over.wait(0.05):
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in processes("ray::RayTrainW"):
                    process.kill()

    threading.Thread(target=kill_on_sight).start()
    try:
        with pytest.raises(UserError, match=r"lost 2 time\(s\) in a row, and restarts is 1"):
            train_on_workers(Plan(1), "test", tmp_path, job, print, Checkpoints(Storage(str(tmp_path)), None))
    finally:
        over.set()
    assert capfd.readouterr().err.count("A worker was lost: its process") == 2


@pytest.mark.parametrize(("moment", "losses"), [("on_start", 1), ("on_shutdown", 0)])
def test_a_kill_for_memory_as_the_group_starts_or_ends(make_job, tmp_path, monkeypatch, capfd, moment, losses):
    """A call to a worker that the memory monitor has killed may raise this, where Ray Train expects a dead actor."""
    killed, real = tmp_path / "killed", group.ForgivingTorchConfig().backend_cls

    class KilledGroup(list):
        def execute_async(self, *_, **__):
            killed.touch()
            raise ray.exceptions.OutOfMemoryError("1 worker(s) were killed due to the node running low on memory.")

        execute_single = execute_async

    def kill_once(backend, workers, config):
        getattr(real, moment)(backend, workers if killed.exists() else KilledGroup(), config)

    class Config(group.ForgivingTorchConfig):
        backend_cls = type("Backend", (real,), {moment: kill_once})

    monkeypatch.setattr(group, "ForgivingTorchConfig", Config)
    job, checkpoints = make_job(ROWS, head="paper", epochs=1), Checkpoints(Storage(str(tmp_path)), None)
    assert train_on_workers(Plan(1), "test", tmp_path, job, print, checkpoints).records and killed.exists()
    assert capfd.readouterr().err.count("A worker was lost: its node ran out of memory") == losses
    assert not placement_groups()


def test_a_workers_user_error_ends_the_run_without_a_restart(make_job, tmp_path, capfd):
    job = make_job(ROWS, head="paper", learning_rate=1e30, head_learning_rate=1e30)
    with pytest.raises(UserError, match=r"^The loss is no longer a number"):
        train_on_workers(Plan(1), "test", tmp_path, job, lambda event: None, Checkpoints(Storage(str(tmp_path)), None))
    assert "A worker was lost" not in capfd.readouterr().err and not placement_groups()


def test_the_wait_for_room_is_announced_and_ends(make_job, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("pico_ray.console._SECONDS_OF_SILENCE", 1)
    job, too_large = make_job(ROWS, wait_minutes=0.1), Plan(1, 10_000)
    with pytest.raises(UserError, match=r"no room for 1 worker\(s\) within wait_minutes \(0.1\)"):
        train_on_workers(too_large, "test", tmp_path, job, print, Checkpoints(Storage(str(tmp_path)), None))
    assert "Waiting for Ray to start 1 worker(s) (0:00:0" in capfd.readouterr().err
    assert not placement_groups()
