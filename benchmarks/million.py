"""How `prepare` and `pretrain` grow with the corpus, and what a worker's reader fetches and delivers.

python benchmarks/million.py DATA_FOLDER [--sizes 1000 100000 1000000] [--whole]

Each abstract is a whole one of mesh/train under a new id, with its number appended and one more heading, taken in turn
from the vocabulary so that every label occurs. The encoder is tiny and random, so this measures the machinery around
the model; every setting has its default. `pretrain` is stopped after its first validation, and resumed. Memory is the
proportional set size (PSS), summed over the command and all its descendants, Ray's included. Linux only.
"""

import argparse
import contextlib
import gzip
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import psutil

from pico_ray.config import CPU_ENCODER, build_config
from pico_ray.formats.readers import read_concepts, read_records
from pico_ray.runtime.storage import Storage
from pico_ray.training.dataset import Shuffled, assemble
from pico_ray.training.rows import RowsOnStorage
from pico_ray.training.rows import read_records as read_sample
from pico_ray.training.split import Tally
from pico_ray.training.stream import Stream

FILES = 10
RANKS = 32


def write_corpus(data: Path, folder: Path, count: int) -> None:
    real = list(read_records([str(data / "mesh/train")]))
    labels = itertools.cycle(concept.id for concept in read_concepts(str(data / "mesh/vocabulary.jsonl.gz")))
    folder.mkdir()
    for part in range(FILES):
        with gzip.open(folder / f"part-{part}.jsonl.gz", "wt", compresslevel=1) as file:
            for number in range(part * count // FILES, (part + 1) * count // FILES):
                record = real[number % len(real)]
                row = {
                    "id": f"m{number}",
                    "title": record.fields["title"],
                    "abstract": f"{record.fields['abstract']} {number}",
                    "mesh": [*record.labels["mesh"], next(labels)],
                }
                file.write(json.dumps(row) + "\n")


def write_encoder(folder: Path) -> None:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(CPU_ENCODER)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.set_seed(0)
    transformers.BertModel(transformers.BertConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@dataclass
class Measures:
    seconds: float = 0.0
    gigabytes: float = 0.0
    first_step_seconds: float = 0.0
    own_cpu_seconds: float = 0.0
    """Of the command's process, up to the first step."""


def measure(folder: Path, *words: object, stop_at: str | None = None) -> Measures:
    """Run a command. With `stop_at`, it gets SIGTERM once it has logged a metric of that name."""
    own = {"PICO_RAY_CACHE": str(folder / "cache"), "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db"}
    result, metrics = Measures(), folder / "run/metrics.jsonl"

    def logged(name: str) -> int:
        return metrics.read_text().count(f'"{name}"') if metrics.exists() else 0

    steps, stops, started = logged("loss"), logged(str(stop_at)), time.monotonic()
    command = psutil.Popen([sys.executable, "-m", "pico_ray", *map(str, words)], env=os.environ | own)
    stopped, next_sample = False, 0.0
    while command.poll() is None:
        if not result.first_step_seconds and logged("loss") > steps:
            result.first_step_seconds, result.own_cpu_seconds = time.monotonic() - started, sum(command.cpu_times()[:2])
        if stop_at and not stopped and logged(stop_at) > stops:
            command.terminate()
            stopped = True
        if time.monotonic() > next_sample:
            sampling, total = time.thread_time(), 0
            for process in (command, *command.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    total += process.memory_full_info().pss
            result.gigabytes = max(result.gigabytes, total / 1e9)
            # Sampling walks page tables, so it is held to a twentieth of a core.
            next_sample = time.monotonic() + 20 * (time.thread_time() - sampling)
        time.sleep(0.1)
    if command.returncode and not stopped:
        raise subprocess.CalledProcessError(command.returncode, command.args)
    result.seconds = time.monotonic() - started
    return result


def play_readers(shuffled: Path, batch_size: int) -> tuple[float, float]:
    """Of all ranks in turn: the most that one fetches, in shares of the stored rows, and the lowest rate."""
    manifest, folder = json.loads((shuffled / "manifest.json").read_bytes()), Storage(str(shuffled))
    config, tally = build_config("pretrain", {"batch_size": batch_size}), Tally()
    tally.add(Tally(**manifest["tally"]))
    rows, held = RowsOnStorage(folder, manifest["rows"], []), [r for r, _ in read_sample(folder, "held-concepts")]
    data = assemble(Shuffled(len(rows), rows, tally, held, []), config, [], [], [])
    share, read = sum(file.stat().st_size for file in shuffled.glob("rows-*")) / RANKS, Storage.read
    fetched, rates = [], []

    def counted(*arguments):
        fetched[-1] += len(content := read(*arguments))
        return content

    with patch.object(Storage, "read", counted):
        for rank in range(RANKS):
            fetched.append(0)
            started, reads = time.perf_counter(), Stream(len(rows), config, True, rank, RANKS).reads(rows.lengths)
            count = sum(1 for numbers in reads for row in rows.read(numbers) if data.example(row))
            rates.append(count / (time.perf_counter() - started))
    return max(fetched) / share, min(rates)


def run(data: Path, folder: Path, size: int, whole: bool) -> dict[str, str]:
    write_corpus(data, folder / "files", size)
    write_encoder(folder / "encoder")
    column = {}
    for workers in (1, 2):
        words = ("--vocabulary", data / "mesh/vocabulary.jsonl.gz", "--workers", workers, "--overwrite")
        result = measure(folder, "prepare", folder / "files", "--out", folder / "corpus", *words)
        column[f"`prepare --workers {workers}`: seconds, GB"] = f"{result.seconds:.0f}, {result.gigabytes:.2f}"

    words = ("pretrain", "--data", folder / "corpus", "--encoder", folder / "encoder", "--out", folder / "run")
    # A small corpus has its only validation at the end.
    fresh = measure(folder, *words, stop_at="validation_micro_f1" if size > 20_000 else "loss")
    (shuffled,) = (folder / "run/shuffled").iterdir()
    stored = sum(file.stat().st_size for file in shuffled.iterdir())
    readers = {batch_size: play_readers(shuffled, batch_size) for batch_size in (32, 4096) if batch_size < size}
    resumed = measure(folder, *words, stop_at=None if whole else "loss")
    column |= {
        "`pretrain`: seconds to the first step": f"{fresh.first_step_seconds:.0f}",
        "the command's own CPU seconds until then": f"{fresh.own_cpu_seconds:.1f}",
        "peak GB": f"{max(fresh.gigabytes, resumed.gigabytes):.2f}",
        "resumed: seconds to the first step": f"{resumed.first_step_seconds:.1f}" if resumed.first_step_seconds else "",
        "shuffled data, GB": f"{stored / 1e9:.2f}",
    }
    for batch_size, (shares, rate) in readers.items():
        column[f"a reader at `batch_size={batch_size}`: shares fetched, abstracts a second"] = (
            f"{shares:.2f}, {rate:,.0f}"
        )
    return column


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1000, 100_000, 1_000_000])
    parser.add_argument("--whole", action="store_true", help="let the resumed run finish")
    options = parser.parse_args()
    columns = {}
    for size in options.sizes:
        with tempfile.TemporaryDirectory() as folder:
            columns[size] = run(options.data, Path(folder), size, options.whole)
    print(f"| abstracts | {' | '.join(f'{size:,}' for size in columns)} |\n{'|---' * (len(columns) + 1)}|")
    for title in columns[max(columns)]:
        print(f"| {title} | {' | '.join(column.get(title, '') for column in columns.values())} |")


if __name__ == "__main__":
    main()
