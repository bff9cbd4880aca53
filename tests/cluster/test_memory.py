"""Ray's memory monitor, on a private Ray whose limit is set a little above what is in use."""

import sys

import psutil
import pytest
from ray._common.utils import get_system_memory
from ray._private.utils import get_used_memory

import pico_ray
from pico_ray.data.examples import example_records

ROOM = 6 * 10**9


def test_a_run_outlives_a_shortage_of_memory_and_names_it(start, wait_for, write, encoder, tmp_path):
    limit = get_used_memory() + ROOM
    if limit + 2 * 10**9 > get_system_memory():
        pytest.skip("the machine would really run out")
    out = tmp_path / "out"
    run = start(
        {"RAY_memory_usage_threshold": str(limit / get_system_memory())},
        *(sys.executable, "-m", "pico_ray", "pretrain", "--data", write("mesh.jsonl", example_records(400, 0, True))),
        *("--encoder", encoder, "--out", out, "--set", "batch_size=1", "--set", "checkpoint_seconds=0.2"),
    )
    wait_for(lambda: any(out.glob("checkpoint/batch-*")) or run.poll() is not None)
    (worker,) = (process for process in run.children(recursive=True) if process.name().startswith("ray::RayTrainW"))
    worker.suspend()  # So that it cannot finish first.
    ballast = b"x" * (limit + 10**9 - get_used_memory())
    assert not psutil.wait_procs([worker], 60)[1]
    del ballast
    assert run.wait(300) == 0, run.said()
    assert "A worker was lost: its node ran out of memory" in run.said() and "Resuming from" in run.said()
    assert pico_ray.load(out).tag(["asthma"])
