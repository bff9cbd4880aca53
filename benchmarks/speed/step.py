"""The training step of `pretrain`, on random weights. Without DATA it needs only torch and transformers."""

import copy
import random
from types import SimpleNamespace

import torch
import transformers

from benchmarks.speed.peers import HAS_TRAINER, SHAPES, PaperModel, make_trainer
from pico_ray.data.tokens import Windower
from pico_ray.model.encoders import PackedBert
from pico_ray.model.network import Network
from pico_ray.runtime.hardware import keep_freed_memory
from pico_ray.training.engines import Engine
from pico_ray.training.stream import Step

LABELS = 30_764
# What the step reads of pretrain's defaults, written out because pico_ray.config needs pydantic. A test compares them.
DEFAULTS = {
    **{"head": "label", "members": 1, "trainable_layers": "all", "window": 256, "noise_fraction": 0.0},
    **{"dropout": 0.0, "attention_dropout": 0.0},
    **{"learning_rate": 1e-4, "head_learning_rate": 1e-2, "span_learning_rate": 3e-3, "weight_decay": 0.01},
}


def run(bench):
    keep_freed_memory()
    cpu = bench.device.type == "cpu"
    size, steps = bench.options.batch or (16 if cpu else 128), bench.size(2 if cpu else 20)
    tokenizer, pool = _abstracts(bench)
    # The Trainer gets batches of all but equal lengths, from all over the range. pico_ray gets those texts shuffled.
    starts = [int((number + 0.5) / steps * (len(pool) - size)) for number in range(steps)]
    grouped = [pool[start : start + size] for start in starts]
    texts = random.Random(0).sample([text for batch in grouped for text in batch], steps * size)
    examples = labelled(tokenizer, texts)
    tuned = [_padded(tokenizer, batch, "longest") for batch in grouped]
    # Padded to 512, every batch costs the same, so a few tell the time of all.
    recipe = [_padded(tokenizer, texts[:4], "max_length")] * (1 if cpu else steps)
    peer, tokens = "Trainer" if HAS_TRAINER else "transformers", sum(len(e.ids) for e in examples) / len(examples)
    for name in bench.options.models:
        torch.compiler.reset()
        encoder = transformers.BertModel(transformers.BertConfig(**SHAPES[name]), add_pooling_layer=False)
        ours = our_steps(bench, copy.deepcopy(encoder), [examples[start::steps] for start in range(steps)])
        peers = {
            f"{peer}{', our dropout' * (not dropout)}{', compiled' * compiled}": _peer_steps(
                bench, encoder, tuned, len(texts), bench.dtype, dropout, compiled
            )
            for dropout in (0.1, 0.0)
            for compiled in sorted({False, bench.options.compile})
        }
        peers["the paper's recipe"] = _peer_steps(bench, encoder, recipe, len(texts), torch.float32, 0.1, False)
        title = f"pretrain's step, {name}, batches of {size}, {tokens:.0f} tokens an abstract"
        rates = bench.compare(title, "abstracts", len(texts), ours, peers, 1 if cpu and name == "BERT-base" else 2)
        done, most = _operations(encoder.config, examples) / len(texts) * rates["pico_ray"], _product_rate(bench)
        print(f"  pico_ray does {done / 1e9:,.0f} GFLOP/s, {done / most:.0%} of a large product's {most / 1e9:,.0f}")
        del ours, peers


def labelled(tokenizer, texts):
    examples = Windower(tokenizer, DEFAULTS["window"])(texts)
    for number, example in enumerate(examples):
        example.labels, example.aspects = _labels(number), ["mesh"]
    return examples


def our_steps(bench, model, batches, labels=LABELS):
    """A function that takes a step for each batch. It has been warmed up."""
    config = SimpleNamespace(**DEFAULTS, precision=bench.precision)
    engine = Engine(Network(PackedBert(model, config), {"mesh": labels}, config).to(bench.device))

    def take(batches=batches):
        for examples in batches:
            engine.update(Step([examples], len(examples), False, 1), 0.1)

    take([batches[0][:4]] if bench.device.type == "cpu" else batches)
    return take


def _peer_steps(bench, encoder, batches, count, dtype, dropout, compiled):
    """A function that takes a step for each batch, and returns the seconds that `count` abstracts would take."""
    model = PaperModel(copy.deepcopy(encoder), LABELS).to(bench.device).train()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = dropout
    if compiled:
        for layer in model.encoder.encoder.layer:
            layer.compile(dynamic=True)
    optimizer, started = torch.optim.AdamW(model.parameters(), 1e-5, fused=True), []

    class Stopwatch(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            started.append(started[0] if started else bench.clock())

    def take(batches=batches):
        started.clear()
        if HAS_TRAINER:
            one_each = {"per_device_train_batch_size": 1, "num_train_epochs": 1}
            make_trainer(bench, model, optimizer, batches, lambda one: one[0], dtype, Stopwatch, **one_each).train()
        else:
            started.append(bench.clock())
            for batch in batches:
                with torch.autocast(bench.device.type, dtype, enabled=dtype != torch.float32):
                    loss = model(**{key: values.to(bench.device) for key, values in batch.items()})["loss"]
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        return (bench.clock() - started[0]) * count / sum(len(batch["labels"]) for batch in batches)

    few = [{key: values[:2] for key, values in batches[0].items()}]
    take(few if bench.device.type == "cpu" and not compiled else batches)
    return take


def _abstracts(bench):
    """A tokeniser, and texts by rising length. None is over 512 tokens, which the peers would cut and so do less."""
    if bench.data:
        from pico_ray.config import CPU_ENCODER

        tokenizer = transformers.AutoTokenizer.from_pretrained(CPU_ENCODER)
        texts = [record.text for record in bench.records("mesh", 4000)]
    else:
        words, draw = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *map(str, range(30_000))], random.Random(0)
        tokenizer = transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)})
        texts = [" ".join(draw.choices(words[5:], k=max(20, int(draw.gauss(350, 130))))) for _ in range(4000)]
    lengths = map(len, tokenizer(texts)["input_ids"])
    return tokenizer, [text for length, text in sorted(zip(lengths, texts, strict=True)) if length <= 512]


def _labels(number):
    return [(13 * number + n) % LABELS for n in range(13)]


def _padded(tokenizer, texts, padding):
    batch = tokenizer(texts, padding=padding, max_length=512, return_tensors="pt", return_token_type_ids=False)
    labels = torch.tensor([_labels(number) for number in range(len(texts))])
    return {**batch, "labels": torch.zeros(len(texts), LABELS).scatter_(1, labels, 1)}


def _operations(shape, examples):
    """Floating-point operations in the products of a step. A product costs twice as much again on the way back."""
    width, lengths = shape.hidden_size, [length for example in examples for length in example.lengths]
    layer = sum(2 * n * width * (4 * width + 2 * shape.intermediate_size) + 4 * n * n * width for n in lengths)
    # The head has two products with the labels, and the names in one of them get no gradient.
    return 3 * shape.num_hidden_layers * layer + 5 * 2 * len(examples) * width * LABELS


def _product_rate(bench):
    side = 1536 if bench.device.type == "cpu" else 8192
    matrix, seconds = torch.randn(side, side, device=bench.device).to(bench.dtype), []
    for _ in range(10):
        started = bench.clock()
        matrix @ matrix
        seconds.append(bench.clock() - started)
    return 2 * side**3 / min(seconds)
