"""MeSH headings by id and by name, through each command that reads them."""

import pytest

from pico_ray.config import build_config
from pico_ray.data.tasks import Pool
from pico_ray.runtime.storage import Storage
from pico_ray.training.inputs import read_inputs
from pico_ray.training.job import Job
from pico_ray.training.shuffle import Corpus

SLEEP, ASTHMA = ("D012890", "Sleep"), ("D001249", "Asthma")
VOCABULARY = [{"id": "D012890", "name": "Sleep"}, {"id": "D001249", "name": "Asthma", "synonyms": ["Old Asthma"]}]


@pytest.fixture
def xml(tmp_path):
    def write(name, headings):
        citations = (
            f"<PubmedArticle><MedlineCitation><PMID>{pmid}</PMID><Article><ArticleTitle>T</ArticleTitle>"
            f"<Abstract><AbstractText>Study {pmid}.</AbstractText></Abstract></Article><MeshHeadingList><MeshHeading>"
            f'<DescriptorName UI="{id}">{heading}</DescriptorName></MeshHeading></MeshHeadingList>'
            "</MedlineCitation></PubmedArticle>"
            for pmid, (id, heading) in enumerate(headings, 100)
        )
        (tmp_path / name).write_text(f"<PubmedArticleSet>{''.join(citations)}</PubmedArticleSet>")
        return str(tmp_path / name)

    return write


@pytest.fixture
def medline(tmp_path):
    def write(name, headings):
        citations = (
            f"PMID- {pmid}\nTI  - T\nAB  - Study {pmid}.\nMH  - *{heading}/therapy\n"
            for pmid, (_, heading) in enumerate(headings, 500)
        )
        (tmp_path / name).write_text("\n".join(citations))
        return str(tmp_path / name)

    return write


@pytest.fixture(params=["pretrain", "finetune"])
def data(request, encoder, tmp_path):
    def read(train, validation=None, vocabulary=None):
        config = build_config(request.param, {"encoder": encoder})
        if request.param == "finetune":
            return Job(config, read_inputs(train, validation, vocabulary)).data
        inputs = read_inputs([], validation, vocabulary)
        return Job(config, inputs, Corpus(train, inputs, Storage(str(tmp_path / "run")), Pool()).shuffled).data

    return read


def outputs(data):
    return {(concept.id, concept.name): concept.count for concept in data.vocabulary.concepts}


@pytest.mark.parametrize("with_vocabulary", [False, True])
def test_a_heading_has_one_output_however_it_is_given(data, xml, medline, write, with_vocabulary):
    files = [medline("a.nbib", [SLEEP, ASTHMA] * 5), xml("b.xml", [SLEEP, ASTHMA, SLEEP] * 2)]
    vocabulary = write("mesh.jsonl", VOCABULARY) if with_vocabulary else None
    assert outputs(data(files, None, vocabulary)) == {SLEEP: 9, ASTHMA: 7}


def test_validation_is_spelled_as_the_training_data_is(data, xml, medline):
    by_id, by_name = xml("a.xml", [SLEEP, ASTHMA] * 5), medline("b.nbib", [SLEEP, ASTHMA] * 5)
    assert [record.labels["mesh"] for record in data([by_id], by_name).validation[:2]] == [["D012890"], ["D001249"]]
    assert [record.labels["mesh"] for record in data([by_name], by_id).validation[:2]] == [["Sleep"], ["Asthma"]]


def test_a_retired_heading_leads_to_its_successor_or_is_kept(data, xml, write, capfd):
    merged, dropped = ("D000001", "Old Asthma"), ("D000002", "Vapours")
    path = xml("a.xml", [SLEEP, ASTHMA] * 15 + [merged, dropped])
    assert outputs(data([path], None, write("mesh.jsonl", VOCABULARY))) == {SLEEP: 15, ASTHMA: 16, dropped: 1}
    said = capfd.readouterr().err
    assert "Kept 1 MeSH heading(s) that the vocabulary lacks" in said and "The first: Vapours." in said
