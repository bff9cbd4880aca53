import gzip
import io
import json
import math
import subprocess
import sys
import tarfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pico_ray.errors import UserError
from pico_ray.formats.readers import ReadOptions, find_sources, formats, read_records, source_records
from pico_ray.formats.readers.source import Row

ROW = {"id": "1", "text": "Zinc", "outcome": ["Pain"], "spans": [{"aspect": "outcome", "start": 0, "end": 4}]}


def samples():
    parquet, xlsx, tar, book = io.BytesIO(), io.BytesIO(), io.BytesIO(), openpyxl.Workbook()
    pq.write_table(pa.Table.from_pylist([ROW]), parquet)
    book.active.append(["title"])
    book.active.append(["Zinc"])
    book.save(xlsx)
    labels = "annotations/aggregated/starting_spans/{}/train/1.ann"
    with tarfile.open(fileobj=tar, mode="w") as archive:
        for name in ("documents/1.tokens", *map(labels.format, ("participants", "interventions", "outcomes"))):
            member = tarfile.TarInfo(name)
            member.size = 3
            archive.addfile(member, io.BytesIO(b"1\n0"))
    study = {"protocolSection": {"identificationModule": {"briefTitle": "T"}, "conditionsModule": {"conditions": []}}}
    return {
        "a.jsonl": json.dumps(ROW).encode(),
        "a.json": json.dumps({"studies": [study, ROW], "nextPageToken": "x"}, indent=1).encode(),
        "a.csv": b'id,title,outcome,aspect,label\n1,"a, b","[""x""]",P,y\n1,,z; w,,\n',
        "a.ris": b"TY  - JOUR\nTI  - a\nb\nER  - \n",
        "a.nbib": b"PMID- 1\nTI  - a\n      b\nMH  - *c/d\n",
        "a.xml": b'<PubmedArticleSet><MedlineCitation><PMID Version="1">1</PMID></MedlineCitation></PubmedArticleSet>',
        "a.conll": b"-DOCSTART- (1)\n\n# c\nZinc B-I\nacid I-I\n",
        "b.ann": b"T1\tOutcome 0 2;3 4\tZi c\n",
        "a.txt": b"Some words.",
        "a.jsonl.gz": gzip.compress(json.dumps(ROW).encode(), mtime=0),
        "a.parquet": parquet.getvalue(),
        "a.xlsx": xlsx.getvalue(),
        "a.tar": tar.getvalue()[:5120],
    }


SAMPLES = samples()
PIECES = st.binary(max_size=8) | st.text('\n\r\t ,;"[]{}<>&#:-0a\0\ufeff', max_size=4).map(str.encode)


@pytest.mark.parametrize("name", SAMPLES)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(edits=st.lists(st.tuples(st.floats(0, 1), st.sampled_from([0, 1, 5, 10**6]), PIECES), max_size=3))
def test_any_bytes_give_records_or_a_message(read, tmp_path, name, edits):
    (tmp_path / "b.txt").write_text("Zinc")
    content = SAMPLES[name]
    for share, length, piece in edits:
        at = int(share * len(content))
        content = content[:at] + piece + content[at + length :]
    try:
        records = read(name, content, "train")
    except UserError as error:
        assert edits
        assert str(tmp_path) in str(error) or "--type" in str(error)
    else:
        for record in records:
            assert record.id
            assert record.place.startswith(str(tmp_path))
            assert all(0 <= span.start < span.end <= len(record.text) for span in record.spans or ())


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("a.jsonl", b'{"text": "'),
        ("a.json", b'[{"text": "'),
        ("a.csv", b"id,title\n1,"),
        ("a.ris", b"TY  - JOUR\nTI  - "),
        ("a.nbib", b"PMID- 1\nTI  - "),
        ("a.conll", b"a O\n"),
        ("a.txt", b""),
        ("a.xml", b"<PubmedArticleSet><MedlineCitation>"),
    ],
)
def test_a_record_of_ten_gigabytes_is_refused_before_it_is_unpacked(read, name, start):
    piece = gzip.compress(b"x" * 10**6 + (b"<i/>" if name == "a.xml" else b""))
    with pytest.raises(UserError, match=r"line \d: a record takes more than the limit of 20 MB"):
        read(f"{name}.gz", gzip.compress(start) + piece * 10_000)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "", "x": ' + "[" * 100 + "]" * 100 + "}", "line 1: .*limit of 100 levels"),
        ("a.jsonl", '{"text": "", "x": ' + "[" * 10**5, "limit of 100 levels"),
        ("a.json", "[" * 10**5, "limit of 100 levels"),
        ("a.jsonl", json.dumps({"text": "", "mesh": ["a"] * 10_001}), "the limit is 10,000"),
        ("a.jsonl", json.dumps({"text": "", "spans": [{}] * 100_001}), "the limit is 100,000"),
        ("a.ris", "TY  - JOUR\n" + "x\n" * 100_000, "limit of 100,000 lines"),
        ("a.json", '[{"text": "a"},\n{"text": "b"} {}]', r"line 2: this is not valid JSON \(Expecting ','"),
        ("a.json", '[{"text": "a"},\n', "line 2: .*cut short"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 20_000)[:-9], r"beyond line \d+: it is cut short"),
        ("a.txt", b"%PDF-1.7", "PDF"),
        ("a.xlsx", b"\xd0\xcf\x11\xe0", r"\.xls"),
        ("a.txt", "@article{key,\n", "BibTeX"),
        ("a.txt", "1. Lancet. 2020.\n\nA trial.\n\nPMID: 7\n\n2. BMJ. 2021.\n", "in the format PubMed"),
        ("a.png", b"\x89PNG\r\n", "no format that pico-ray reads"),
    ],
    ids=range(14),
)
def test_limits_and_other_formats_are_named(read, name, content, message):
    with pytest.raises(UserError, match=message):
        read(name, content)


def test_xml_reads_no_other_file(read, tmp_path):
    (tmp_path / "other").write_text("private")
    (tmp_path / "other.dtd").write_text('<!ENTITY d "private">')
    content = (
        f'<!DOCTYPE PubmedArticleSet SYSTEM "{tmp_path}/other.dtd" [<!ENTITY e SYSTEM "{tmp_path}/other">]>'
        "<PubmedArticleSet><MedlineCitation><PMID>1</PMID><Article><ArticleTitle>a&e;&d;</ArticleTitle></Article>"
        "</MedlineCitation></PubmedArticleSet>"
    )
    try:
        said = read("a.xml", content)[0].text
    except UserError as error:
        said = str(error)
    assert "private" not in said


def test_reading_goes_on_after_a_bad_record(tmp_path):
    lines = [b'{"id": 1}', b"{oops", b'{"text": "\xe9"}', json.dumps(ROW | {"text": "Z"}).encode(), b'{"text": "b"}']
    (tmp_path / "a.jsonl").write_bytes(b"\n".join(lines))
    bad = []
    records = list(source_records(find_sources([str(tmp_path)])[0], ReadOptions("train"), bad.append))
    assert [record.text.strip() for record in records] == ["", "b"]
    assert [entry.place[-6:] for entry in bad] == ["line 2", "line 3", "line 4"]
    assert (bad[0].raw, "not UTF-8" in bad[1].reason, "span from 0 to 4" in bad[2].reason) == ("{oops", True, True)


def test_a_folder_gives_its_files_of_records(read, tmp_path, capsys):
    files = {"a.ris": SAMPLES["a.ris"], "b.txt": SAMPLES["a.nbib"], "c.txt": b"A note.", "d.json": b'{"seed": 1}'}
    for name, content in (files | {"README.txt": b"Hello", "corpus.json": b"{}"}).items():
        (tmp_path / name).write_bytes(content)
    assert [record.original.format for record in read("")] == ["ris", "medline"]
    assert "c.txt and 1 more" in capsys.readouterr().err
    assert [record.id for record in read("[c]*")] == ["c"]


def test_standard_input_can_be_read_twice_and_reading_needs_no_torch():
    program = (
        "import sys; from pico_ray.formats.readers import read_records\n"
        "print([r.place for _ in 'ab' for r in read_records(['-'])], 'torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program], input=gzip.compress(SAMPLES["a.ris"]), capture_output=True)
    assert done.stdout.decode().strip() == "['standard input, line 1', 'standard input, line 1'] False"


@pytest.mark.parametrize("uri", ["x://key:hush@bucket/a", "x://key:hu/sh*hush@bucket/a", "x://bucket/a?sig=hush"])
def test_credentials_stay_out_of_messages(uri):
    with pytest.raises(UserError, match=r"bucket/a.* cannot be opened") as error:
        read_records([uri])
    assert "hush" not in str(error.value)


def test_json_keeps_what_python_writes(read):
    (record,) = read("a.json", '[{"text": "a", "year": NaN, "id": 123456789012345678901234567890, "note": "\\ud83d"}]')
    assert math.isnan(record.fields["year"])
    assert (record.id, record.fields["note"]) == ("123456789012345678901234567890", "\ud83d")


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.ris", "a.nbib", "a.conll", "quoted.csv"])
def test_files_with_byte_order_marks_can_be_joined(read, name):
    content = SAMPLES.get(name, b'"id","title"\n1,a').rstrip(b"\n") + b"\n"
    assert read(name, 2 * ("\ufeff".encode() + content)) == 2 * read(name, content)


def test_a_new_format_is_a_reader_and_a_row_of_the_table(read, tmp_path):
    def rows(source, options):
        yield Row(source.name, {"text": source.head().decode()})

    new = formats.Format("Memo", rows, lambda head: head.starts("MEMO"), (".memo",))
    (tmp_path / "a.memo").write_text("MEMO Zinc")
    formats.FORMATS.insert(0, new)
    try:
        assert [record.text for record in read("")] == ["MEMO Zinc"]
    finally:
        formats.FORMATS.remove(new)
