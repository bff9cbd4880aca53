"""A trained tagger."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pico_ray.batching.batch import inference_batches
from pico_ray.batching.examples import Example, Windower
from pico_ray.errors import UserError
from pico_ray.model.network import Network
from pico_ray.ranking.ranker import Ranker
from pico_ray.records import check_text
from pico_ray.tagging.metrics import Scores
from pico_ray.vocabulary import Concept, Vocabulary, parse_concept

TEXTS_AT_ONCE = 256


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

    @property
    def lowest_threshold(self) -> float:
        return min(self.aspect_thresholds.values()) / 2 if self.aspect_thresholds else self.threshold

    def threshold_of(self, aspect: str, label: str) -> float:
        """The score at which a concept is reported."""
        if not self.aspect_thresholds:
            return self.threshold
        # A label's F1 is best at a threshold of half that F1, and rare labels have lower ones.
        count = sum(self.vocabulary.concepts[number].count for number in self.vocabulary.numbers({aspect: [label]}))
        return self.aspect_thresholds[aspect] * (count + 1) / (count + 2)

    def reported(self, scores: Scores, threshold: float | None = None) -> Scores:
        """Those that reach their thresholds once rounded, so that filtering the output later gives the same tags."""
        scores = scores._replace(values=scores.values.astype(np.float64).round(4))
        scores = scores.where(scores.values >= (self.lowest_threshold if threshold is None else threshold))
        if threshold is not None:
            return scores
        aspects, pairs = self.vocabulary.aspects, zip(scores.aspects, scores.concepts, strict=True)
        needed = [self.threshold_of(aspects[aspect], self.vocabulary.concepts[concept].id) for aspect, concept in pairs]
        return scores.where(scores.values >= needed)

    def tag(self, texts: Iterable[str], threshold: float | None = None) -> list[dict[str, Any]]:
        """For each text, `{"concepts": [...], "spans": []}`, with the concepts by aspect and then by falling score."""
        if isinstance(texts, str | Mapping):
            raise UserError("tag takes a list of texts, such as tag([text]).")
        remaining = iter(texts)
        results: list[dict[str, Any]] = []
        while group := list(islice(remaining, TEXTS_AT_ONCE)):
            for number, text in enumerate(group, len(results)):
                if not isinstance(text, str):
                    raise UserError(f"Text {number} is a {type(text).__name__}, not a string.")
                try:
                    check_text(text)
                except ValueError as error:
                    raise UserError(f"Text {number}: {error}.") from None
            results += self._tag(group, threshold)
        return results

    def _tag(self, texts: list[str], threshold: float | None) -> list[dict[str, Any]]:
        results: list[dict[str, Any]] = [{"concepts": [], "spans": []} for _ in texts]
        lowest = self.lowest_threshold if threshold is None else threshold
        scores = self.score(texts, self.windower(texts, offsets=self.ranker is not None), lowest - 1e-4)
        scores, aspects = self.reported(scores, threshold), self.vocabulary.aspects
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

    @torch.no_grad()
    def score(self, texts: Sequence[str], examples: Sequence[Example], lowest: float) -> Scores:
        """Every (text, concept) pair that scores at least `lowest`."""
        network = self.network.eval()
        parts, done = [], 0
        for batch in inference_batches(examples, network.device):
            states = network.encode(batch)
            logits = network.predict(states, batch)
            if self.ranker:
                part = self.ranker.rank(texts[done : done + len(logits)], batch, states, logits, lowest)
            else:
                values = logits.sigmoid()
                rows, outputs = (values >= lowest).nonzero().T
                columns = (
                    rows,
                    outputs,
                    network.aspect_of_output[outputs],
                    values[rows, outputs],
                    rows.new_zeros(len(rows), 2),
                )
                part = Scores(*(column.cpu().numpy() for column in columns))
            parts.append(part._replace(records=part.records + done))
            done += len(logits)
        return Scores.joined(parts)

    def add_concepts(self, rows: Iterable[Mapping[str, Any] | Concept]) -> int:
        """Learn vocabulary rows from their text alone, and return how many were new. Others lend their synonyms."""
        if not self.ranker:
            raise UserError("Concepts can be added only to a tagger that has the ranker, as the default one does.")
        try:
            concepts = [row if isinstance(row, Concept) else parse_concept(dict(row)) for row in rows]
        except ValueError as error:
            raise UserError(f"A concept cannot be added: {error}.") from None
        before, self.vocabulary = len(self.vocabulary.concepts), self.vocabulary.extended(concepts)
        self.ranker = self.ranker.extended(self.vocabulary, self.network, self.windower)
        return len(self.vocabulary.concepts) - before

    def save(self, folder: str | PathLike[str]) -> None:
        """Write a self-contained folder that `pico_ray.load` opens. It replaces a tagger that is there."""
        from pico_ray.tagging.store import save_tagger

        save_tagger(self, Path(folder))
