"""The default tagger where labels are scarce, scored on the test sets.

python benchmarks/scarce_data.py DATA_FOLDER quarter|unseen [--seed N]

quarter: trained on a random quarter of cochrane's training data.
unseen: a random tenth of registry's labels is taken out of training and given only as vocabulary.
"""

import argparse
import random
import re
from dataclasses import replace

from pico_ray.config import build_config
from pico_ray.evaluation.comparison import evaluate
from pico_ray.runtime.hardware import choose_device, keep_freed_memory
from pico_ray.training.calibration import calibrate
from pico_ray.training.inputs import Inputs, read_labelled
from pico_ray.training.job import Job
from pico_ray.training.loop import train_here
from pico_ray.training.runs import choose_encoder
from pico_ray.vocabulary import Concept


def keep_labels(records, wanted):
    return [
        replace(r, labels={a: [x for x in labels if wanted((a, x))] for a, labels in r.labels.items()}) for r in records
    ]


def spaced(text):
    return " " + " ".join(re.findall(r"\w+", text.lower())) + " "


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("case", choices=["quarter", "unseen"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--encoder")
    options = parser.parse_args()
    folder, choose = (
        f"{options.data}/{'cochrane' if options.case == 'quarter' else 'registry'}",
        random.Random(options.seed),
    )
    records, test = (read_labelled([f"{folder}/{split}*"]) for split in ("train", "test"))
    removed = set()
    if options.case == "quarter":
        records = choose.sample(records, len(records) // 4)
    else:
        labels = sorted({(aspect, label) for r in records for aspect, own in r.labels.items() for label in own})
        removed = set(choose.sample(labels, len(labels) // 10))
        records, test = keep_labels(records, lambda pair: pair not in removed), keep_labels(test, removed.__contains__)

    keep_freed_memory()
    concepts = [Concept(label, label, (), aspect) for aspect, label in sorted(removed)]
    config = choose_encoder(build_config("finetune", {"encoder": options.encoder}), gpu=False)
    job = Job(config, Inputs(records, [], concepts))
    job.place(choose_device("auto"))
    calibrate(job, train_here(job, lambda event: None))
    systems = {"pico_ray": [pico["concepts"] for pico in job.tagger.tag(record.text for record in test)]}
    if removed:
        systems["pico_ray"] = [[c for c in found if (c["aspect"], c["id"]) in removed] for found in systems["pico_ray"]]
        names = [(spaced(c.name), {"aspect": c.aspect, "id": c.id, "score": 1}) for c in concepts]
        systems["name match"] = [
            [tag for name, tag in names if name in text] for text in (spaced(r.text) for r in test)
        ]
    for system, found in systems.items():
        results = evaluate(test, [{"concepts": tags} for tags in found], [])
        print(f"{options.case}, {system}: {results['micro_f1']['mean']:.3f} / {results['macro_f1']['mean']:.3f}")


if __name__ == "__main__":
    main()
