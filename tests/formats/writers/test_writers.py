import contextlib
import csv
import datetime
import gzip
import json
import os
import tempfile
from pathlib import Path

import openpyxl
import pyarrow.parquet
import pytest
import rispy
from hypothesis import given
from hypothesis import strategies as st
from openpyxl.utils.escape import unescape

from pico_ray import UserError
from pico_ray.formats import writers
from pico_ray.formats.convert import convert_records
from pico_ray.formats.readers import read_records
from pico_ray.formats.writers import Output
from pico_ray.formats.writers.tags import Selection, split_tags
from pico_ray.records import parse_record

TITLE, ABSTRACT = "Budesonide 😀 in asthma", "Children with asthma on budesonide.\nWe measured cough."
TEXT = f"{TITLE}\n\n{ABSTRACT}"


def words(text):
    return {"start": TEXT.index(text), "end": TEXT.index(text) + len(text), "text": text}


TAGS = {
    "concepts": [
        {"aspect": "population", "id": "D1", "name": "Asthma", "score": 0.9, "evidence": words("asthma")},
        {"aspect": "intervention", "id": "D2", "name": "Budesonide", "score": 0.8},
        {"aspect": "intervention", "id": "D3", "name": "Placebo", "score": 0.4},
    ],
    "spans": [
        words("Children with asthma on budesonide") | {"aspect": "population", "score": 0.7},
        words("budesonide") | {"aspect": "intervention", "score": 0.6},
        words("budesonide.\nWe") | {"aspect": "outcome", "score": 0.5},
    ],
}
ROW = {"id": "007", "title": TITLE, "abstract": ABSTRACT, "pico": TAGS}
RIS = (
    "TY  - JOUR\nT1  - A title\nA1  - Ng, A.\nA1  - Li, B.\nAD  - Cork\nAD  - Oslo\nKW  - one\ntwo\nN2  - Some\n"
    "text.\nZZ  - unknown\nPB  - \nUR  - https://example.org/a\nID  - 71\nER  - \n"
)


def convert(source, out, *selection, overwrite=False):
    records = map(parse_record, source) if isinstance(source, list) else read_records([str(source)])
    convert_records(records, Selection(*selection), Output(str(out), overwrite))
    return out


def entries(path):
    return [split_tags(record) for record in read_records([str(path)])]


@pytest.mark.parametrize("name", ["a.jsonl", "a.JSONL.gz", "a.parquet", "a.csv", "a.tsv.gz", "a.xlsx"])
def test_records_and_tags_come_back_in_order_with_duplicates(tmp_path, name):
    empty = {"id": "=2", "title": "", "abstract": "", "note": "-x", "pico": {"concepts": [], "spans": []}}
    rows = [ROW | {"outcome": ["a; b"]}, empty, *[ROW] * 260]
    back = entries(convert(rows, tmp_path / name))
    assert [(e.record.id, e.record.text, e.tags) for e in back] == [
        (row["id"], parse_record(row).text, row["pico"]) for row in rows
    ]
    assert (back[0].record.labels, back[1].record.fields["note"]) == ({"outcome": ["a; b"]}, "-x")
    assert not [key for key in back[0].record.fields if key.startswith("pico")]
    assert [path.name for path in tmp_path.iterdir()] == [name]


VALUES = st.recursive(
    st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.sampled_from(["", "1", "é"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("xy"), inner),
    max_leaves=4,
)


@given(st.lists(st.dictionaries(st.sampled_from("abc"), VALUES), min_size=1, max_size=4))
def test_parquet_keeps_ragged_keys_and_mixed_types(extras):
    rows = [{"text": "t"} | extra for extra in extras]
    with tempfile.TemporaryDirectory() as folder:
        back = entries(convert(rows, Path(folder, "a.parquet")))
    assert [{key: value for key, value in e.row().items() if value is not None} for e in back] == rows


def test_parquet_types_are_plain_where_they_can_be(tmp_path):
    rows = [ROW | {"year": 1, "late": None, "mixed": 1}] * 256 + [ROW | {"year": 2.5, "late": ["x"], "mixed": "1"}]
    table = pyarrow.parquet.read_table(convert(rows, tmp_path / "a.parquet"))
    assert table.to_pylist()[-1] | {"pico": TAGS} == rows[-1] | {"mixed": '"1"'}
    assert table["pico"][0].as_py()["spans"] == TAGS["spans"]


def test_text_is_never_a_formula(tmp_path):
    texts = ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=1", "'=1", "{=1}", "https://example.org"]
    rows = [{"text": text, "=name": "-0.5"} for text in texts]
    with convert(rows, tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *lines = csv.reader(file)
    assert header == ["text", "'=name"]
    assert lines == [[f"'{text}" if text[0] not in "{h" else text, "-0.5"] for text in texts]
    cells = [cell for row in openpyxl.load_workbook(convert(rows, tmp_path / "a.xlsx")).active for cell in row]
    assert {(cell.data_type, cell.hyperlink) for cell in cells} == {("s", None)}
    assert [cell.value for cell in cells[2::2]] == texts


def test_a_sheet_cuts_and_rounds_nothing(tmp_path, capsys, monkeypatch):
    day = datetime.datetime(2020, 1, 2, 3, 4)
    row = {"text": "a\x00\x0b\r\n_x0041_", "long": "😀" * 20_000, "big": 10**17 + 1, "year": 2020, "day": day}
    header, cells = openpyxl.load_workbook(convert([row], tmp_path / "a.xlsx")).active.values
    back = dict(zip(header, cells, strict=True))
    assert back["long"] + back["long (part 2)"] == row["long"]
    assert (back["big"], back["year"], back["day"]) == (str(10**17 + 1), 2020, day)
    assert unescape(back["text"]) == row["text"]
    assert "long (part 2)" in capsys.readouterr().err
    monkeypatch.setitem(writers.FORMATS, ".xlsx", writers.Format("writers.tables:write_xlsx", most_records=1))
    with pytest.raises(UserError, match="at most 1 records"):
        convert([row, row], tmp_path / "b.xlsx")
    assert [path.name for path in tmp_path.iterdir()] == ["a.xlsx"]


def test_a_table_keeps_its_own_columns_and_a_users_edits(tmp_path):
    (tmp_path / "in.csv").write_text("PMID,Title,Note,Note,pico\n007, A ,x,y,mine\n")
    output = Output(str(tmp_path / "a.csv"), False)
    with output.claimed():
        output.write(entry._replace(tags=TAGS) for entry in entries(tmp_path / "in.csv"))
    text = output.path.read_text("utf-8-sig")
    assert text.startswith("PMID,Title,Note,Note,pico_input,pico_population,pico_intervention,pico_outcome,")
    assert "\n007, A ,x,y,mine,Asthma,Budesonide; Placebo,," in text
    output.path.write_text(text.replace(",Asthma,", ",Wheeze,"))
    assert entries(convert(output.path, tmp_path / "b.csv"))[0].record.fields["pico_population_input"] == "Wheeze"


def test_rispy_reads_every_field_of_a_ris_input(tmp_path, write):
    (tmp_path / "in.ris").write_text(RIS)
    (before,) = rispy.loads(RIS)
    assert convert(tmp_path / "in.ris", tmp_path / "same.ris").read_text() == RIS + "\n"
    tagged = write("tagged.jsonl", [entries(tmp_path / "in.ris")[0].row() | {"pico": TAGS}])
    (after,) = rispy.load(convert(tagged, tmp_path / "a.ris"), encoding="utf-8")
    keywords = ["one", "two", "Population: Asthma", "Intervention: Budesonide", "Intervention: Placebo"]
    assert after == before | {"keywords": keywords}


def test_other_fields_become_ris_tags_or_notes(tmp_path):
    row = {"id": "007", "text": "Title\n\nOne.\nER  - \nTwo.", "Authors": "Ng, A.; Li, B.", "DOI": "10.1/x", "arms": 2}
    (after,) = rispy.load(convert([row], tmp_path / "a.ris"))
    assert after == {
        **{"type_of_reference": "JOUR", "id": "007", "title": "Title", "abstract": "One. ER  - Two."},
        **{"authors": ["Ng, A.", "Li, B."], "doi": "10.1/x", "notes": ["arms: 2"]},
    }


@pytest.mark.parametrize("name", ["a.conll", "a.brat"])
def test_overlapping_spans_are_read_back(tmp_path, name):
    back = [entry.record for entry in entries(convert([ROW, ROW, ROW | {"id": "../x y"}], tmp_path / name))]
    assert len(back) == 3
    assert {"007", "../x y"} <= {record.id for record in back}
    for record in back:
        found = {(aspect, "".join(record.text[start:end].split())) for aspect, start, end in record.spans}
        assert found == {(span["aspect"], "".join(span["text"].split())) for span in TAGS["spans"]}


def test_bio_uses_a_corpus_own_words(tmp_path):
    spans = [{"aspect": "outcome", "start": 0, "end": 3}, {"aspect": "outcome", "start": 4, "end": 5}]
    row = {"id": "1", "text": "a-b c", "tokens": [[0, 3], [4, 5]], "spans": spans}
    lines = gzip.decompress(convert([row], tmp_path / "a.bio.gz").read_bytes()).decode().splitlines()
    assert lines == ["-DOCSTART- (1)", "", "a-b\tO\tO\tB-outcome", "c\tO\tO\tB-outcome", ""]


@pytest.mark.parametrize(
    ("selection", "ids"),
    [((0.8,), "D1 D2"), ((None, 1), "D1 D2"), ((None, 1, ["BUDESONIDE"]), "D1 D3"), ((None, None, ["d1"]), "D2 D3")],
)
def test_concepts_are_selected(tmp_path, selection, ids):
    pico = json.loads(convert([ROW], tmp_path / "a.jsonl", *selection).read_bytes())["pico"]
    assert [concept["id"] for concept in pico["concepts"]] == ids.split()
    assert pico["spans"] == (TAGS["spans"][::2] if "D3" in ids and "D2" not in ids else TAGS["spans"])


def test_phrases_are_keywords_only_where_there_are_no_concepts_at_all(tmp_path):
    bare = ROW | {"pico": TAGS | {"concepts": []}}
    assert "phrase" not in convert([bare, ROW], tmp_path / "a.ris").read_text("utf-8")
    assert "KW  - Outcome phrase: budesonide. We\n" in convert([bare], tmp_path / "b.ris").read_text("utf-8")


def test_what_would_lose_or_misplace_something_is_refused(tmp_path):
    old = convert([ROW], tmp_path / "a.html")
    before = old.read_bytes()
    (tmp_path / "link.html").symlink_to(old)
    (tmp_path / "mine.brat").mkdir()
    (tmp_path / "mine.brat" / "notes.txt").write_text("mine")
    for message, action in {
        "add --overwrite": lambda: convert([ROW], old),
        "is an input": lambda: Output(str(old), True, [tmp_path / "link.html"]),
        "text has changed": lambda: convert([ROW | {"title": "Another"}], old, overwrite=True),
        "other files than pico-ray wrote": lambda: convert([ROW], tmp_path / "mine.brat", overwrite=True),
        "no spans": lambda: convert([{"text": "t"}], tmp_path / "a.conll"),
        "must end in": lambda: convert([ROW], tmp_path / "a.docx"),
        "gzipped": lambda: convert([ROW], tmp_path / "a.xlsx.gz"),
    }.items():
        with pytest.raises(UserError, match=message):
            action()
    with Output(str(old), True).claimed(), pytest.raises(UserError, match="Another command"):
        convert([ROW], old, overwrite=True)
    assert old.read_bytes() == before


@pytest.mark.parametrize("added", [["visual.conf"], [".gitignore"], ["mine.ann", "mine.txt"], []])
def test_only_a_brat_folder_that_we_wrote_is_replaced(tmp_path, added):
    out = convert([{"id": "1", "text": "Zinc", "spans": []}], tmp_path / "a.brat")
    for name in added:
        (out / name).touch()
    with pytest.raises(UserError, match="other files") if added else contextlib.nullcontext():
        convert([{"id": "2", "text": "Iron", "spans": []}], out, overwrite=True)
    kept = "1" if added else "2"
    assert set(os.listdir(out)) == {"annotation.conf", f"{kept}.ann", f"{kept}.txt", *added}
