import json
import os
import shutil

import pytest

import pico_ray
from pico_ray import UserError


def test_saving_replaces_a_tagger_and_nothing_else(trained, encoder, tmp_path):
    tagger, theirs = pico_ray.load(trained), shutil.copytree(encoder, tmp_path / "theirs")
    before = {path.name: path.read_bytes() for path in theirs.iterdir()}
    with pytest.raises(UserError, match=r"has a config\.json that pico-ray did not write"):
        tagger.save(theirs)
    assert {path.name: path.read_bytes() for path in theirs.iterdir()} == before
    for _ in range(2):
        tagger.save(tmp_path)
    assert pico_ray.load(tmp_path).tag(["asthma"]) == tagger.tag(["asthma"]) and theirs.exists()


def test_a_tagger_with_any_file_partly_zeroed_is_refused(trained, make_job, tmp_path):
    for name in json.loads((trained / "tagger.json").read_bytes())["files"]:
        copy = shutil.copytree(trained, tmp_path / name)
        content = (copy / name).read_bytes()
        (copy / name).write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
        with pytest.raises(UserError, match=f"damaged: {name} has changed"):
            pico_ray.load(copy)
        with pytest.raises(UserError, match=f"damaged: {name} has changed"):
            make_job(encoder=str(copy))


@pytest.mark.parametrize("room", [100, 2000, 30_000, 300_000])
def test_a_full_disk_gets_one_sentence_and_leaves_the_earlier_tagger(trained, tmp_path, largest_file, room):
    tagger, out = pico_ray.load(trained), shutil.copytree(trained, tmp_path / "out")
    with pytest.raises(UserError, match=r"^Cannot write to \S+/out: File too large\.$"), largest_file(room):
        tagger.save(out)
    assert set(os.listdir(out)) == set(os.listdir(trained))
    assert pico_ray.load(out).tag(["asthma"]) == tagger.tag(["asthma"])
