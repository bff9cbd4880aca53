"""One training job, from an untrained network to a tagger. It runs the same in one process and in each worker."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from pico_ray.batching.ahead import ahead
from pico_ray.batching.artificial import artificial_examples
from pico_ray.batching.cache import StateCache
from pico_ray.batching.examples import Example, Windower
from pico_ray.batching.stream import Stream
from pico_ray.config import Config
from pico_ray.errors import UserError
from pico_ray.model.encoders import load_encoder
from pico_ray.model.heads import LabelHead
from pico_ray.model.network import Network
from pico_ray.paths import TAGGER_FILE
from pico_ray.ranking.fitting import FEWEST_RECORDS, fit_ranker, held_out
from pico_ray.records import Record
from pico_ray.tagging.evaluation import CURVE_FLOOR
from pico_ray.tagging.metrics import THRESHOLDS, Scores, count_by_threshold, f1, mean_f1
from pico_ray.tagging.spans import Decoder, count_spans
from pico_ray.tagging.store import stored_concepts
from pico_ray.tagging.tagger import Tagger
from pico_ray.training.data import Shuffled, assemble
from pico_ray.training.engines import Engine
from pico_ray.training.inputs import Inputs
from pico_ray.training.rows import RowsInMemory
from pico_ray.training.validation import Validation, Weights, concept_metrics, span_metrics

_CURVE_RECORDS = 3000
_CHUNKS_AHEAD = 4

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
        encoder, tokenizer, windower = load_encoder(str(config.encoder), config)
        # An encoder that is itself a tagger brings its concepts' synonyms along.
        source = Path(str(config.encoder))
        thesaurus = [c.for_any_aspect() for c in stored_concepts(source)] if (source / TAGGER_FILE).exists() else []
        records = (shuffled or inputs.shuffled)(config, windower)
        self.config, self.striped = config, False
        self._free_thresholds = thresholds is None and config.threshold is None
        self.thresholds = (thresholds or THRESHOLDS) if config.threshold is None else [config.threshold]
        self.data = assemble(records, config, inputs.validation, inputs.concepts, thesaurus)
        vocabulary = self.data.vocabulary
        self.artificial = artificial_examples(vocabulary, config.strategy, inputs.variants, windower)
        if config.strategy != "none" and not self.artificial:
            raise UserError("A strategy makes instances from concept names, but this data has only spans.")
        network = Network(encoder, vocabulary.outputs, config, spans=self.data.span_records > 0)
        self.tagger = Tagger(network, tokenizer, windower, vocabulary)
        if network.head:
            # Without this start, a head with thousands of outputs spends its first epochs learning to say no.
            network.head.bias.data[:, 0] = torch.from_numpy(self.data.priors).logit()
        self.curves: tuple[list[Record], Scores] | None = None
        """Once finished: records, and their scores as if they were new."""
        self.cache = StateCache(self.network)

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

    def stream(self, rank: int = 0, world: int = 1) -> Stream:
        return Stream(len(self.data.rows), self.config, self.striped, rank, world)

    def examples(self, stream: Stream, real_done: int = 0) -> Iterator[Example]:
        """Those that the stream's rank needs, in its order. A thread reads ahead where they are on storage."""
        rows, reads = self.data.rows, stream.reads(self.data.rows.lengths, real_done)
        if isinstance(rows, RowsInMemory):
            examples = self.examples_in_memory()
            return (examples[number] for numbers in reads for number in numbers)
        chunks = ahead(map(rows.read, reads), _CHUNKS_AHEAD, 60 * self.config.wait_minutes)
        return (self.data.example(row) for chunk in chunks for row in chunk)

    def examples_in_memory(self) -> list[Example]:
        """All of them, with the frozen layers' output."""
        examples = list(map(self.data.example, self.data.rows.read(np.arange(len(self.data.rows)))))
        held_out = self.tagger.windower([record.text for record in (*self.data.validation, *self.data.span_validation)])
        # Together, so that the cache's pieces are the same however the seed splits the records.
        self.cache.attach(examples + held_out)
        self.cache.attach(self.artificial)
        return examples

    def validator(self, engine: Engine) -> Callable[[int], Validation]:
        """A function that all workers call together, each to score its share of the validation records."""
        share = slice(engine.rank, None, engine.world)
        score, count = self._scorer(self.data.validation[share]), self._span_counter(self.data.span_validation[share])

        def total(counts: NDArray[np.int64]) -> NDArray[np.int64]:
            return engine.total(torch.from_numpy(counts)).numpy()

        def validate(real_done: int) -> Validation:
            tagger = Tagger(engine.whole_network(), None, self.tagger.windower, self.data.vocabulary)
            metrics, threshold = span_metrics(total(count(tagger))) if tagger.span_aspects else {}, tagger.threshold
            if aspects := tagger.vocabulary.aspects:
                scores, records = score(tagger, self.thresholds[0]), self.data.validation[share]
                counts = total(count_by_threshold(scores, records, tagger.vocabulary, self.thresholds))
                of_concepts, threshold = concept_metrics(counts, aspects, self.thresholds)
                metrics |= of_concepts
            return Validation(real_done, metrics, threshold)

        return validate

    def adopt(self, weights: Weights | None, threshold: float) -> Tagger:
        """The tagger as it was at some validation, without a ranker."""
        self.network.load_state_dict(weights or {}, strict=False)
        self.tagger.threshold = threshold
        return self.tagger

    def finish(self, best: Validation) -> Validation:
        """Go back to the best weights, and fit ranker and decoder. Returns the validation of the finished tagger."""
        tagger = self.adopt(best.weights, best.threshold)
        metrics = self._finish_concepts() if tagger.vocabulary.aspects else {}
        if tagger.span_aspects:
            count = self._span_counter(self.data.span_validation)
            tagger.decoder = Decoder.fitted(count(tagger))
            metrics |= span_metrics(count(tagger))
        return Validation(best.real_done, metrics, tagger.threshold, best.weights)

    def plots(self, folder: Path) -> list[Path]:
        """Draw how the finished tagger does on held-out concepts."""
        if not self.curves:
            return []
        from pico_ray.tagging.plots import draw_plots

        tagger, (records, scores) = self.tagger, self.curves
        tags = tagger.concept_tags([record.text for record in records], scores)
        return draw_plots(records, tags, tagger.vocabulary.concepts, tagger.threshold_of, folder)

    def _finish_concepts(self) -> dict[str, float]:
        tagger, data, thresholds = self.tagger, self.data, self.thresholds
        sample = data.rows.sample() if self.config.ranked else []
        if sample and len(held_out(sample, self.config)) >= FEWEST_RECORDS:
            tagger.ranker, held, scores = fit_ranker(
                self.network, tagger.windower, tagger.vocabulary, sample, self.cache
            )
        if data.validation_fold or not tagger.ranker:
            held, scores = data.validation, self._scorer(data.validation)(tagger, min(thresholds[0], CURVE_FLOOR))
        self.curves = (
            held[:_CURVE_RECORDS],
            scores.where((scores.records < _CURVE_RECORDS) & (scores.values >= CURVE_FLOOR)),
        )
        counts = count_by_threshold(scores, held, tagger.vocabulary, thresholds)
        metrics, tagger.threshold = concept_metrics(counts, tagger.vocabulary.aspects, thresholds)
        if tagger.ranker and self._free_thresholds:
            # For calibrated scores the best threshold is half the best F1, which is steadier than the peak itself.
            halves = np.where(counts[:, 0, 2], f1(counts).max(1), mean_f1(counts).max()).clip(0.2) / 2
            tagger.aspect_thresholds = dict(zip(tagger.vocabulary.aspects, halves.round(3).tolist(), strict=True))
            tagger.threshold = round(halves.mean().item(), 3)
            counts = count_by_threshold(tagger.reported(scores), held, tagger.vocabulary, [0.0])
            metrics, _ = concept_metrics(counts, tagger.vocabulary.aspects, [0.0])
        return metrics

    def _scorer(self, records: list[Record]) -> Callable[[Tagger, float], Scores]:
        texts = [record.text for record in records]
        examples = self.tagger.examples(texts) if self.tagger.ranker else self.tagger.windower(texts)
        for example in examples:
            example.fold = self.data.validation_fold
        self.cache.recall(examples)
        return lambda tagger, lowest: tagger.read(texts, examples, lowest)[0]

    def _span_counter(self, records: list[Record]) -> Callable[[Tagger], NDArray[np.int64]]:
        texts = [record.text for record in records]
        self.cache.recall(examples := self.tagger.windower.with_words(texts))

        def count(tagger: Tagger) -> NDArray[np.int64]:
            _, found = tagger.read(texts, examples, None)
            return count_spans(records, ([span for span, _ in spans] for spans in found)).sum(0)

        return count
