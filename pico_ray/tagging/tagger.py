"""A trained tagger."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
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

    def tag(self, texts: Iterable[str], threshold: float | None = None) -> list[dict[str, Any]]:
        """For each text, `{"concepts": [...], "spans": []}`, with the concepts by aspect and then by falling score."""
        if isinstance(texts, str | Mapping):
            raise UserError("tag takes a list of texts, such as tag([text]).")
        remaining, results = iter(texts), []
        while group := list(islice(remaining, TEXTS_AT_ONCE)):
            for number, text in enumerate(group, len(results)):
                if not isinstance(text, str):
                    raise UserError(f"Text {number} is a {type(text).__name__}, not a string.")
                try:
                    check_text(text)
                except ValueError as error:
                    raise UserError(f"Text {number}: {error}.") from None
            results += self._tag(group, self.threshold if threshold is None else threshold)
        return results

    def _tag(self, texts: list[str], threshold: float) -> list[dict[str, Any]]:
        results: list[dict[str, Any]] = [{"concepts": [], "spans": []} for _ in texts]
        scores = self.score(texts, self.windower(texts, offsets=self.ranker is not None), threshold - 1e-4)
        aspects = self.vocabulary.aspects
        for pair in np.lexsort((-scores.values, scores.aspects)):
            row, concept = scores.records[pair], self.vocabulary.concepts[scores.concepts[pair]]
            # It is the rounded score that meets the threshold, so filtering the output later gives the same tags.
            score = round(float(scores.values[pair]), 4)
            if score < threshold or not texts[row].strip():
                continue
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
