"""A saved tagger must not give away what single training records say."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import pico_ray
from pico_ray.data.examples import example_records
from pico_ray.ranking.stems import ngrams, read_stems

RECORDS = 97
SECRETS = {"zanzibar": [0], "quokka": [1], "xylophone": [2, 3]}


@pytest.fixture(scope="module", params=[0, "all"], ids=["frozen", "trained encoder"])
def folder(request, make_job, train, tmp_path_factory):
    rows = example_records(RECORDS, 1)
    for word, places in (SECRETS | {"marmalade": range(10, 20)}).items():
        for place in places:
            rows[place]["abstract"] += f" {word}"
    rows[0]["population"] = ["Loneliness"]
    rows[4]["abstract"] += " ~"
    copies = [rows[1] | {"id": f"copy {number}"} for number in range(3)]
    job = make_job(rows + copies, epochs=2, trainable_layers=request.param, validation_fraction=0.3)
    train(job)
    job.tagger.save(folder := tmp_path_factory.mktemp("private"))
    return folder


def hashes(text):
    return set(ngrams(read_stems(text)).tolist())


def test_no_file_has_a_word_of_one_or_two_texts_or_its_hash(folder):
    stored = b"".join(path.read_bytes() for path in folder.iterdir())

    def found(word):
        return word.encode() in stored or any(np.uint64(value).tobytes() in stored for value in hashes(word))

    assert found("marmalade") and not any(map(found, SECRETS))
    memory = pico_ray.load(folder).ranker.memory
    assert len({memory.idf(read_stems(word).stems).item() for word in (*SECRETS, "unheard")}) == 1


def test_every_stored_word_or_pair_is_in_three_texts(folder):
    texts = [hashes(f"{row['title']}\n\n{row['abstract']}") for row in example_records(RECORDS, 1)]
    stored = set(pico_ray.load(folder).ranker.memory.words.hashes.tolist())
    rare = {value for text in texts[2:] for value in text if sum(value in other for other in texts) < 3} - texts[1]
    assert len(rare) > 100 and len(stored) > 100 and not rare & stored


def test_nothing_has_a_row_per_record_and_a_label_of_one_record_has_no_words(folder):
    sizes = {size for file in folder.glob("*.safetensors") for t in load_file(file).values() for size in t.shape}
    assert not sizes & {RECORDS + 3, RECORDS + 4}
    tagger = pico_ray.load(folder)
    lone, common = tagger.vocabulary.numbers({"population": ["Loneliness", "Asthma"]})
    for matrix in (tagger.ranker.memory.ridge, tagger.ranker.memory.cues):
        assert matrix[:, [lone]].nnz == 0 < matrix[:, [common]].nnz


def test_the_vector_of_a_token_of_one_record_is_the_original_encoders(folder, encoder, tokenizer):
    name = "embeddings.word_embeddings.weight"
    before, after = (load_file(f"{path}/model.safetensors")[name] for path in (encoder, folder))
    planted, unused, common = tokenizer.convert_tokens_to_ids(["~", "^", "trial"])
    assert torch.equal(before[[planted, unused]], after[[planted, unused]])
    frozen = json.loads((folder / "tagger.json").read_text())["config"]["trainable_layers"] == 0
    assert torch.equal(before[common], after[common]) == frozen
