"""Joining a Ray cluster or starting a private one."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pico_ray.console import waiting
from pico_ray.errors import UserError
from pico_ray.runtime.paths import results_folder

_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"
_PRIVATE_RAY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this is what keeps Ray on loopback on Linux too.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_worker_niceness": "0",  # At Ray's default, any other busy program starves the workers.
    "RAY_process_group_cleanup_enabled": "0",  # Workers then stay in the process group that ends with the command.
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def is_given() -> bool:
    return os.environ.get("RAY_ADDRESS", "") not in ("", "local")


def in_job() -> bool:
    return _JOB_CONFIG in os.environ


def use_all_cores_in_a_job() -> None:
    """Undo the OMP_NUM_THREADS=1 of `ray up` and of Ray's supervisor, unless the job itself asks for it.

    It must come before torch and NumPy are imported.
    """
    if in_job() and "OMP_NUM_THREADS" not in os.environ[_JOB_CONFIG] and os.environ.get("OMP_NUM_THREADS") == "1":
        del os.environ["OMP_NUM_THREADS"]


@contextlib.contextmanager
def connect(workers: int | None = None) -> Iterator[None]:
    """Use the cluster that RAY_ADDRESS names, as it does in a job, or else a private Ray that ends with the block.

    In a job the block has another working folder, so the paths of inputs must be absolute by then.
    """
    private = not is_given()
    if private:
        os.environ.update(_PRIVATE_RAY)
    import ray
    import ray.data

    from pico_ray.runtime.ray_private.core import keep_data_within_limits

    on_terminate = signal.getsignal(signal.SIGTERM)
    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            if private:
                home = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
                with waiting("Starting Ray"):
                    _start_private(home, workers, stack.enter_context(_process_group()))
            else:
                # Where nodes share a machine, each that joins deletes a job's working folder and unpacks it again.
                results_folder().mkdir(exist_ok=True)
                stack.enter_context(contextlib.chdir(results_folder()))
                try:
                    ray.init(logging_level=logging.WARNING)
                except ConnectionError, ValueError, RuntimeError:
                    raise UserError(f"No Ray cluster answers at RAY_ADDRESS={os.environ['RAY_ADDRESS']}.") from None
            stack.callback(ray.shutdown)
            signal.signal(signal.SIGTERM, on_terminate)
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = False
        context.execution_options.preserve_order = True
        keep_data_within_limits()
        yield


@contextlib.contextmanager
def _process_group() -> Iterator[int | None]:
    """A new process group that is killed when the block ends, or this process, however that ends.

    Ray's agents would outlast a killed command by a minute. And a SIGTERM to the command's own group must spare the
    daemons until the workers have taken a checkpoint.
    """
    if sys.platform != "linux":
        yield None
        return
    with subprocess.Popen(
        ["/bin/sh", "-c", "read _; kill -s KILL 0"], stdin=subprocess.PIPE, process_group=0
    ) as leader:
        yield leader.pid


def _start_private(home: Path, workers: int | None, process_group: int | None) -> None:
    import ray

    from pico_ray.runtime.ray_private.core import available_cpus, local_daemons

    # Without this file in its home, a head asks three cloud metadata addresses which cloud it is on. It must not be
    # in the real home, where Tune would take it for an autoscaling cluster. So the daemons alone get another home.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    real_home, cores = str(Path.home()), available_cpus()
    os.environ["HOME"] = str(home)
    os.environ.setdefault("RAY_AUTH_TOKEN", os.urandom(32).hex())
    try:
        with local_daemons(process_group):
            ray.init(
                "local",
                num_cpus=max(cores, min(workers or 0, 2 * cores)),
                include_dashboard=False,
                logging_level=logging.WARNING,
                runtime_env={"env_vars": {"HOME": real_home}},
            )
    finally:
        os.environ["HOME"] = real_home


def this_node() -> dict[str, str]:
    """The label selector that keeps work on the command's node."""
    import ray

    return {"ray.io/node-id": ray.get_runtime_context().get_node_id()}


@contextlib.contextmanager
def user_errors() -> Iterator[None]:
    """Dig a UserError that was raised in another process out of Ray's wrappers."""
    try:
        yield
    except Exception as error:
        pending: list[Any] = [error]
        while pending:
            if type(cause := pending.pop()) is UserError:
                # Ray Data appends advice of its own.
                raise UserError(str(cause).splitlines()[0]) from None
            inner = [getattr(cause, name, None) for name in ("cause", "controller_failure", "__cause__")]
            pending += filter(None, inner)
        raise
