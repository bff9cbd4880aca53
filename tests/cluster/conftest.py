"""Servers and Ray clusters of a test's own. All of them stay on loopback."""

import contextlib
import os
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
import requests


@pytest.fixture
def wait_for():
    def wait(condition, seconds=600):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            with contextlib.suppress(requests.ConnectionError):
                if condition():
                    return
            time.sleep(0.2)
        raise TimeoutError

    return wait


@pytest.fixture
def ports():
    """Five that are free."""
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(5)]


@pytest.fixture
def environment(tmp_path):
    # With this file in its home, a head does not ask metadata addresses which cloud it is on.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    # The paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:
        yield {
            **{key: value for key, value in os.environ.items() if not key.upper().endswith("_PROXY")},
            "HOME": str(tmp_path),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "RAY_TMPDIR": short,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": os.urandom(32).hex(),
            "RAY_worker_niceness": "0",
            "RAY_process_group_cleanup_enabled": "0",
            "GLOO_SOCKET_IFNAME": "lo",
            "DO_NOT_TRACK": "1",
        }


@pytest.fixture
def start(tmp_path, environment):
    """Starts a process in a group of its own, all of which ends with the test."""
    processes = []

    def run(variables, *words, **streams):
        log = (tmp_path / f"process-{len(processes)}.log").open("w")
        options = {"env": environment | variables, "cwd": tmp_path, "process_group": 0, "stdout": log, "stderr": log}
        with log:
            processes.append(psutil.Popen([*map(str, words)], text=True, **options | streams))
        processes[-1].said = Path(log.name).read_text
        return processes[-1]

    yield run
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
