"""Features of how a text words a candidate: its exact mentions, and the runs of tokens that are like its name."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from pico_ray.model.batch import on_device
from pico_ray.ranking.arrays import Flags, Floats, Ints
from pico_ray.ranking.lexicon import Mentions
from pico_ray.ranking.stems import Stems
from pico_ray.records import ASPECTS

_EVIDENCE_COSINE = 0.55
_SHARPNESS = 20


class Tokens(NamedTuple):
    """Those of one text, without the ones that frame its windows."""

    states: Tensor
    offsets: NDArray[np.int32]
    attention: Tensor
    """[tokens, aspects]: the head's, with a mean of 1."""

    @staticmethod
    def of(states: Tensor, offsets: NDArray[np.int32], scores: Tensor, words: Stems) -> Tokens:
        real = np.flatnonzero(offsets[:, 1]) if len(words.stems) and offsets.any() else np.arange(len(offsets))
        rows = on_device(real, states.device)
        return Tokens(states.index_select(0, rows), offsets[real], scores.index_select(0, rows).softmax(0) * len(real))


def window_features(vectors: Tensor, aspects: Ints, tokens: Tokens, words: Stems) -> tuple[dict[str, Any], Ints]:
    """How well each name matches runs of three tokens, and the words of the best run where the match is good."""
    offsets, own = tokens.offsets, on_device(aspects, vectors.device)[:, None]
    runs = _in_threes(tokens.states.sub(tokens.states.mean(0), alpha=0.5))
    cosines = (vectors @ runs.T).div_(runs.norm(dim=1).clamp(min=1e-12))
    best, places = cosines.max(1)
    weights = (_SHARPNESS * (cosines - best[:, None])).exp_()
    totals, attention = weights.sum(1), _in_threes(tokens.attention) / 3 + 1e-3
    attended, logarithms = (weights @ torch.cat([attention, attention.log()], 1)).chunk(2, 1)
    own_logarithm = logarithms.gather(1, own)[:, 0]
    features = {
        "best_window": best,
        "title_window": cosines[:, : max(1, int((offsets[:, 0] < words.title_end).sum()))].amax(1),
        "soft_window": best + totals.log() / _SHARPNESS,
        "attended_window": best + attended.gather(1, own)[:, 0].log() / _SHARPNESS,
        "window_attention": own_logarithm / totals,
        "other_attention": (logarithms.sum(1) - own_logarithm) / totals,
        "attended_cosine": (vectors @ F.normalize(tokens.attention.T @ tokens.states).T).gather(1, own)[:, 0],
    }
    values = dict(zip(features, torch.stack(list(features.values())).cpu().numpy(), strict=True))
    centres = places.cpu().numpy()
    first = np.searchsorted(words.ranges[:, 1], offsets[np.maximum(centres - 1, 0), 0], "right")
    last = np.searchsorted(words.ranges[:, 0], offsets[np.minimum(centres + 1, len(offsets) - 1), 1]) - 1
    good, evidence = (values["best_window"] >= _EVIDENCE_COSINE) & (first <= last), np.zeros((len(best), 2), np.int64)
    evidence[good] = np.stack([words.ranges[first[good], 0], words.ranges[last[good], 1]], 1)
    return values, evidence


def _in_threes(rows: Tensor) -> Tensor:
    sums = rows.clone()
    sums[1:] += rows[:-1]
    sums[:-1] += rows[1:]
    return sums


def mention_features(
    concepts: Ints, aspects: Ints, seen: Flags, mentions: Mentions, words: Stems, idf: Floats, tokens: Tokens
) -> tuple[dict[str, Any], Ints]:
    """Also the characters of each candidate's first mention. `idf` has a value per word."""
    order = np.argsort(concepts)
    rows = order[np.searchsorted(concepts[order], mentions.concepts).clip(max=len(order) - 1)]
    wanted = concepts[rows] == mentions.concepts
    rows, starts, ends = rows[wanted], mentions.starts[wanted], mentions.ends[wanted]
    aspects, seen = aspects[rows], seen[rows]
    characters = np.stack([words.ranges[starts, 0], words.ranges[ends - 1, 1]], 1)
    counts = np.bincount(rows, minlength=len(concepts))

    def total(values: Any) -> Any:
        return np.bincount(rows, values, len(concepts))

    def mean(values: Any) -> Any:
        return total(values) / np.maximum(counts, 1)

    def largest(values: Any) -> Any:
        found = np.zeros(len(concepts))
        np.maximum.at(found, rows, values)
        return found

    # A mention is free unless it is part of a longer one, as "dementia" is of "vascular dementia".
    nested = _nested(starts, ends, aspects)
    nested[seen] = _nested(starts[seen], ends[seen], aspects[seen])
    # It is a whole phrase if punctuation or a word such as "of" stands on both sides.
    breaks = np.concatenate([[True], words.ranges[1:, 0] > words.ranges[:-1, 1] + 1, [True]])
    left, right, in_title = breaks[starts], breaks[ends], characters[:, 0] < words.title_end
    attention, sizes = _attention_on(characters, aspects, tokens)
    first_mention, evidence = np.full(len(concepts), 1000), np.zeros((len(concepts), 2), np.int64)
    present, firsts = np.unique(rows, return_index=True)
    first_mention[present], evidence[present] = np.minimum(starts[firsts], 1000), characters[firsts]
    features = {
        "mentions": counts,
        "free_mentions": total(~nested),
        "title_mentions": total(in_title),
        "whole_mentions": total(left & right),
        "whole_title_mentions": total(left & right & in_title),
        "left_breaks": mean(left),
        "right_breaks": mean(right),
        "left_idf": mean(idf[starts - 1] * ~left),
        "right_idf": mean(idf[ends.clip(max=len(idf) - 1)] * ~right),
        "first_mention": first_mention,
        "last_mention": largest(ends / max(1, len(words.stems))),
        "mention_length": largest(ends - starts),
        "mention_attention": total(attention) / len(tokens.offsets),
        "best_mention_attention": largest(attention / np.maximum(sizes, 1)),
    }
    return features, evidence


def _attention_on(characters: Ints, aspects: Ints, tokens: Tokens) -> tuple[Floats, Ints]:
    """The sum over each range's tokens, and their number."""
    running = F.pad(tokens.attention.cumsum(0), (0, 0, 1, 0)).cpu().numpy()
    first = tokens.offsets[:, 1].searchsorted(characters[:, 0], "right")
    end = tokens.offsets[:, 0].searchsorted(characters[:, 1])
    return running[end, aspects] - running[first, aspects], end - first


def _nested(starts: Ints, ends: Ints, aspects: Ints) -> Flags:
    """Whether each run of words is part of a longer one of its aspect."""
    furthest = np.zeros((len(ASPECTS), ends.max(initial=0) + 1), np.int64)
    np.maximum.at(furthest, (aspects, starts + 1), ends)
    furthest = np.maximum.accumulate(furthest, 1)  # Of the runs that start before each word.
    return (furthest[aspects, starts] >= ends) | (furthest[aspects, starts + 1] > ends)
