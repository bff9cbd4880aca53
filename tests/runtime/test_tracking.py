import json
import logging
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlflow import MlflowClient, MlflowException
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

from pico_ray.console import noise_to, say
from pico_ray.errors import UserError, redact
from pico_ray.runtime import preflight
from pico_ray.runtime.tracking import how_to_open, start_run, tracking_uri


@pytest.fixture
def outage(monkeypatch):
    """The store fails while this list holds anything."""
    down = []

    def failing(method):
        def call(*arguments, **keywords):
            if down:
                raise MlflowException("Connection refused")
            return method(*arguments, **keywords)

        return call

    for name in ("log_batch", "get_experiment_by_name", "get_run", "create_run", "search_runs", "_search_runs"):
        monkeypatch.setattr(SqlAlchemyStore, name, failing(getattr(SqlAlchemyStore, name)))
    return down


def history(run):
    return [(metric.step, metric.value) for metric in MlflowClient(tracking_uri()).get_metric_history(run.id, "loss")]


def test_an_outage_delays_entries_and_loses_none(outage, capfd):
    with start_run("outage", "run") as run:
        outage.append(True)
        child = run.child("trial 1")
        for step in (1, 2):
            run.log({"loss": step / 10}, step), child.log({"loss": 1.0}, step)
        child.end("finished")
        assert not run.flush()
        outage.clear()
    assert history(run) == [(1, 0.1), (2, 0.2)]
    assert len(history(child)) == 2
    assert "does not answer" in capfd.readouterr().err


def test_a_resumed_run_sends_what_an_outage_kept_back_and_repeats_nothing(outage, tmp_path, capfd):
    file = tmp_path / "metrics.jsonl"
    with start_run("outage", "run", file=file) as first:
        first.log({"loss": 0.1}, 1, {"workers": 2})
        assert first.flush()
        outage.append(True)
        first.log({"loss": 0.2}, 2), first.log({"loss": 0.9}, 3)
    assert f"{file} has its metrics" in capfd.readouterr().err
    file.write_text(file.read_text() + '{"step": 2, "ti')
    with start_run("outage", "run", first.id, file) as run:
        run.log(params={"workers": 1})
        run.rewind(2)
        run.log({"loss": 0.3}, 3)
        outage.clear()
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    assert history(first) == [(row["step"], row["loss"]) for row in rows] == [(1, 0.1), (2, 0.2), (3, 0.3)]
    assert "refused an entry" not in capfd.readouterr().err


def test_an_entry_that_mlflow_refuses_holds_up_no_other(capfd):
    with start_run("outage", "run") as run:
        run.log(params={"not*a*name": 1})
        run.log({"loss": 0.5}, 1)
    assert history(run) == [(1, 0.5)]
    assert "MLflow refused an entry" in capfd.readouterr().err


def test_credentials_reach_neither_messages_nor_the_log(tmp_path, monkeypatch, capfd):
    with socket.socket() as closed, noise_to(tmp_path / "log"):
        closed.bind(("127.0.0.1", 0))
        uri = "http://ann:hunter2@{}:{}".format(*closed.getsockname())
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        with pytest.raises(UserError, match="does not answer") as refusal:
            preflight.check_tracking(uri)
        say(how_to_open())
        library = logging.getLogger("library")
        monkeypatch.setattr(library, "handlers", [logging.FileHandler(tmp_path / "log")])
        library.error("Retrying %s", uri, exc_info=ValueError(uri))
    for text in (str(refusal.value), capfd.readouterr().err, (tmp_path / "log").read_text()):
        assert "http://***@127.0.0.1" in text
        assert "hunter2" not in text


@given(
    st.text("XYZ019/+=@:%", min_size=1),
    st.sampled_from(
        [
            "s3://key:{}@bucket/a",
            "postgresql://ann:{}@db:5432/a",
            "s3://bucket/a?region=b&secret_key={}",
            "mysql://db/a?user=ann&passwd={}&charset=utf8",
            "mssql+pyodbc:///?odbc_connect=UID%3Dann%3BPWD%3D{}",
            "mssql+pyodbc:///?odbc_connect=DRIVER=SQL Server;UID=ann;PWD={}",
        ]
    ),
)
def test_any_secret_is_hidden(secret, uri):
    assert redact(f"Cannot open {uri.format(secret)} now") == redact(f"Cannot open {uri.format('other')} now")
    assert "other" not in redact(uri.format("other"))
    assert redact(plain := "s3://bucket/a@b?region=c, sqlite:////a/b.db, ann@example.org") == plain
