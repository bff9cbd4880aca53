"""MLflow. Only a command's own process writes to it, from one thread, so that training never waits for it."""

import contextlib
import json
import os
import shlex
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from pico_ray.console import say
from pico_ray.errors import UserError, redact
from pico_ray.runtime.files import write_json_lines
from pico_ray.runtime.outbox import Outbox
from pico_ray.runtime.paths import results_folder

os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")

from filelock import FileLock
from mlflow import MlflowClient, MlflowException
from mlflow.entities import Metric, Param, RunTag

# Without this tag, the UI opens on its pages for language-model traces.
_TRAINING = {"mlflow.experimentKind": "custom_model_development"}
_SECONDS_BETWEEN_BATCHES = 5


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{results_folder() / 'mlflow.db'}"


def how_to_open() -> str:
    uri = redact(tracking_uri())
    return (
        f"MLflow: {uri}"
        if uri.startswith("http")
        else f"Open MLflow with: mlflow ui --backend-store-uri {shlex.quote(uri)}"
    )


class Run:
    """Its methods return at once. Metrics also go to `file`, as JSON Lines."""

    def __init__(self, client: MlflowClient, experiment_id: str, id: str, outbox: Outbox, file: Path | None) -> None:
        self.client, self.experiment_id, self.id, self._outbox, self._file = client, experiment_id, id, outbox, file
        self._metrics: list[Metric] = []
        self._sent_at = 0.0
        self._had_params: set[str] = set()
        self._had_steps: dict[str, int] = {}

    def log(
        self, metrics: Mapping[str, float] = {}, step: int = 0, params: Mapping[str, Any] = {}, **tags: str
    ) -> None:
        row = {"step": step, "time": round(time.time(), 3), **metrics}
        if metrics and self._file:
            with self._file.open("a", encoding="utf-8") as file:
                file.write(json.dumps(row) + "\n")
        self._hold(row)
        if params or tags or time.monotonic() - self._sent_at > _SECONDS_BETWEEN_BATCHES:
            self._send(params, tags)

    def rewind(self, step: int) -> None:
        """Training goes on from `step`. The file drops what came later, and MLflow gets nothing that it has already."""
        self._send()
        self._outbox.send(self._read_back)
        if self._file and self._file.exists():
            rows = []
            for line in self._file.read_bytes().splitlines():
                with contextlib.suppress(ValueError):  # A kill may have cut it short.
                    row = json.loads(line)
                    if step and row["step"] <= step:
                        rows.append(row)
            write_json_lines(self._file, rows)
            for row in rows:
                self._hold(row)
            self._send()

    def attach(self, path: Path, folder: str | None = None) -> None:
        """Log a file, which must stay until the run ends."""
        self._outbox.send(lambda: self.client.log_artifact(self.id, str(path), folder))

    def attach_yaml(self, content: Any, name: str) -> None:
        text = redact(yaml.safe_dump(content, sort_keys=False))
        self._outbox.send(lambda: self.client.log_text(self.id, text, name))

    def call(self, function: Callable[[], Any]) -> None:
        """Any other use of MLflow, in its turn."""
        self._outbox.send(function)

    def flush(self) -> bool:
        """Wait for MLflow to have all that was logged. False if it is down."""
        self._send()
        return self._outbox.flush()

    def child(self, name: str, file: Path | None = None) -> Run:
        """The nested run of this name, which is made if there is none."""
        child = Run(self.client, self.experiment_id, "", self._outbox, file)

        def find() -> None:
            found = self._children(f"attributes.run_name = '{name}'")
            tags = {"mlflow.parentRunId": self.id}
            run = found[0] if found else self.client.create_run(self.experiment_id, tags=tags, run_name=name)
            child.id = run.info.run_id
            if found:
                self.client.update_run(child.id, "RUNNING")
                child._read_back()

        self._outbox.send(find)
        return child

    def end(self, state: str) -> None:
        """MLflow has no status for a pruned trial, so the `state` tag tells it from one that was interrupted."""

        def close(id: str, state: str) -> None:
            self.client.set_tag(id, "state", state)
            self.client.set_terminated(id, {"finished": "FINISHED", "failed": "FAILED"}.get(state, "KILLED"))

        def close_all() -> None:
            for child in self._children("attributes.status = 'RUNNING'"):
                close(child.info.run_id, "interrupted")
            close(self.id, state)

        self._send()
        self._outbox.send(close_all)

    def _children(self, condition: str) -> Any:
        return self.client.search_runs([self.experiment_id], f"tags.mlflow.parentRunId = '{self.id}' and {condition}")

    def _read_back(self) -> None:
        data = self.client.get_run(self.id).data
        self._had_params = set(data.params)
        self._had_steps = {
            key: max(m.step for m in self.client.get_metric_history(self.id, key)) for key in data.metrics
        }

    def _hold(self, row: Mapping[str, Any]) -> None:
        keys = row.keys() - {"step", "time"}
        self._metrics += [Metric(key, row[key], int(1000 * row["time"]), row["step"]) for key in keys]

    def _send(self, params: Mapping[str, Any] = {}, tags: Mapping[str, str] = {}) -> None:
        metrics, self._metrics, self._sent_at = self._metrics, [], time.monotonic()

        def send() -> None:
            self.client.log_batch(
                self.id,
                [metric for metric in metrics if metric.step > self._had_steps.get(metric.key, -1)],
                # A parameter cannot change, though a resumed run may have other resources.
                [Param(key, redact(str(value))) for key, value in params.items() if key not in self._had_params],
                [RunTag(key, redact(value)) for key, value in tags.items()],
            )

        if metrics or params or tags:
            self._outbox.send(send)


@contextlib.contextmanager
def start_run(experiment: str, name: str, resume: str | None = None, file: Path | None = None) -> Iterator[Run]:
    """A run that ends in the state that the block does. It continues the run `resume`, if this store has it."""
    with _store_lock() as artifacts:
        client = _client()
    outbox = Outbox(lambda: client.get_experiment_by_name(experiment))
    run = Run(client, "", resume or "", outbox, file)

    def begin() -> None:
        with _store_lock():
            found = client.get_experiment_by_name(experiment)
            if found and found.lifecycle_stage != "active":
                raise UserError(
                    f"The MLflow experiment {experiment} was deleted; choose another with --set experiment=NAME."
                )
            run.experiment_id = (
                found.experiment_id if found else client.create_experiment(experiment, artifacts, _TRAINING)
            )
        if resume and client.search_runs([run.experiment_id], f"attributes.run_id = '{resume}'"):
            client.update_run(resume, "RUNNING")
            run._read_back()
        else:
            run.id = client.create_run(run.experiment_id, run_name=name).info.run_id

    state = "interrupted"
    with contextlib.closing(outbox):
        try:
            begin()
        except MlflowException as error:
            # A store that has worked for this run is only out for a while.
            if not resume:
                raise _unusable(error) from None
            outbox.send(begin)
        try:
            yield run
            state = "finished"
        except Exception:
            state = "failed"
            raise
        finally:
            run.end(state)
            if not run.flush():
                say("MLflow did not get the last entries of this run." + (f" {file} has its metrics." if file else ""))


def _client() -> MlflowClient:
    try:
        return MlflowClient(tracking_uri())
    except MlflowException as error:
        raise _unusable(error) from None


def _unusable(error: MlflowException) -> UserError:
    return UserError(
        f"MLflow cannot use MLFLOW_TRACKING_URI={tracking_uri()}. Start the server or correct the URI; without it, "
        f"runs go to a local file. ({error.message.splitlines()[0][:300]})"
    )


@contextlib.contextmanager
def _store_lock() -> Iterator[str | None]:
    """Commands that start together would each try to create SQLite's tables. Yields where its artifacts go."""
    uri = tracking_uri()
    if not uri.startswith("sqlite:///"):
        yield None
        return
    store = Path(uri.removeprefix("sqlite:///")).resolve()
    with FileLock(store.with_name(f".{store.name}.lock")):
        yield (store.parent / "mlflow-artifacts").as_uri()
