"""Kill training at seeded random moments, and check that it still ends with the weights of an unbroken run.

python benchmarks/faults.py FOLDER [--runs 20] [--seed 0] [--only N ...]

Each run is a `finetune` of a tiny encoder on the example set, with dropout off. It gets one SIGKILL, by process id. A
killed worker must be replaced by the run itself; after a killed driver, the same command is given again. Results are
added to FOLDER/results.jsonl as they come, and runs that are there already are not repeated.
"""

import argparse
import contextlib
import json
import os
import random
import re
import shutil
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import psutil
from safetensors.numpy import load_file

from pico_ray.data.examples import example_records
from pico_ray.runtime.files import PARTIAL, write_json_lines
from pico_ray.runtime.paths import METRICS_FILE

BATCHES = 100
SETTINGS = {
    **{"trainable_layers": "all", "ranker": "false", "dropout": 0, "precision": "fp32", "device": "cpu"},
    **{"epochs": 2, "batch_size": 8, "learning_rate": 3e-4, "head_learning_rate": 1e-3, "checkpoint_seconds": 0},
}
ROUNDING = 1e-3
# Who is killed, and the workers before and after. One worker is the driver itself, without Ray.
KINDS = [("worker", 2, 2), ("driver", 1, 1), ("driver", 2, 1), ("driver", 1, 1), ("driver", 1, 2)]
KINDS += [("worker", 2, 2), ("driver", 1, 1), ("driver", 2, 2), ("driver", 1, 1), ("worker", 2, 2)]


@dataclass(frozen=True)
class Fault:
    victim: str
    workers: int
    workers_after: int
    after_batch: int
    """The kill waits for a checkpoint of at least this batch. At 0 it waits only for training to be set up."""
    in_checkpoint: bool
    delay_seconds: float = 0.0
    """How much longer it waits, unless it is to fall in the writing of the next checkpoint."""
    rank: int = 0


def draw(number, seed):
    choose = random.Random(f"{seed} {number}")
    after_batch = max(0, choose.randrange(-BATCHES // 10, BATCHES * 8 // 10))
    return Fault(*KINDS[number % len(KINDS)], after_batch, number % 3 == 0, choose.random() / 10, choose.randrange(2))


def set_up(folder, encoder=None):
    write_json_lines(folder / "train.jsonl", example_records(500, 1))
    if encoder:
        shutil.copytree(encoder, folder / "encoder")
        return
    import transformers

    words = sorted(set(re.findall(r"\w+|\S", (folder / "train.jsonl").read_text().lower())))
    pieces = {piece: number for number, piece in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])}
    transformers.set_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
    transformers.BertTokenizer(vocab=pieces).save_pretrained(folder / "encoder")
    transformers.BertModel(transformers.BertConfig(vocab_size=len(pieces), **sizes)).save_pretrained(folder / "encoder")


def start(folder, out, workers):
    words = ["--train", "train.jsonl", "--encoder", "./encoder", "--out", out, "--workers", str(workers)]
    words += [word for key, value in SETTINGS.items() for word in ("--set", f"{key}={value}")]
    environment = os.environ | {"MLFLOW_TRACKING_URI": f"sqlite:///{folder / 'mlflow.db'}", "RAY_ADDRESS": "local"}
    with (folder / f"{out}.txt").open("a") as log:
        command = [sys.executable, "-m", "pico_ray", "finetune", *words]
        return psutil.Popen(command, cwd=folder, env=environment, stdout=log, stderr=subprocess.STDOUT)


def unbroken(folder, workers):
    out = folder / f"unbroken-{workers}"
    if not (out / "tagger.json").exists() and start(folder, out.name, workers).wait():
        raise RuntimeError(f"The unbroken run failed; see {out}.txt.")
    rows = map(json.loads, (out / METRICS_FILE).read_text().splitlines())
    first, last = (row["validation_micro_f1"] for row in rows if "validation_micro_f1" in row)
    if last <= first:
        raise RuntimeError("The tagger holds the best weights, so comparing taggers needs those to be the last.")
    return out


def difference(first, second):
    """The largest distance between two taggers' tensors of one name, as a share of their length."""
    pairs = [(load_file(path), load_file(second / path.name)) for path in first.glob("*.safetensors")]
    # Softmax ignores a key's bias, so its gradient is rounding error, which Adam blows up.
    return max(
        float(np.linalg.norm(a[name] - b[name]) / (np.linalg.norm(b[name]) + 1e-9))
        for a, b in pairs
        for name in a
        if not name.endswith("key.bias")
    )


def strike(driver, checkpoints, fault):
    """Wait for the moment and kill. Returns the processes that the driver had started."""

    def wait_for(condition, seconds=0.05):
        while not (found := condition()):
            if driver.poll() is not None:
                raise RuntimeError("The run ended before it could be killed.")
            time.sleep(seconds)
        return found

    def trainers():
        with contextlib.suppress(psutil.NoSuchProcess):
            found = [p for p in driver.children(recursive=True) if p.name().startswith("ray::RayTrainW")]
            return [driver] if fault.workers == 1 else found if len(found) == fault.workers else None

    def reached():
        batches = [int(path.name.split(".")[0].removeprefix("batch-")) for path in checkpoints.glob("batch-*")]
        return (checkpoints.parent / "unfinished.json").exists() and max(batches, default=0) >= fault.after_batch

    processes = wait_for(trainers, 0.5)
    wait_for(reached)
    chosen, started = processes[fault.rank % len(processes)], driver.children(recursive=True)
    time.sleep(0 if fault.in_checkpoint else fault.delay_seconds)
    while fault.in_checkpoint:
        # Hold them still, to be sure that the file is open at the moment of the kill.
        wait_for(lambda: any(checkpoints.glob(f"{PARTIAL}*-batch-*")), 0.0005)
        for process in processes:
            process.suspend()
        wait_for(lambda: all(process.status() == psutil.STATUS_STOPPED for process in processes), 0.001)
        if writers := [
            p for p in processes if any(re.search(f"{PARTIAL}.*-batch-", file.path) for file in p.open_files())
        ]:
            chosen = writers[0]
            break
        for process in processes:
            process.resume()
    (driver if fault.victim == "driver" else chosen).kill()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()
    return started


def survive(folder, name, fault):
    """Run once with this fault, and say how it ended."""
    out, expected = folder / name, unbroken(folder, fault.workers_after)
    shutil.rmtree(out, ignore_errors=True)
    (folder / f"{name}.txt").unlink(missing_ok=True)
    driver = start(folder, name, fault.workers)
    try:
        started = strike(driver, out / "checkpoint", fault)
        status = driver.wait()
    finally:
        if driver.poll() is None:
            driver.kill()
    left = [p for p in psutil.wait_procs(started, timeout=10)[1] if p.status() != psutil.STATUS_ZOMBIE]
    if fault.victim == "driver":
        status = start(folder, name, fault.workers_after).wait()
    said = (folder / f"{name}.txt").read_text()
    resumed = re.search(r"checkpoint at batch (\d+)", said)
    apart = difference(out, expected) if status == 0 else None
    allowed = 0.0 if fault.workers == fault.workers_after else ROUNDING
    noticed = fault.victim == "driver" or "A worker was lost" in said
    return {
        "passed": apart is not None and apart <= allowed and noticed and not left,
        "difference": apart,
        "resumed_at": int(resumed[1]) if resumed else 0,
        "processes_left": len(left),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda name: Path(name).resolve())
    parser.add_argument("--runs", default=20, type=int)
    parser.add_argument("--seed", default=0, type=int)
    parser.add_argument("--only", nargs="+", type=int, help="only the runs with these numbers, from 0")
    options = parser.parse_args()
    folder, file = options.folder, options.folder / "results.jsonl"
    if not (folder / "encoder").exists():
        set_up(folder)
    file.touch()

    def results():
        return [row for row in map(json.loads, file.read_text().splitlines()) if row["seed"] == options.seed]

    for number in options.only or range(options.runs):
        if number not in {row["run"] for row in results()}:
            fault = draw(number, options.seed)
            row = {"run": number, "seed": options.seed} | survive(folder, f"run-{number}", fault) | asdict(fault)
            with file.open("a") as lines:
                print(json.dumps(row), file=lines)
            print(json.dumps(row), flush=True)
    passed = sum(row["passed"] for row in results())
    print(f"{passed} of {len(results())} runs ended with the weights of an unbroken run.")
    sys.exit(passed < len(results()))


if __name__ == "__main__":
    main()
