"""MLflow. Only a command's own process writes to it, since SQLite wants one writer."""

import contextlib
import os
import shlex
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pico_ray.errors import UserError
from pico_ray.paths import results_folder

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")

from filelock import FileLock
from mlflow import MlflowClient, MlflowException
from mlflow.entities import Metric, Param, RunTag

# Without this tag, the UI opens on its pages for language-model traces.
_TRAINING = {"mlflow.experimentKind": "custom_model_development"}


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{results_folder() / 'mlflow.db'}"


def how_to_open() -> str:
    uri = tracking_uri()
    return (
        f"MLflow: {uri}"
        if uri.startswith("http")
        else f"Open MLflow with: mlflow ui --backend-store-uri {shlex.quote(uri)}"
    )


@dataclass(frozen=True)
class Run:
    client: MlflowClient
    experiment_id: str
    id: str

    def log(
        self, metrics: Mapping[str, float] = {}, step: int = 0, params: Mapping[str, Any] = {}, **tags: str
    ) -> None:
        now = int(time.time() * 1000)
        self.client.log_batch(
            self.id,
            [Metric(key, value, now, step) for key, value in metrics.items()],
            [Param(key, str(value)) for key, value in params.items()],
            [RunTag(key, value) for key, value in tags.items()],
        )

    def child(self, name: str) -> "Run":
        run = self.client.create_run(self.experiment_id, tags={"mlflow.parentRunId": self.id}, run_name=name)
        return Run(self.client, self.experiment_id, run.info.run_id)

    def end(self, state: str) -> None:
        """MLflow has no status for a pruned trial, so the `state` tag tells it from one that was interrupted."""
        self.log(state=state)
        self.client.set_terminated(self.id, {"finished": "FINISHED", "failed": "FAILED"}.get(state, "KILLED"))

    def end_unfinished_children(self) -> None:
        unfinished = f"tags.mlflow.parentRunId = '{self.id}' and attributes.status = 'RUNNING'"
        for run in self.client.search_runs([self.experiment_id], unfinished):
            Run(self.client, self.experiment_id, run.info.run_id).end("interrupted")


@contextlib.contextmanager
def start_run(experiment: str, name: str, resume: str | None = None) -> Iterator[Run]:
    """A run that ends in the state that the block does. It continues the run `resume`, if this store has it."""
    client, experiment_id = _open(experiment)
    if resume and client.search_runs([experiment_id], f"attributes.run_id = '{resume}'"):
        client.update_run(resume, "RUNNING")
        run = Run(client, experiment_id, resume)
        run.end_unfinished_children()
    else:
        run = Run(client, experiment_id, client.create_run(experiment_id, run_name=name).info.run_id)
    state = "interrupted"
    try:
        yield run
        state = "finished"
    except Exception:
        state = "failed"
        raise
    finally:
        run.end_unfinished_children()
        run.end(state)


def _open(experiment: str) -> tuple[MlflowClient, str]:
    uri, artifacts = tracking_uri(), None
    with contextlib.ExitStack() as stack:
        if uri.startswith("sqlite:///"):
            store = Path(uri.removeprefix("sqlite:///")).resolve()
            artifacts = (store.parent / "mlflow-artifacts").as_uri()
            # Commands that start together would each try to create the tables.
            stack.enter_context(FileLock(store.with_name(f".{store.name}.lock")))
        try:
            client = MlflowClient(uri)
            found = client.get_experiment_by_name(experiment)
            if found and found.lifecycle_stage != "active":
                raise UserError(
                    f"The MLflow experiment {experiment} was deleted; choose another with --set experiment=NAME."
                )
            return client, found.experiment_id if found else client.create_experiment(experiment, artifacts, _TRAINING)
        except MlflowException as error:
            raise UserError(f"MLflow cannot use MLFLOW_TRACKING_URI: {error.message.splitlines()[0]}") from None
