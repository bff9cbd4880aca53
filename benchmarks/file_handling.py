"""What reading and writing cost `tag`, by format, and its peak memory. For Linux.

python benchmarks/file_handling.py MODEL_DIR RECORDS [--records 50000] [--sample 2048]

RECORDS are repeated under new ids. The real command first tags --sample of them, which gives the tagger's rate and
memory; with a sample as large as --records, nothing is extrapolated. Then, for each format, the command runs on all
records with a stand-in for the tagger that replays those tags at once. Its time, start-up included, is that of
reading, the journal and writing. Each format is both read and written, but for the report, which is made from CSV.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pico_ray.formats.readers import read_records
from pico_ray.runtime.files import write_json_lines

REPLAY = """
import itertools, json, sys, types
from pico_ray.cli import main
from pico_ray.tagger.batch_tagging import Setup

tags = itertools.cycle([json.loads(line)["pico"] for line in open(sys.argv.pop(1), encoding="utf-8")])
Setup.load = lambda setup: types.SimpleNamespace(tag=lambda texts, threshold: [next(tags) for _ in texts])
main()
"""


def run(*words):
    """Seconds by the clock and of CPU, and the peak memory in GB."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, words)], stderr=subprocess.PIPE, text=True)
    messages = process.stderr.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(messages)
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9


def repeated(rows, count):
    return (row | {"id": str(number)} for number, row in zip(range(count), itertools.cycle(rows)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("source")
    parser.add_argument("--records", type=int, default=50_000)
    parser.add_argument("--sample", type=int, default=2048)
    options = parser.parse_args()
    rows = [record.fields for record in itertools.islice(read_records([options.source]), min(options.sample, 2048))]
    with tempfile.TemporaryDirectory() as name:
        folder, command = Path(name), ("-m", "pico_ray")
        seconds = {}
        for count in (1, options.sample):
            write_json_lines(sample := folder / f"{count}.jsonl", repeated(rows, count))
            seconds[count], _, peak = run(*command, "tag", options.model, sample, "--out", folder / f"{count}-t.jsonl")
        rate = (options.sample - 1) / (seconds[options.sample] - seconds[1])
        print(f"tag of {options.sample:,} records: {rate:.1f} a second after start-up, {peak:.2f} GB")
        with (folder / f"{options.sample}-t.jsonl").open(encoding="utf-8") as lines:
            write_json_lines(tags := folder / "tags.jsonl", map(json.loads, itertools.islice(lines, len(rows))))
        write_json_lines(folder / "in.jsonl", repeated(rows, options.records))
        for kind in ("jsonl", "parquet", "csv", "xlsx", "ris", "html"):
            if not (source := folder / f"in.{kind.replace('html', 'csv')}").exists():
                run(*command, "convert", folder / "in.jsonl", "--out", source)
            wall, cpu, peak = run("-c", REPLAY, tags, "tag", options.model, source, "--out", folder / f"out.{kind}")
            share = wall / (wall + options.records / rate)
            print(f"{kind:8} {wall:6.1f} s ({cpu:.1f} s of CPU), {share:.1%} of tag, {peak:.2f} GB without the tagger")
