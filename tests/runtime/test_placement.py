"""Plans, for clusters that are only described. test_autoscaling.py has a real one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import ray
import torch

from pico_ray.config import Config
from pico_ray.errors import UserError
from pico_ray.runtime import hardware, placement
from pico_ray.runtime.placement import Capacity, Plan

HEAD = {"CPU": 16.0, "node:__internal_head__": 1.0}


@pytest.fixture
def offered(monkeypatch, tmp_path):
    """What a job sees on a head that has this launcher file, and no other node yet."""

    def capacity(launcher):
        (tmp_path / "ray_bootstrap_config.yaml").write_text(launcher)
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("RAY_ADDRESS", "auto")
        monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": HEAD}])
        return placement.capacity()

    return capacity


@pytest.mark.parametrize(
    ("settings", "wanted", "expected"),
    [
        ({}, 1, Plan(1, 1, 1.0)),
        ({}, None, Plan(16, 1, 1.0)),
        ({"gpus_per_worker": 0.25}, None, Plan(64, 1, 0.25)),
        ({"device": "cpu"}, 4, Plan(4, 32)),
        ({"device": "cpu"}, 9, Plan(9, 16)),
        ({"device": "cpu"}, None, Plan(144, 1)),
    ],
)
def test_the_shipped_cluster_counts_the_nodes_that_it_may_start(offered, settings, wanted, expected):
    shipped = offered((Path(__file__).parents[2] / "cluster.yaml").read_text())
    assert placement.plan(Config(**settings), shipped, wanted) == expected
    with pytest.raises(UserError, match=r"17 worker\(s\) need a CPU and 1 GPU each, .* 336 CPUs and 16 GPUs"):
        placement.plan(Config(), shipped, 17)


def test_the_limit_on_all_workers_counts(offered):
    types = "{a: {resources: {CPU: 4}, max_workers: 3}, b: {resources: {CPU: 8}, max_workers: 1}}"
    assert offered(f"{{max_workers: 2, available_node_types: {types}}}").room() == 16 + 8 + 4


def test_a_request_waits_where_the_node_types_are_unknown_and_is_refused_on_one_machine(offered):
    assert placement.plan(Config(device="cuda"), offered("{}"), 8) == Plan(8, 1, 1.0)
    assert placement.plan(Config(), offered("{}"), 40) == Plan(40)
    assert placement.plan(Config(), offered("{}"), None) == Plan(16)
    with pytest.raises(UserError, match="at most 16 CPUs and 0 GPUs"):
        placement.plan(Config(device="cuda"), Capacity([HEAD]), 1)


@pytest.mark.parametrize(
    ("gpu", "remedy"),
    [
        ("Tesla V100-SXM2-16GB, 7.0, 580.65.06", r"Run `pip install torch==2\.14\.1\+cu126 --index-url \S+/cu126`"),
        ("NVIDIA L40S, 8.9, 550.144.03", r"with driver 550.144.03. Run `pip install torch==\S+cu126"),
        ("NVIDIA L40S, 8.9, 580.65.06", r"Run `pip install torch==\S+cu132"),
        ("NVIDIA B200, 10.0, 570.86.15", r"Install driver 580 or later, and run `pip install torch==\S+cu132"),
    ],
)
def test_a_gpu_that_torch_cannot_use_stops_training_and_names_the_wheel(monkeypatch, tmp_path, gpu, remedy):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{gpu}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    # A build without kernels for the first of these calls it available.
    monkeypatch.setattr(torch.cuda, "is_available", lambda: "V100" in gpu)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "compute_120"])
    with pytest.raises(UserError, match=remedy):
        hardware.choose_device("auto", insist=True)
    assert hardware.choose_device("auto").type == hardware.choose_device("cpu", insist=True).type == "cpu"


@pytest.mark.parametrize(("variables", "threads"), [("{}", "None"), ('{"OMP_NUM_THREADS": "1"}', "1")])
def test_a_job_uses_its_nodes_cores_unless_it_asks_for_one(variables, threads):
    script = """
import atexit, os, sys
from pico_ray.cli import main
assert not {"numpy", "torch"} & set(sys.modules)
atexit.register(lambda: print(os.environ.get("OMP_NUM_THREADS")))
main("--version")
"""
    job = {"OMP_NUM_THREADS": "1", "RAY_JOB_CONFIG_JSON_ENV_VAR": f'{{"runtime_env": {{"env_vars": {variables}}}}}'}
    printed = subprocess.check_output([sys.executable, "-c", script], env=os.environ | job, text=True)
    assert printed.split()[-1] == threads


def test_what_a_reservation_held_is_seen_to_be_free_as_soon_as_it_ends(ray_cluster):
    """Otherwise the next request finds the nodes full, and the autoscaler starts one too many."""
    for _ in range(3):
        with placement.reserving([{"CPU": 1}]) as group:
            while f"CPU_group_{group.id.hex()}" not in ray.available_resources():
                assert group.wait(60)
        assert f"CPU_group_{group.id.hex()}" not in ray.available_resources()
