import gzip
import json
import signal
import subprocess
import sys
import time

import pytest

from pico_ray.data import entries, prepare, sorting
from pico_ray.data.filtering import RecordFilter
from pico_ray.data.tasks import Pool
from pico_ray.errors import UserError
from pico_ray.formats.readers import ReadOptions, find_sources, read_records
from pico_ray.runtime.output_dir import OutputDir
from pico_ray.vocabulary import Concept


def citation(pmid, abstract, version=1, mesh=True):
    heading = '<MeshHeading><DescriptorName UI="D1">Sleep</DescriptorName></MeshHeading>' * mesh
    return (
        f'<PubmedArticle><MedlineCitation><PMID Version="{version}">{pmid}</PMID><Article>'
        f"<ArticleTitle>T</ArticleTitle><Abstract><AbstractText>{abstract}</AbstractText></Abstract></Article>"
        f"<MeshHeadingList>{heading}</MeshHeadingList></MedlineCitation></PubmedArticle>"
    )


def good(count, first=0):
    return [{"id": f"r{n}", "text": f"Text {n}.", "mesh": ["D1"]} for n in range(first, first + count)]


def run(paths, out, concepts=(), share=0.05, workers=1):
    screen = RecordFilter(list(concepts), share, bad_file=out / prepare.BAD_FILE)
    return prepare.prepare(
        find_sources(map(str, paths)), OutputDir(out), screen, ReadOptions("train"), Pool(workers > 1, workers)
    )


def set_aside(out):
    return [json.loads(line) for line in (out / prepare.BAD_FILE).read_text().splitlines()]


@pytest.mark.parametrize("workers", [1, 2])
def test_the_newest_version_wins_and_deletions_remove(tmp_path, monkeypatch, request, workers):
    monkeypatch.setattr(sorting, "PART_BYTES", 4000)
    monkeypatch.setattr(prepare, "_LEAST_TASK_BYTES", 1)
    if workers > 1:
        request.getfixturevalue("ray_cluster")
    files = [
        [citation(1, "old"), citation(2, "second version", 2), citation(3, "gone"), citation(4, "first life")],
        [citation(1, "new"), citation(2, "first version"), citation(5, " "), citation(6, "bare", mesh=False)],
        ["<DeleteCitation><PMID>3</PMID><PMID>4</PMID><PMID>99</PMID></DeleteCitation>"],
        [citation(4, "second life"), citation("", "nameless")],
        [],
    ]
    for number, parts in enumerate(files):
        (tmp_path / f"pubmed26n{number:04}.xml").write_text(f"<PubmedArticleSet>{''.join(parts)}</PubmedArticleSet>")
    out = tmp_path / "out"
    run([f"{tmp_path}/*.xml"], out, share=0.1, workers=workers)

    abstracts = sorted((r.id, r.fields["abstract"]) for r in read_records([str(out)]))
    assert abstracts == [("1", "new"), ("2", "second version"), ("4", "second life")]
    dropped = json.loads((out / "corpus.json").read_text())["dropped"]
    assert dropped == {"superseded": 2, "deleted": 2, "without an abstract": 1, "without labels": 1, "bad": 1}
    assert [(concept.id, concept.name) for concept in prepare.corpus_concepts(out)] == [("D1", "Sleep")]


def test_spans_and_tokens_are_kept(write, tmp_path):
    spans = [{"aspect": "outcome", "start": 0, "end": 4}]
    rows = [{"id": "1", "text": "Pain fell", "spans": spans, "tokens": [[0, 4], [5, 9]]}, {"text": "No", "spans": []}]
    path, out = write("a.jsonl", rows), tmp_path / "out"
    run([path], out)
    before, after = ([(r.id, r.text, r.spans, r.tokens) for r in read_records([str(p)])] for p in (path, out))
    assert after == before
    assert prepare.corpus_concepts(out) == []


def test_bad_records_are_set_aside_with_their_places(write, tmp_path, capfd):
    outside = {"text": "Short", "spans": [{"aspect": "outcome", "start": 2, "end": 9}]}
    rows = [*good(100), {"text": 3}, outside, {"text": "x", "mesh": ["D7"]}, good(1)[0] | {"text": "Again."}]
    path, out = write("a.jsonl", rows), tmp_path / "out"
    assert run([path], out, [Concept("D1", "Sleep")]) == "Kept 100 records and dropped 4 (4 bad)."
    assert {bad["place"]: json.loads(bad["raw"])["text"] for bad in set_aside(out)} == {
        f"{path}, line {line}": rows[line - 1]["text"] for line in (101, 102, 1, 103)
    }
    assert f'the id "r0" is repeated at {path}, line 104' in capfd.readouterr().err
    assert [record.text for record in read_records([str(out)])][-2:] == ["Text 99.", "Again."]


def test_too_many_bad_records_leave_the_earlier_corpus_whole(write, tmp_path):
    out = tmp_path / "out"
    run([write("a.jsonl", good(5))], out)
    with pytest.raises(UserError, match=r"(?s)b.jsonl, line 10: .*10% of the input.*limit of 5%"):
        run([write("b.jsonl", [*good(9), {"text": 3}])], out)
    assert len(list(read_records([str(out)]))) == 5
    assert len(set_aside(out)) == 1


def test_a_truncated_file_counts_as_a_whole_file(write, tmp_path):
    whole = gzip.compress("".join(json.dumps(row) + "\n" for row in good(3000, 10)).encode())
    (tmp_path / "b.jsonl.gz").write_bytes(whole[:-100])
    paths = [write("a.jsonl", good(10)), tmp_path / "b.jsonl.gz"]
    with pytest.raises(UserError, match=r"(?s)b.jsonl.gz.*50% of the input"):
        run(paths, tmp_path / "refused")
    run(paths, tmp_path / "out", share=0.6)
    assert [bad["place"] for bad in set_aside(tmp_path / "out")] == [str(paths[1])]


def test_a_file_of_nothing_but_bad_lines_is_given_up(write, tmp_path, monkeypatch):
    monkeypatch.setattr(entries, "MAX_BAD_IN_A_ROW", 5)
    with pytest.raises(UserError, match="100% of the input"):
        run([write("a.jsonl", [{"text": 3}] * 3000)], tmp_path / "out")
    assert "in a row" in set_aside(tmp_path / "out")[-1]["reason"]


def test_a_killed_command_is_safe_to_run_again(write, tmp_path, command):
    path, out = write("a.jsonl", [{"text": 3}, *good(15_000)]), tmp_path / "out"
    with subprocess.Popen([sys.executable, "-m", "pico_ray", "prepare", path, "--out", out]) as killed:
        while not any(out.glob(".partial-*/work/bad/*")) and killed.poll() is None:
            time.sleep(0.002)
        killed.kill()
    assert killed.returncode == -signal.SIGKILL
    assert "Kept 15,000 records and dropped 1 (1 bad)" in command("prepare", path, "--out", out).stderr
    assert len(set_aside(out)) == 1
    assert [file.name for file in out.glob("shard-*")] == ["shard-00000.parquet"]
    assert not [file for file in out.iterdir() if file.is_dir()]
