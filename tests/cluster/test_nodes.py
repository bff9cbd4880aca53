"""A submitted job on two Ray nodes, with S3-compatible storage and an MLflow server. All of it stays on loopback."""

import contextlib
import json
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import requests
from mlflow import MlflowClient

import pico_ray
from pico_ray import UserError
from pico_ray.data.examples import example_records
from pico_ray.runtime import preflight

ROOT = Path(__file__).parents[2]
PROGRAMS = Path(sys.executable).parent
# The second node's own environment leads it to a closed port for S3, and for HTTP unless a job says otherwise.
NODES = """
import os, sys
from ray.cluster_utils import Cluster
folder, closed, dashboard, *agents = sys.argv[1:]
cluster = Cluster()
cluster.add_node(num_cpus=1, temp_dir=f"{folder}/ray", dashboard_agent_listen_port=int(agents[0]),
                 include_dashboard=True, dashboard_host="127.0.0.1", dashboard_port=int(dashboard))
os.environ.update(AWS_ENDPOINT_URL=closed, HTTP_PROXY=closed)
second = cluster.add_node(num_cpus=1, temp_dir=f"{folder}/two", dashboard_agent_listen_port=int(agents[1]))
print("READY", cluster.address, second.all_processes["raylet"][0].process.pid, flush=True)
sys.stdin.read()
"""
CHECKS = """
import sys
from pico_ray import UserError
from pico_ray.runtime import cluster, preflight
from pico_ray.runtime.storage import Storage
with cluster.connect():
    for check, target in (preflight.check_storage, Storage(sys.argv[1])), (preflight.check_tracking, sys.argv[2]):
        try:
            check(target)
        except UserError as error:
            print("REFUSED", error)
"""


def test_a_job_on_two_nodes_keeps_its_checkpoints_in_s3_and_outlives_a_node(
    start, environment, ports, wait_for, write, encoder, tmp_path, request
):
    s3_port, mlflow_port, dashboard, *agents = ports
    closed = socket.socket()
    request.addfinalizer(closed.close)
    closed.bind(("127.0.0.1", 0))
    s3, tracking = f"http://127.0.0.1:{s3_port}", f"http://127.0.0.1:{mlflow_port}"
    short = environment["RAY_TMPDIR"]
    environment |= {
        **{"AWS_ENDPOINT_URL": s3, "AWS_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true"},
        **{"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"},
        **{"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "RAY_health_check_period_ms": "1000"},
    }
    store = f"sqlite:///{tmp_path / 'mlflow.db'}"
    options = ("--host", "127.0.0.1", "--port", mlflow_port, "--workers", 1, "--backend-store-uri", store)
    options += ("--allowed-hosts", f"127.0.0.1:{mlflow_port}")
    arguments = (short, "http://{}:{}".format(*closed.getsockname()), dashboard, *agents)
    nodes = start({}, sys.executable, "-c", NODES, *arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    # Ray gives a node only seconds to come up, so the others start afterwards.
    _, address, second = next(line for line in nodes.stdout if line.startswith("READY")).split()
    servers = [
        nodes,
        start({}, sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", s3_port),
        start({}, PROGRAMS / "mlflow", "server", *options),
    ]
    wait_for(lambda: requests.put(f"{s3}/bucket").ok and requests.get(f"{tracking}/health").ok)
    assert requests.get(f"http://localhost:{mlflow_port}/health").ok
    with pytest.raises(UserError, match=r"localhost:\d+ refuses that host name.*--allowed-hosts"):
        preflight.check_tracking(f"http://localhost:{mlflow_port}")

    checks = start(
        {"RAY_ADDRESS": address},
        *(sys.executable, "-c", CHECKS, "s3://bucket/runs?region=us-east-1", tracking),
        stdout=subprocess.PIPE,
    )
    no_storage, no_tracking = (line for line in checks.stdout if line.startswith("REFUSED On the node 127.0.0.1"))
    assert "s3://bucket/runs" in no_storage and "credentials in each node's environment" in no_storage
    assert tracking in no_tracking and "an address that every node can reach" in no_tracking

    out, secret = tmp_path / "out", "never-to-be-shown"
    variables = {"AWS_ENDPOINT_URL": s3, "NO_PROXY": "127.0.0.1", "MLFLOW_TRACKING_URI": tracking}
    settings = {"storage": f"s3://test:{secret}@bucket/runs?region=us-east-1", "checkpoint_seconds": 0.2}
    settings |= {"batch_size": 4, "ranker": False, "learning_rate": 1e-3}
    job = start(
        {},
        *(PROGRAMS / "ray", "job", "submit", "--address", f"http://127.0.0.1:{dashboard}", "--working-dir", ROOT),
        *("--runtime-env-json", json.dumps({"env_vars": variables}), "--", "python", "jobs/pretrain.py"),
        *("--data", write("mesh.jsonl", example_records(800, 0, mesh=True)), "--config", write("run.yaml", [settings])),
        *("--encoder", encoder, "--out", out, "--workers", 2),
    )

    def stored():
        return requests.get(f"{s3}/bucket").text

    wait_for(lambda: "/checkpoint/batch-" in stored() or job.poll() is not None)
    workers = [p for p in nodes.children(recursive=True) if p.name().startswith("ray::RayTrainW")]
    assert len({worker.ppid() for worker in workers}) == 2, job.said()
    second = psutil.Process(int(second))
    lost = [second, *second.children(recursive=True)]
    for process in lost:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    assert "/shuffled/" in stored()
    assert not list(out.glob("checkpoint/batch-*"))
    hosts = set()
    for process in (each for server in servers for each in (server, *server.children(recursive=True))):
        with contextlib.suppress(psutil.NoSuchProcess):
            hosts |= {link.raddr.ip.removeprefix("::ffff:") for link in process.net_connections() if link.raddr}
    assert hosts - {"::1"} == {"127.0.0.1"}

    assert job.wait(600) == 0, job.said()
    assert all(words in job.said() for words in ("A worker was lost", "Resuming from the checkpoint", "Using 1 worker"))
    assert pico_ray.load(out).tag(["A trial of metformin in people with asthma"])[0]["concepts"]
    assert "/checkpoint/" not in stored() and "/shuffled/" not in stored()
    client = MlflowClient(tracking)
    (run,) = client.search_runs([client.get_experiment_by_name("pico-ray").experiment_id])
    assert run.info.status == "FINISHED"
    assert {"loss", "checkpoint_seconds", "final_validation_micro_f1"} <= run.data.metrics.keys()
    files = [*out.iterdir(), *tmp_path.rglob("config.yaml"), *Path(short).glob("*/session_2*/logs/**/*")]
    files += [tmp_path / "mlflow.db", tmp_path / "process-4.log"]
    assert [file for file in files if file.is_file() and secret.encode() in file.read_bytes()] == []
