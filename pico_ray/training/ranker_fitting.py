"""Fitting the ranker on records that neither the head nor the memory has seen."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from pico_ray.config import FOLDS, Config
from pico_ray.console import progress
from pico_ray.data.tokens import Windower
from pico_ray.errors import UserError
from pico_ray.model.batch import Batch, token_budget
from pico_ray.model.network import Network
from pico_ray.ranking.candidates import Candidates, Finder, Ints
from pico_ray.ranking.lexicon import Lexicon
from pico_ray.ranking.memory import BUCKETS, Floats, Memory, Recall, measure_idf, rows_of, tf_idf, word_buckets
from pico_ray.ranking.ranker import Ranker, encode_names
from pico_ray.ranking.scorer import Scorer
from pico_ray.ranking.scores import Scores
from pico_ray.ranking.stems import read_stems
from pico_ray.records import Record
from pico_ray.runtime.hardware import parallel_map
from pico_ray.runtime.iterators import groups_within
from pico_ray.training.cache import StateCache
from pico_ray.vocabulary import Vocabulary

FEWEST_RECORDS = 25
"""With fewer to learn from, the ranker only spoils the head's scores."""
_MOST_PER_FOLD = 5000


def held_out(sample: Sequence[tuple[Record, int]], config: Config) -> Ints:
    """The rows of the sample that some member of the head has not learnt from, by fold."""
    folds = np.array([fold for _, fold in sample])
    return np.concatenate([np.flatnonzero(folds == fold)[:_MOST_PER_FOLD] for fold in range(config.members)])


def fit_ranker(
    network: Network,
    windower: Windower,
    vocabulary: Vocabulary,
    sample: Sequence[tuple[Record, int]],
    cache: StateCache,
) -> tuple[Ranker, list[Record], Scores]:
    """The ranker, the records that it learnt from, and scores for those as if they were new."""
    torch.manual_seed(network.config.seed)
    records, folds = [record for record, _ in sample], np.array([fold for _, fold in sample])
    memory, idf = _remember(records, vocabulary)
    per_record = max(np.mean([len(r.labels[a]) for r in records if a in r.labels] or [0]) for a in vocabulary.aspects)
    names = encode_names(vocabulary.concepts, network, windower)
    ranker = Ranker(
        vocabulary, names, idf, memory, Scorer(bool(network.span_head)), int(np.clip(14 * per_record, 32, 160))
    )

    held = held_out(sample, network.config)
    found = _held_out_candidates(ranker, network, windower, cache, [records[row].text for row in held], held, folds)
    aspects = ranker.finder.aspects[found.concepts]
    annotated = memory.annotated.toarray()[held[found.records], aspects] > 0
    found, aspects = Candidates(*(column[annotated] for column in found)), aspects[annotated]
    if not len(aspects):
        raise UserError("The held-out records share no aspect with the others; give more labelled records.")
    right = memory.labels[held[found.records], found.concepts]
    scores = fit_scorer(ranker.scorer, found, aspects, right, held[found.records] % FOLDS)
    return ranker, [records[row] for row in held], scores


def fit_scorer(scorer: Scorer, found: Candidates, aspects: Ints, right: Floats, folds: Ints) -> Scores:
    """Fit it, and score each candidate with the perceptron that did not learn from its record."""
    columns = [torch.from_numpy(column) for column in (found.features, aspects, right, folds)]
    scorer.fit(*columns)
    with torch.no_grad():
        blocks = zip(*(column.split(32768) for column in columns), strict=True)
        logits = [scorer(x, a, torch.ones(len(x), dtype=torch.bool)).gather(0, f[None])[0] for x, a, _, f in blocks]
    return Scores(found.records, found.concepts, aspects, torch.cat(logits).sigmoid().numpy(), found.evidence)


def _remember(records: Sequence[Record], vocabulary: Vocabulary) -> tuple[Memory, Floats]:
    outputs = vocabulary.output_count
    lexicon = Lexicon(vocabulary.concepts[:outputs], np.ones(1, np.float32))
    buckets, mentioned, in_title = [], [], []
    with progress("Indexing", len(records), "records") as update:
        for done, record in enumerate(records, 1):
            words = read_stems(record.text)
            buckets.append(word_buckets(words).astype(np.int32))
            mentioned.append(np.unique(lexicon.mentions(words).concepts))
            in_title.append(np.flatnonzero(lexicon.best_cover(lexicon.stem_counts(words)[1]) > 0.999))
            update(done)
    counts = rows_of(buckets, BUCKETS)
    idf = measure_idf(counts)
    labels = rows_of((vocabulary.numbers(record.labels) for record in records), outputs)
    aspects = ([n for n, aspect in enumerate(vocabulary.aspects) if aspect in record.labels] for record in records)
    matrices = (
        labels,
        rows_of(mentioned, outputs),
        rows_of(in_title, outputs),
        rows_of(aspects, len(vocabulary.aspects)),
    )
    return Memory.of(tf_idf(counts, idf), *matrices), idf


def _held_out_candidates(
    ranker: Ranker,
    network: Network,
    windower: Windower,
    cache: StateCache,
    texts: list[str],
    rows: Ints,
    folds: Ints,
) -> Candidates:
    """Candidates for each fold's texts, from the head's member and a memory that both had that fold held out."""
    examples = windower.with_words(texts) if network.span_head else windower(texts, offsets=True)
    cache.attach(examples)
    outputs = ranker.vocabulary.output_count
    counts = np.array([concept.count for concept in ranker.vocabulary.concepts[:outputs]])
    parts, done = [], 0
    network.eval()

    def find(finder: Finder, numbers: list[int]) -> Candidates:
        batch = Batch([examples[number] for number in numbers], network.device)
        states, token_states = network.encode_for_both(batch)
        probabilities = network.span_head.predict(token_states, batch) if network.span_head else []
        found = finder.find(
            [texts[number] for number in numbers], batch, states, network.predict(states, batch), probabilities
        )
        return found._replace(records=found.records + numbers[0])

    with progress("Ranking", len(texts), "records") as update:
        for fold, size in zip(*np.unique(folds[rows], return_counts=True), strict=True):
            recall = Recall(ranker.memory.only(folds != fold), ranker.finder.aspects[:outputs])
            # A label that only this fold has is in the vocabulary because it is right here, which would be a giveaway.
            trained = counts > ranker.memory.labels[folds == fold].sum(0)
            finder = replace(ranker.finder, recall=recall, trained=trained, with_unseen=False)
            for example in examples[done : done + size]:
                example.fold = int(fold)
            runs = groups_within(token_budget(network.device), range(done, done + size), lambda n: len(examples[n].ids))
            parts += parallel_map(partial(find, finder), runs, network.device)
            done += size
            update(done)
    return Candidates.joined(parts)
