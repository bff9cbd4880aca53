import datetime
import gzip
import io
import zipfile

import openpyxl
import pytest

from pico_ray.errors import UserError
from pico_ray.formats.readers import read_concepts
from pico_ray.vocabulary import Concept

CSV = 'ID,Title,Abstract,Year\n007,Café,"One, two\nthree",2001\n012,Only a title,,2002\n013,,,2003\n'
CLEAN = [("007", "Café\n\nOne, two\nthree"), ("012", "Only a title\n\n"), ("013", "\n\n")]


def texts(records):
    return [(record.id, record.text) for record in records]


def separated(separator):
    return CSV.replace(",", separator).replace(f"One{separator} ", "One, ")


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for cell in sheet["A"]:
            cell.number_format = "000"
    book.save(file := io.BytesIO())
    return file.getvalue()


VARIATIONS = {
    "clean": CSV,
    "semicolons": separated(";"),
    "tabs": separated("\t"),
    "spaces": separated(", "),
    "windows": "\ufeff" + CSV.replace("\n", "\r\n"),
    "old mac": CSV.replace("\n", "\r"),
    "letter case": CSV.replace("ID,Title,Abstract", "pmid , ARTICLE_TITLE,abstract note"),
    "empty rows": "\n,,,\n" + CSV.replace("\n012", "\n\n,,,\n012") + " \n",
    "notes above": "Title,My search\n-----\n\n" + CSV,
    "joined": CSV.replace("\n013", "\n\ufeffID,Title,Abstract,Year\n013"),
    "gzip": gzip.compress(CSV.encode()),
    "xlsx": workbook(
        Notes=[["Title", "My search"], ["By", "me"]],
        First=[["Results"], [], ["id", "Title", "Abstract"], [7, "Café", "One, two_x000D_\nthree"]],
        Second=[["Abstract", "Title", "ID"], [None, "Only a title", "012"], [None, None, "013"]],
    ),
}


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
@pytest.mark.parametrize("variation", VARIATIONS)
def test_a_table_as_people_save_it_reads_like_a_clean_one(read, name, variation):
    assert texts(read(name, VARIATIONS[variation])) == CLEAN


def test_every_cell_is_kept(read):
    (record,) = read("a.csv", "PMID,Heading,Title,Note,Note,\n1,Real,Dr,'=1+1,b,c\n", columns={"title": "heading"})
    assert record.fields == {
        "id": "1",
        "title": "Real",
        "PMID": "1",
        "Heading": "Real",
        "Title (column 3)": "Dr",
        "Note": "=1+1",
        "Note (column 5)": "b",
        "column 6": "c",
    }
    assert record.original.items[2:] == [("Title", "Dr"), ("Note", "=1+1"), ("Note", "b"), ("", "c")]
    assert record.place.endswith("a.csv, line 2")


def test_a_workbooks_cells_keep_their_types(read):
    (record,) = read("a.xlsx", workbook(S=[["Title", "N", "On"], ["x", 12.0, datetime.datetime(2020, 1, 2)]]))
    assert record.original.items[1:] == [("N", 12), ("On", datetime.datetime(2020, 1, 2))]
    assert (record.fields["N"], record.fields["On"]) == ("12", "2020-01-02")


def test_a_tsv_file_need_not_quote(read):
    records = read("a.tsv", 'id\ttitle\n1\t"Wait and see" in gout\n2\t"Open\n3\tEnd"\n')
    assert [record.fields["title"] for record in records] == ['"Wait and see" in gout', '"Open', 'End"']


def test_labels_in_cells(read):
    content = (
        "Text,Population,Outcome 1,Outcome 2,Intervention,Comparator,pico_mesh\n"
        'a,"Diabetes Mellitus, Type 2; Gout",Pain,Death,Zinc,Placebo,Tagged\n'
        "b,\"A; B | C\",\"['X, Y', 'Z']\",,,,\n"
        "c,,,,,,Tagged\n"
    )
    assert [record.labels for record in read("a.csv", content, "train")] == [
        {
            "population": ["Diabetes Mellitus, Type 2", "Gout"],
            "intervention": ["Zinc", "Placebo"],
            "outcome": ["Pain", "Death"],
        },
        {"population": ["A; B", "C"], "intervention": [], "outcome": ["X, Y", "Z"]},
        {},
    ]


def test_commas_that_may_separate_labels_are_asked_about(read):
    content = 'text,population\na,"Asthma, Gout"\nb,Gout\n'
    with pytest.raises(UserError, match='line 2: is "Asthma, Gout" one label or several'):
        read("a.csv", content, "train")
    assert read("a.csv", None, "train", label_separator=",")[0].labels == {"population": ["Asthma", "Gout"]}
    names = 'text,population\na,"Asthma, Occupational"\nb,Asthma\n'
    assert read("a.csv", names, "train")[0].labels == {"population": ["Asthma, Occupational"]}


@pytest.mark.parametrize(
    "content",
    [
        "id,abstract,aspect,label\n1,a,P,Gout\n2,b,Outcomes,Pain\n1,a,population,Age\n1,,O,Death\n",
        "abstract,Type,Concept\nb,outcome,Pain\na,Participants,Gout\n,P,Age\na,outcome,Death\n",
        "id,abstract,population,outcome,mesh\n2,b,,Pain,\n1,a,Gout,,\n1,a,Age,Death,\n,,Gout,,\n",
    ],
)
def test_one_row_per_label_is_merged_for_training_only(read, content):
    assert [(record.text.strip(), record.labels) for record in read("a.csv", content, "train")] == [
        ("b", {"population": [], "outcome": ["Pain"]}),
        ("a", {"population": ["Gout", "Age"], "outcome": ["Death"]}),
    ]
    assert len(read("a.csv", None, "convert")) == len(read("a.csv", None, "tag")) == 4


def test_rows_with_one_id_and_two_texts_stay_apart(read):
    assert texts(read("a.csv", "id,text,outcome\n1,aa,x\n1,b,y\n", "train")) == [("1", "aa"), ("1", "b")]


def test_the_registrys_table(read):
    (record,) = read(
        "a.csv",
        "NCT Number,Study Title,Brief Summary,Conditions,Interventions,Primary Outcome Measures\n"
        'NCT1,T,S,"Gout, Acute|Pain",DRUG: Zinc|OTHER: Care: usual,"Pain (day 1, 2), A scale, 1 week|Death, 1 year"\n',
    )
    assert (record.id, record.text) == ("NCT1", "T\n\nS")
    assert record.labels == {
        "population": ["Gout, Acute", "Pain"],
        "intervention": ["Zinc", "Care: usual"],
        "outcome": ["Pain (day 1, 2)", "Death"],
    }


@pytest.mark.parametrize("name", ["v.csv", "v.xlsx"])
def test_a_vocabulary_table(tmp_path, name):
    rows = [["Code", "Term", "Synonyms", "Aspect"], ["01", "Gout", "Podagra|Urate arthritis", "P"], ["", "Pain"]]
    content = workbook(S=rows) if name == "v.xlsx" else "\n".join(map(";".join, rows)).encode()
    (tmp_path / name).write_bytes(content)
    assert read_concepts(str(tmp_path / name)) == [
        Concept("01", "Gout", ("Podagra", "Urate arthritis"), "population"),
        Concept("Pain", "Pain"),
    ]


def changed_workbook(change):
    old, file = zipfile.ZipFile(io.BytesIO(workbook(S=[["title"], ["TEXT"]]))), io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if b"TEXT" in old.read(name) else old.read(name))
    return file.getvalue()


def test_a_workbook_reads_no_other_file(read, tmp_path):
    (tmp_path / "other").write_text("private")
    declaration = f'<!DOCTYPE x [<!ENTITY e SYSTEM "{(tmp_path / "other").as_uri()}">]>'.encode()
    with pytest.raises(UserError, match="damaged") as error:
        read("a.xlsx", changed_workbook(lambda xml: declaration + xml.replace(b"TEXT", b"&e;")))
    assert "private" not in str(error.value)


def test_a_workbook_that_unpacks_too_far_is_refused(read):
    with pytest.raises(UserError, match="500 times its size"):
        read("a.xlsx", changed_workbook(lambda xml: xml.replace(b"TEXT", b"x" * 21_000_000)))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("No,Body\n1,x\n", {}, r"line 1: no column is called .*No, Body.*--column"),
        (CSV, {"columns": {"outcome": "Result"}}, 'line 1: there is no column "Result"'),
        (CSV + "14,a,b,c,d\n", {}, "line 6: the row has 5 cells and the header 4"),
        (CSV + '14,"a\nb', {}, "line 6: .*cut short"),
        (CSV.encode("cp1252"), {}, "line 2: this is not UTF-8 text.*--encoding"),
        (CSV.encode("utf-16"), {}, "--encoding utf-16"),
        ("TITLE,A trial\nAUTHOR,Me\nABSTRACT,Words\n", {}, "fields run down the first column"),
        ("text,aspect,label\na,Design,RCT\n", {}, 'line 2: "Design" is no aspect'),
        ("Title,Body\nT," + "It was so. " * 40, {}, '--column abstract="Body"'),
        (VARIATIONS["xlsx"][:2000], {}, "cut short"),
    ],
    ids=range(10),
)
def test_a_bad_table_is_explained(read, content, options, message):
    with pytest.raises(UserError, match=message):
        read("a.csv", content, "train", **options)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_can_be_named(read, encoding):
    assert texts(read("a.csv", CSV.encode(encoding), encoding=encoding)) == CLEAN


@pytest.mark.parametrize(
    "table",
    [
        "Text,P,I,C,O\nA,Asthma,Budesonide,Placebo,FEV1; Pain",
        "Text,Population (P),Intervention,Control,Primary outcome,Secondary outcome(s)\n"
        "A,Asthma,Budesonide,Placebo,FEV1,Pain",
        'Text,Population,Intervention/Comparator,Outcomes\nA,• Asthma,"- Budesonide\n- Placebo","1. FEV1\n2) Pain"',
        "Text,Population,Intervention,Comparator,Outcome 1,Outcome 2\nA,Asthma,Budesonide; Placebo,N/A,FEV1; Pain,-",
    ],
)
def test_annotations_as_people_type_them(read, table):
    (record,) = read("a.csv", table, purpose="train")
    assert record.labels == {
        "population": ["Asthma"],
        "intervention": ["Budesonide", "Placebo"],
        "outcome": ["FEV1", "Pain"],
    }


def test_a_p_value_is_no_population_and_a_row_of_na_is_not_annotated(read):
    first, second = read("a.csv", "Text,P,Outcome\nA,0.05,Na\nB,NA,NA", purpose="train")
    assert (first.labels, second.labels) == ({"outcome": ["Na"]}, {})
