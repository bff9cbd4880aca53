"""A loopback server that answers as the public services do, with small made-up content."""

import gzip
import hashlib
import io
import json
import tarfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import pytest
from typer.testing import CliRunner

from pico_ray.cli import app
from pico_ray.data.fetch import service


class Replay(BaseHTTPRequestHandler):
    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        server.requests.append(SimpleNamespace(path=url.path, query=query, headers=self.headers))
        # A fault is for one request: a status, headers or a body to send instead, or a byte to hang up at.
        faults = server.faults.get(url.path.rpartition("/")[2])
        fault = faults.pop(0) if faults else {}
        status, headers, body = self.studies(query) if url.path == "/api/v2/studies" else self.file(url.path)
        body = fault.get("body", body)
        self.send_response(fault.get("status", status))
        for name, value in ({"Content-Length": len(body)} | headers | fault.get("headers", {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: fault.get("cut")])

    def studies(self, query):
        start = int(query.get("pageToken", "t0")[1:])
        end = start + min(int(query["pageSize"]), self.server.largest_page)
        page = {"studies": self.server.studies[start:end]}
        return (
            200,
            {},
            json.dumps(page | ({"nextPageToken": f"t{end}"} if end < len(self.server.studies) else {})).encode(),
        )

    def file(self, path):
        if path.endswith("/"):
            names = [name.removeprefix(path) for name in self.server.files if name.startswith(path)]
            return 200, {}, "".join(f'<a href="{name}">{name}</a> 2030-01-12 14:25 19M\n' for name in names).encode()
        if path not in self.server.files:
            return 404, {}, b""
        body = self.server.files[path]
        headers = {"ETag": f'"{hashlib.md5(body).hexdigest()}"'}
        if "Range" not in self.headers or self.headers["If-Range"] != headers["ETag"]:
            return 200, headers, body
        start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
        if start >= len(body):
            return 416, {"Content-Range": f"bytes */{len(body)}"}, b""
        return 206, headers | {"Content-Range": f"bytes {start}-{len(body) - 1}/{len(body)}"}, body[start:]

    def log_message(self, *arguments):
        pass


def citation(pmid, abstract=True, indexed=True):
    text = f"<Abstract><AbstractText>Abstract {pmid}.</AbstractText></Abstract>" * abstract
    heading = '<MeshHeading><DescriptorName UI="D001249">Asthma</DescriptorName></MeshHeading>'
    return (
        f'<PubmedArticle><MedlineCitation Status="MEDLINE"><PMID Version="1">{pmid}</PMID>'
        f"<Article><ArticleTitle>Title {pmid}</ArticleTitle>{text}</Article>"
        f"{f'<MeshHeadingList>{heading}</MeshHeadingList>' * indexed}</MedlineCitation></PubmedArticle>\n"
    )


def study(number):
    protocol = {
        "identificationModule": {"nctId": f"NCT{number:08}", "briefTitle": f"Trial {number}"},
        "descriptionModule": {"briefSummary": "Adults with FEV1 \\< 80%."},
        "conditionsModule": {"conditions": ["Asthma", f"Rare disease {number}"]},
        "armsInterventionsModule": {"interventions": [{"name": f"Budesonide {number} mg"}]},
    }
    outcomes = {"primaryOutcomes": [{"measure": f"Change From Baseline in FEV1 at Week {number}"}]}
    return {"protocolSection": protocol | ({"outcomesModule": outcomes} if number else {})}


def ebm_nlp_archive():
    members = {}
    for pmid, part in ((1, "train"), (2, "test/gold")):
        members |= {
            f"documents/{pmid}.txt": f"Adults took drug{pmid}",
            f"documents/{pmid}.tokens": f"Adults\ntook\ndrug{pmid}",
        }
        for aspect, labels in (("participants", "1\n0\n0"), ("interventions", "0\n0\n1"), ("outcomes", "0\n0\n0")):
            members[f"annotations/aggregated/starting_spans/{aspect}/{part}/{pmid}.AGGREGATED.ann"] = labels
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as archive:
        for name, text in members.items():
            member = tarfile.TarInfo(f"ebm_nlp_2_00/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return file.getvalue()


def published_files():
    files = {"/bepnye/EBM-NLP/raw/master/ebm_nlp_2_00.tar.gz": ebm_nlp_archive()}
    for number in (1, 2, 3):
        citations = [citation(number * 100 + n, abstract=n > 0, indexed=n != 1) for n in range(6)]
        body = gzip.compress(f"<PubmedArticleSet>\n{''.join(citations)}</PubmedArticleSet>".encode())
        name = f"pubmed31n{number:04}.xml.gz"
        files[f"/pubmed/baseline/{name}"] = body
        files[f"/pubmed/baseline/{name}.md5"] = f"MD5({name})= {hashlib.md5(body).hexdigest()}\n".encode()
    for year in (2030, 2031):
        name = f"<DescriptorName><String>Asthma {year}</String></DescriptorName>"
        record = f"<DescriptorRecord><DescriptorUI>D001249</DescriptorUI>{name}</DescriptorRecord>"
        body = gzip.compress(f"<DescriptorRecordSet>{record}</DescriptorRecordSet>".encode())
        files[f"/projects/mesh/MESH_FILES/xmlmesh/desc{year}.gz"] = body
    return files


@pytest.fixture
def server(monkeypatch):
    """Its `waits` are the seconds that the client would have slept."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Replay) as server:
        server.files, server.studies, server.largest_page = published_files(), list(map(study, range(25))), 10
        server.requests, server.faults, server.waits = [], {}, []
        monkeypatch.setenv("PICO_RAY_MIRROR", f"http://reader:secret@127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(service, "time", SimpleNamespace(sleep=server.waits.append, monotonic=time.monotonic))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def fetch(server, tmp_path):
    """Runs `pico-ray fetch` into `tmp_path`, and returns what it said."""

    def run(*words):
        done = CliRunner().invoke(app, ["fetch", *map(str, words), "--out", str(tmp_path)], catch_exceptions=False)
        assert done.exit_code == 0, done.output
        assert "secret" not in done.output
        return done.output

    return run
