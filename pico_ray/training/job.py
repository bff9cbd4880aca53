"""One training job: its data, and the tagger that learns from it. It is the same in one process and in each worker."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from pico_ray.config import Config
from pico_ray.data.tokens import Example, Windower
from pico_ray.errors import UserError
from pico_ray.evaluation.metrics import THRESHOLDS
from pico_ray.model.decoder import Decoder
from pico_ray.model.heads import LabelHead
from pico_ray.model.loading import load_encoder
from pico_ray.model.network import Network
from pico_ray.runtime.hashing import fingerprint
from pico_ray.runtime.iterators import prefetch
from pico_ray.runtime.paths import TAGGER_FILE
from pico_ray.tagger.folder import stored_concepts
from pico_ray.tagger.manifest import read_tagger_manifest
from pico_ray.tagger.tagger import Tagger
from pico_ray.training.artificial import artificial_examples
from pico_ray.training.cache import StateCache
from pico_ray.training.dataset import Shuffled, assemble
from pico_ray.training.inputs import Inputs, records_fingerprint
from pico_ray.training.rows import RowsInMemory
from pico_ray.training.stream import Stream
from pico_ray.vocabulary import Concept

_PREFETCHED_CHUNKS = 4

Shuffler = Callable[[Config, Windower], Shuffled]


class Job:
    def __init__(
        self,
        config: Config,
        inputs: Inputs,
        shuffled: Shuffler | None = None,
        thresholds: Sequence[float] | None = None,
    ) -> None:
        """Set up on the CPU. `shuffled` stands in for the inputs' records where those do not fit in memory."""
        torch.manual_seed(config.seed)
        thesaurus = _thesaurus(Path(str(config.encoder)))
        encoder, tokenizer, windower = load_encoder(str(config.encoder), config)
        records = (shuffled or inputs.shuffled)(config, windower)
        self.config = config
        self.striped = False
        """As in `Stream`. It is for the command to decide, once it knows which run it continues."""
        self.searched_thresholds = list(thresholds or ())
        self.thresholds = (thresholds or THRESHOLDS) if config.threshold is None else [config.threshold]
        self.data = assemble(
            records, config, inputs.validation, inputs.concepts, thesaurus, inputs.reading.reconcile_labels
        )
        vocabulary = self.data.vocabulary
        self.artificial = artificial_examples(vocabulary, config.strategy, inputs.variants, windower)
        if config.strategy != "none" and not self.artificial:
            raise UserError("A strategy makes instances from concept names, but this data has only spans.")
        network = Network(encoder, vocabulary.outputs, config, spans=self.data.span_records > 0)
        self.tagger = Tagger(network, tokenizer, windower, vocabulary, decoder=Decoder(tidy=config.tidy_spans))
        if network.head:
            # Without this start, a head with thousands of outputs spends its first epochs learning to say no.
            network.head.bias.data[:, 0] = torch.from_numpy(self.data.priors).logit()
        self.cache = StateCache(self.network)
        table = encoder.token_vectors()
        self.first_token_vectors = table.detach().clone() if table.requires_grad else None

    @property
    def network(self) -> Network:
        return self.tagger.network

    def place(self, device: torch.device) -> None:
        """Move to the device, and encode the labels' names there if the head reads them."""
        self.network.to(device)
        if isinstance(self.network.head, LabelHead):
            vocabulary = self.data.vocabulary
            names = self.tagger.windower([concept.name for concept in vocabulary.concepts[: vocabulary.output_count]])
            self.cache.attach(names)
            self.network.head.set_names(self.network.name_vectors(names))

    def recalled(self, texts: list[str]) -> list[Example]:
        """The texts, with the frozen layers' output where that is cached."""
        examples = self.tagger.windower(texts)
        self.cache.recall(examples)
        return examples

    def stream(self, rank: int = 0, world: int = 1) -> Stream:
        return Stream(len(self.data.rows), self.config, self.striped, rank, world)

    def examples(self, stream: Stream, start: int = 0) -> Iterator[Example]:
        """Those that the stream's rank needs, in its order. A thread prefetches those that are on storage."""
        rows, reads = self.data.rows, stream.reads(self.data.rows.lengths, start)
        if isinstance(rows, RowsInMemory):
            examples = self.examples_in_memory()
            return (examples[number] for numbers in reads for number in numbers)
        chunks = prefetch(map(rows.read, reads), _PREFETCHED_CHUNKS, 60 * self.config.wait_minutes)
        return (self.data.example(row) for chunk in chunks for row in chunk)

    def examples_in_memory(self) -> list[Example]:
        """All of them, with the frozen layers' output."""
        examples = list(map(self.data.example, self.data.rows.read(np.arange(len(self.data.rows)))))
        held_out = self.tagger.windower([record.text for record in (*self.data.validation, *self.data.span_validation)])
        # Together, so that the cache's pieces are the same however the seed splits the records.
        self.cache.attach(examples + held_out)
        self.cache.attach(self.artificial)
        return examples

    def fingerprints(self, inputs: Inputs) -> dict[str, str]:
        """What a run must have in common with the one that it continues, besides its settings."""
        # What learns is in the checkpoint. A pooler is never read, and is random where the encoder came without one.
        parameters = self.network.encoder.named_parameters()
        frozen = (p for name, p in parameters if not p.requires_grad and "pooler." not in name)
        return {
            "training data": self.data.fingerprint,
            "validation data": records_fingerprint(inputs.validation),
            "vocabulary": fingerprint(concept.identity() for concept in self.data.vocabulary.concepts),
            "encoder's weights": fingerprint(zlib.crc32(p.detach().contiguous().numpy().data) for p in frozen),
        }


def _thesaurus(encoder: Path) -> list[Concept]:
    """An encoder that is itself a tagger brings its concepts' synonyms along."""
    if not (encoder / TAGGER_FILE).exists():
        return []
    read_tagger_manifest(encoder)
    return [concept.for_any_aspect() for concept in stored_concepts(encoder)]
