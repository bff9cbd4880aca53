import pytest
from hypothesis import given
from hypothesis import strategies as st

from pico_ray import UserError
from pico_ray.data.fetch.labels import FEWEST_TRIALS, clean, shared_labels
from pico_ray.formats.readers import read_records
from pico_ray.runtime.files import write_json

FILE = "clinicaltrials.jsonl.gz"


def ids(folder):
    return [int(record.id[3:]) for record in read_records([str(folder)])]


def test_pages_become_records_with_shared_labels(fetch, server, tmp_path):
    fetch("clinicaltrials", "--trials", 22, "--query", "asthma & more")
    first, second, *rest = read_records([str(tmp_path)])
    assert len(rest) == 20
    assert second.text == "Trial 1\n\nAdults with FEV1 < 80%."
    assert second.labels == {"population": ["asthma"], "intervention": ["budesonide"], "outcome": ["fev1"]}
    assert "outcome" not in first.labels
    queries = [request.query for request in server.requests]
    assert [(query.pop("pageSize"), query.pop("pageToken", None)) for query in queries] == [
        ("22", None),
        ("12", "t10"),
        ("2", "t20"),
    ]
    assert queries == [queries[0] | {"query.term": "asthma & more"}] * 3
    assert all(1 < wait <= 1.2 for wait in server.waits[1:])


def test_empty_and_overlapping_pages_lose_and_repeat_nothing(fetch, server, tmp_path):
    server.faults["studies"] = [{}, {"body": b'{"studies": [], "nextPageToken": "t8"}'}, {"cut": 99}, {"body": b"[]"}]
    fetch("clinicaltrials")
    assert ids(tmp_path) == list(range(25))
    assert {request.query["pageSize"] for request in server.requests} == {"1000"}


@pytest.mark.parametrize(("expired", "tokens"), [([], ["t20"]), ([{"status": 400}], ["t20", None, "t10", "t20"])])
def test_the_next_run_continues_from_the_last_page(fetch, server, tmp_path, expired, tokens):
    server.faults["studies"] = [{}, {}, {"status": 403}, *expired]
    with pytest.raises(UserError, match="403"):
        fetch("clinicaltrials")
    assert not (tmp_path / FILE).exists()
    fetch("clinicaltrials")
    assert [request.query.get("pageToken") for request in server.requests[3:]] == tokens
    assert ids(tmp_path) == list(range(25))


def test_another_search_neither_reuses_nor_silently_replaces_the_first(fetch, server, tmp_path):
    fetch("clinicaltrials", "--trials", 5)
    fetch("clinicaltrials", "--trials", 5)
    with pytest.raises(UserError, match="--overwrite"):
        fetch("clinicaltrials", "--trials", 5, "--query", "gout")
    assert len(server.requests) == 1
    server.faults["studies"] = [{}, {"status": 400, "headers": {"Content-Type": "text/plain"}, "body": b"Bad term"}]
    with pytest.raises(UserError, match="Bad term"):
        fetch("clinicaltrials", "--query", "gout", "--overwrite")
    assert ids(tmp_path) == list(range(5))
    del server.studies[:20]
    fetch("clinicaltrials", "--query", "acne", "--overwrite")
    assert ids(tmp_path) == list(range(20, 25))


def test_a_download_of_format_1_continues(fetch, server, tmp_path):
    page = {"format": 1, "rows": [{"id": "NCT00000099", "title": "T", "abstract": "A"}], "next": "t20"}
    write_json(tmp_path / ".fetch/pages/1.json", page)
    write_json(tmp_path / ".fetch/trials.json", {"format": 1, "trials": 10_000, "query": ""})
    fetch("clinicaltrials")
    assert ids(tmp_path) == [99, *range(20, 25)]


def test_a_search_that_finds_nothing_writes_nothing(fetch, server, tmp_path):
    server.studies.clear()
    with pytest.raises(UserError, match="no trial"):
        fetch("clinicaltrials", "--query", "astma")
    assert not (tmp_path / FILE).exists()


@pytest.mark.parametrize(
    ("aspect", "name", "labels"),
    [
        ("population", "Chronic Obstructive Pulmonary Disease (COPD)", ["chronic obstructive pulmonary disease"]),
        ("intervention", "Comparator: Lipitor® 20 mg/day tablets", ["lipitor"]),
        ("intervention", "Metformin + matching placebo for sitagliptin", ["metformin", "placebo"]),
        ("intervention", "5-fluorouracil", ["5-fluorouracil"]),
        ("intervention", "10 mg", []),
        ("outcome", "Part A: Mean Change From Baseline to Week 12 in HbA1c (%)", ["hba1c"]),
        ("outcome", "Number of Participants With Serious Adverse Events [SAEs]", ["serious adverse events"]),
        ("outcome", "Incidence and severity of nausea during the first 24 hours", ["nausea"]),
        ("outcome", "Pain score at 3, 6 and 12 months", ["pain"]),
        ("outcome", "Depression, as measured by the PHQ-9", ["depression"]),
        ("outcome", "28-day mortality", ["mortality"]),
        ("outcome", "6-minute walk distance", ["6-minute walk distance"]),
        ("outcome", "Forced expiratory volume in 1 second", ["forced expiratory volume in 1 second"]),
        ("outcome", "Time to progression", ["time to progression"]),
        ("outcome", "Clearance (CL) of AB-1234", ["clearance"]),
    ],
)
def test_registered_names_lose_what_is_particular_to_one_trial(aspect, name, labels):
    assert clean(aspect, name) == labels


def test_spellings_of_one_label_count_together_but_once_a_trial():
    trials = [["Type 2 Diabetes"], ["Diabetes, Type 2"], ["type 2 diabetes", "Gout", "gout"], ["GOUT"]]
    assert shared_labels("population", trials) == [["type 2 diabetes"]] * 3 + [[]]


WORDS = st.sampled_from(["Pain", "pain", "of", "(", ")", "week 4", "at", "change in", "5 mg", "+", "É", ":", "\n"])


@given(
    st.sampled_from(["population", "intervention", "outcome"]),
    st.lists(st.lists(st.lists(WORDS, max_size=4).map(" ".join) | st.text(), max_size=4), max_size=20),
)
def test_every_label_is_tidy_and_shared(aspect, trials):
    labelled = shared_labels(aspect, trials)
    assert len(labelled) == len(trials)
    for labels in labelled:
        assert len(set(labels)) == len(labels)
        for label in labels:
            assert label == label.strip() != ""
            assert sum(label in others for others in labelled) >= FEWEST_TRIALS
