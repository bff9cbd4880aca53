import json

import pytest

from pico_ray.errors import UserError

RIS = """TY  - JOUR
ID  - 007
T1  - Café
N2  - One
HR - two
KW  - a
b
ZZ  - unknown
KW  - c
C1  - Gout; Pain
ER  - \n"""
MEDLINE = """
PMID- 1
TI  - A long
      title.
AB  - Words.
MH  - *Asthma/drug therapy
MH  - Aged, 80 and over

PMID- 2
BTI - A book
"""
STUDY = {
    "protocolSection": {
        "identificationModule": {"nctId": "NCT1", "briefTitle": "T"},
        "descriptionModule": {"briefSummary": "S"},
        "conditionsModule": {"conditions": ["Gout"]},
        "outcomesModule": {"primaryOutcomes": [{"measure": "Pain"}], "secondaryOutcomes": [{"measure": "Death"}]},
    },
    "hasResults": False,
}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.ris", RIS),
        ("a.txt", "\ufeff" + RIS.replace("\n", "\r\n")),
        ("a.csv", 'Record #1 of 1\nContent: text/plain; charset="UTF-8"\n\n' + RIS + "\nLink to the text\n"),
        ("a.ris", RIS.replace("TY", "ty").replace("T1", "t1").replace("\n", "\r").rstrip()),
    ],
    ids=range(4),
)
def test_ris_can_be_written_back_as_it_was(read, name, content):
    (record,) = read(name, content)
    assert (record.id, record.text, record.labels) == ("007", "Café\n\nOne HR - two", {})
    assert "".join(f"{tag}  - {value}\n" for tag, value in [*record.original.items, ("ER", "")]) == RIS
    assert record.fields["ris"]["KW"] == ["a\nb", "c"]


@pytest.mark.parametrize(
    ("lines", "identifier"),
    [
        ("AN  - CN-1\nC3  - PUBMED 5,EMBASE 6", "5"),
        ("DB  - Embase\nU2  - L1\nC5  - 5", "5"),
        ("ID  - 1\nAN  - 5\nDP  - NLM", "5"),
        ("AN  - WOS:1\nC3  - A university\nDO  - 10.1/x", "WOS:1"),
        ("AN  - \nDO  - 10.1/x", "10.1/x"),
    ],
)
def test_the_id_is_the_pmid_where_there_is_one(read, lines, identifier):
    assert read("a.ris", f"TY  - JOUR\n{lines}\nER  -\n")[0].id == identifier


def test_a_tag_can_hold_labels(read):
    assert read("a.ris", RIS, columns={"outcome": "c1"})[0].labels == {"outcome": ["Gout", "Pain"]}


def test_a_citation_that_is_cut_short_is_named(read):
    with pytest.raises(UserError, match="line 12: the citation is cut short"):
        read("a.ris", RIS + RIS[:30])


def test_medline_text(read):
    assert [(record.id, record.text, record.labels) for record in read("a.ris", MEDLINE)] == [
        ("1", "A long title.\n\nWords.", {"mesh": ["Asthma", "Aged, 80 and over"]}),
        ("2", "A book\n\n", {}),
    ]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "content", [STUDY, [STUDY], {"totalCount": 1, "studies": [STUDY], "nextPageToken": "x"}], ids=range(3)
)
def test_the_registrys_json(read, content, indent):
    (record,) = read("a.txt", json.dumps(content, indent=indent))
    assert (record.id, record.text) == ("NCT1", "T\n\nS")
    assert record.labels == {"population": ["Gout"], "outcome": ["Pain", "Death"]}
    assert record.fields.items() >= STUDY.items()


def test_bioasq_of_any_length(read):
    articles = [{"pmid": str(n), "title": "T", "abstractText": "é" * n, "meshMajor": ["A, b"]} for n in range(400)]
    records = read("a.json", '{"articles": [\n' + ",\n".join(map(json.dumps, articles)) + "]}")
    assert [(r.id, r.text, r.labels) for r in records] == [
        (str(n), "T\n\n" + "é" * n, {"mesh": ["A, b"]}) for n in range(400)
    ]
    assert records[-1].place.endswith("line 401")


def test_json_keys_can_be_named(read):
    content = '{"Body": "x", "text": "old", "Dx": "a; b"}'
    (record,) = read("a.jsonl", content, columns={"text": "body", "outcome": "dx"})
    assert (record.text, record.labels, record.fields["text (original)"]) == ("x", {"outcome": ["a", "b"]}, "old")


def test_a_text_file_is_one_record(read):
    (record,) = read("trial.txt", "\ufeffAbstract\r\n\r\nFirst, we saw.\r\nThen, we left.\r\n")
    assert (record.id, record.text) == ("trial", "Abstract\n\nFirst, we saw.\nThen, we left.")
