"""The classical peers, on one of the concept data sets.

python benchmarks/baselines.py DATA_FOLDER cochrane|registry|mesh [--only NAME...]

Each learns from 80% of the training data, takes a threshold per aspect from the rest, and is scored on the test set.
"""

import argparse
import random
import re
import tempfile
import time
from collections import Counter

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.preprocessing import MultiLabelBinarizer
from sklearn.svm import LinearSVC

from pico_ray.evaluation.comparison import evaluate
from pico_ray.formats.readers import read_concepts, read_records
from pico_ray.records import ASPECTS


def commonest(features, gold, texts, names):
    return np.tile(np.asarray(gold.mean(0)), (len(texts), 1))


def name_match(features, gold, texts, names):
    keys = [" ".join(re.findall(r"\w+", name.lower())) for name in names]
    columns = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    counter = CountVectorizer(vocabulary=columns, ngram_range=(1, 8), token_pattern=r"\w+", binary=True)
    return counter.transform(texts)[:, [columns[key] for key in keys]].toarray().astype(np.float32)


def svm(features, gold, texts, names):
    learnt, new = features
    columns = (gold[:, [label]].toarray().ravel() for label in range(gold.shape[1]))
    return np.array([LinearSVC(dual=True).fit(learnt, y).decision_function(new) for y in columns], np.float32).T


def omikuji_tree(features, gold, texts, names):
    import omikuji

    learnt, new = features
    with tempfile.NamedTemporaryFile("w") as file:
        print(*learnt.shape, gold.shape[1], file=file)
        for labels, row in zip(gold, learnt, strict=True):
            pairs = (f"{index}:{value:.5f}" for index, value in sorted(zip(row.indices, row.data, strict=True)))
            print(",".join(map(str, labels.indices)), *pairs, file=file, flush=True)
        model = omikuji.Model.train_on_data(file.name, omikuji.Model.default_hyper_param())
    scores = np.zeros((len(texts), gold.shape[1]), np.float32)
    for number, row in enumerate(new):
        for label, score in model.predict(list(zip(row.indices, row.data, strict=True)), top_k=50):
            scores[number, label] = score
    return scores


SYSTEMS = {"commonest": commonest, "name": name_match, "svm": svm, "omikuji": omikuji_tree}


def best_threshold(scores, gold, gold_count):
    """The cut of the ranked (record, label) pairs with the best micro-F1."""
    top = np.sort(scores, axis=None)[-20 * gold_count :]
    cuts, right = np.unique(top), np.sort(scores[gold.nonzero()])
    predicted = scores.size - np.searchsorted(np.sort(scores, axis=None), cuts)
    return cuts[np.argmax((len(right) - np.searchsorted(right, cuts)) / (predicted + gold_count))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("name")
    parser.add_argument("--only", nargs="+", default=list(SYSTEMS), choices=list(SYSTEMS))
    options = parser.parse_args()
    folder = f"{options.data}/{options.name}"
    records, test = (list(read_records([f"{folder}/{split}*"])) for split in ("train", "test"))
    names = {c.id: c.name for c in read_concepts(f"{folder}/vocabulary.jsonl.gz")} if options.name == "mesh" else {}
    random.Random(0).shuffle(records)
    held = min(2000, len(records) // 5)
    validation, train = records[:held], records[held:]
    texts = [record.text for record in validation + test]
    vectoriser = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True)
    features = vectoriser.fit_transform(record.text for record in train), vectoriser.transform(texts)

    tags, seconds = {}, Counter()
    for aspect in (aspect for aspect in ASPECTS if aspect in train[0].labels):
        binariser = MultiLabelBinarizer(sparse_output=True)
        gold, labels = binariser.fit_transform(record.labels[aspect] for record in train), binariser.classes_
        known = set(labels)
        checks = binariser.transform([label for label in r.labels[aspect] if label in known] for r in validation)
        scores = {}
        for system in options.only:
            started = time.perf_counter()
            scores[system] = SYSTEMS[system](features, gold, texts, [names.get(label, label) for label in labels])
            seconds[system] += time.perf_counter() - started
        if {"svm", "name"} <= scores.keys():
            scores["svm+name"] = scores["svm"] + 0.3 * scores["name"]
        for system, values in scores.items():
            cut = best_threshold(values[:held], checks, sum(len(record.labels[aspect]) for record in validation))
            cut = 1 if system == "name" else cut
            for pico, row in zip(tags.setdefault(system, [{"concepts": []} for _ in test]), values[held:], strict=True):
                pico["concepts"] += [{"aspect": aspect, "id": label, "score": 1} for label in labels[row >= cut]]
    for system, found in tags.items():
        results = evaluate(test, found, [])
        micro, macro = (results[measure]["mean"] for measure in ("micro_f1", "macro_f1"))
        print(f"{options.name} {system}: {micro:.3f} / {macro:.3f} ({seconds[system]:.0f} s)")


if __name__ == "__main__":
    main()
