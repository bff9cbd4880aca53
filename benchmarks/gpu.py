"""Check and time the CUDA path: its tests, the real commands, the step beside the Trainer, a profile.

python -m benchmarks.gpu DATA [--checks tests pretrain ...]

It needs only all-MiniLM-L6-v2 from the Hub. BERT-base has random weights, which do for timing.
"""

import argparse
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import torch
import transformers

from benchmarks.speed import step
from benchmarks.speed.bench import Bench
from pico_ray.config import CPU_ENCODER
from pico_ray.data.tokens import Windower


def tests(bench):
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-k", "gpu or cuda", "tests/model", "tests/training"], check=True
    )


def pretrain(bench):
    encoder, out = bench.scratch / "bert-base", bench.scratch / "tagger"
    tokenizer = transformers.AutoTokenizer.from_pretrained(CPU_ENCODER)
    tokenizer.save_pretrained(encoder)
    transformers.BertModel(transformers.BertConfig()).save_pretrained(encoder)
    records = bench.records("mesh", bench.size(36_000))
    settings = ("--encoder", encoder, "--epochs", 2, "--set", "ranker=false", *bench.settings)
    _timed(bench, "pretrain", "--data", bench.file(records), "--out", out, *settings)

    rows = bench.speed_readings(out)[1:]  # The first includes compiling.
    examples = Windower(tokenizer, step.DEFAULTS["window"])([record.text for record in records])
    tokens = sum(len(example.ids) for example in examples) / len(examples)
    rate, waiting = (sum(row[name] for row in rows) / len(rows) for name in ("tokens_per_second", "data_wait_share"))
    print(f"BERT-base, once started: {rate / tokens:,.0f} abstracts of {tokens:.0f} tokens a second")
    print(f"It waited for data {waiting:.1%} of the time.")


def finetune(bench):
    """One tagger for concepts and spans, which then evaluates and tags."""
    sets, out = [bench.data / name for name in ("cochrane", "ebm_nlp")], bench.scratch / "tagger"
    train = [bench.file(bench.records(folder.name, bench.size(5000))) for folder in sets]
    _timed(bench, "finetune", "--train", *train, "--encoder", CPU_ENCODER, "--out", out, *bench.settings)
    for folder in sets:
        _timed(bench, "evaluate", out, *folder.glob("test*"))
    abstracts = bench.file(bench.records("mesh", bench.size(2000)))
    _timed(bench, "tag", out, abstracts, "--out", bench.scratch / "tagged.jsonl")


def sweep(bench):
    train = bench.file(bench.records("cochrane", bench.size(1200)))
    settings = ("--encoder", CPU_ENCODER, "--set", "gpus_per_worker=0.2", *bench.settings)
    _timed(bench, "sweep", "--train", train, "--space", "quick", "--out", bench.scratch / "sweep", *settings)


def profile(bench):
    """Where the GPU's time goes in BERT-base's step, and how much of the time it is busy."""
    size, count = bench.options.batch or 128, bench.size(10)
    texts = [record.text for record in bench.records("mesh", size * count)]
    examples = step.labelled(transformers.AutoTokenizer.from_pretrained(CPU_ENCODER), texts)
    encoder = transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False)
    take = step.our_steps(bench, encoder, [examples[start::count] for start in range(count)])
    started = bench.clock()
    take()
    print(f"{count} steps of {size} abstracts take {1000 * (bench.clock() - started):.0f} ms.")
    with torch.profiler.profile() as profiler:
        take()
        bench.clock()
    print(profiler.key_averages().table("self_device_time_total", row_limit=40, max_name_column_width=60))


def _timed(bench, *words):
    usage = bench.command(*words)
    print(f"{words[0]}: {usage.seconds:.0f} s, {usage.peak_bytes / 1e9:.1f} GB on the host\n{usage.output}", flush=True)


CHECKS = {
    "tests": tests,
    "pretrain": pretrain,
    "finetune": finetune,
    "sweep": sweep,
    "step": step.run,
    "profile": profile,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="A folder with mesh, cochrane and ebm_nlp.")
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--scale", type=float, default=1.0, help="Multiplies the size of every input.")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda", help="cpu is for a rehearsal.")
    parser.add_argument("--batch", type=int, help="For `step` and `profile`. Unset: 128.")
    parser.set_defaults(fp32=False, models=["BERT-base"], compile=True)
    options, failed = parser.parse_args(), []
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in options.checks:
        print(f"\n== {name}", flush=True)
        with tempfile.TemporaryDirectory(prefix="pico-gpu-") as folder:
            try:
                CHECKS[name](Bench(options, Path(folder)))
            except Exception, SystemExit:
                traceback.print_exc()
                failed.append(name)
    if failed:
        sys.exit(f"These checks failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
