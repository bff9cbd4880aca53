"""A trained tagger."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import batched
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from pico_ray.console import say
from pico_ray.data.tokens import Example, Windower
from pico_ray.errors import UserError
from pico_ray.model.batch import Batch, inference_batches
from pico_ray.model.decoder import Decoder
from pico_ray.model.network import Network
from pico_ray.ranking.arrays import Floats
from pico_ray.ranking.ranker import Ranker
from pico_ray.ranking.scores import Scores
from pico_ray.records import PICO_ASPECTS, Span, check_text
from pico_ray.runtime.hardware import parallel_map
from pico_ray.runtime.iterators import groups_within
from pico_ray.tagger.sections import joined_tags, split_sections
from pico_ray.vocabulary import Concept, Vocabulary, parse_concept

TEXTS_AT_ONCE = 256
_CHARACTERS_AT_ONCE = 1_000_000


@dataclass
class Tagger:
    network: Network
    tokenizer: Any
    windower: Windower
    vocabulary: Vocabulary
    threshold: float = 0.5
    ranker: Ranker | None = None
    aspect_thresholds: dict[str, float] = field(default_factory=dict)
    """Where given, these stand in for `threshold`, and are lowered for rare concepts."""
    decoder: Decoder = field(default_factory=Decoder)

    @property
    def span_aspects(self) -> tuple[str, ...]:
        return PICO_ASPECTS if self.network.span_head else ()

    def at(self, threshold: float | None) -> Tagger:
        """This tagger with one threshold for every concept, or with None as it is."""
        return self if threshold is None else replace(self, threshold=threshold, aspect_thresholds={})

    def fitted_parts(self) -> dict[str, Any]:
        """What is fitted after the network is trained."""
        return {name: getattr(self, name) for name in ("threshold", "ranker", "aspect_thresholds", "decoder")}

    @property
    def lowest_threshold(self) -> float:
        return min(self.aspect_thresholds.values()) / 2 if self.aspect_thresholds else self.threshold

    def threshold_of(self, aspect: str, label: str) -> float:
        """The score at which a concept is reported."""
        if not self.aspect_thresholds:
            return self.threshold
        count = sum(self.vocabulary.concepts[number].count for number in self.vocabulary.numbers({aspect: [label]}))
        # A label's F1 is best at a threshold of half that F1, and rare labels have lower ones.
        return self.aspect_thresholds[aspect] * (count + 1) / (count + 2)

    def reported(self, scores: Scores) -> Scores:
        """Those that reach their thresholds once rounded, so that filtering the output later gives the same tags."""
        scores = scores._replace(values=scores.values.astype(np.float64).round(4))
        scores = scores.where(scores.values >= self.lowest_threshold)
        aspects, pairs = self.vocabulary.aspects, zip(scores.aspects, scores.concepts, strict=True)
        needed = [self.threshold_of(aspects[aspect], self.vocabulary.concepts[concept].id) for aspect, concept in pairs]
        return scores.where(scores.values >= needed)

    def tag(self, texts: Iterable[str], threshold: float | None = None) -> list[dict[str, Any]]:
        """For each text, `{"concepts": [...], "spans": [...]}`: concepts by aspect and score, spans by start."""
        if isinstance(texts, str | Mapping):
            raise UserError("tag takes a list of texts, such as tag([text]).")
        results: list[dict[str, Any]] = []
        for group in batched(texts, TEXTS_AT_ONCE, strict=False):
            for number, text in enumerate(group, len(results)):
                if not isinstance(text, str):
                    raise UserError(f"Text {number} is a {type(text).__name__}, not a string.")
                try:
                    check_text(text)
                except ValueError as error:
                    raise UserError(f"Text {number}: {error}.") from None
            results += self.at(threshold)._tag(group)
        return results

    def examples(self, texts: Sequence[str]) -> list[Example]:
        """The texts, with all that this tagger reads of them."""
        return self.windower.with_words(texts) if self.span_aspects else self.windower(texts, bool(self.ranker))

    def _tag(self, texts: Sequence[str]) -> list[dict[str, Any]]:
        by_text = [list(split_sections(text)) for text in texts]
        groups = groups_within(_CHARACTERS_AT_ONCE, (section.text for own in by_text for section in own), len)
        tags = (pico for group in groups for pico in self._tag_sections(group))
        return [joined_tags(sections, [next(tags) for _ in sections]) for sections in by_text]

    def _tag_sections(self, texts: list[str]) -> list[dict[str, Any]]:
        scores, spans = self.read(texts, self.examples(texts), self.lowest_threshold - 1e-4)
        results = self.concept_tags(texts, self.reported(scores))
        for text, result, found in zip(texts, results, spans, strict=False):
            result["spans"] = [s._asdict() | {"text": text[s.start : s.end], "score": round(p, 4)} for s, p in found]
        return results

    def concept_tags(self, texts: Sequence[str], scores: Scores) -> list[dict[str, Any]]:
        results: list[dict[str, Any]] = [{"concepts": [], "spans": []} for _ in texts]
        aspects = self.vocabulary.aspects
        for pair in np.lexsort((-scores.values, scores.aspects)):
            row, concept = scores.records[pair], self.vocabulary.concepts[scores.concepts[pair]]
            if not texts[row].strip():
                continue
            score = scores.values[pair].item()
            tag = {"aspect": aspects[scores.aspects[pair]], "id": concept.id, "name": concept.name, "score": score}
            start, end = scores.evidence[pair].tolist()
            if end:
                tag["evidence"] = {"start": start, "end": end, "text": texts[row][start:end]}
            results[row]["concepts"].append(tag)
        return results

    def read(
        self, texts: Sequence[str], examples: Sequence[Example], lowest: float | None
    ) -> tuple[Scores, list[list[tuple[Span, float]]]]:
        """The (text, concept) pairs that score at least `lowest`, if given, and the spans of examples with words."""
        network = self.network.eval() if self.network.training else self.network
        batches = list(inference_batches(examples, network.device))
        firsts = np.cumsum([0, *(len(batch.examples) for batch in batches)]).tolist()
        if self.ranker:
            _ = self.ranker.finder  # Built here, or else each thread would build its own.

        def work(number: int) -> tuple[Scores, list[list[tuple[Span, float]]]]:
            batch, own, scores = batches[number], texts[firsts[number] : firsts[number + 1]], Scores.empty()
            states, token_states = network.encode_for_both(batch)
            words = [e.words for e in batch.examples if e.words is not None]
            probabilities = network.span_head.predict(token_states, batch) if network.span_head and words else []
            spans = [self.decoder(*parts) for parts in zip(probabilities, words, own, strict=False)]
            if network.head and lowest is not None:
                scores = self._score(own, batch, states, probabilities, lowest)
            return scores._replace(records=scores.records + firsts[number]), spans

        parts = parallel_map(work, range(len(batches)), network.device)
        return Scores.joined([scores for scores, _ in parts]), [each for _, spans in parts for each in spans]

    def _score(
        self, texts: Sequence[str], batch: Batch, states: Tensor, probabilities: list[Floats], lowest: float
    ) -> Scores:
        head = self.network.predict(states, batch)
        if self.ranker:
            return self.ranker.rank(texts, batch, states, head, probabilities, lowest)
        values = head.logits.sigmoid()
        rows, outputs = (values >= lowest).nonzero().T
        aspects, no_evidence = self.network.aspect_of_output[outputs], rows.new_zeros(len(rows), 2)
        return Scores(*(part.cpu().numpy() for part in (rows, outputs, aspects, values[rows, outputs], no_evidence)))

    def add_concepts(self, rows: Iterable[Mapping[str, Any] | Concept]) -> int:
        """Learn vocabulary rows from their text alone, and return how many were new.

        A row with the id or name of a known concept lends that concept its synonyms.
        """
        if not self.ranker:
            raise UserError("Concepts can be added only to a tagger that has the ranker, as the default one does.")
        try:
            concepts = [row if isinstance(row, Concept) else parse_concept(dict(row)) for row in rows]
        except ValueError as error:
            raise UserError(f"A concept cannot be added: {error}.") from None
        before = len(self.vocabulary.concepts)
        self.vocabulary, merges = self.vocabulary.extended(concepts)
        for row, known in merges:
            say(f"Merged the row {row.title} into the {known.aspect or 'concept'} {known.title}.")
        if others := [concept for concept in concepts if concept.aspect not in (None, *self.vocabulary.aspects)]:
            say(f"Left out {len(others):,} row(s) of an aspect that this tagger lacks. The first: {others[0].title}.")
        self.ranker = self.ranker.extended(self.vocabulary, self.network, self.windower)
        return len(self.vocabulary.concepts) - before

    def save(self, folder: str | PathLike[str]) -> None:
        """Write a self-contained folder that `pico_ray.load` opens. It replaces a tagger, and no other file."""
        from pico_ray.tagger.folder import save_tagger

        save_tagger(self, Path(folder))
