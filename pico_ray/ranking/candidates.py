"""For each text, the few dozen concepts worth a closer look, and the evidence about each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from pico_ray.model.batch import Batch, on_device
from pico_ray.model.spans import INSIDE
from pico_ray.ranking.lexicon import Lexicon, Mentions
from pico_ray.ranking.marks import span_features
from pico_ray.ranking.memory import Floats, Recall, rows_of, tf_idf, word_buckets
from pico_ray.ranking.stems import Stems, read_stems
from pico_ray.records import ASPECTS
from pico_ray.vocabulary import Vocabulary

# A stored ranker's weights rest on these features and their order: a change needs a new tagger format.
TEXT_FEATURES = (
    *("mentions", "free_mentions", "first_mention", "verbatim"),
    *("cover", "name_cover", "title_cover", "repeated_cover"),
    *("cosine", "best_window", "title_window", "soft_window"),
    *("name_length", "name_idf", "text_length", "mentioned_rivals"),
    *("mentioned_rival", "likely_rivals"),
)
LEARNT_FEATURES = (
    *(
        "head",
        "ridge",
        "votes",
        "close_votes",
        "closest",
        "resemblance",
        "after_mentions",
        "after_labels",
        "better_rival",
    ),
    *("frequency", "mention_rate", "mention_precision", "mention_recall", "title_precision"),
)
"""Those that a concept without training records lacks."""
_COMPARED = (
    "mentions",
    "cover",
    "repeated_cover",
    "cosine",
    "best_window",
    "title_window",
    "head",
    "ridge",
    "votes",
    "resemblance",
)
FEATURES = (*TEXT_FEATURES, *LEARNT_FEATURES, *(f"{name}_behind" for name in _COMPARED))

_UNSEEN_CANDIDATES = 12
_EVIDENCE_COSINE = 0.55

Ints = NDArray[np.int64]


class Candidates(NamedTuple):
    """Arrays with a row per (text, concept) pair."""

    records: Ints
    concepts: Ints
    features: Floats
    evidence: Ints

    @staticmethod
    def joined(parts: Sequence["Candidates"]) -> "Candidates":
        return Candidates(*map(np.concatenate, zip(*parts, strict=True)))


@dataclass
class Finder:
    vocabulary: Vocabulary
    vectors: Tensor
    """Each concept's encoded name, centred and of unit length."""
    aspects: Ints
    """Each concept's aspect, as a number."""
    lexicon: Lexicon
    idf: Floats
    recall: Recall
    per_aspect: int
    trained: NDArray[np.bool_]
    """The outputs that may be candidates. While the ranker is fitted, those that only the held-out fold has are not."""
    with_unseen: bool = True

    def __post_init__(self) -> None:
        unseen = np.arange(len(self.aspects)) >= len(self.trained)
        self._kinds = np.array([ASPECTS.index(aspect) for aspect in self.vocabulary.aspects])
        self._seen = np.pad(self.trained, (0, unseen.sum()))
        kinds = ((self._seen, self.per_aspect), (unseen & self.with_unseen, _UNSEEN_CANDIDATES))
        self._pools = [
            (np.flatnonzero(kind & (self.aspects == aspect)), size)
            for aspect in np.unique(self.aspects)
            for kind, size in kinds
        ]

    def find(
        self, texts: Sequence[str], batch: Batch, states: Tensor, logits: Tensor, probabilities: Sequence[Floats]
    ) -> Candidates:
        """`probabilities` are the span head's for each text, or none without that head."""
        outputs = logits.shape[1]
        words = [read_stems(text) for text in texts]
        mentions = [self.lexicon.mentions(each) for each in words]
        weights = tf_idf(rows_of(map(word_buckets, words), len(self.idf)), self.idf)
        mentioned = rows_of((np.unique(each.concepts[self._seen[each.concepts]]) for each in mentions), outputs)
        learnt = self.recall.evidence(weights, mentioned, logits.sigmoid().cpu().numpy())
        learnt["head"] = logits.clamp(-15, 15).cpu().numpy()
        self.vectors = self.vectors.to(states.device)
        cosines = (F.normalize(batch.tokens_by_record.mean(states)) @ self.vectors.T).cpu().numpy()
        parts = []
        for row, tokens in enumerate(states.split(batch.tokens_by_record.lengths)):
            own = {name: values[row] for name, values in learnt.items()} | self.recall.statistics
            offsets = batch.examples[row].offsets
            concepts, features, evidence = self._find(
                texts[row], words[row], mentions[row], own, cosines[row], tokens, offsets
            )
            if probabilities and (marked := batch.examples[row].words):
                inside, kinds = probabilities[row][:, :, INSIDE], self._kinds[self.aspects[concepts]]
                more = span_features(self.lexicon, words[row], marked.ranges, inside, concepts, kinds, evidence)
                features = np.concatenate([features, more], 1)
            parts.append(Candidates(np.full(len(concepts), row), concepts, features, evidence))
        return Candidates.joined(parts)

    def _find(
        self,
        text: str,
        words: Stems,
        mentions: Mentions,
        learnt: dict[str, Floats],
        cosines: Floats,
        tokens: Tensor,
        offsets: Any,
    ) -> tuple[Ints, Floats, Ints]:
        counts = self.lexicon.stem_counts(words)
        first_score = 0.6 * self.lexicon.best_cover(counts[0]) + 0.8 * cosines
        first_score[mentions.concepts] += 0.3
        first_score[: len(self.trained)] += (
            0.15 * np.minimum(learnt["head"], 0) + 0.4 * learnt["votes"] + 0.6 * learnt["ridge"]
        )
        concepts = np.concatenate(
            [
                pool[np.argpartition(-first_score[pool], size)[:size]] if len(pool) > size else pool
                for pool, size in self._pools
            ]
        )
        seen, aspects = self._seen[concepts], self.aspects[concepts]

        values: dict[str, Any] = {name: column[concepts * seen] * seen for name, column in learnt.items()}
        by_name, by_term = self.lexicon.weigh(np.array([*(counts > 0), np.log1p(counts[0])], np.float32), concepts)
        lowered = text.lower()
        values |= {
            "verbatim": [
                lowered.count(self.vocabulary.concepts[concept].name.lower()) for concept in concepts.tolist()
            ],
            "cover": by_term[0],
            "name_cover": by_name[0],
            "title_cover": by_term[1],
            "repeated_cover": by_term[2],
            "cosine": cosines[concepts],
            "name_length": self.lexicon.name_lengths[concepts],
            "name_idf": self.lexicon.name_idfs[concepts],
            "text_length": np.full(len(concepts), len(words.stems)),
        }
        vectors = self.vectors.index_select(0, on_device(concepts, tokens.device))
        similar, near = _windows(vectors, tokens, offsets, words)
        exact, evidence = self._mentions(concepts, mentions, words)
        values |= similar | exact
        evidence = np.where(evidence[:, 1:] > 0, evidence, near)

        # A trained concept is compared with trained ones alone, so adding concepts leaves its score as it was.
        group = (aspects[:, None] == aspects) & (seen | ~seen[:, None])
        similarity = (vectors @ vectors.T).clamp(min=0).fill_diagonal_(0).cpu().numpy() * group
        score = first_score[concepts]
        values |= {
            "mentioned_rivals": (group & seen & (values["mentions"] > 0)).sum(1),
            "better_rival": (similarity * (score > score[:, None])).max(1, initial=0),
            "mentioned_rival": (similarity * (values["mentions"] > 0)).max(1, initial=0),
            "likely_rivals": (np.square(np.square(similarity)) * (seen / (1 + np.exp(-values["head"])))).sum(1),
        }
        compared = np.array([values[name] for name in _COMPARED], np.float32)
        best = np.array(
            [compared[:, seen & (aspects == a)].max(1, initial=-15) for a in range(len(self.vocabulary.aspects))]
        )
        behind = np.minimum(compared - best[aspects].T, 0)
        features = np.array([*(values[name] for name in (*TEXT_FEATURES, *LEARNT_FEATURES)), *behind], np.float32)
        return concepts, features.T, evidence

    def _mentions(self, concepts: Ints, mentions: Mentions, words: Stems) -> tuple[dict[str, Any], Ints]:
        """Features of the exact mentions, and the characters of each candidate's first."""
        order = np.argsort(concepts)
        rows = order[np.searchsorted(concepts[order], mentions.concepts).clip(max=len(order) - 1)]
        wanted = concepts[rows] == mentions.concepts
        rows, found, starts, ends = (column[wanted] for column in (rows, *mentions))
        # A mention is free unless it is part of a longer one, as "dementia" is of "vascular dementia".
        seen, aspects, nested = self._seen[found], self.aspects[found], np.zeros(len(found), bool)
        for block in (slice(start, start + 256) for start in range(0, len(found), 256)):
            inside = (
                (starts <= starts[block, None])
                & (ends >= ends[block, None])
                & (ends - starts > (ends - starts)[block, None])
            )
            nested[block] = (inside & (aspects == aspects[block, None]) & (seen | ~seen[block, None])).any(1)
        first, evidence = np.full(len(concepts), 1000), np.zeros((len(concepts), 2), np.int64)
        present, firsts = np.unique(rows, return_index=True)
        first[present] = np.minimum(starts[firsts], 1000)
        evidence[present] = np.stack([words.ranges[starts[firsts], 0], words.ranges[ends[firsts] - 1, 1]], 1)
        counts = {"mentions": rows, "free_mentions": rows[~nested]}
        return {name: np.bincount(kept, minlength=len(concepts)) for name, kept in counts.items()} | {
            "first_mention": first
        }, evidence


def _windows(vectors: Tensor, tokens: Tensor, offsets: NDArray[np.int32], words: Stems) -> tuple[dict[str, Any], Ints]:
    """How well each name matches runs of three tokens, and the words of the best run where the match is good."""
    real = np.flatnonzero(offsets[:, 1]) if len(words.stems) and offsets.any() else np.arange(len(offsets))
    tokens, offsets = tokens.index_select(0, on_device(real, tokens.device)), offsets[real]
    runs = tokens.sub_(tokens.mean(0), alpha=0.5).clone()
    runs[1:] += tokens[:-1]
    runs[:-1] += tokens[1:]
    cosines = (vectors @ runs.T).div_(runs.norm(dim=1).clamp(min=1e-12))
    best, places = (values.cpu().numpy() for values in cosines.max(1))
    features = {
        "best_window": best,
        "title_window": cosines[:, : max(1, int((offsets[:, 0] < words.title_end).sum()))].amax(1).cpu().numpy(),
        "soft_window": ((20 * cosines).logsumexp(1) / 20).cpu().numpy(),
    }
    first = np.searchsorted(words.ranges[:, 1], offsets[np.maximum(places - 1, 0), 0], "right")
    last = np.searchsorted(words.ranges[:, 0], offsets[np.minimum(places + 1, len(offsets) - 1), 1]) - 1
    good, evidence = (best >= _EVIDENCE_COSINE) & (first <= last), np.zeros((len(best), 2), np.int64)
    evidence[good] = np.stack([words.ranges[first[good], 0], words.ranges[last[good], 1]], 1)
    return features, evidence
