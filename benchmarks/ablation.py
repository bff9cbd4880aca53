"""What each part of the default tagger adds, by five-fold cross-validation on training data alone.

python benchmarks/ablation.py TRAIN_FILE [ENCODER]

It trains the head once, then fits the ranker's scorer again with one group of features blanked at a time.
"""

import sys
from dataclasses import replace
from unittest import mock

import torch

from pico_ray.config import build_config
from pico_ray.evaluation.metrics import THRESHOLDS, count_by_threshold, mean_f1
from pico_ray.ranking.features import ATTENTION, CUES, FEATURES, PHRASING, STATISTICS
from pico_ray.ranking.scorer import Scorer
from pico_ray.runtime.hardware import choose_device, keep_freed_memory
from pico_ray.training import ranker_fitting
from pico_ray.training.calibration import adopt
from pico_ray.training.inputs import read_inputs
from pico_ray.training.job import Job
from pico_ray.training.loop import train_here
from pico_ray.training.runs import choose_encoder

NAMES = [*FEATURES.text, *FEATURES.learnt, *FEATURES.compared]
GROUPS = {
    "nothing": [],
    "the head": ["head", "likely_rivals", *ATTENTION],
    "mentions and cover": [name for name in NAMES if any(part in name for part in ("mention", "cover", "verbatim"))],
    "phrasing": PHRASING,
    "name vectors": [name for name in NAMES if "cosine" in name or "window" in name],
    "attention": ATTENTION,
    "ridge regression": ["ridge"],
    "cue words": CUES,
    "label statistics": STATISTICS,
    "rivals": ["free_mentions", *(name for name in NAMES if "rival" in name)],
}


def main():
    keep_freed_memory()
    config = choose_encoder(build_config("finetune", {"encoder": next(iter(sys.argv[2:]), None)}), gpu=False)
    job = Job(config, read_inputs(sys.argv[1:2], None, None))
    job.place(choose_device("auto"))
    best = train_here(job, lambda event: None)
    tagger = adopt(job, best)

    def show(title, scores, records):
        counts = count_by_threshold(scores, records, tagger.vocabulary, THRESHOLDS)
        print(f"{title}: micro-F1 {mean_f1(counts).max():.3f}", flush=True)

    records = [record for record, _ in job.data.rows.sample()]
    texts = [record.text for record in records]
    examples = [
        replace(e, fold=fold) for e, (_, fold) in zip(tagger.windower(texts), job.data.rows.sample(), strict=True)
    ]
    job.cache.recall(examples)
    show("the head alone", tagger.read(texts, examples, THRESHOLDS[0])[0], records)

    with mock.patch.object(ranker_fitting, "fit_scorer", wraps=ranker_fitting.fit_scorer) as fit:
        ranker, held, _ = ranker_fitting.fit_ranker(job, job.data.rows.sample())
    _, found, aspects, right, folds = fit.call_args.args
    for group, names in GROUPS.items():
        torch.manual_seed(0)
        blanked = found._replace(features=found.features * [name not in names for name in NAMES])
        logits = ranker_fitting.fit_scorer(Scorer(FEATURES, False), blanked, aspects, right, folds)
        show(f"ranker without {group}", ranker.scores(found, logits), held)


if __name__ == "__main__":
    main()
