import os
import shutil
import socket
import subprocess
import sys

import pytest

LOAD = (
    "from pico_ray.config import Config; from pico_ray.model.loading import load_encoder; load_encoder('a/b', Config())"
)


@pytest.mark.parametrize("whole", [True, False])
def test_the_hub_is_asked_only_for_an_encoder_that_is_not_whole_in_its_cache(encoder, tmp_path, whole):
    repository, commit = tmp_path / "models--a--b", "0" * 40
    shutil.copytree(
        encoder, repository / "snapshots" / commit, ignore=None if whole else shutil.ignore_patterns("tok*")
    )
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        hub = {"HF_ENDPOINT": "http://{}:{}".format(*silent_hub.getsockname()), "no_proxy": "127.0.0.1"}
        opt_outs = ("TELEMETRY", "DO_NOT_TRACK")
        variables = {name: value for name, value in os.environ.items() if not name.endswith(opt_outs)}
        variables |= hub | {"HF_HUB_OFFLINE": "0", "HF_HUB_CACHE": str(tmp_path)}
        with subprocess.Popen(
            [sys.executable, "-c", LOAD], env=variables, stderr=subprocess.PIPE, text=True
        ) as loading:
            if whole:
                assert loading.wait(100) == 0
                silent_hub.setblocking(False)
                with pytest.raises(BlockingIOError):
                    silent_hub.accept()
            else:
                assert any("Downloading a/b" in line for line in loading.stderr)
                loading.kill()
