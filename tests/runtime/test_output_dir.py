import os

import pytest

from pico_ray.errors import UserError
from pico_ray.runtime import output_dir
from pico_ray.runtime.files import write_json
from pico_ray.runtime.output_dir import LOCK_FILE, OutputDir
from pico_ray.runtime.paths import CORPUS_FILE, LOG_FILE, TAGGER_FILE, output_path


def save(out, *names, fail=False):
    with OutputDir(out).commit(TAGGER_FILE) as folder:
        for name in names:
            (folder / name).write_text("x")
        if fail:
            raise OSError
        write_json(folder / TAGGER_FILE, {"format": 1})


def refused(out, message, overwrite, inputs=()):
    with pytest.raises(UserError, match=message), OutputDir(out, overwrite).claim(TAGGER_FILE, inputs):
        pass


def test_a_result_replaces_only_the_last_one_and_only_when_whole(tmp_path):
    save(tmp_path, "old")
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(OSError):
        save(tmp_path, "half", fail=True)
    with pytest.raises(UserError, match="has a notes that pico-ray did not write"):
        save(tmp_path, "new", "notes")
    assert set(os.listdir(tmp_path)) == {"old", "notes", TAGGER_FILE}
    save(tmp_path, "new")
    assert set(os.listdir(tmp_path)) == {"new", "notes", TAGGER_FILE}
    assert (tmp_path / "notes").read_text() == "mine"


@pytest.mark.parametrize("moves", range(3))
def test_a_commit_that_is_killed_midway_can_be_done_again(tmp_path, monkeypatch, moves):
    def move(finished, path):
        if len(list(tmp_path.glob("[ab]"))) == moves:
            raise KeyboardInterrupt
        finished.rename(path)

    save(tmp_path, "old")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(output_dir, "move_into_place", move)
        save(tmp_path, "a", "b")
    with OutputDir(tmp_path).claim(TAGGER_FILE):
        save(tmp_path, "a", "c")
    assert set(os.listdir(tmp_path)) - {LOCK_FILE, LOG_FILE} == {"a", "c", TAGGER_FILE}


@pytest.mark.parametrize("name", [".lock", TAGGER_FILE, CORPUS_FILE, "unfinished.json", "config.json"])
def test_another_programs_folder_is_refused_whatever_its_files_are_called(tmp_path, name):
    (tmp_path / name).write_text('{"mine": true}')
    refused(tmp_path, "did not write", True)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: '{"mine": true}'}


def test_a_saved_tagger_beside_somebodys_folder_is_not_trained_over(tmp_path):
    save(tmp_path, "weights")
    (tmp_path / "checkpoint").mkdir()
    refused(tmp_path, "did not write", True)


def test_our_own_folders_that_must_not_be_written_to(tmp_path):
    save(tmp_path / "done", "weights")
    refused(tmp_path / "done", "finished result", False)
    refused(tmp_path / "done", "also an input", True, [str(tmp_path / "done")])
    save(tmp_path / "killed/checkpoint", "weights")
    (tmp_path / "killed" / LOG_FILE).touch()
    refused(tmp_path / "killed", "unfinished run", False)
    with OutputDir(tmp_path / "busy").claim(TAGGER_FILE):
        refused(tmp_path / "busy", "Another command", True)


def test_what_a_killed_command_left_is_cleared_away(tmp_path):
    for name in (".partial-1-result/shard-00000.parquet", ".partial-2-unfinished.json", LOG_FILE):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    with (out := OutputDir(tmp_path)).claim(CORPUS_FILE):
        assert {path.name for path in tmp_path.rglob("*")} == {LOCK_FILE, out.scratch.name, LOG_FILE}


def test_a_job_does_not_write_into_the_copy_that_ray_deletes(tmp_path, monkeypatch):
    copy = tmp_path / "runtime_resources/working_dir_files/_ray_pkg_1"
    copy.mkdir(parents=True)
    monkeypatch.chdir(copy)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert output_path("runs/a") == tmp_path / "home/pico-ray/runs/a"
