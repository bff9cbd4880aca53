"""Whether every node can reach what a run needs. It is asked at start-up, before any time is spent."""

import contextlib
import os
from collections.abc import Callable, Iterable
from typing import Any

import requests

from pico_ray.errors import UserError
from pico_ray.runtime import cluster
from pico_ray.runtime.storage import Storage

_PROBE = ".probe"
_ANSWER_SECONDS = 300
STORAGE_FIX = (
    "Mount --out on every node, or give --set storage=s3://BUCKET/FOLDER, with its endpoint and credentials in "
    "each node's environment."
)
_TRACKING_FIX = (
    "Start `mlflow server --host 0.0.0.0 --allowed-hosts HOST:PORT` and give an address that every node can reach, "
    "or unset MLFLOW_TRACKING_URI to use a local file."
)


def check_storage(storage: Storage, fix: str = STORAGE_FIX) -> None:
    token = os.urandom(16)

    def problem() -> str | None:
        try:
            if storage.read(_PROBE) != token:
                return f"{storage} is another folder there than on the command's node."
            storage.write(_PROBE, token)
        except UserError as error:
            return str(error)
        return None

    try:
        storage.write(_PROBE, token)
    except UserError as error:
        raise UserError(f"{error} Check that it exists, and its endpoint and credentials.") from None
    try:
        _refuse(_on_other_nodes(problem), fix)
    finally:
        storage.remove(_PROBE)


def check_tracking(uri: str) -> None:
    """Only a server is tried: the command alone writes to a database."""

    def problem() -> str | None:
        try:
            # Not /health, which answers whatever the host name.
            reply = requests.get(f"{uri.rstrip('/')}/api/2.0/mlflow/experiments/search?max_results=1", timeout=10)
        except requests.exceptions.SSLError:
            return None  # It answered, and MLflow has its own settings for certificates.
        except requests.RequestException as error:
            return f"MLFLOW_TRACKING_URI={uri} does not answer ({type(error).__name__})."
        if reply.status_code == 403 and "Host header" in reply.text:
            return f"MLFLOW_TRACKING_URI={uri} refuses that host name."
        return None

    if uri.startswith(("http://", "https://")):
        if here := problem():
            raise UserError(f"{here} {_TRACKING_FIX}")
        _refuse(_on_other_nodes(problem), _TRACKING_FIX)


def only_here(paths: Iterable[str]) -> bool:
    """Whether tasks that need these files must stay on this node. Without another node to ask, they must."""
    import ray

    if not (paths := list(paths)) or not cluster.is_given():
        return False
    answers = _on_other_nodes(lambda: all(map(os.path.exists, paths)))
    if answers and all(answers.values()):
        return False
    here = ray.get_runtime_context().get_node_id()
    if not any(node["NodeID"] == here and node["Resources"].get("CPU") for node in ray.nodes()):
        raise UserError("Only this node has the data or --out, and it gives Ray no CPU. Mount them on every node.")
    return True


def _refuse(problems: dict[str, str | None], fix: str) -> None:
    for node, problem in problems.items():
        if problem:
            raise UserError(f"On the node {node}: {problem} {fix}")


def _on_other_nodes(function: Callable[[], Any]) -> dict[str, Any]:
    if not cluster.is_given():
        return {}
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    if not ray.is_initialized():
        return {}
    here, task = ray.get_runtime_context().get_node_id(), ray.remote(num_cpus=0, max_retries=0)(function)
    calls = {}
    for node in ray.nodes():
        if node["Alive"] and node["NodeID"] != here:
            # Unlike a label selector, this fails at once if the node has gone.
            placed = task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False))
            calls[f"{node['NodeManagerAddress']} ({node['NodeID'][:8]})"] = placed.remote()
    answers = {}
    for node, call in calls.items():
        # A node that is just being taken away has no say.
        with contextlib.suppress(ray.exceptions.RayError):
            answers[node] = ray.get(call, timeout=_ANSWER_SECONDS)
    return answers
