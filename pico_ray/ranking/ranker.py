"""The second stage, as a tagger holds it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pico_ray.console import progress
from pico_ray.data.tokens import Example, Windower
from pico_ray.model.batch import Batch
from pico_ray.model.network import Network, Prediction
from pico_ray.ranking.arrays import Floats, Ints
from pico_ray.ranking.candidates import Candidates, Finder
from pico_ray.ranking.lexicon import Lexicon
from pico_ray.ranking.memory import Memory
from pico_ray.ranking.priors import aspects_by_name, estimate_priors
from pico_ray.ranking.record_memory import RecordMemory
from pico_ray.ranking.scorer import Scorer
from pico_ray.ranking.scores import Scores
from pico_ray.vocabulary import Concept, Vocabulary

_NAMES_AT_ONCE = 8192


def encode_names(concepts: Sequence[Concept], network: Network, read: Callable[[list[str]], list[Example]]) -> Tensor:
    """[concepts, width], in half precision on the CPU."""
    vectors = torch.empty(len(concepts), network.encoder.width, dtype=torch.float16)
    with progress("Reading the vocabulary", len(concepts), "names") as update:
        for start in range(0, len(concepts), _NAMES_AT_ONCE):
            names = [concept.name for concept in concepts[start : start + _NAMES_AT_ONCE]]
            vectors[start : start + len(names)] = network.name_vectors(read(names))
            update(start + len(names))
    return vectors


def centred(names: Tensor, outputs: int) -> Tensor:
    """At unit length, without what the trained names have in common."""
    vectors = names.to(torch.float32, copy=True)
    return F.normalize(vectors.sub_(vectors[:outputs].mean(0)), out=vectors)


@dataclass
class Ranker:
    vocabulary: Vocabulary
    names: Tensor
    aspects: Ints
    """Each concept's, as a number."""
    offsets: Floats
    """What is added to each concept's logit if it is untrained."""
    memory: Memory | RecordMemory
    scorer: Scorer
    per_aspect: int
    """Trained concepts that it considers per text and aspect."""

    def rank(
        self,
        texts: Sequence[str],
        batch: Batch,
        states: Tensor,
        head: Prediction,
        probabilities: Sequence[Floats],
        lowest: float,
    ) -> Scores:
        found = self.finder.find(texts, batch, states, head, probabilities)
        inputs = (found.features, self.aspects[found.concepts], found.trained)
        scores = self.scores(found, self.scorer(*map(torch.from_numpy, inputs)).mean(0).numpy())
        return scores.where(scores.values >= lowest)

    def scores(self, found: Candidates, logits: Floats) -> Scores:
        values = torch.from_numpy(logits + self.offsets[found.concepts] * ~found.trained).sigmoid().numpy()
        return Scores(found.records, found.concepts, self.aspects[found.concepts], values, found.evidence)

    def __getstate__(self) -> dict[str, object]:
        # The finder may be on a worker's GPU, which the process that receives this need not have.
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def extended(self, vocabulary: Vocabulary, network: Network, windower: Windower) -> Ranker:
        known, outputs = len(self.names), vocabulary.output_count
        names = torch.cat([self.names, encode_names(vocabulary.concepts[known:], network, windower)])
        priors = estimate_priors(vocabulary, centred(names, outputs), known)
        aspects = np.append(self.aspects, priors.aspects[outputs:])
        offsets = np.append(self.offsets, priors.offsets()[outputs:])
        return replace(self, vocabulary=vocabulary, names=names, aspects=aspects, offsets=offsets)

    @cached_property
    def finder(self) -> Finder:
        vocabulary, trained = self.vocabulary, np.arange(len(self.names)) < self.vocabulary.output_count
        vectors, lexicon = centred(self.names, vocabulary.output_count), Lexicon(vocabulary.concepts, self.memory.idf)
        return Finder(vocabulary, vectors, self.aspects, lexicon, self.memory, self.per_aspect, trained, ~trained)

    def tensors(self) -> dict[str, Tensor]:
        # The keys are part of the tagger's format.
        arrays = {"aspects": self.aspects, "offsets": self.offsets, "per_aspect": np.array([self.per_aspect])}
        tensors = {name: torch.tensor(array) for name, array in (arrays | self.memory.arrays()).items()}
        return tensors | {"names": self.names} | self.scorer.state_dict()

    @staticmethod
    def from_tensors(tensors: dict[str, Tensor], vocabulary: Vocabulary, spans: bool) -> Ranker:
        arrays, names = {name: tensor.numpy() for name, tensor in tensors.items()}, tensors["names"]
        memory = RecordMemory(arrays, vocabulary.aspect_of_output) if "rarity" in arrays else Memory.stored(arrays)
        scorer = Scorer(memory.features, spans)
        scorer.load_state_dict({name: tensors[name] for name in scorer.state_dict()})
        if "aspects" not in arrays:  # Formats 1 and 2 hold all untrained concepts of an aspect back alike.
            aspects = aspects_by_name(vocabulary, vocabulary.concepts, centred(names, vocabulary.output_count))
            shares = np.bincount(vocabulary.aspect_of_output) / np.bincount(aspects)
            arrays |= {"aspects": aspects, "offsets": np.log(shares, dtype=np.float32)[aspects]}
        per_aspect = int(tensors["per_aspect"])
        return Ranker(vocabulary, names, arrays["aspects"], arrays["offsets"], memory, scorer, per_aspect)
