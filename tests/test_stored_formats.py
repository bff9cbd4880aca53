"""What an earlier release stored must keep opening. Each archive was written at its format, and is never rebuilt.

It holds a tiny tagger trained on the example set, the tags that it gave then, and a prepared corpus.
"""

import csv
import json
import tarfile
from pathlib import Path

import pytest
from safetensors.torch import load_file

import pico_ray
from pico_ray.data.examples import example_records
from pico_ray.data.prepare import corpus_concepts
from pico_ray.formats.readers import read_records


@pytest.mark.parametrize("archive", ["format-1.tar.xz", "format-2.tar.xz"])
def test_stored_results_open_and_tag_as_they_did(archive, tmp_path):
    with tarfile.open(Path(__file__).parent / "stored" / archive) as files:
        files.extractall(tmp_path, filter="data")
    tagger = pico_ray.load(tmp_path / "tagger", "cpu", "fp32")
    for record in map(json.loads, (tmp_path / "tagged.jsonl").read_text().splitlines()):
        (pico,) = tagger.tag([f"{record['title']}\n\n{record['abstract']}"])
        for kind, tags in record["pico"].items():
            assert pico[kind] == [tag | {"score": pytest.approx(tag["score"], abs=2e-3)} for tag in tags]
    texts = [f"{row['title']}\n\n{row['abstract']}" for row in example_records(5, 3)]
    tagger.save(tmp_path / "saved again")
    assert pico_ray.load(tmp_path / "saved again", "cpu", "fp32").tag(texts) == tagger.tag(texts)
    assert sum(len(record.labels["mesh"]) for record in read_records([str(tmp_path / "corpus")])) == 4 * 150
    assert len(corpus_concepts(tmp_path / "corpus")) == 24


def test_an_unfinished_pretrain_of_format_1_ends_as_it_would_have(command, tmp_path):
    """The archive has a run that 0.2.0 stopped, its inputs, and the weights of the same run unbroken."""
    with tarfile.open(Path(__file__).parent / "stored/pretrain-1.tar.xz") as files:
        files.extractall(tmp_path, filter="data")
    (tmp_path / "run/pico-ray.log").touch()
    run_file = tmp_path / "run/unfinished.json"
    run_file.write_text(run_file.read_text().replace("ENCODER", str(tmp_path / "encoder")))
    settings = ("batch_size=16", "precision=fp32", "ranker=false", "dropout=0.1", "device=cpu")
    words = ("--data", "mesh.jsonl", "--encoder", "./encoder", "--workers", 2, *(f"--set={s}" for s in settings))
    assert "checkpoint at batch 62 of 141" in command("pretrain", *words, "--out", "run").stderr
    for file in (tmp_path / "unbroken").iterdir():
        resumed = load_file(tmp_path / "run" / file.name)
        for name, expected in load_file(file).items():
            # Another CPU rounds otherwise, and a key's bias has only rounding error for its gradient.
            if not name.endswith("key.bias"):
                assert (resumed[name] - expected).norm() <= 1e-3 * expected.norm(), name


@pytest.fixture
def unfinished(tmp_path):
    """A sweep and a `tag` that 0.2.0 was stopped in, with their inputs and the unbroken sweep's leaderboard."""
    for archive in ("format-2.tar.xz", "unfinished-1.tar.xz"):
        with tarfile.open(Path(__file__).parent / "stored" / archive) as files:
            files.extractall(tmp_path, filter="data")


@pytest.mark.parametrize("with_run_file", [True, False], ids=["0.2.0", "ledger alone, as 0.1.0 has"])
def test_an_unfinished_sweep_of_format_1_continues(unfinished, command, tmp_path, with_run_file):
    run_file, finished = tmp_path / "sweep/unfinished.json", tmp_path / "sweep/trials/0001/result.json"
    run_file.write_text(run_file.read_text().replace("ENCODER", str(tmp_path / "encoder")))
    words = ("sweep", "--train", "train.jsonl", "--space", "space.yaml", "--encoder", "./encoder", "--out", "sweep")
    if not with_run_file:
        run_file.unlink()
        assert "other data or settings" in command(*words, "--seed", 1, fails=True).stderr
    before = finished.read_bytes()
    said = command(*words, "--workers", 1).stderr
    assert "Resuming after 1 trials" in said and "Trial 2 goes on from its checkpoint" in said
    assert finished.read_bytes() == before
    now, then = (read_scores(tmp_path / name) for name in ("sweep/leaderboard.csv", "unbroken.csv"))
    assert now == pytest.approx(then, abs=0.02)


def read_scores(leaderboard):
    return {row["trial"]: float(row["micro_f1"]) for row in csv.DictReader(leaderboard.read_text().splitlines())}


def test_a_tagger_that_holds_its_training_records_is_shared_only_when_asked(unfinished, command, write):
    command("add-concepts", "tagger", write("gout.jsonl", [{"name": "Gout"}]), "--out", "extended")
    for folder in ("tagger", "extended"):
        assert "--with-records" in command("share", folder, "--to", "models:/older", fails=True).stderr
    assert command("share", "tagger", "--to", "models:/older", "--with-records").stdout == "models:/older/1\n"


def test_an_unfinished_tag_of_format_1_continues(unfinished, command, tmp_path):
    journal = (tmp_path / ".continued.jsonl.unfinished/journal").read_text().splitlines()
    words = ("tag", "tagger", "search.jsonl", "--out", "continued.jsonl")
    assert "--threshold was unset" in command(*words, "--threshold", 0.1, fails=True).stderr
    assert "Continuing after 256 of 300 records" in command(*words).stderr
    tags = [json.loads(line)["pico"] for line in (tmp_path / "continued.jsonl").read_text().splitlines()]
    assert tags[:256] == json.loads(journal[1]) and len(tags) == 300 and tags[-1]["concepts"]
    assert not (tmp_path / ".continued.jsonl.unfinished").exists()
