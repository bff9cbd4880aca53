import gzip

import pytest

from pico_ray import UserError
from pico_ray.formats.readers import ReadOptions, read_concepts, read_records
from pico_ray.runtime.output_dir import OutputDir

ARCHIVE = "ebm_nlp_2_00.tar.gz"
ARCHIVE_PATH = f"/bepnye/EBM-NLP/raw/master/{ARCHIVE}"
NEWEST = "pubmed31n0003.xml.gz"


def visible(folder):
    return sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))


def downloads(server, name):
    return [request.headers["Range"] for request in server.requests if request.path.endswith(name)]


def test_the_newest_files_come_until_there_are_enough_abstracts(fetch, server, tmp_path):
    assert "8 abstracts" in fetch("pubmed", "MeSH", "--abstracts", 5)
    assert visible(tmp_path) == ["pubmed31n0002.xml.gz", NEWEST, "vocabulary.xml.gz"]
    assert len(list(read_records([str(tmp_path)]))) == 12
    assert [concept.name for concept in read_concepts(str(tmp_path / "vocabulary.xml.gz"))] == ["Asthma 2031"]
    assert "12 abstracts with MeSH headings, in 3 of 3 files" in fetch("pubmed", "--abstracts", 99)
    assert len(downloads(server, NEWEST)) == 1


def test_one_folder_trains_concepts_and_spans_and_holds_back_the_test_set(fetch, tmp_path):
    fetch("clinicaltrials", "ebm-nlp", "mesh")
    records = list(read_records([str(tmp_path)], ReadOptions("train")))
    assert sum(bool(record.labels) for record in records) == 25
    assert [(record.id, len(record.spans)) for record in records if not record.labels] == [("1", 2)]


def test_a_download_outlasts_any_number_of_breaks_while_it_advances(fetch, server, tmp_path):
    server.faults[ARCHIVE] = [{"cut": 20}] * 8
    fetch("ebm-nlp")
    assert downloads(server, ARCHIVE) == [None, *(f"bytes={20 * n}-" for n in range(1, 9))]
    assert (tmp_path / ARCHIVE).read_bytes() == server.files[ARCHIVE_PATH]


@pytest.mark.parametrize("changed", [False, True])
def test_the_next_run_continues_unless_the_file_has_changed(fetch, server, tmp_path, changed):
    server.faults[ARCHIVE] = [{"cut": 50}, *[{"status": 503}] * 4]
    with pytest.raises(UserError, match="503 Service Unavailable, after 5 tries") as error:
        fetch("ebm-nlp")
    assert "secret" not in str(error.value)
    assert visible(tmp_path) == []
    if changed:
        server.files[ARCHIVE_PATH] = gzip.compress(bytes(range(200)))
    fetch("ebm-nlp")
    assert downloads(server, ARCHIVE)[5:] == ["bytes=50-"]
    assert (tmp_path / ARCHIVE).read_bytes() == server.files[ARCHIVE_PATH]


def test_without_a_strong_validator_a_download_starts_again(fetch, server):
    server.faults[ARCHIVE] = [{"cut": 50, "headers": {"ETag": 'W/"1"'}}]
    fetch("ebm-nlp")
    assert downloads(server, ARCHIVE) == [None, None]


def test_a_file_that_arrived_whole_just_before_a_break_is_not_sent_again(fetch, server, tmp_path):
    body = server.files[ARCHIVE_PATH]
    server.faults[ARCHIVE] = [{"headers": {"Content-Length": len(body) + 1}}]
    fetch("ebm-nlp")
    assert downloads(server, ARCHIVE) == [None, f"bytes={len(body)}-"]
    assert (tmp_path / ARCHIVE).read_bytes() == body


def test_a_gzip_file_that_is_labelled_as_encoded_stays_packed(fetch, server, tmp_path):
    server.faults[ARCHIVE] = [{"headers": {"Content-Encoding": "gzip"}}]
    fetch("ebm-nlp")
    assert len(downloads(server, ARCHIVE)) == 1
    assert (tmp_path / ARCHIVE).read_bytes() == server.files[ARCHIVE_PATH]


@pytest.mark.parametrize(
    ("source", "name", "fault", "message"),
    [
        ("pubmed", NEWEST, {"body": gzip.compress(b"other")}, "does not match its published checksum"),
        ("pubmed", f"{NEWEST}.md5", {"body": b"<html>Down</html>"}, "names no checksum"),
        ("mesh", "", {"body": b"<html>Down</html>"}, "names no file"),
        ("ebm-nlp", ARCHIVE, {"body": b"<html>Sign in</html>"}, "not a whole gzip file"),
        ("ebm-nlp", ARCHIVE, {"body": b""}, "not a whole gzip file"),
        ("ebm-nlp", ARCHIVE, {"status": 404}, "answered 404"),
        ("ebm-nlp", ARCHIVE, {"status": 429, "headers": {"Retry-After": 3600}}, "in 60 minutes"),
    ],
)
def test_a_wrong_answer_is_never_kept(fetch, server, tmp_path, source, name, fault, message):
    server.faults[name] = [fault] * 9
    with pytest.raises(UserError, match=message):
        fetch(source)
    assert visible(tmp_path) == []


def test_retries_wait_longer_each_time_and_as_long_as_the_server_asks(fetch, server):
    server.faults[ARCHIVE] = [{"status": 500}, {"status": 502}, {"status": 429, "headers": {"Retry-After": 30}}]
    fetch("ebm-nlp")
    assert [wait for wait in server.waits if wait >= 1] == [1, 2, 30]


def test_a_file_that_is_in_the_way_is_replaced_only_on_request(fetch, server, tmp_path):
    (tmp_path / NEWEST).write_bytes(b"mine")
    with pytest.raises(UserError, match="--overwrite"):
        fetch("pubmed")
    assert (tmp_path / NEWEST).read_bytes() == b"mine"
    fetch("pubmed", "--overwrite")
    assert (tmp_path / NEWEST).read_bytes() == server.files[f"/pubmed/baseline/{NEWEST}"]


def test_two_commands_do_not_share_a_folder(fetch, tmp_path):
    with OutputDir(tmp_path / ".fetch").lock(), pytest.raises(UserError, match="Another command"):
        fetch("mesh")
