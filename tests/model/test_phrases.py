import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pico_ray.data.tokens import Windower
from pico_ray.model.decoder import Decoder
from pico_ray.model.spans import END, INSIDE, START, _targets
from pico_ray.records import Span


@pytest.fixture(scope="module")
def words_of(tokenizer):
    windower = Windower(tokenizer, 64)
    return lambda text: windower.with_words([text])[0].words


@pytest.mark.parametrize(
    ("marked", "phrases"),
    [
        ("In <adults with asthma.> We", ["adults with asthma"]),
        ("pain<, fever -> and", ["fever"]),
        ("<blood pressure (BP>) fell", ["blood pressure (BP)"]),
        ("<blood pressure (BP) (>p = 0.1)", ["blood pressure (BP)"]),
        ("drugs (such as <aspirin),> and", ["aspirin"]),
        ("pressure <(BP)> fell", ["BP"]),
        ("<pain (VAS>, in mm)", ["pain", "VAS"]),
        ("<(S)-ketamine, 5%> and", ["(S)-ketamine, 5%"]),
        ("A trial in <asthma\n\nAsthma> is", ["asthma", "Asthma"]),
        ("Title\nIn <adults\nwith asthma> we", ["adults\nwith asthma"]),
        ("a <...> b", []),
    ],
)
def test_a_marked_run_of_words_is_given_as_clean_phrases(words_of, marked, phrases):
    text = re.sub("[<>]", "", marked)
    words, span = words_of(text), Span("outcome", marked.index("<"), marked.index(">") - 1)
    certain = _targets([words.covering([span])], [len(words.ranges)])
    assert [text[span.start : span.end] for span, _ in Decoder()(certain, words, text)] == phrases


def test_doubt_about_a_full_stop_does_not_count_against_a_phrase(words_of):
    text, probabilities = "mild asthma.", np.zeros((3, 3, 3), np.float32)
    probabilities[:, 0, INSIDE], probabilities[0, 0, START], probabilities[1:, 0, END] = 0.35, 0.3, (0.5, 1)
    assert Decoder(tidy=False)(probabilities, words_of(text), text) == []
    assert [span for span, _ in Decoder()(probabilities, words_of(text), text)] == [Span("population", 0, 11)]


@given(st.lists(st.sampled_from(["pain ", "a ", *"()[].,-", "\n\n"]), max_size=40).map("".join), st.integers(0, 10**6))
def test_every_span_is_clean_whatever_the_head_says(words_of, text, seed):
    words = words_of(text)
    probabilities = np.random.default_rng(seed).uniform(0.1, 1, (len(words.ranges), 3, 3)) * (1, 0.5, 0.3)
    for span, _ in Decoder()(probabilities.astype(np.float32), words, text):
        phrase = text[span.start : span.end]
        assert phrase == phrase.strip(".,- ") and "\n" not in phrase
        for _ in phrase:
            phrase = re.sub(r"\([^][()]*\)|\[[^][()]*\]", "", phrase)
        assert not re.search(r"[][()]", phrase)
