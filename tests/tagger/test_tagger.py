import json
import shutil
import subprocess
import sys

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import pico_ray
from pico_ray.data.examples import example_records

TEXTS = [f"{row['title']}\n\n{row['abstract']}" for row in example_records(12, 2)]
TRIAL = (
    "Oral zanamivir for asthma: a randomised trial\n\nAdults with asthma took zanamivir or placebo. We assessed pain."
)


@pytest.fixture(scope="module")
def tagger(trained):
    return pico_ray.load(trained)


def by_id(pico):
    return {concept["id"]: concept for concept in pico["concepts"]}


def test_concepts_come_with_their_words(tagger):
    found = by_id(tagger.tag([TRIAL])[0])
    assert [found[label]["evidence"]["text"] for label in ("Asthma", "Placebo", "Pain")] == [
        "asthma",
        "placebo",
        "pain",
    ]


@given(
    st.text(max_size=200)
    | st.lists(st.sampled_from(["asthma ", "İ", "😀", "(CKD) ", "\n", "pain ", "\0"])).map("".join)
)
def test_any_text_gets_well_formed_tags(tagger, text):
    (pico,) = tagger.tag([text], threshold=0)
    assert bool(pico["concepts"]) == bool(text.strip())
    for concept in pico["concepts"]:
        assert 0 <= concept["score"] <= 1
        if evidence := concept.get("evidence"):
            assert text[evidence["start"] : evidence["end"]] == evidence["text"] != ""


def test_a_long_text_is_read_to_its_end(tagger):
    filler = "We assigned the volunteers and assessed them after some weeks. " * 100
    scores = [by_id(pico)["Migraine"] for pico in tagger.tag([filler, filler + "All had migraine."], threshold=0)]
    assert scores[1]["score"] > 2 * scores[0]["score"]
    assert scores[1]["evidence"]["start"] > len(filler)


def test_tags_do_not_depend_on_the_other_texts(tagger):
    for together, text in zip(tagger.tag(TEXTS, threshold=0), TEXTS, strict=True):
        alone = by_id(tagger.tag([text], threshold=0)[0])
        assert {k: c["score"] for k, c in by_id(together).items()} == pytest.approx(
            {k: c["score"] for k, c in alone.items()}, abs=0.02
        )


def test_concepts_are_added_without_training_or_changing_the_others(trained, tmp_path):
    tagger = pico_ray.load(trained)
    before = by_id(tagger.tag([TRIAL], threshold=0)[0])
    rows = [{"id": "Z1", "name": "Relenza", "synonyms": ["zanamivir"], "aspect": "intervention"}, {"name": "Gout"}]
    assert tagger.add_concepts(rows) == 2
    tagger.save(tmp_path)
    reloaded = pico_ray.load(tmp_path)
    found = by_id(reloaded.tag([TRIAL])[0])
    assert (found["Z1"]["aspect"], found["Z1"]["evidence"]["text"]) == ("intervention", "zanamivir")
    assert "Gout" not in found
    after = by_id(reloaded.tag([TRIAL], threshold=0)[0])
    assert {k: after[k]["score"] for k in before} == pytest.approx({k: c["score"] for k, c in before.items()}, abs=1e-3)


def test_every_row_that_is_not_added_is_named(trained, capsys):
    rows = [
        {"name": "Drugs", "synonyms": ["metformin", "sertraline"]},
        {"id": "A10", "name": "metformin", "synonyms": ["Glucophage"]},
        {"name": "Pain", "synonyms": ["Ache"]},
        {"name": "Humans", "aspect": "mesh"},
    ]
    assert pico_ray.load(trained).add_concepts(rows) == 1
    assert capsys.readouterr().err.splitlines() == [
        'Merged the row "metformin" (A10) into the intervention "Metformin".',
        'Merged the row "Pain" into the outcome "Pain".',
        'Left out 1 row(s) of an aspect that this tagger lacks. The first: "Humans".',
    ]


def test_the_folder_has_no_pickle_and_a_stock_encoder(trained):
    assert {path.suffix for path in trained.iterdir()} <= {".json", ".jsonl", ".safetensors"}
    _, report = transformers.AutoModel.from_pretrained(trained, output_loading_info=True)
    assert not any(report.values())


def test_a_newer_or_damaged_tagger_is_refused(trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "copy")
    (folder / "head.safetensors").write_bytes(b"short")
    with pytest.raises(pico_ray.UserError, match="damaged"):
        pico_ray.load(folder)
    (folder / "ranker.safetensors").unlink()
    with pytest.raises(pico_ray.UserError, match="lost its file ranker"):
        pico_ray.load(folder)
    (folder / "tagger.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(pico_ray.UserError, match="newer pico-ray"):
        pico_ray.load(folder)


def test_a_lone_string_is_not_taken_for_a_list_of_letters(tagger):
    with pytest.raises(pico_ray.UserError, match="list of texts"):
        tagger.tag(TRIAL)


def test_the_core_imports_neither_ray_nor_deepspeed_nor_mlflow(trained):
    script = f"import sys, pico_ray.training.job; pico_ray.load({str(trained)!r}).tag(['x']); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"ray", "deepspeed", "mlflow"} & set(modules)
