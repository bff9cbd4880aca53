"""Tiny models and data. Nothing here is downloaded, and every cache and store is temporary."""

import contextlib
import json
import os
import re
import resource
import string
import subprocess
import sys

import pytest
import torch
import transformers
from hypothesis import settings

from pico_ray.config import build_config
from pico_ray.data.examples import example_records
from pico_ray.records import parse_record
from pico_ray.runtime import cluster
from pico_ray.training.calibration import calibrate
from pico_ray.training.inputs import Inputs
from pico_ray.training.job import Job
from pico_ray.training.loop import train_here

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(
        PICO_RAY_CACHE=str(folder / "cache"),
        MLFLOW_TRACKING_URI=f"sqlite:///{folder / 'mlflow.db'}",
        MLFLOW_DISABLE_TELEMETRY="true",
        AWS_EC2_METADATA_DISABLED="true",
        HF_HUB_OFFLINE="1",
    )
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def tokenizer():
    words = re.findall("[a-z]{2,}", json.dumps(example_records(300, 0)).lower())
    letters = string.ascii_lowercase + string.digits
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *string.punctuation, *sorted(set(words))]
    pieces += [f"##{letter}" for letter in letters]
    return transformers.BertTokenizer(vocab={piece: number for number, piece in enumerate(pieces)})


@pytest.fixture(scope="session")
def make_encoder(tmp_path_factory, tokenizer):
    def make(kind="bert", seed=0):
        torch.manual_seed(seed)
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 66}
        sizes |= {"intermediate_size": 64, "vocab_size": len(tokenizer), "pad_token_id": 0, "initializer_range": 0.1}
        folder = tmp_path_factory.mktemp(kind)
        transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes)).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return str(folder)

    return make


@pytest.fixture(scope="session")
def encoder(make_encoder):
    return make_encoder()


@pytest.fixture(scope="session")
def make_job(encoder):
    def make(rows=None, validation=(), concepts=(), **settings):
        rows = example_records(60, 1) if rows is None else rows
        inputs = Inputs([parse_record(row) for row in rows], [parse_record(row) for row in validation], list(concepts))
        config = build_config("finetune", {"encoder": encoder, "precision": "fp32", "device": "cpu"} | settings)
        return Job(config, inputs)

    return make


@pytest.fixture(scope="session")
def train():
    def run(job, report=lambda event: None):
        job.place(torch.device("cpu"))
        return calibrate(job, train_here(job, report)).result

    return run


@pytest.fixture(scope="session")
def trained(make_job, train, tmp_path_factory):
    """The folder of a default tagger."""
    job, folder = make_job(example_records(200, 1), epochs=4), tmp_path_factory.mktemp("tagger")
    train(job)
    job.tagger.save(folder)
    return folder


@pytest.fixture(scope="session")
def ray_cluster(isolated):
    with cluster.connect(workers=4):
        yield


@pytest.fixture
def write(tmp_path):
    def write_rows(name, rows):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
        return str(path)

    return write_rows


@pytest.fixture
def largest_file():
    """Stands in for a full disk: within the block, this process can write no file beyond a size."""

    @contextlib.contextmanager
    def limit(size):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return limit


@pytest.fixture
def command(tmp_path):
    """Runs `pico-ray` in a process of its own."""

    def run(*words, fails=False):
        words = [sys.executable, "-m", "pico_ray", *map(str, words)]
        done = subprocess.run(words, capture_output=True, text=True, cwd=tmp_path, timeout=400)
        assert (done.returncode != 0) == fails, done.stderr
        assert "Traceback" not in done.stderr
        return done

    return run
