"""What the rows share: inputs, and ways to time a function or a command."""

import contextlib
import itertools
import json
import os
import sys
import tempfile
import time
from functools import cached_property
from typing import NamedTuple

import torch

from pico_ray.runtime.hardware import choose_device, compute_dtype
from pico_ray.runtime.paths import METRICS_FILE


class Usage(NamedTuple):
    """Of a command and all the processes that it started."""

    seconds: float
    cpu_seconds: float
    peak_bytes: int
    output: str


class Bench:
    def __init__(self, options, folder):
        self.options, self.data, self.scratch, self._folder = options, options.data, folder, folder
        self.device, self.precision = choose_device(options.device), "fp32" if options.fp32 else "auto"
        self.dtype = compute_dtype(self.precision, self.device)
        self.settings = ("--set", f"precision={self.precision}", "--set", f"device={self.device.type}")

    def size(self, count):
        return max(2, round(count * self.options.scale))

    def records(self, name, count):
        """The first training records of a set."""
        from pico_ray.formats.readers import read_records

        (path,) = (self.data / name).glob("train*")
        return list(itertools.islice(read_records([str(path)]), count))

    def file(self, records):
        handle, path = tempfile.mkstemp(".jsonl", dir=self.scratch)
        with open(handle, "w", encoding="utf-8") as file:
            file.writelines(json.dumps(record.fields) + "\n" for record in records)
        return path

    @staticmethod
    def speed_readings(out):
        """The rows of a training run's metrics that give its speed."""
        rows = map(json.loads, (out / METRICS_FILE).read_text().splitlines())
        return [row for row in rows if "tokens_per_second" in row]

    @cached_property
    def tagger(self):
        if self.options.tagger:
            return self.options.tagger
        files = [self.file(self.records(name, 40 + self.size(n))) for name, n in (("cochrane", 1200), ("ebm_nlp", 100))]
        self.command("finetune", "--train", *files, "--out", self._folder / "tagger", "--epochs", 2, *self.settings)
        return self._folder / "tagger"

    def clock(self):
        torch.get_device_module(self.device).synchronize()
        return time.perf_counter()

    def compare(self, title, unit, count, ours, peers, rounds=2):
        """Call each in turn, and print and return the best rates. One that returns a float has timed itself."""
        sides = {"pico_ray": ours, **peers}
        rates = dict.fromkeys(sides, 0.0)
        for _, (name, side) in itertools.product(range(rounds), sides.items()):
            started = self.clock()
            own = side()
            rates[name] = max(rates[name], count / (own if isinstance(own, float) else self.clock() - started))
        print(f"\n{title}: {unit} a second")
        for name, rate in rates.items():
            ratio = f"   pico_ray is {rates['pico_ray'] / rate:.2f}x" if name in peers else ""
            print(f"  {name:52}{rate:10,.2f}{ratio}", flush=True)
        return rates

    def command(self, *words):
        """Run `pico-ray`, with an empty cache and an MLflow store of its own."""
        import psutil

        own = {
            "PICO_RAY_CACHE": tempfile.mkdtemp(dir=self.scratch),
            "MLFLOW_TRACKING_URI": f"sqlite:///{self._folder / 'mlflow.db'}",
        }
        words, cpu, peak = [sys.executable, "-m", "pico_ray", *map(str, words)], {}, 0
        with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
            started = time.perf_counter()
            process = psutil.Popen(words, stdout=output, stderr=errors, env=os.environ | own)
            while process.poll() is None:
                memory = 0
                with contextlib.suppress(psutil.Error):
                    for each in (process, *process.children(recursive=True)):
                        cpu[each.pid] = sum(each.cpu_times()[:2])
                        # The proportional size counts shared pages once. Only Linux gives it.
                        memory += each.memory_full_info().pss if psutil.LINUX else each.memory_info().rss
                peak = max(peak, memory)
                with contextlib.suppress(psutil.TimeoutExpired):
                    process.wait(min(1.0, 0.02 + (time.perf_counter() - started) / 20))
            seconds = time.perf_counter() - started
            output.seek(0)
            errors.seek(0)
            if process.returncode:
                raise SystemExit(f"{' '.join(words)} failed:\n{errors.read()}")
            return Usage(seconds, sum(cpu.values()), peak, output.read())
