"""What one sweep trial costs without pico_ray: a Tune trial that fine-tunes a stock transformers model.

python benchmarks/plain_trial.py TRAIN_FILE --epochs 6

It has every core, length-grouped batches of 16, fused AdamW and no artificial instances, and validates each epoch.
"""

import argparse
import random
import tempfile
import time

import torch
import transformers
from ray import tune

from pico_ray.config import CPU_ENCODER
from pico_ray.formats.readers import read_records
from pico_ray.runtime import cluster
from pico_ray.runtime.hardware import compute_dtype


def trial(settings):
    torch.set_num_threads(settings["threads"])
    records = list(read_records([settings["path"]]))
    random.Random(0).shuffle(records)
    pairs = [{(aspect, label) for aspect, labels in r.labels.items() for label in labels} for r in records]
    labels = sorted(set().union(*pairs))
    targets = torch.tensor([[label in own for label in labels] for own in pairs]).float()
    tokenizer = transformers.AutoTokenizer.from_pretrained(CPU_ENCODER)
    ids = tokenizer([record.text for record in records], truncation=True, max_length=512)["input_ids"]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        CPU_ENCODER, num_labels=len(labels), problem_type="multi_label_classification"
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def losses(rows):
        rows = sorted(rows, key=lambda row: len(ids[row]))
        batches = [rows[start : start + 16] for start in range(0, len(rows), 16)]
        for batch in random.sample(batches, len(batches)):
            padded = tokenizer.pad({"input_ids": [ids[row] for row in batch]}, return_tensors="pt")
            with torch.autocast(
                "cpu", torch.bfloat16, enabled=compute_dtype("auto", torch.device("cpu")) == torch.bfloat16
            ):
                loss = model(**padded, labels=targets[batch]).loss
            yield loss

    for _ in range(settings["epochs"]):
        started = time.perf_counter()
        model.train()
        for loss in losses(range(len(records) // 5, len(records))):
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        model.eval()
        with torch.no_grad():
            loss = sum(losses(range(len(records) // 5))).item()
        tune.report({"loss": loss, "epoch_seconds": time.perf_counter() - started})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--epochs", type=int, default=6)
    settings = vars(parser.parse_args()) | {"threads": torch.get_num_threads()}
    with cluster.connect(), tempfile.TemporaryDirectory() as folder:
        trainable = tune.with_resources(trial, {"cpu": settings["threads"]})
        (result,) = tune.Tuner(
            trainable, param_space=settings, run_config=tune.RunConfig(storage_path=folder, verbose=0)
        ).fit()
    print("{time_total_s:.0f} s for the trial; {epoch_seconds:.0f} s for its last epoch".format(**result.metrics))


if __name__ == "__main__":
    main()
