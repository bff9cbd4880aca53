import json

import pytest

from pico_ray.batching.examples import Windower
from pico_ray.config import Config
from pico_ray.corpus import prepare
from pico_ray.corpus.shuffle import shuffled_corpus
from pico_ray.errors import UserError
from pico_ray.examples import example_records
from pico_ray.readers import read_records
from pico_ray.readers.files import find_sources
from pico_ray.training.inputs import Inputs

pytestmark = pytest.mark.usefixtures("ray_cluster")


def citation(pmid, abstract, version=1, mesh=True):
    heading = '<MeshHeading><DescriptorName UI="D1">Sleep</DescriptorName></MeshHeading>' * mesh
    return (
        f'<PubmedArticle><MedlineCitation><PMID Version="{version}">{pmid}</PMID><Article>'
        f"<ArticleTitle>T</ArticleTitle><Abstract><AbstractText>{abstract}</AbstractText></Abstract></Article>"
        f"<MeshHeadingList>{heading}</MeshHeadingList></MedlineCitation></PubmedArticle>"
    )


def test_the_newest_version_wins_and_deletions_remove(tmp_path):
    files = [
        [citation(1, "old"), citation(2, "second version", 2), citation(3, "gone"), citation(4, "first life")],
        [citation(1, "new"), citation(2, "first version"), citation(5, ""), citation(6, "bare", mesh=False)],
        ["<DeleteCitation><PMID>3</PMID><PMID>4</PMID><PMID>99</PMID></DeleteCitation>"],
        [citation(4, "second life")],
    ]
    for number, parts in enumerate(files):
        (tmp_path / f"pubmed26n{number:04}.xml").write_text(f"<PubmedArticleSet>{''.join(parts)}</PubmedArticleSet>")
    out = tmp_path / "out"
    prepare.prepare(find_sources([f"{tmp_path}/*.xml"]), out, [])

    assert {r.id: r.fields["abstract"] for r in read_records([str(out)])} == {
        "1": "new",
        "2": "second version",
        "4": "second life",
    }
    manifest = json.loads((out / "corpus.json").read_text())
    assert manifest["dropped"] == {"superseded": 2, "deleted": 2, "without an abstract": 1, "without labels": 1}
    assert [(concept.id, concept.name) for concept in prepare.corpus_concepts(out)] == [("D1", "Sleep")]


def test_ray_shuffles_as_one_process_does(write, tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(prepare, "SHARD_RECORDS", 25)
    path, out = write("a.jsonl", example_records(70, 0, mesh=True)), tmp_path / "out"
    prepare.prepare(find_sources([path]), out, [])
    arguments = (Config(seed=4), Windower(tokenizer, 32))
    streamed = shuffled_corpus(out, json.loads((out / "corpus.json").read_text()), *arguments)
    local = Inputs(list(read_records([path])), [], []).rows(*arguments)
    first, second = ([(r.id, r.labels, e.ids.tolist(), e.lengths) for r, e in rows] for rows, _ in (streamed, local))
    assert first == second


def test_a_bad_line_in_a_ray_task_is_named(write, tmp_path):
    path = write("a.jsonl", [{"text": "fine", "mesh": ["D1"]}, {"text": 3}])
    with pytest.raises(UserError, match=r'^\S+a.jsonl, line 2: "text" must be a string.$'):
        prepare.prepare(find_sources([path]), tmp_path / "out", [])
    assert not list((tmp_path / "out").iterdir())
