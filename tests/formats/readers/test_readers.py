import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pico_ray.errors import UserError
from pico_ray.formats.readers import read_concepts, read_records
from pico_ray.formats.readers.files import find_sources
from pico_ray.records import parse_record
from pico_ray.vocabulary import Concept

ROW = {"id": "1", "title": "Café", "abstract": "One\u2028two", "population": ["Asthma"], "outcome": []}
LINE = json.dumps(ROW, ensure_ascii=False)
CITATIONS = """<?xml version="1.0"?>
<!DOCTYPE PubmedArticleSet PUBLIC "-//NLM//DTD PubMedArticle//EN" "pubmed.dtd">
<PubmedArticleSet><PubmedArticle><MedlineCitation><PMID Version="2">7</PMID>
<Article><ArticleTitle>CO<sub>2</sub> &amp; <i>sleep</i></ArticleTitle><Abstract>
<AbstractText Label="AIM">To see.</AbstractText><AbstractText Label="RESULTS">We
  saw.</AbstractText></Abstract></Article>
<CommentsCorrectionsList><CommentsCorrections><PMID>99</PMID></CommentsCorrections></CommentsCorrectionsList>
<MeshHeadingList><MeshHeading><DescriptorName UI="D1">Sleep</DescriptorName></MeshHeading></MeshHeadingList>
</MedlineCitation></PubmedArticle>
<PubmedArticle><MedlineCitation><PMID>8</PMID><Article><ArticleTitle>Bare</ArticleTitle></Article>
<OtherAbstract Language="fre"><AbstractText>Non.</AbstractText></OtherAbstract>
<OtherAbstract Language="eng"><AbstractText>Yes.</AbstractText></OtherAbstract></MedlineCitation></PubmedArticle>
<DeleteCitation><PMID>9</PMID></DeleteCitation></PubmedArticleSet>"""


def read(path):
    return [(record.id, record.text, record.labels) for record in read_records([str(path)])]


@pytest.mark.parametrize(
    "content",
    [
        LINE,
        f"\ufeff{LINE}\r\n",
        f"\n  \n{LINE}\n\n",
        json.dumps({f"{key.upper()} ": value for key, value in ROW.items()}),
        json.dumps(ROW | {"id": 1, "population": [" Asthma", "Asthma", ""], "mesh": None, "text": float("nan")}),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, content):
    (tmp_path / "a.jsonl").write_bytes(content.encode())
    assert read(tmp_path / "a.jsonl") == [("1", "Café\n\nOne\u2028two", {"population": ["Asthma"], "outcome": []})]


def test_gzip_parquet_folders_globs_and_uris_agree(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(LINE.encode()))
    pq.write_table(pa.Table.from_pylist([ROW]), tmp_path / "b.parquet")
    for name in ("notes.txt", ".hidden.jsonl", "vocabulary.jsonl"):
        (tmp_path / name).write_text("no records")
    expected = read(tmp_path / "a.jsonl.gz")
    assert read(tmp_path) == read(tmp_path / "[ab].*") == read(tmp_path.as_uri() + "/[ab]*") == expected * 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINE + "\n\n{oops", r"a.jsonl, line 3: expected one JSON object per line"),
        ("a.jsonl", '{"text": "x", "outcome": "Pain"}', r'line 1: "outcome" must be a list'),
        ("a.jsonl", '{"body": "x"}', r'line 1: the record has no "text".*body'),
        ("a.jsonl", '{"text": "x", "Text": "y"}', "given twice"),
        ("a.jsonl", "[1]", "line 1: expected a JSON object"),
        ("a.jsonl", json.dumps({"text": "x" * 1_000_001}), "the limit is 1,000,000"),
        ("a.jsonl", "\n", "no records"),
        ("a.jsonl", LINE.encode("utf-16"), "not UTF-8"),
        ("a.jsonl.gz", gzip.compress(LINE.encode())[:-9], "cannot be read"),
        ("a.parquet", "text", "a.parquet"),
        ("a.xml", CITATIONS[:400], r"a.xml, line \d+: this is not valid XML"),
        ("a.xml", "<records/>", "neither PubMed nor MeSH"),
    ],
    ids=range(12),
)
def test_bad_input_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UserError, match=message):
        read(tmp_path / name)


@given(
    st.dictionaries(
        st.sampled_from(["id", "text", "Title", "mesh", "x"]),
        st.recursive(st.none() | st.text() | st.floats(), st.lists),
    )
)
def test_any_row_is_either_read_or_refused(row):
    try:
        record = parse_record(row)
    except ValueError as error:
        assert str(error)
    else:
        assert record.id
        assert all(isinstance(label, str) for labels in record.labels.values() for label in labels)


def test_pubmed_xml(tmp_path):
    (tmp_path / "a.xml").write_text(CITATIONS)
    assert read(tmp_path / "a.xml") == [
        ("7", "CO2 & sleep\n\nAIM: To see. RESULTS: We saw.", {"mesh": ["D1"]}),
        ("8", "Bare\n\nYes.", {}),
    ]


def test_descriptor_xml(tmp_path):
    (tmp_path / "desc.xml").write_text(
        "<DescriptorRecordSet><DescriptorRecord><DescriptorUI>D1</DescriptorUI>"
        "<DescriptorName><String>Sleep</String></DescriptorName><ConceptList><Concept><TermList>"
        "<Term><String>Sleep</String></Term><Term><String>Slumber</String></Term>"
        "</TermList></Concept></ConceptList></DescriptorRecord></DescriptorRecordSet>"
    )
    assert read_concepts(str(tmp_path / "desc.xml")) == [Concept("D1", "Sleep", ("Slumber",))]


def test_nlm_files_go_by_number_however_they_are_given(tmp_path):
    paths = [tmp_path / name for name in ("pubmed26n1300.xml", "pubmed26n0001.xml")]
    for path in paths:
        path.touch()
    assert [source.name for source in find_sources(map(str, paths))] == [str(path) for path in paths[::-1]]
