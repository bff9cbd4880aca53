"""`pretrain` through Ray Data, Ray Train and DeepSpeed, beside its bare step on the same cores."""

import transformers

from benchmarks.speed.step import DEFAULTS, our_steps
from pico_ray.config import CPU_ENCODER, build_config
from pico_ray.data.tokens import Windower
from pico_ray.runtime.hardware import keep_freed_memory

_WARM_UP = 2


def run(bench):
    keep_freed_memory()
    size, cpu = build_config("pretrain", {}).batch_size, bench.device.type == "cpu"
    records = bench.records("mesh", size * (_WARM_UP + bench.size(8 if cpu else 500)))
    windower = Windower(transformers.AutoTokenizer.from_pretrained(CPU_ENCODER), DEFAULTS["window"])
    examples = windower([record.text for record in records[: size * bench.size(3 if cpu else 100)]])
    for example in examples:
        example.labels, example.aspects = [0], ["mesh"]
    batches = [examples[start : start + size] for start in range(0, len(examples), size)]
    labels = len({label for record in records for label in record.labels["mesh"]})
    bare = our_steps(bench, transformers.AutoModel.from_pretrained(CPU_ENCODER), batches, labels)
    bare(batches[:1])  # The workers' first steps do not count either.
    tokens, waits = sum(len(example.ids) for example in examples), []

    def pretrain():
        out = bench.scratch / "tagger"
        settings = ("--encoder", CPU_ENCODER, "--set", "ranker=false", *bench.settings)
        bench.command("pretrain", "--data", bench.file(records), "--out", out, *settings)
        rows = [row for row in bench.speed_readings(out) if row["step"] > _WARM_UP]
        waits.extend(row["data_wait_share"] for row in rows)
        return tokens * sum(1 / row["tokens_per_second"] for row in rows) / len(rows)

    bench.compare("pretrain through Ray, once started", "tokens", tokens, pretrain, {"the bare step": bare}, rounds=1)
    print(f"  it waited for data {sum(waits) / len(waits):.1%} of the time")
