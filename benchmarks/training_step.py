"""Abstracts a second for one training step: pico_ray beside a tuned stock transformers model, in one run.

python benchmarks/training_step.py DATA_FOLDER [--device cuda] [--batch 16] [--steps 4]

Both sides train every layer, with hidden dropout 0.1, 29,000 labels and fused AdamW, on the same abstracts and from
the same random weights. The stock side gets length-grouped batches, and pico_ray gets them shuffled.
"""

import argparse
import copy
import itertools
import random
import time

import torch
import transformers

from pico_ray.batching.examples import Windower
from pico_ray.batching.stream import Step
from pico_ray.config import CPU_ENCODER, build_config
from pico_ray.hardware import keep_freed_memory, use_bf16
from pico_ray.model.encoders import PackedBert
from pico_ray.model.network import Network
from pico_ray.readers import read_records
from pico_ray.training.engines import Engine

LABELS = 29_000
SHAPES = {"MiniLM": {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}, "BERT-base": {}}


def stock_step(encoder, device, bf16, attention_dropout):
    encoder = copy.deepcopy(encoder).train()
    for layer in encoder.encoder.layer:
        layer.attention.self.dropout.p = attention_dropout
    width = encoder.config.hidden_size
    head = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.ReLU(), torch.nn.Linear(width, LABELS))
    optimizer = torch.optim.AdamW(torch.nn.ModuleList([encoder, head]).to(device).parameters(), 1e-5, fused=True)

    def step(examples):
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(e.ids).long() for e in examples], True).to(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            logits = head(encoder(input_ids=ids, attention_mask=ids != 0).last_hidden_state[:, 0]).float()
        labels = torch.tensor([e.labels for e in examples], device=device)
        targets = torch.zeros_like(logits).scatter_(1, labels, 1)
        torch.nn.functional.binary_cross_entropy_with_logits(logits, targets).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def our_step(encoder, device, head):
    config = build_config("pretrain", {"head": head, "dropout": 0.1})
    engine = Engine(Network(PackedBert(copy.deepcopy(encoder), config), {"mesh": LABELS}, config).to(device))
    return lambda examples: engine.update(Step([examples], len(examples), False, 1), 0.1)


def rate(step, batches, device):
    """The better of two passes, after one batch to warm up."""
    step(batches[0])
    seconds = []
    for _ in range(2):
        torch.get_device_module(device).synchronize()
        started = time.perf_counter()
        for batch in batches:
            step(batch)
        torch.get_device_module(device).synchronize()
        seconds.append(time.perf_counter() - started)
    return sum(map(len, batches)) / min(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--device", default="cpu", type=torch.device)
    parser.add_argument("--batch", default=16, type=int)
    parser.add_argument("--steps", default=4, type=int)
    parser.add_argument("--models", nargs="+", default=list(SHAPES))
    parser.add_argument("--tokenizer", default=CPU_ENCODER)
    options = parser.parse_args()
    device, bf16 = options.device, use_bf16("auto", options.device)
    texts = [record.text for record in itertools.islice(read_records([f"{options.data}/mesh/train"]), 8000)]
    pool = Windower(transformers.AutoTokenizer.from_pretrained(options.tokenizer), 512)(texts)
    # The stock model would cut longer texts, and so do less work.
    pool = sorted((example for example in pool if len(example.lengths) == 1), key=lambda example: len(example.ids))
    starts = [int((number + 0.5) / options.steps * (len(pool) - options.batch)) for number in range(options.steps)]
    grouped = [pool[start : start + options.batch] for start in starts]
    examples = random.Random(0).sample([e for batch in grouped for e in batch], options.steps * options.batch)
    for number, example in enumerate(examples):
        example.labels, example.aspects = [(number * 13 + n) % LABELS for n in range(13)], ["mesh"]
    shuffled = [examples[start :: options.steps] for start in range(options.steps)]
    print(f"{device}, {torch.get_num_threads()} threads, {'bf16' if bf16 else 'fp32'}, batches of {options.batch}")
    print(f"{sum(len(e.ids) for e in examples) / len(examples):.0f} tokens an abstract")

    encoders = {name: transformers.BertModel(transformers.BertConfig(**SHAPES[name])) for name in options.models}
    tuned = {}
    for name, encoder in encoders.items():
        tuned[name] = rate(stock_step(encoder, device, bf16, 0.1), grouped, device)
        plain = rate(stock_step(encoder, device, bf16, 0.0), grouped, device)
        print(f"{name}: tuned transformers {tuned[name]:.2f}; without attention dropout {plain:.2f}", flush=True)
    # This changes the whole process, so it comes after the stock runs.
    keep_freed_memory()
    for (name, encoder), head in itertools.product(encoders.items(), ("paper", "label")):
        ours = rate(our_step(encoder, device, head), shuffled, device)
        print(f"{name}: pico_ray, {head} head {ours:.2f} ({ours / tuned[name]:.2f}x)", flush=True)


if __name__ == "__main__":
    main()
