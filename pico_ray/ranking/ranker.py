"""The second stage, as a tagger holds it."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from pico_ray.console import progress
from pico_ray.data.tokens import Windower
from pico_ray.model.batch import Batch
from pico_ray.model.network import Network
from pico_ray.ranking.candidates import Finder
from pico_ray.ranking.lexicon import Lexicon
from pico_ray.ranking.memory import Floats, Matrix, Memory, Recall
from pico_ray.ranking.scorer import Scorer
from pico_ray.ranking.scores import Scores
from pico_ray.vocabulary import Concept, Vocabulary

_NAMES_AT_ONCE = 8192
_MATRIX_PARTS = ("data", "indices", "indptr")


def encode_names(concepts: Sequence[Concept], network: Network, windower: Windower) -> Tensor:
    """[concepts, width], in half precision on the CPU."""
    vectors = torch.empty(len(concepts), network.encoder.width, dtype=torch.float16)
    with progress("Reading the vocabulary", len(concepts), "names") as update:
        for start in range(0, len(concepts), _NAMES_AT_ONCE):
            names = [concept.name for concept in concepts[start : start + _NAMES_AT_ONCE]]
            vectors[start : start + len(names)] = network.name_vectors(windower(names))
            update(start + len(names))
    return vectors


@dataclass
class Ranker:
    vocabulary: Vocabulary
    names: Tensor
    idf: Floats
    memory: Memory
    scorer: Scorer
    per_aspect: int
    """Trained concepts that it considers per text and aspect."""

    def rank(
        self,
        texts: Sequence[str],
        batch: Batch,
        states: Tensor,
        logits: Tensor,
        probabilities: Sequence[Floats],
        lowest: float,
    ) -> Scores:
        found = self.finder.find(texts, batch, states, logits, probabilities)
        aspects, trained = self.finder.aspects[found.concepts], found.concepts < self.vocabulary.output_count
        logits = self.scorer(*map(torch.from_numpy, (found.features, aspects, trained))).mean(0)
        values = (logits - torch.from_numpy(np.where(trained, 0, self._logit_penalties[aspects]))).sigmoid().numpy()
        return Scores(found.records, found.concepts, aspects, values, found.evidence).where(values >= lowest)

    def __getstate__(self) -> dict[str, object]:
        # The finder may be on a worker's GPU, which the process that receives this need not have.
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def extended(self, vocabulary: Vocabulary, network: Network, windower: Windower) -> "Ranker":
        added = encode_names(vocabulary.concepts[len(self.names) :], network, windower)
        return replace(self, vocabulary=vocabulary, names=torch.cat([self.names, added]))

    @cached_property
    def finder(self) -> Finder:
        outputs = self.vocabulary.output_count
        vectors = self.names.float()
        vectors = F.normalize(vectors.sub_(vectors[:outputs].mean(0)), out=vectors)
        aspects = self._aspects(vectors)
        lexicon, recall = Lexicon(self.vocabulary.concepts, self.idf), Recall(self.memory, aspects[:outputs])
        return Finder(
            self.vocabulary, vectors, aspects, lexicon, self.idf, recall, self.per_aspect, np.ones(outputs, bool)
        )

    def _aspects(self, vectors: Tensor) -> NDArray[np.int64]:
        """Each concept's aspect. One that names none joins the aspect whose trained concepts it is most like."""
        numbers = {aspect: number for number, aspect in enumerate(self.vocabulary.aspects)}
        aspects = np.array([numbers.get(str(concept.aspect), -1) for concept in self.vocabulary.concepts])
        groups = vectors[: self.vocabulary.output_count].split(list(self.vocabulary.outputs.values()))
        if len(groups) == 1:
            return np.zeros_like(aspects)
        for rows in torch.from_numpy(np.flatnonzero(aspects < 0)).split(4096):
            similarity = [(vectors[rows] @ group.T).topk(min(3, len(group))).values.mean(1) for group in groups]
            aspects[rows.numpy()] = torch.stack(similarity).argmax(0).numpy()
        return aspects

    @cached_property
    def _logit_penalties(self) -> Floats:
        """By aspect, what comes off an untrained concept's logit: the more of them, the more match by chance."""
        trained = np.array(list(self.vocabulary.outputs.values()))
        return np.log(np.bincount(self.finder.aspects) / trained).astype(np.float32)

    def tensors(self) -> dict[str, Tensor]:
        # The keys are part of the tagger's format.
        arrays = {"rarity": self.idf, "per_aspect": np.array([self.per_aspect])}
        for field in fields(Memory):
            matrix = getattr(self.memory, field.name)
            arrays |= {f"{field.name}.{part}": np.asarray(getattr(matrix, part)) for part in (*_MATRIX_PARTS, "shape")}
        return (
            {name: torch.tensor(array) for name, array in arrays.items()}
            | {"names": self.names}
            | self.scorer.state_dict()
        )

    @staticmethod
    def from_tensors(tensors: dict[str, Tensor], vocabulary: Vocabulary, spans: bool) -> "Ranker":
        def matrix(name: str) -> Matrix:
            stored = Matrix(
                tuple(tensors[f"{name}.{part}"].numpy() for part in _MATRIX_PARTS),
                tuple(tensors[f"{name}.shape"].tolist()),
            )
            stored.check_format()
            return stored

        scorer = Scorer(spans)
        scorer.load_state_dict({name: tensors[name] for name in scorer.state_dict()})
        memory = Memory(*(matrix(field.name) for field in fields(Memory)))
        return Ranker(
            vocabulary, tensors["names"], tensors["rarity"].numpy(), memory, scorer, int(tensors["per_aspect"])
        )
