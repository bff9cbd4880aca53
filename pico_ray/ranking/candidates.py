"""For each text, the few dozen concepts worth a closer look, and the evidence about each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from pico_ray.model.batch import Batch, on_device
from pico_ray.model.network import Prediction
from pico_ray.model.spans import INSIDE
from pico_ray.ranking.arrays import Flags, Floats, Ints
from pico_ray.ranking.lexicon import Lexicon, Mentions
from pico_ray.ranking.marks import span_features
from pico_ray.ranking.memory import Memory
from pico_ray.ranking.record_memory import RecordMemory
from pico_ray.ranking.stems import Stems, read_stems
from pico_ray.ranking.wording import Tokens, mention_features, window_features
from pico_ray.records import ASPECTS
from pico_ray.vocabulary import Vocabulary

_UNTRAINED_CANDIDATES = 12


class Candidates(NamedTuple):
    """Arrays with a row per (text, concept) pair."""

    records: Ints
    concepts: Ints
    trained: Flags
    features: Floats
    evidence: Ints

    def where(self, kept: Flags) -> Candidates:
        return Candidates._make(column[kept] for column in self)

    @staticmethod
    def joined(parts: Sequence[Candidates]) -> Candidates:
        return Candidates(*map(np.concatenate, zip(*parts, strict=True)))


@dataclass
class Finder:
    vocabulary: Vocabulary
    vectors: Tensor
    """Each concept's encoded name, centred and of unit length."""
    aspects: Ints
    """Each concept's aspect, as a number."""
    lexicon: Lexicon
    memory: Memory | RecordMemory
    per_aspect: int
    trained: Flags
    untrained: Flags
    """The concepts of each kind. While the ranker is fitted, one that only the held-out fold has is not trained."""

    def __post_init__(self) -> None:
        self._kinds = np.array([ASPECTS.index(aspect) for aspect in self.vocabulary.aspects])
        self._pools = [
            (np.flatnonzero(kind & (self.aspects == aspect)), size)
            for aspect in np.unique(self.aspects)
            for kind, size in ((self.trained, self.per_aspect), (self.untrained, _UNTRAINED_CANDIDATES))
        ]

    def find(
        self, texts: Sequence[str], batch: Batch, states: Tensor, head: Prediction, probabilities: Sequence[Floats]
    ) -> Candidates:
        """`probabilities` are the span head's for each text, or none without that head."""
        assert head.attention is not None
        words = [read_stems(text) for text in texts]
        mentions = [self.lexicon.mentions(each) for each in words]
        mentioned = [each.concepts[self.trained[each.concepts]] for each in mentions]
        learnt = self.memory.evidence(words, mentioned, head.logits.sigmoid().cpu().numpy())
        learnt["head"] = head.logits.clamp(-15, 15).cpu().numpy()
        self.vectors = self.vectors.to(states.device)
        cosines = (F.normalize(batch.tokens_by_record.mean(states)) @ self.vectors.T).cpu().numpy()
        lengths = batch.tokens_by_record.lengths
        own_states, own_attention = states.split(lengths), head.attention.split(lengths)
        parts = []
        for row, example in enumerate(batch.examples):
            assert example.offsets is not None
            own = {name: values[row] for name, values in learnt.items()} | self.memory.statistics
            tokens = Tokens.of(own_states[row], example.offsets, own_attention[row], words[row])
            concepts, features, evidence = self._find(texts[row], words[row], mentions[row], own, cosines[row], tokens)
            if probabilities and (marked := example.words):
                inside, kinds = probabilities[row][:, :, INSIDE], self._kinds[self.aspects[concepts]]
                more = span_features(self.lexicon, words[row], marked.ranges, inside, concepts, kinds, evidence)
                features = np.concatenate([features, more], 1)
            parts.append(Candidates(np.full(len(concepts), row), concepts, self.trained[concepts], features, evidence))
        return Candidates.joined(parts)

    def _find(
        self, text: str, words: Stems, mentions: Mentions, learnt: dict[str, Floats], cosines: Floats, tokens: Tokens
    ) -> tuple[Ints, Floats, Ints]:
        counts, outputs = self.lexicon.stem_counts(words), len(learnt["head"])
        first_score = 0.6 * self.lexicon.best_cover(counts[0]) + 0.8 * cosines
        first_score[mentions.concepts] += 0.3
        first_score[:outputs] += (0.15 * np.minimum(learnt["head"], 0) + learnt["support"]) * self.trained[:outputs]
        concepts = np.concatenate(
            [
                pool[np.argpartition(-first_score[pool], size)[:size]] if len(pool) > size else pool
                for pool, size in self._pools
            ]
        )
        seen, aspects = self.trained[concepts], self.aspects[concepts]
        vectors = self.vectors.index_select(0, on_device(concepts, tokens.states.device))
        similar, near = window_features(vectors, aspects, tokens, words)
        idf = self.memory.idf(words.stems)
        exact, evidence = mention_features(concepts, aspects, seen, mentions, words, idf, tokens)
        values: dict[str, Any] = {name: column[concepts * seen] * seen for name, column in learnt.items()}
        values |= {"cosine": cosines[concepts]} | similar | exact | self._name_features(concepts, text, words, counts)
        values |= _rivals(vectors, aspects, seen, first_score[concepts], values["mentions"] > 0, values["head"])

        names = self.memory.features
        compared = np.array([values[name] for name in names.compared], np.float32)
        best = np.array([compared[:, seen & (aspects == a)].max(1, initial=-15) for a in range(len(self._kinds))])
        behind = np.minimum(compared - best[aspects].T, 0)
        features = np.array([*(values[name] for name in (*names.text, *names.learnt)), *behind], np.float32)
        return concepts, features.T, np.where(evidence[:, 1:] > 0, evidence, near)

    def _name_features(self, concepts: Ints, text: str, words: Stems, counts: Floats) -> dict[str, Any]:
        by_name, by_term = self.lexicon.weigh(np.array([*(counts > 0), np.log1p(counts[0])], np.float32), concepts)
        names = [self.vocabulary.concepts[concept].name.lower() for concept in concepts.tolist()]
        return {
            "verbatim": list(map(text.lower().count, names)),
            "title_verbatim": list(map(text[: words.title_end].lower().count, names)),
            "cover": by_term[0],
            "name_cover": by_name[0],
            "title_cover": by_term[1],
            "repeated_cover": by_term[2],
            "name_length": self.lexicon.name_lengths[concepts],
            "name_idf": self.lexicon.name_idfs[concepts],
            "text_length": np.full(len(concepts), len(words.stems)),
            "title_length": np.full(len(concepts), words.ranges[:, 0].searchsorted(words.title_end)),
        }


def _rivals(
    vectors: Tensor, aspects: Ints, seen: Flags, score: Floats, mentioned: Flags, head: Floats
) -> dict[str, Any]:
    # A trained concept is compared with trained ones alone, so adding concepts leaves its score as it was.
    group = (aspects[:, None] == aspects) & (seen | ~seen[:, None])
    similarity = (vectors @ vectors.T).clamp(min=0).fill_diagonal_(0).cpu().numpy() * group
    return {
        "mentioned_rivals": (group & seen & mentioned).sum(1),
        "better_rival": (similarity * (score > score[:, None])).max(1, initial=0),
        "mentioned_rival": (similarity * mentioned).max(1, initial=0),
        "likely_rivals": (np.square(np.square(similarity)) * (seen / (1 + np.exp(-head)))).sum(1),
    }
