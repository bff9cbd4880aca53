import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pico_ray
from pico_ray.data.examples import example_records
from pico_ray.tagger import sections
from pico_ray.tagger.sections import joined_tags, split_sections


@given(st.lists(st.sampled_from(["pain", " ", ". ", "\n", "x" * 30]), max_size=60).map("".join))
def test_sections_hold_the_whole_text_and_their_tags_point_into_it(text):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sections, "SECTION_CHARACTERS", 24)
        parts = list(split_sections(text))
    assert "".join(part.body for part in parts) == text and max(len(part.body) for part in parts) <= 24
    letters = [[{"start": n, "end": n + 1, "text": c} for n, c in enumerate(part.text)] for part in parts]
    spans = joined_tags(parts, [{"concepts": [], "spans": own} for own in letters])["spans"]
    assert [(span["start"], span["text"]) for span in spans] == list(enumerate(text))


def test_the_network_reads_no_more_at_once_of_a_text_that_is_ten_times_as_long(trained):
    tagger, sizes = pico_ray.load(trained), []
    filler = "We assigned the volunteers and assessed them after some weeks. " * 900
    tagger.network.encoder.register_forward_hook(lambda _, batch, states: sizes.append(len(states)))
    tagger.tag([filler])
    short, text = max(sizes), f"A trial\n\n{filler * 10}\n{example_records(1, 0)[0]['abstract']} All had migraine."
    (pico,) = tagger.tag([text], threshold=0)
    assert max(sizes) < 1.2 * short
    (evidence,) = (concept["evidence"] for concept in pico["concepts"] if concept["id"] == "Migraine")
    assert text[evidence["start"] : evidence["end"]] == evidence["text"] == "migraine"
    assert np.all(np.diff([concept["score"] for concept in pico["concepts"] if concept["aspect"] == "outcome"]) <= 0)
