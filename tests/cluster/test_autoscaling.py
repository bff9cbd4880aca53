"""Submitted jobs under Ray's own autoscaler. Its nodes are processes on this machine, and their GPUs are pretended."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import requests
import torch
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FAKE_HEAD_NODE_TYPE

import pico_ray
from pico_ray.data.examples import example_records

ROOT = Path(__file__).parents[2]
# Each line of input adds a second node, or takes it away.
NODE_ON_DEMAND = """
import sys
from ray.cluster_utils import Cluster
cluster, second = Cluster(), None
cluster.add_node(num_cpus=1, temp_dir=f"{sys.argv[1]}/ray", include_dashboard=False)
for _ in sys.stdin:
    second = cluster.remove_node(second, allow_graceful=False) if second else cluster.add_node(num_cpus=1)
    print("READY", cluster.address, flush=True)
"""


def launcher_file(port, worker):
    """As `ray up` leaves it on the head, with every default filled in."""
    steps = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
    return {
        "cluster_name": "test",
        "max_workers": 4,
        "upscaling_speed": 4.0,
        "idle_timeout_minutes": 60,
        "provider": {
            "type": "external",
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "gcs_address": f"127.0.0.1:{port}",
            "head_node_id": FAKE_HEAD_NODE_ID,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
            "launch_multiple": True,
        },
        "head_node_type": FAKE_HEAD_NODE_TYPE,
        "available_node_types": {
            FAKE_HEAD_NODE_TYPE: {"resources": {"CPU": 1}, "node_config": {}, "max_workers": 0},
            "worker": {"resources": worker | {"object_store_memory": 10**8}, "node_config": {}, "max_workers": 4},
        },
        **{"auth": {}, "docker": {}, "file_mounts": {}, "file_mounts_sync_continuously": False},
        **{"cluster_synced_files": [], "rsync_exclude": [], "rsync_filter": []},
        **{f"{step}_commands": [] for step in steps},
    }


@pytest.fixture
def autoscaling(start, environment, ports, wait_for, tmp_path):
    """Starts a head with one CPU, to which the autoscaler may add four workers with these resources."""
    port, dashboard, agent, *_ = ports
    address, token = f"http://127.0.0.1:{dashboard}", {"Authorization": f"Bearer {environment['RAY_AUTH_TOKEN']}"}

    def ask(path):
        return requests.get(f"{address}/api/{path}", headers=token, timeout=60).json()

    def nodes():
        return [node for node in ask("v0/nodes")["data"]["result"]["result"] if node["state"] == "ALIVE"]

    def submit(script, *words, fails=False):
        command = ("ray", "job", "submit", "--address", address, "--working-dir", ROOT, "--", "python")
        job = start({}, *command, f"jobs/{script}.py", *words)
        assert (job.wait(600) != 0) == fails, job.said()
        assert "Traceback" not in job.said()
        return job.said()

    def launch(**worker):
        config = tmp_path / "ray_bootstrap_config.yaml"
        config.write_text(json.dumps(launcher_file(port, worker)))
        variables = {
            "RAY_FAKE_CLUSTER": "1",
            "RAY_enable_autoscaler_v2": "1",
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
            "RAY_NODE_TYPE_NAME": FAKE_HEAD_NODE_TYPE,
            "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_NODE_ID,
            "PYTHONUNBUFFERED": "1",
        }
        head = start(
            variables,
            *("ray", "start", "--head", "--block", "--num-cpus", 1, "--num-gpus", 0, "--autoscaling-config", config),
            *("--port", port, "--dashboard-port", dashboard, "--dashboard-agent-listen-port", agent),
            *("--object-store-memory", 2 * 10**8),
        )
        wait_for(lambda: "Ray runtime started" in head.said() or head.poll() is not None)
        wait_for(lambda: requests.get(f"http://127.0.0.1:{agent}/api/local_raylet_healthz").ok, 120)
        return SimpleNamespace(submit=submit, nodes=nodes, ask=ask)

    return launch


def test_each_command_that_needs_more_than_there_is_grows_the_cluster(autoscaling, write, encoder, tmp_path):
    cluster, out = autoscaling(CPU=1), tmp_path / "mesh"
    data = write("mesh.jsonl", example_records(1100, 0, mesh=True))
    said = cluster.submit("pretrain", "--data", data, "--encoder", encoder, "--out", out, "--workers", 2)
    assert len(cluster.nodes()) == 2 and "Waiting for the cluster to have room for 2 worker(s)" in said
    assert pico_ray.load(out).tag(["A trial of metformin in people with asthma"])[0]["concepts"]
    (run,) = cluster.ask("train/v2/runs/v1")["train_runs"]
    assert (run["name"], run["status"]) == ("pretrain mesh", "FINISHED")
    assert len({worker["node_id"] for worker in run["attempts"][0]["workers"]}) == 2

    space = write("space.yaml", [{"search": "grid", "space": {"dropout": {"grid": [0.1]}}, "config": {"epochs": 1}}])
    train = write("train.jsonl", example_records(60, 1))
    cluster.submit("sweep", "--train", train, "--space", space, "--encoder", out, "--out", "sweep", "--workers", 3)
    assert len(cluster.nodes()) == 3
    cluster.submit("tag", out, data, "--out", tmp_path / "tagged.jsonl", "--workers", 4)
    assert len(cluster.nodes()) == 4
    assert "Kept 1,100 records" in cluster.submit("prepare", data, "--out", tmp_path / "corpus", "--workers", 5)
    assert len(cluster.nodes()) == 5

    assert "at most 5 CPUs and 0 GPUs" in cluster.submit("smoke", "--out", tmp_path / "smoke", fails=True)


def test_a_run_goes_on_without_a_lost_node_and_grows_back_when_there_is_one_again(
    start, environment, ports, wait_for, write, encoder, tmp_path
):
    short, out = environment["RAY_TMPDIR"], tmp_path / "out"
    environment |= {"RAY_health_check_period_ms": "1000", "PYTHONUNBUFFERED": "1"}
    nodes = start({}, sys.executable, "-c", NODE_ON_DEMAND, short, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def toggle_node():
        print(file=nodes.stdin, flush=True)
        return next(line for line in nodes.stdout if line.startswith("READY")).split()[1]

    data = write("mesh.jsonl", example_records(400, 0, mesh=True))
    job = start(
        {"RAY_ADDRESS": toggle_node()},
        *(sys.executable, "-m", "pico_ray", "pretrain", "--data", data, "--encoder", encoder, "--out", out),
        *("--workers", 2, "--epochs", 1000, "--set", "checkpoint_seconds=1"),
    )

    def checkpoints():
        return set(out.glob("checkpoint/batch-*.safetensors"))

    def wait_for_a_checkpoint_after(words):
        wait_for(lambda: words in job.said() or job.poll() is not None)
        earlier = checkpoints()
        wait_for(lambda: checkpoints() - earlier or job.poll() is not None)
        assert job.poll() is None, job.said()

    wait_for_a_checkpoint_after("Training on")
    toggle_node()
    wait_for_a_checkpoint_after("Using 1 worker(s) of 2")
    toggle_node()
    wait_for_a_checkpoint_after("Using 2 worker(s) of 2")
    assert job.said().count("Resuming from the checkpoint") == 2 and job.said().count("A worker was lost") == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="its GPUs must be of no use")
def test_a_default_job_asks_for_a_gpu_node_and_does_not_train_on_the_head(autoscaling, write, tmp_path):
    cluster, data = autoscaling(CPU=2, GPU=1), write("mesh.jsonl", example_records(60, 0, mesh=True))
    for command, option in (("pretrain", "--data"), ("finetune", "--train")):
        said = cluster.submit(command, option, data, "--out", tmp_path / command, fails=True)
        assert "Using 1 worker(s) on GPUs" in said and "finds no GPU" in said and "pip install torch==" in said
        assert sorted(node["resources_total"].get("GPU", 0) for node in cluster.nodes()) == [0, 1]
        assert not (tmp_path / command / "metrics.jsonl").exists()
