"""What an earlier release stored must keep opening. Each archive was written at its format, and is never rebuilt.

It holds a tiny tagger trained on the example set, the tags that it gave then, and a prepared corpus.
"""

import json
import tarfile
from pathlib import Path

import pytest
from safetensors.torch import load_file

import pico_ray
from pico_ray.corpus.prepare import corpus_concepts
from pico_ray.readers import read_records


@pytest.mark.parametrize("archive", ["format-1.tar.xz", "format-2.tar.xz"])
def test_stored_results_open_and_tag_as_they_did(archive, tmp_path):
    with tarfile.open(Path(__file__).parent / "stored" / archive) as files:
        files.extractall(tmp_path, filter="data")
    tagger = pico_ray.load(tmp_path / "tagger", "cpu", "fp32")
    for record in map(json.loads, (tmp_path / "tagged.jsonl").read_text().splitlines()):
        (pico,) = tagger.tag([f"{record['title']}\n\n{record['abstract']}"])
        for kind, tags in record["pico"].items():
            assert pico[kind] == [tag | {"score": pytest.approx(tag["score"], abs=2e-3)} for tag in tags]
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
