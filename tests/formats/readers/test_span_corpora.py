import io
import json
import tarfile
import zipfile

import pytest

from pico_ray.errors import UserError

TEXT = 'Zinc for "old" adults.\n\nPain fell.\n'
WORDS = ["Zinc", "for", "``", "old", "''", "adults", ".", "Pain", "fell", "."]
FLAGS = {"participants": "0011110000", "interventions": "1110000000", "outcomes": "0000000100"}
LABELS = "ebm_nlp_2_00/annotations/aggregated/starting_spans"


def marked(record):
    return [(span.aspect, record.text[span.start : span.end]) for span in record.spans]


def release_files():
    files = {}
    for identifier, part in ["1", "train"], ["2", "train"], ["3", "train"], ["3", "test/gold"], ["4", "test/crowd"]:
        files[f"ebm_nlp_2_00/documents/{identifier}.{'txt' if identifier == '1' else 'text'}"] = TEXT
        files[f"ebm_nlp_2_00/documents/{identifier}.tokens"] = "\n".join(WORDS)
        for kind, flags in FLAGS.items():
            files[f"{LABELS}/{kind}/{part}/{identifier}.AGGREGATED.ann"] = "\n".join(flags)
    del files[f"{LABELS}/outcomes/train/2.AGGREGATED.ann"]
    return files


def archive(files, mode="w:gz"):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=mode) as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content.encode()))
    return file.getvalue()


@pytest.fixture(params=["data/ebm_nlp_2_00", "data", "data/ebm_nlp_2_00.tar.gz", "data/ebm_nlp_2_00.zip"])
def release(request, tmp_path):
    (tmp_path / "data").mkdir()
    if request.param.endswith(".gz"):
        (tmp_path / request.param).write_bytes(archive(release_files()))
    elif request.param.endswith(".zip"):
        with zipfile.ZipFile(tmp_path / request.param, "w") as file:
            for name, content in release_files().items():
                file.writestr(name, content)
    else:
        for name, content in release_files().items():
            (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "data" / name).write_text(content)
    return request.param


def test_each_command_gets_its_part_of_the_release(read, release):
    def ids(name, purpose):
        return [record.id for record in read(name, None, purpose)]

    (record,) = read(release, None, "train")
    assert (record.id, record.text) == ("1", TEXT)
    assert marked(record) == [("intervention", 'Zinc for "'), ("population", '"old" adults'), ("outcome", "Pain")]
    assert [TEXT[start:end] for start, end in record.tokens[1:5]] == ["for", '"', "old", '"']
    assert ids(release, "evaluate") == ids(f"{release}#test/gold", "train") == ids("data", "evaluate") == ["3"]
    assert ids(f"{release}#test/crowd", "convert") == ["4"]
    with pytest.raises(UserError, match="not test/crowd"):
        ids(f"{release}#test/crowd", "evaluate")

    converted = "\n".join(json.dumps(record.fields) for record in read(release, None, "convert"))
    assert [record.spans is None for record in read("all.jsonl", converted)] == [False, True, False]
    assert (ids("all.jsonl", "train"), ids("all.jsonl", "evaluate")) == (["1", "2"], ["3"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (archive(release_files())[:-20], "cut short"),
        (archive(release_files(), "w")[: 1024 * 9], "cut short after ebm_nlp_2_00/"),
        (archive({"notes.txt": "x"}), "no EBM-NLP release"),
        (archive({k: v for k, v in release_files().items() if "train" not in k}), "it has test/crowd, test/gold"),
        (archive(release_files() | {f"{LABELS}/outcomes/train/1.AGGREGATED.ann": "0"}), "abstract 1: it has 10 words"),
    ],
    ids=range(5),
)
def test_a_bad_release_is_explained(read, content, message):
    with pytest.raises(UserError, match=message):
        read("ebm.tar.gz", content, "train")


@pytest.mark.parametrize("text", ["Zinc in old\nadults", "\ufeffZinc in old\r\nadults"])
def test_brat(read, tmp_path, text):
    (tmp_path / "a%2Fb.txt").write_bytes(text.encode())
    lines = "T1\tDrug 0 4\tZinc\nT2\tParticipants 8 11;12 18\told adults\nR1\tto Arg1:T1 Arg2:T2\nT3\tO 8 11\told\n"
    (record,) = read("a%2Fb.ann", lines)
    assert (record.id, marked(record)) == ("a/b", [("outcome", "old"), ("population", "old\nadults")])
    assert record.fields["other_spans"] == [{"type": "Drug", "start": 0, "end": 4}]
    assert read("") == read("a%2Fb.txt") == [record]
    assert marked(read("", types={"drug": "intervention", "o": ""})[0])[0] == ("intervention", "Zinc")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("T1\tOutcome 2 9\tx", "a.ann, line 2: the span from 2 to 9 is not within"),
        ("T1\tOutcome 1 4\tZinc", 'line 2: the span is of "Zinc", but at 1 4 the text has "inc"'),
        ("T1\tOutcome", "line 2: expected an id"),
        ("T1\tDrug 0 4\tZinc", "--type Drug=ASPECT"),
    ],
)
def test_bad_brat_is_explained(read, tmp_path, line, message):
    (tmp_path / "a.txt").write_text("Zinc")
    with pytest.raises(UserError, match=message):
        read("a.ann", f"\n{line}", "train")


def test_conll_bio_with_a_column_per_aspect(read):
    content = "-DOCSTART- (07)\n\nTitle\tO\tO\nold\tB-P\tB-O\nmen\tI-P\tO\n#\tB-P\tO\n\nPlacebo\tI-P\tB-C\n"
    (record,) = read("a.txt", content)
    assert (record.id, record.text, record.tokens[-1]) == ("07", "Title old men #\nPlacebo", (16, 23))
    assert marked(record) == [
        ("outcome", "old"),
        ("population", "old men"),
        ("population", "#"),
        ("population", "Placebo"),
        ("intervention", "Placebo"),
    ]


def test_conll_io_without_documents_gives_sentences(read):
    first, second = read("a.txt", "# a comment\nZinc NN O I-INT\nacid NN O I-INT\nmen NN O I-PAR\n\n\nNo NN O O\n")
    assert marked(first) == [("intervention", "Zinc acid"), ("population", "men")]
    assert (second.text, second.spans) == ("No", [])
    with pytest.raises(UserError, match="line 2: expected a word and its tag"):
        read("a.conll", "Zinc B-I\nacid\n")
