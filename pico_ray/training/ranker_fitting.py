"""Fitting the ranker on records that neither the head nor the memory has seen."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from pico_ray.config import FOLDS, Config
from pico_ray.console import progress
from pico_ray.errors import UserError
from pico_ray.model.batch import Batch, token_budget
from pico_ray.ranking.arrays import Flags, Floats, Ints
from pico_ray.ranking.candidates import Candidates, Finder
from pico_ray.ranking.priors import estimate_priors
from pico_ray.ranking.ranker import Ranker, centred, encode_names
from pico_ray.ranking.scorer import Scorer
from pico_ray.ranking.scores import Scores
from pico_ray.records import Record
from pico_ray.runtime.hardware import parallel_map
from pico_ray.runtime.iterators import groups_within
from pico_ray.training.job import Job
from pico_ray.training.memory_fitting import Index
from pico_ray.training.split import Sample

FEWEST_RECORDS = 25
"""With fewer to learn from, the ranker only spoils the head's scores."""
_MOST_PER_FOLD = 5000
_FEWEST_TOKENS = 8192
"""Of a batch. With cached states, most of the time goes to reading the head's weights once for each batch."""


def held_out(sample: Sample, config: Config) -> Ints:
    """The rows of the sample that some member of the head has not learnt from, by fold."""
    folds = np.array([fold for _, fold in sample])
    return np.concatenate([np.flatnonzero(folds == fold)[:_MOST_PER_FOLD] for fold in range(config.members)])


def fit_ranker(job: Job, sample: Sample) -> tuple[Ranker, list[Record], Scores]:
    """The ranker, the records that it learnt from, and its scores for those as if they were new."""
    torch.manual_seed(job.config.seed)
    records, folds = [record for record, _ in sample], np.array([fold for _, fold in sample])
    vocabulary, outputs = job.data.vocabulary, job.data.vocabulary.output_count
    index, names = Index(records, vocabulary), encode_names(vocabulary.concepts, job.network, job.recalled)
    memory = index.memory(np.ones(len(records), bool))
    priors = estimate_priors(vocabulary, centred(names, outputs), outputs)
    per_record = max(np.mean([len(r.labels[a]) for r in records if a in r.labels] or [0]) for a in vocabulary.aspects)
    scorer, per_aspect = Scorer(memory.features, bool(job.network.span_head)), int(np.clip(14 * per_record, 32, 160))
    ranker = Ranker(vocabulary, names, priors.aspects, priors.offsets(), memory, scorer, per_aspect)

    held = held_out(sample, job.config)
    found = _held_out_candidates(job, ranker.finder, index, [records[row].text for row in held], held, folds)
    found = found.where(index.annotated.toarray()[held[found.records], ranker.aspects[found.concepts]] > 0)
    if not found.trained.any():
        raise UserError("The held-out records share no aspect with the others; give more labelled records.")
    right = (index.labels[held[found.records], found.concepts.clip(max=outputs - 1)] > 0) & (found.concepts < outputs)
    logits = fit_scorer(scorer, found, ranker.aspects[found.concepts], right, held[found.records] % FOLDS)
    untrained = ~found.trained
    ranker.offsets = priors.fitted_offsets(found.concepts[untrained], logits[untrained], right[untrained])
    return ranker, [records[row] for row in held], ranker.scores(found, logits)


def fit_scorer(scorer: Scorer, found: Candidates, aspects: Ints, right: Flags, folds: Ints) -> Floats:
    """Fit it, and give each candidate the logit of the perceptron that did not learn from its record."""
    scorer.fit(*(torch.from_numpy(column[found.trained]) for column in (found.features, aspects, right, folds)))
    columns = (torch.from_numpy(column).split(32768) for column in (found.features, aspects, found.trained, folds))
    with torch.no_grad():
        logits = [scorer(*inputs).gather(0, own[None])[0] for *inputs, own in zip(*columns, strict=True)]
    return torch.cat(logits).numpy()


def _held_out_candidates(
    job: Job, whole: Finder, index: Index, texts: list[str], rows: Ints, folds: Ints
) -> Candidates:
    """Candidates for each fold's texts, from the head's member and a memory that both had that fold held out."""
    network, windower, concepts = job.network.eval(), job.tagger.windower, job.data.vocabulary.concepts
    examples = windower.with_words(texts) if network.span_head else windower(texts, offsets=True)
    job.cache.attach(examples)
    budget = max(token_budget(network.device), _FEWEST_TOKENS)
    counts, parts, done = np.array([concept.count for concept in concepts]), [], 0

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
            # Without this fold, a label that only it has would be an untrained row of the vocabulary, or else unknown.
            in_fold = index.labels[folds == fold].sum(0)
            trained = counts > np.pad(in_fold, (0, len(counts) - len(in_fold)))
            memory, untrained = index.memory(folds != fold), job.data.listed & ~trained
            finder = replace(whole, memory=memory, trained=trained, untrained=untrained)
            for example in examples[done : done + size]:
                example.fold = int(fold)
            runs = groups_within(budget, range(done, done + size), lambda n: len(examples[n].ids))
            parts += parallel_map(partial(find, finder), runs, network.device)
            done += int(size)
            update(done)
    return Candidates.joined(parts)
