"""The commands as users run them, each in a process of its own."""

import gzip
import json
import os
import subprocess
import sys

import pytest
from mlflow import MlflowClient

import pico_ray
from pico_ray.data.examples import example_records


def test_from_a_corpus_to_tags(command, write, encoder, tmp_path):
    write("corpus/a.jsonl", example_records(150, 0, mesh=True))
    write("words.jsonl", [{"id": "Asthma", "name": "Asthma", "synonyms": ["Bronchial spasm"]}])
    assert "Kept 150 records" in command("prepare", "corpus", "--out", "shards", "--vocabulary", "words.jsonl").stderr
    done = command("pretrain", "--data", "shards", "--out", "mesh", "--encoder", encoder, "--set", "experiment=cli")
    assert len(done.stderr.splitlines()) < 10
    parts = [write(f"train{seed}.jsonl", example_records(60, seed)) for seed in (1, 3)]
    command(
        "finetune", "--train", *parts, "--encoder", "mesh", "--out", "pico", "--epochs", 3, "--set", "experiment=cli"
    )

    rows = [row | {"Notes": {"a": [1, None]}} for row in example_records(20, 2)]
    gold = write("gold.jsonl", rows)
    command("tag", "pico", gold, "--out", "tagged.jsonl.gz")
    tagged = [json.loads(line) for line in gzip.decompress((tmp_path / "tagged.jsonl.gz").read_bytes()).splitlines()]
    tagger = pico_ray.load(tmp_path / "pico")
    tags = tagger.tag(f"{row['title']}\n\n{row['abstract']}" for row in rows)
    assert [row.pop("pico") for row in tagged] == tags
    assert tagged == rows
    assert "Bronchial spasm" in tagger.vocabulary.concepts[0].synonyms

    found = {(n, c["id"]) for n, pico in enumerate(tags) for c in pico["concepts"] if c["aspect"] == "outcome"}
    right = {(n, label) for n, row in enumerate(rows) for label in row["outcome"]}
    results = json.loads(command("evaluate", "pico", gold, "--json").stdout)
    assert results["micro_f1"]["outcome"] == pytest.approx(2 * len(found & right) / (len(found) + len(right)))
    assert results["micro_f1"]["mean"] > 0.6

    client = MlflowClient(os.environ["MLFLOW_TRACKING_URI"])
    runs = client.search_runs([client.get_experiment_by_name("cli").experiment_id])
    assert [run.info.status for run in runs] == ["FINISHED"] * 2
    for run in runs:
        assert {"dropout", "threshold", "strategy", "noise_fraction", "data_fingerprint"} <= run.data.params.keys()
        assert {"loss", "validation_micro_f1", "tokens_per_second", "data_wait_share"} <= run.data.metrics.keys()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("finetune --train gone.jsonl --out o", "gone.jsonl does not exist"),
        ("finetune --train good.jsonl --out o --set droput=0", "did you mean 'dropout'"),
        ("finetune --train good.jsonl --out o --config gone.yaml", "gone.yaml: No such file"),
        ("finetune --train good.jsonl bad.jsonl --out o", "bad.jsonl, line 1"),
        ("finetune --train good.jsonl --out .", "did not write"),
        ("sweep --train good.jsonl --space quik --out o", "full, paper, quick"),
        ("tag model good.jsonl --out bad.jsonl", "exists already"),
        ("tag model good.jsonl --out tags.docx", ".jsonl"),
        ("fetch mesh --out o --mirror 127.0.0.1:9", "starts with https://"),
        ("share model --to team/pico", "hf://OWNER/NAME"),
    ],
)
def test_a_mistake_gets_one_sentence(command, write, tmp_path, words, message):
    write("good.jsonl", example_records(9, 0))
    write("bad.jsonl", [{"text": 5}])
    (line,) = command(*words.split(), fails=True).stderr.splitlines()
    assert message in line
    assert {path.name for path in tmp_path.iterdir()} == {"good.jsonl", "bad.jsonl"}


def test_help_imports_no_heavy_library():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "pico_ray", "--help"], capture_output=True, text=True
    )
    assert "finetune" in done.stdout
    assert not {"torch", "numpy", "ray", "pydantic"} & {
        line.split("|")[-1].strip() for line in done.stderr.splitlines()
    }
