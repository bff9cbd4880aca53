"""The features of a candidate, by group. A stored scorer rests on them and on their order."""

from typing import NamedTuple

STATISTICS = ("frequency", "mention_rate", "mention_precision", "mention_recall", "title_precision")
SPANS = ("marked", "often_marked", "marked_otherwise", "marked_evidence")
"""They follow the others in the ranker of a tagger that has a span head."""

_WORDING = (
    *("mentions", "free_mentions", "first_mention", "verbatim"),
    *("cover", "name_cover", "title_cover", "repeated_cover"),
    *("cosine", "best_window", "title_window", "soft_window"),
    *("name_length", "name_idf", "text_length", "mentioned_rivals", "mentioned_rival", "likely_rivals"),
)
PHRASING = (
    *("title_verbatim", "title_mentions", "title_length", "last_mention", "mention_length"),
    *("whole_mentions", "whole_title_mentions", "left_breaks", "right_breaks", "left_idf", "right_idf"),
)
ATTENTION = (
    *("attended_cosine", "attended_window", "window_attention", "other_attention"),
    *("mention_attention", "best_mention_attention"),
)
CUES = ("cues", "best_cue", "cue_share")
_COMPARED = ("mentions", "cover", "repeated_cover", "cosine", "best_window", "title_window", "head", "ridge")


class Features(NamedTuple):
    text: tuple[str, ...]
    learnt: tuple[str, ...]
    """Those that a concept without training records lacks."""
    compared: tuple[str, ...]
    """Of these the scorer also sees how far a candidate is behind the best of its aspect."""

    def from_text(self, spans: bool) -> list[bool]:
        """For each column."""
        names = (*self.text, *self.learnt, *self.compared, *(SPANS if spans else ()))
        return [name not in self.learnt for name in names]


FEATURES = Features(
    text=(*_WORDING, *PHRASING, *ATTENTION),
    learnt=("head", "ridge", *CUES, "better_rival", *STATISTICS),
    compared=(*_COMPARED, "cues", "attended_cosine", "attended_window", "mention_attention"),
)
FORMAT_2_FEATURES = Features(
    text=_WORDING,
    learnt=(
        *("head", "ridge", "votes", "close_votes", "closest", "resemblance"),
        *("after_mentions", "after_labels", "better_rival", *STATISTICS),
    ),
    compared=(*_COMPARED, "votes", "resemblance"),
)
