import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import pytest

import pico_ray
from pico_ray import UserError
from pico_ray.data.examples import example_records
from pico_ray.formats.writers import JOURNAL_FILE, Output, spool
from pico_ray.formats.writers.tags import Selection
from pico_ray.records import parse_record
from pico_ray.tagger.batch_tagging import Setup, tag_records
from pico_ray.tagger.journal import Journal
from pico_ray.tagger.tagger import Tagger

ROWS = [*example_records(22, 5), {"id": "none", "title": ""}]
KILLED_IN_THE_THIRD_GROUP = """
import os, signal, sys
from pico_ray.cli import main
from pico_ray.tagger.journal import Journal
from pico_ray.formats.writers import spool

def append(journal, tags, real=Journal.append):
    real(journal, tags)
    assert "ray" not in sys.modules
    if journal.groups == 3:
        os.truncate(journal.path, journal.path.stat().st_size - 9)
        os.kill(os.getpid(), signal.SIGKILL)

spool.GROUP, Journal.append = 5, append
main()
"""


@pytest.fixture(autouse=True)
def small_groups(monkeypatch):
    monkeypatch.setattr(spool, "GROUP", 5)


def tag(setup, out, rows=ROWS, exclude=(), overwrite=False, workers=None):
    tag_records(setup, map(parse_record, rows), Selection(exclude=exclude), Output(str(out), overwrite), workers)
    return [json.loads(line) for line in out.read_bytes().splitlines()]


def interrupt(setup, out, monkeypatch):
    def append(journal, tags, real=Journal.append):
        real(journal, tags)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Journal, "append", append)
        tag(setup, out)


def test_a_killed_run_goes_on_and_tags_nothing_twice(trained, write, tmp_path, monkeypatch, capsys):
    out = tmp_path / "out" / "a.jsonl"
    words = ["tag", trained, write("in.jsonl", ROWS), "--out", out]
    assert subprocess.run([sys.executable, "-c", KILLED_IN_THE_THIRD_GROUP, *words]).returncode == -signal.SIGKILL
    assert not out.exists()
    whole = tag(Setup(trained), tmp_path / "whole.jsonl")
    seen, real = [], Tagger.tag
    monkeypatch.setattr(Tagger, "tag", lambda self, texts, *rest: seen.extend(texts) or real(self, texts, *rest))
    assert tag(Setup(trained), out) == whole
    assert seen == [parse_record(row).text for row in ROWS[10:]]
    assert list(out.parent.iterdir()) == [out]
    assert "Tagged 22 records, and kept 1 without text" in capsys.readouterr().err
    assert [row.pop("pico") for row in whole][:5] == pico_ray.load(trained).tag(
        [parse_record(r).text for r in ROWS[:5]]
    )
    assert whole == ROWS


def test_tags_of_different_runs_are_never_mixed(trained, tmp_path, monkeypatch):
    setup, out, other = Setup(trained), tmp_path / "a.jsonl", shutil.copytree(trained, tmp_path / "other")
    interrupt(setup, out, monkeypatch)
    with (other / "tagger.json").open("a") as file:
        file.write("\n")
    changes = {
        "the model changed": (Setup(other), ROWS),
        "--threshold was unset and is now 0": (Setup(trained, (), 0), ROWS),
        "the input changed": (setup, ROWS[1:]),
    }
    for name, (changed, rows) in changes.items():
        with pytest.raises(UserError, match=f"other data or settings: {name}\\."):
            tag(changed, out, rows)
    assert (Output(str(out), False).work.path / JOURNAL_FILE).exists()
    low = replace(setup, threshold=0)
    assert tag(low, out, overwrite=True) == tag(low, tmp_path / "b.jsonl")


def test_a_mistake_is_found_before_tagging(trained, tmp_path):
    with pytest.raises(UserError, match='did you mean "Asthma"'):
        tag(Setup(trained), tmp_path / "a.jsonl", exclude=["Astma"])
    with pytest.raises(UserError, match="not trained to mark"):
        tag(Setup(trained), tmp_path / "a.conll")
    with pytest.raises(UserError, match="is an input"):
        tag(Setup(trained), trained / "vocabulary.jsonl", overwrite=True)
    assert not list(tmp_path.iterdir())


def test_ray_workers_finish_a_run_with_the_same_output(trained, ray_cluster, tmp_path, monkeypatch):
    setup = Setup(trained, device="cpu")
    interrupt(setup, tmp_path / "a.jsonl", monkeypatch)
    assert tag(setup, tmp_path / "a.jsonl", workers=2) == tag(setup, tmp_path / "b.jsonl")


def test_a_failed_run_on_workers_keeps_its_log_until_one_succeeds(trained, ray_cluster, tmp_path, monkeypatch, capfd):
    def fail(*_):
        os.write(2, b"the cause")
        raise UserError("A worker failed.")

    monkeypatch.setattr("pico_ray.tagger.distributed.tag_groups", fail)
    with pytest.raises(UserError, match="A worker failed"):
        tag(Setup(trained), tmp_path / "a.jsonl", workers=2)
    log = tmp_path / ".a.jsonl.unfinished/pico-ray.log"
    assert "the cause" in log.read_text() and str(log) in capfd.readouterr().err
    tag(Setup(trained, threshold=0.1), tmp_path / "a.jsonl")
    assert os.listdir(tmp_path) == ["a.jsonl"]
