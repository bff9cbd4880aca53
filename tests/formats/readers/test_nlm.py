import io
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lxml import etree

from pico_ray.errors import UserError
from pico_ray.formats.readers import nlm, read_records
from pico_ray.records import HISTORY_KEY, History

DECOY = "<MedlineCitation><PMID>666</PMID><Abstract></Abstract></MedlineCitation>"
WORDS = ["a", " ", "\n", "\r\n", "é", "\xa0", ">", "!", "?", "'", "&amp;lt;", "&lt;i&gt;", "&#x3b1;", "&#150;", "&own;"]
ASIDES = [f"<!--{DECOY}\n-->", f"<![CDATA[{DECOY}<!-- &amp; <?x?>]]>", "<?page <!-- ?>", "<br/>", "<!---->"]
MARKUP = st.recursive(
    st.lists(st.sampled_from(WORDS + ASIDES), max_size=6).map("".join),
    lambda inner: st.tuples(inner, inner).map(lambda parts: "<m:i x='>\"/' y=\"'\"\n>{}</m:i >{}".format(*parts)),
    max_leaves=3,
)


def citation(pmid=1, title="T", abstract="A", extra=""):
    return (
        f"<PubmedArticle><MedlineCitation\nOwner='NLM'><PMID Version='2'>{pmid}</PMID><Article>"
        f"<ArticleTitle>{title}</ArticleTitle><Abstract ><AbstractText/>"
        f'<AbstractText NlmCategory="A" Label="AGE > 6 &amp; X/Y">. {abstract}</AbstractText></Abstract >'
        f"</Article>{extra}</MedlineCitation ><PubmedData><History/></PubmedData></PubmedArticle>\n"
    )


def rows(body, head="", encoding="utf-8"):
    return list(nlm.nlm_rows(io.BytesIO(f"{head}<PubmedArticleSet>{body}</PubmedArticleSet>".encode(encoding))))


@settings(max_examples=100)
@given(st.lists(st.tuples(MARKUP, MARKUP, st.sampled_from(ASIDES)), min_size=1, max_size=4), st.integers(230, 500))
def test_cutting_bytes_gives_what_a_tree_gives_wherever_blocks_end(parts, block):
    body = "".join(citation(n, title, abstract) + aside for n, (title, abstract, aside) in enumerate(parts))
    head = f'<!DOCTYPE PubmedArticleSet [<!ENTITY own "{DECOY}">]>\n<PubmedArticleSet xmlns:m="m">'
    xml = f"{head}{body}</PubmedArticleSet>".encode()
    tree = etree.fromstring(xml, etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True))

    def text(element):
        return " ".join("".join(element.itertext()).split())

    # libxml2 gives the line on which a start tag ends.
    expected = [
        (c.sourceline - 1, c.findtext("PMID"), text(c[1][0]), f"AGE > 6 & X/Y: {text(c[1][1])}")
        for c in tree.iterfind("PubmedArticle/MedlineCitation")
    ]
    with patch.object(nlm, "_BLOCK_BYTES", block):
        assert [(n, r["id"], r["title"], r["abstract"]) for n, r in nlm.nlm_rows(io.BytesIO(xml))] == expected


@pytest.mark.parametrize(
    ("head", "encoding"),
    [("", "utf-8-sig"), ("", "utf-16"), ('<?xml version="1.0" encoding="ISO-8859-1"?>', "latin-1")],
)
def test_other_encodings(head, encoding):
    assert rows(citation(title="Café"), head, encoding) == rows(citation(title="Café"))


def test_books_headings_dates_and_deletions():
    extra = (
        "<DateRevised><Year>2020</Year><Month>8</Month><Day>18</Day></DateRevised><MeshHeadingList>"
        "<MeshHeading><DescriptorName MajorTopicYN='N' UI='D1'>Sleep</DescriptorName></MeshHeading>"
        "<MeshHeading><DescriptorName>Wit &amp; Humor</DescriptorName></MeshHeading></MeshHeadingList>"
    )
    book = "<BookDocument><PMID>2</PMID><Book><BookTitle book='b'>Genes</BookTitle></Book></BookDocument>"
    found = rows(f"{citation(extra=extra)}{book}<DeleteCitation/><DeleteCitation><PMID>3</PMID></DeleteCitation>")
    assert [(row["id"], row.get("title"), row.get("mesh"), row[HISTORY_KEY]) for _, row in found] == [
        ("1", "T", ["D1", "Wit & Humor"], History(2, "20200818", False, {"D1": "Sleep", "Wit & Humor": "Wit & Humor"})),
        ("2", "Genes", None, History(1)),
        ("3", None, None, History(deleted=True)),
    ]


def test_an_unusable_citation_is_reported_and_the_next_is_read():
    cites = citation(extra="<CommentsCorrections><PMID>9</PMID></CommentsCorrections>")
    deep = citation(abstract="<i>" * 300 + "</i>" * 300)
    (_, first), (_, second), (line, row) = rows(cites.replace("<PMID Version='2'>1</PMID>", "") + deep + citation(5))
    assert "no PMID" in str(first)
    assert "nested deeper" in str(second)
    assert (line, row["id"]) == (5, "5")


@pytest.mark.parametrize("end", ["<AuthorList><Author></AuthorList>", "<Keyword>R & D</Keyword>", "<PubmedArticle>"])
def test_faults_in_the_parts_that_we_skip_are_reported(tmp_path, end):
    (tmp_path / "a.xml").write_text(f"<PubmedArticleSet>{citation() * 2}{end}</PubmedArticleSet>")
    with pytest.raises(UserError, match=r"a.xml, line 5: .*XML"):
        list(read_records([str(tmp_path / "a.xml")]))


def test_no_external_entity_or_dtd_is_read(tmp_path):
    (tmp_path / "secret").write_text("secret")
    (tmp_path / "broken.dtd").write_text("<!this would not parse")
    head = f'<!DOCTYPE x SYSTEM "{tmp_path}/broken.dtd" [<!ENTITY e SYSTEM "{tmp_path}/secret">]>'
    assert rows(citation(title="&e;"), head)[0][1]["title"] == "&e;"
