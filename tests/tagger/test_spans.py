import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from seqeval.metrics import f1_score, precision_score, recall_score

import pico_ray
from pico_ray.data.examples import example_records
from pico_ray.data.tokens import Windower
from pico_ray.errors import UserError
from pico_ray.evaluation.comparison import evaluate_spans
from pico_ray.evaluation.scoring import evaluate_records
from pico_ray.model.decoder import Decoder
from pico_ray.model.spans import END, INSIDE, START, _targets
from pico_ray.ranking.lexicon import Lexicon
from pico_ray.ranking.marks import span_features
from pico_ray.ranking.stems import read_stems
from pico_ray.records import PICO_ASPECTS, parse_record
from pico_ray.vocabulary import Concept

PHRASES = ["asthma", "metformin", "quality of life", "\n", " ", "é́", "İß", "哮喘", "👩‍⚕️", "\u200b", "\0", "[SEP]", "-"]
texts = st.lists(st.sampled_from(PHRASES) | st.text(max_size=6), max_size=60).map("".join)
tag_rows = st.lists(st.lists(st.sampled_from("BIO"), min_size=8, max_size=8), min_size=3, max_size=3)


def only_spans(count, seed):
    return [{k: v for k, v in row.items() if k not in PICO_ASPECTS} for row in example_records(count, seed, spans=True)]


@pytest.fixture(scope="module")
def joint(make_job, train, tmp_path_factory):
    """Concepts from one set and spans from another, with texts that take several windows."""
    job = make_job(example_records(140, 1) + only_spans(140, 3), epochs=5, batch_size=16, window=24, dropout=0.1)
    result, folder = train(job), tmp_path_factory.mktemp("joint")
    assert result.summary.startswith("micro-F1") and "exact-span F1" in result.summary
    job.tagger.save(folder)
    return pico_ray.load(folder, "cpu", "fp32"), job


def test_one_tagger_learns_concepts_and_spans_from_separate_files(joint):
    results = evaluate_records(joint[0], [parse_record(row) for row in example_records(40, 9, spans=True)])
    assert results["micro_f1"]["mean"] > 0.6
    assert results["word_f1"]["mean"] > 0.9 and results["exact_span_f1"]["mean"] > 0.8


def test_a_saved_tagger_gives_the_same_tags_from_one_pass_of_the_encoder(joint):
    loaded, job = joint
    texts, passes = [parse_record(row).text for row in example_records(3, 9)], []
    with loaded.network.encoder.register_forward_hook(lambda *_: passes.append(1)):
        tags = loaded.tag(texts)
    assert len(passes) == 1 and all(pico["concepts"] and pico["spans"] for pico in tags)
    assert tags == job.tagger.tag(texts)


def test_a_long_text_is_read_to_its_end_whatever_shares_its_batch(joint):
    text = " ".join(row["abstract"] for row in example_records(4, 9))
    alone, (_, beside, empty) = joint[0].tag([text])[0], joint[0].tag(["Pain.", text, " "])
    assert alone["spans"][-1]["start"] > 0.8 * len(text)
    assert [span["start"] for span in alone["spans"]] == [span["start"] for span in beside["spans"]]
    assert empty == {"concepts": [], "spans": []}


@given(st.lists(texts, min_size=1, max_size=3))
def test_each_span_is_the_inputs_own_characters(joint, texts):
    eager = joint[0].at(0.5)
    eager.decoder = Decoder(0.001, 0.0)
    for text, pico in zip(texts, eager.tag(texts), strict=True):
        for span in pico["spans"]:
            assert span["text"] == text[span["start"] : span["end"]] == span["text"].strip(" \n") != ""


@given(texts, st.data())
def test_labels_go_from_characters_to_tokens_and_back(tokenizer, text, data):
    example = Windower(tokenizer, 12).with_words([text])[0]
    words, spans = example.words, []
    assert ((words.pieces >= 0) & (words.pieces < len(example.ids))).all()
    for aspect in range(3):
        cuts = sorted(data.draw(st.sets(st.integers(0, len(words.ranges)), max_size=6)))
        spans += [words.span(aspect, a, b - 1) for a, b in itertools.pairwise(cuts) if data.draw(st.booleans())]
    certain = _targets([words.covering(spans)], [len(words.ranges)])
    assert sorted(span for span, _ in Decoder(tidy=False)(certain, words, text)) == sorted(spans)


@given(st.integers(0, 10**6))
def test_the_decoder_finds_the_best_choice_of_spans(seed):
    probabilities, decoder = np.random.default_rng(seed).uniform(0.2, 0.9, (5, 3)), Decoder(0.5, 0.3, 2)

    def gain(first, last):
        exact = probabilities[first, START] * (1 - probabilities[first:last, END]).prod() * probabilities[last, END]
        return (probabilities[first : last + 1, INSIDE] - 0.5).sum() + 2 * (exact - 0.3)

    def best(first):
        return max([best(first + 1), *(gain(first, b) + best(b + 1) for b in range(first, 5))]) if first < 5 else 0

    assert sum(gain(*span) for span in decoder._choose(probabilities)) == pytest.approx(best(0))


@given(st.lists(st.tuples(tag_rows, tag_rows), min_size=1, max_size=4))
def test_exact_span_measures_are_seqevals(documents):
    def spans(rows):
        found = []
        for aspect, row in zip(PICO_ASPECTS, rows, strict=True):
            for place, tag in enumerate(row):
                if tag == "I" and place and row[place - 1] != "O":
                    found[-1]["end"] += 2
                elif tag != "O":
                    found.append({"aspect": aspect, "start": 2 * place, "end": 2 * place + 1})
        return found

    documents = [([["B"] * 8] * 3,) * 2, *documents]
    records = [parse_record({"text": "w " * 8, "spans": spans(gold)}) for gold, _ in documents]
    results = evaluate_spans(records, [{"spans": spans(found)} for _, found in documents])
    for number, aspect in enumerate(PICO_ASPECTS):
        gold, found = ([[t if t == "O" else f"{t}-X" for t in d[side][number]] for d in documents] for side in (0, 1))
        for name, measure in {"precision": precision_score, "recall": recall_score, "f1": f1_score}.items():
            assert results[f"exact_span_{name}"][aspect] == pytest.approx(measure(gold, found))


def test_the_ranker_hears_whether_a_candidates_words_are_marked_as_its_aspect(tokenizer):
    text = "Aspirin for pain and more pain"
    lexicon = Lexicon([Concept(name, name) for name in ("Pain", "Aspirin", "Fever")])
    inside = np.zeros((6, 3), np.float32)
    inside[0, 1], inside[2, 2], inside[5, 2] = 0.9, 0.5, 0.75
    ranges, evidence = Windower(tokenizer, 64).with_words([text])[0].words.ranges, np.array([[8, 16], [0, 7], [0, 0]])
    features = span_features(lexicon, read_stems(text), ranges, inside, np.arange(3), np.array([2, 0, 2]), evidence)
    assert features == pytest.approx(np.array([[0.75, np.log(2.25), 0, 0.25], [0, 0, 0.9, 0], [0, 0, 0, 0]]))


def test_word_measures_count_the_corpus_own_words():
    row = {"text": "low-dose aspirin helps", "spans": [{"aspect": "intervention", "start": 0, "end": 16}]}
    tags = [{"spans": [{"aspect": "intervention", "start": 4, "end": 22}]}]
    usual = evaluate_spans([parse_record(row)], tags)
    own = evaluate_spans([parse_record(row | {"tokens": [[0, 3], [3, 4], [4, 8], [9, 16], [17, 22]]})], tags)
    assert usual["word_precision"] == {"intervention": 2 / 3, "mean": 2 / 3} and usual["word_recall"]["mean"] == 1
    assert (own["word_recall"]["mean"], own["exact_span_f1"]["mean"]) == (0.5, 0)


@pytest.mark.parametrize("tidy", [True, False])
def test_gold_with_full_stops_gives_clean_phrases_and_the_score_of_those(make_job, train, tmp_path, tidy):
    rows = only_spans(100, 1)
    for row in rows:
        text = parse_record(row).text
        row["spans"] = [span | {"end": span["end"] + text.startswith(".", span["end"])} for span in row["spans"]]
    job = make_job(rows[:80], rows[80:], epochs=8, batch_size=8, dropout=0.1, tidy_spans=tidy)
    reported = train(job).metrics["validation_exact_span_f1"]
    job.tagger.save(tmp_path)
    tagger, gold = pico_ray.load(tmp_path, "cpu", "fp32"), [parse_record(row) for row in rows[80:]]
    spans = [span["text"] for pico in tagger.tag(record.text for record in gold) for span in pico["spans"]]
    assert any(text.endswith(".") for text in spans) != tidy
    results = evaluate_records(tagger, gold)
    assert results["exact_span_f1"]["mean"] == pytest.approx(reported, abs=0.01) and (reported < 0.8) == tidy
    assert results["exact_phrase_f1"]["mean"] > 0.9


@pytest.mark.parametrize("settings", [{}, {"head": "paper", "trainable_layers": 1}])
def test_spans_alone_make_a_tagger_and_held_out_ones_are_not_learnt(make_job, train, tmp_path, settings):
    rows = only_spans(30, 1)
    job = make_job(rows + [row | {"id": f"copy {row['id']}"} for row in rows], epochs=1, **settings)
    learnt = {example.ids.tobytes() for example in job.examples_in_memory()}
    held = job.tagger.windower([record.text for record in job.data.span_validation])
    assert len(held) == 12 and not learnt & {example.ids.tobytes() for example in held}
    assert "micro" not in train(job).summary
    job.tagger.save(tmp_path)
    assert pico_ray.load(tmp_path).tag(["Metformin for asthma"])[0]["concepts"] == []


def test_each_head_falls_back_on_a_fold_where_validation_lacks_its_labels(make_job):
    rows = example_records(40, 1, spans=True)
    data = make_job(rows, validation=only_spans(5, 2)).data
    assert (data.span_records, len(data.span_validation), len(data.validation)) == (40, 5, 8)
    data = make_job(rows, validation=example_records(5, 2)).data
    assert (data.span_records, len(data.span_validation), len(data.validation)) == (32, 8, 5)


@pytest.mark.parametrize(("settings", "message"), [({"head": "cnn"}, "CNN"), ({"strategy": "li"}, "only spans")])
def test_settings_that_cannot_learn_spans_are_refused(make_job, settings, message):
    with pytest.raises(UserError, match=message):
        make_job(only_spans(10, 1), **settings)
