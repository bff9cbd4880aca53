"""Real Ray Tune and MLflow, on a tiny model."""

import csv
import json
import os
import re
import signal
import subprocess
import sys

import pytest
from mlflow import MlflowClient

import pico_ray
from pico_ray.config import build_config, read_yaml
from pico_ray.data.examples import example_records
from pico_ray.errors import UserError
from pico_ray.records import parse_record
from pico_ray.runtime.output_dir import OutputDir
from pico_ray.runtime.paths import EXPERIMENTS_FILE
from pico_ray.training.inputs import Inputs
from pico_ray.tuning import sweep as sweeping
from pico_ray.tuning.experiments import experiments
from pico_ray.tuning.ledger import Ledger
from pico_ray.tuning.space import Space

pytestmark = pytest.mark.usefixtures("ray_cluster")
SERVE = "import json, sys, mlflow; print(json.dumps(mlflow.pyfunc.load_model(sys.argv[1]).predict(sys.argv[2:])))"


def inputs(count=80):
    return Inputs([parse_record(row) for row in example_records(count, 1)], [], [])


def test_a_sweep_survives_failure_and_interruption_and_logs_its_winner(encoder, tmp_path, monkeypatch, capfd):
    # The first rate is the default, the fourth learns nothing, and the last diverges.
    dimensions = {"head_learning_rate": {"grid": [0.01, 0.015, 0.02, 0.0, 1e30]}, "threshold": {"grid": [0.2, 0.4]}}
    config = {"encoder": encoder, "epochs": 10, "strategy": "li", "workers": 1, "experiment": "sweep", "patience": 99}
    config |= {"ranker": False}
    space, out = Space(search="grid", config=config, space=dimensions), tmp_path / "out"

    def run(data=None):
        with OutputDir(out).lock():
            sweeping.sweep(space, data or inputs(), OutputDir(out))

    def interrupt(ledger, trial):
        note(ledger, trial)
        if trial.epochs == 4:
            signal.raise_signal(signal.SIGTERM)

    note = Ledger.note
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Ledger, "note", interrupt)
        run()
    with pytest.raises(UserError, match="the training data changed"):
        run(inputs(79))
    # The second sitting ends between trials, and the third has finished ones to take into account.
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(space, "trials", 2)
        patch.setattr(sweeping, "_conclude", lambda *_: signal.default_int_handler(signal.SIGINT, None))
        run()
    assert re.search(r"Trial 1 goes on from its checkpoint at batch (9|1\d)", capfd.readouterr().err)
    run()
    assert not list(out.glob("trials/*/checkpoint"))

    with (out / "leaderboard.csv").open() as file:
        board = {float(row["head_learning_rate"]): row for row in csv.DictReader(file)}
    assert [board[rate]["state"] for rate in (0.02, 0.0, 1e30)] == ["finished", "pruned", "failed"]
    assert 5 < float(board[0.0]["epochs"]) < 10
    best = build_config("finetune", read_yaml(out / "best_config.yaml"))
    assert (best.head_learning_rate, best.threshold) in [(next(iter(board)), 0.2), (next(iter(board)), 0.4)]

    client = MlflowClient(os.environ["MLFLOW_TRACKING_URI"])
    runs = client.search_runs([client.get_experiment_by_name("sweep").experiment_id])
    (parent,) = (run for run in runs if "mlflow.parentRunId" not in run.data.tags)
    trials = {float(run.data.params["head_learning_rate"]): run for run in runs if run is not parent}
    assert len(runs) == 6
    assert {rate: run.data.tags["state"] for rate, run in trials.items()} == {
        rate: row["state"] for rate, row in board.items()
    }
    assert [trials[rate].info.status for rate in (0.02, 0.0, 1e30)] == ["FINISHED", "KILLED", "FAILED"]
    assert len(client.get_metric_history(trials[0.02].info.run_id, "validation_micro_f1")) == 10
    assert {"leaderboard.csv", "best_config.yaml", "plots"} <= {
        file.path for file in client.list_artifacts(parent.info.run_id)
    }
    assert parent.info.status == "FINISHED"

    texts = [record.text for record in inputs(3).records]
    served = subprocess.run(
        [sys.executable, "-c", SERVE, parent.data.tags["model_uri"], *texts],
        capture_output=True,
        text=True,
        cwd=tmp_path,
    )
    assert served.returncode == 0, served.stderr
    assert json.loads(served.stdout) == pico_ray.load(out).tag(texts)


def test_a_sweep_ranks_finished_taggers_and_is_no_worse_than_the_defaults(encoder, make_job, train, tmp_path):
    dimensions = {"head_learning_rate": {"choice": [0.0]}, "threshold": {"choice": [0.99]}}
    config = {"encoder": encoder, "epochs": 3, "precision": "fp32", "workers": 1}
    with OutputDir(tmp_path).lock():
        sweeping.sweep(Space(prune=False, config=config, space=dimensions), inputs(), OutputDir(tmp_path))
    with (tmp_path / "leaderboard.csv").open() as file:
        board = {float(row["head_learning_rate"]): float(row["micro_f1"]) for row in csv.DictReader(file)}
    default = train(make_job(example_records(80, 1), epochs=3))
    assert board.keys() == {0.0, 0.01} and board[0.01] == pytest.approx(default.score, abs=0.005)
    saved, again = pico_ray.load(tmp_path), make_job(example_records(80, 1), **read_yaml(tmp_path / "best_config.yaml"))
    assert train(again).score == pytest.approx(max(board.values()), abs=0.005)
    assert saved.aspect_thresholds == pytest.approx(again.tagger.aspect_thresholds, abs=0.01)
    assert len(saved.aspect_thresholds) == 3 and saved.threshold < 0.9


def test_experiments_report_resume_and_keep_their_trials(encoder, trained, tmp_path):
    out, test = tmp_path / "out", [parse_record(row) for row in example_records(20, 2)]

    def run(*rows, overwrite=False, **changes):
        settings = {"encoder": encoder, "epochs": 2, "workers": 1} | changes
        with (folder := OutputDir(out, overwrite)).claim(EXPERIMENTS_FILE):
            return experiments(settings, inputs(), test, str(trained), list(rows), 2, folder)

    def results():
        return {path: path.stat().st_mtime_ns for path in out.glob("trials/*/result.json")}

    run("BERT-MeSH", "LISAAS")
    first = results()
    with pytest.raises(UserError, match="epochs was 2 and is now 3"):
        run("BERT-MeSH", epochs=3)
    run("BERT-MeSH", "LISAAS", overwrite=True)
    report = run("BERT-MeSH", "LISAAS", "+Noise", accumulation=2)
    assert len(results()) == 6 and first.items() < results().items()
    assert report.count("| +Noise |") == 4
    assert "±" in report.splitlines()[-1]
    assert report.splitlines()[-1].endswith("] |")
    assert (out / "noise.png").stat().st_size
