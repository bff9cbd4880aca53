import os
import subprocess
import sys

SCRIPT = """
import contextlib, os, psutil
from pico_ray.runtime import cluster
with cluster.connect():
    import ray
    assert ray.get(ray.remote(lambda: os.environ["HOME"]).remote()) == os.environ["HOME"]
    assert ray.get(ray.remote(lambda: os.nice(0)).remote()) == os.nice(0)
    daemons = psutil.Process().children(recursive=True)
    head = next(process for process in daemons if process.name() == "gcs_server").environ()
    assert os.path.exists(head["HOME"] + "/ray_bootstrap_config.yaml") and head["RAY_USAGE_STATS_ENABLED"] == "0"
    sockets = []
    for process in daemons:
        with contextlib.suppress(psutil.NoSuchProcess):
            sockets += process.net_connections()
    print(*{address.ip.removeprefix("::ffff:") for s in sockets for address in (s.laddr, s.raddr) if address})
assert not psutil.wait_procs(daemons, timeout=20)[1]
"""


def test_a_private_ray_stays_on_loopback_leaves_home_alone_and_stops(tmp_path):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")} | {
        "HOME": str(tmp_path)
    }
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    assert set(done.stdout.split()) - {"::1"} == {"127.0.0.1"}
    assert not (tmp_path / "ray_bootstrap_config.yaml").exists()
