"""Taggers on a loopback stand-in for the Hugging Face Hub, and in a real MLflow store."""

import base64
import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import mlflow
import pytest
from huggingface_hub import constants

import pico_ray
from pico_ray import UserError
from pico_ray.tagger.locate import locate, locate_encoder
from pico_ray.tagger.sharing import share_tagger

TEXTS = ["Budesonide for asthma: a randomised trial"]


class Hub(BaseHTTPRequestHandler):
    """Has the one repository team/pico, whose commits are folders of files."""

    def do_GET(self):
        self.server.requests.append(f"{self.command} {self.path}")
        repository, _, rest = self.path.partition("/resolve/")
        revision, _, name = rest.partition("/")
        commits = self.server.commits
        if repository != "/team/pico" or not commits:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        if (commit := list(commits)[-1] if revision == "main" else revision) not in commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if (body := commits[commit].get(name)) is None:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        self.answer(200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(body).hexdigest()}"'}, body)

    do_HEAD = do_GET

    def do_POST(self):
        sent = [json.loads(line) for line in self.rfile.read(int(self.headers["Content-Length"])).splitlines()]
        if self.path.endswith("/create"):
            self.server.created = sent[0]
            reply = {"url": f"{constants.ENDPOINT}/team/pico"}
        elif "/preupload/" in self.path:
            reply = {"files": [file | {"uploadMode": "regular", "shouldIgnore": False} for file in sent[0]["files"]]}
        else:
            commit = str(len(self.server.commits)) * 40
            files = [line["value"] for line in sent if line["key"] == "file"]
            self.server.commits[commit] = {file["path"]: base64.b64decode(file["content"]) for file in files}
            reply = {"commitOid": commit, "commitUrl": f"{constants.ENDPOINT}/team/pico/commit/{commit}"}
        self.answer(200, {}, json.dumps(reply).encode())

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits, server.requests, url = {}, [], f"http://127.0.0.1:{server.server_port}"
        # The library read HF_ENDPOINT and its other variables when it was imported.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        settings = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        settings |= {"HF_HUB_CACHE": str(tmp_path / ".hub"), "HF_TOKEN_PATH": str(tmp_path / ".token")}
        settings |= {"HF_HUB_DISABLE_TELEMETRY": True, "HF_HUB_ETAG_TIMEOUT": constants.DEFAULT_ETAG_TIMEOUT}
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", "hf_made_up")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def run_folder(trained, tmp_path):
    """A tagger among other files, as a training command leaves it."""
    folder = shutil.copytree(trained, tmp_path / "run")
    (folder / "pico-ray.log").write_text("private")
    return folder


def names(folder):
    return {path.name for path in folder.iterdir()}


def test_a_tagger_goes_to_the_hub_and_comes_back_once(hub, trained, run_folder, monkeypatch):
    pinned = share_tagger(str(run_folder), "hf://team/pico")
    (files,) = hub.commits.values()
    assert set(files) == names(trained)
    assert hub.created.get("private") or hub.created["visibility"] == "private"
    files["modeling.py"] = b"raise SystemExit"
    assert pico_ray.load("team/pico").tag(TEXTS) == pico_ray.load(trained).tag(TEXTS)
    folder = locate("team/pico")
    assert names(folder) == names(trained)
    assert sum(request.startswith("GET /team/pico") for request in hub.requests) == len(names(trained))

    hub.commits["a" * 40] = files | {"vocabulary.jsonl": b""}
    assert locate_encoder(pinned) == str(folder) != str(locate("team/pico"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate("team/pico").name == "a" * 40
    with pytest.raises(UserError, match="does not exist as a folder, and the Hugging Face Hub cannot be reached"):
        locate("team/other")


@pytest.mark.parametrize("location", ["pcio", "runs/pcio", "./team/pico", "/no/pico", "a/b/c", Path("team/pico")])
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, location):
    Path("runs").mkdir()
    with pytest.raises(UserError, match=r"does not exist\.$"):
        locate(location)
    assert not hub.requests


def test_a_local_folder_wins(hub, tmp_path):
    Path("team/pico").mkdir(parents=True)
    assert locate("team/pico") == tmp_path / "team/pico"
    assert not hub.requests


@pytest.mark.parametrize(
    ("location", "manifest", "message"),
    [
        ("team/other", {}, "does not exist as a folder or on the Hugging Face Hub"),
        ("team/pico@v9", {}, "no revision v9"),
        ("team/pico", None, "not a tagger"),
        ("team/pico", [], "damaged"),
        ("team/pico", {"files": ["modeling.py"]}, "not a tagger's file"),
        ("team/pico", {"files": ["../config.json"]}, "not a tagger's file"),
    ],
)
def test_what_is_no_tagger_is_refused(hub, location, manifest, message):
    hub.commits["0" * 40] = {} if manifest is None else {"tagger.json": json.dumps(manifest).encode()}
    with pytest.raises(UserError, match=message):
        locate(location)
    assert all(request.endswith("tagger.json") for request in hub.requests if "/resolve/" in request)


def test_a_tagger_goes_to_mlflow_and_comes_back_without_code(trained, run_folder):
    assert share_tagger(str(run_folder), "models:/shared") == "models:/shared/1"
    client = mlflow.MlflowClient()
    client.set_registered_model_alias("shared", "best", "1")
    folder = locate("models:/shared/1")
    assert names(folder) == names(trained)
    assert pico_ray.load("models:/shared/latest").tag(TEXTS) == pico_ray.load(trained).tag(TEXTS)
    written = (folder / "tagger.json").stat().st_mtime_ns
    assert (
        locate("models:/shared@best")
        == locate(f"runs:/{client.get_model_version('shared', '1').run_id}/model")
        == folder
    )
    assert (folder / "tagger.json").stat().st_mtime_ns == written

    assert share_tagger(str(run_folder), "models:/shared") == "models:/shared/2"
    assert locate("models:/shared/latest") != folder
    with pytest.raises(UserError, match="not found"):
        locate("models:/shared/3")


def test_looking_for_a_model_creates_no_store(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path / 'none.db'}")
    with pytest.raises(UserError, match="set MLFLOW_TRACKING_URI"):
        locate("models:/shared/1")
    assert not names(tmp_path)
