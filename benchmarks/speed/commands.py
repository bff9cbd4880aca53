"""The time and peak memory of each command that works offline, on a small and a larger input."""

import itertools

from pico_ray.formats.readers import read_concepts
from pico_ray.runtime.files import write_json_lines

_SMALL = 50


def run(bench):
    tagger, numbers = bench.tagger, itertools.count()

    def records(name):
        return lambda count: bench.file(bench.records(name, count))

    def concepts(count):
        path = bench.scratch / f"concepts-{count}.jsonl"
        rows = read_concepts(str(bench.data / "mesh" / "vocabulary.jsonl.gz"))[:count]
        write_json_lines(path, (concept.row() for concept in rows))
        return path

    commands = [
        (("convert",), records("mesh"), 35_000, ".jsonl"),
        (("prepare",), records("mesh"), 35_000, ""),
        (("tag", tagger), records("mesh"), 1000, ".jsonl"),
        (("evaluate", tagger), records("cochrane"), 300, None),
        (("add-concepts", tagger), concepts, 10_000, ""),
        (("finetune", *bench.settings, "--train"), records("registry"), 1000, ""),
        (("sweep", *bench.settings, "--space", "quick", "--trials", 3, "--train"), records("registry"), 500, ""),
        (("pretrain", *bench.settings, "--data"), records("mesh"), 250, ""),
    ]
    print(f"\n{'command':16}{'input':>8}{'seconds':>10}{'peak GB':>10}")
    for words, make, large, suffix in commands:
        for count in sorted({_SMALL, max(_SMALL, bench.size(large))}):
            out = () if suffix is None else ("--out", bench.scratch / f"out-{next(numbers)}{suffix}")
            usage = bench.command(*words, make(count), *out)
            print(f"{words[0]:16}{count:8,}{usage.seconds:10.1f}{usage.peak_bytes / 1e9:10.2f}", flush=True)
