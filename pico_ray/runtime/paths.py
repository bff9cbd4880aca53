"""Where results and caches go, and the names that commands give their files."""

import os
from pathlib import Path

from pico_ray.errors import UserError

TAGGER_FILE = "tagger.json"
CORPUS_FILE = "corpus.json"
EXPERIMENTS_FILE = "experiments.json"
RUN_FILE = "unfinished.json"
METRICS_FILE = "metrics.jsonl"
LOG_FILE = "pico-ray.log"
CHECKPOINT_FOLDER = "checkpoint"
TRIALS_FOLDER = "trials"
LEDGER_1_FILE = f"{TRIALS_FOLDER}/trials.json"


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pico-ray"
    return Path(os.environ.get("PICO_RAY_CACHE") or default)


def results_folder() -> Path:
    """The base of relative outputs: the working folder, unless that is a Ray job's copy, which Ray deletes."""
    here = Path.cwd()
    return Path.home() / "pico-ray" if "working_dir_files" in here.parts else here


def output_path(out: str) -> Path:
    if "://" in out:
        raise UserError(f"--out must be a local or mounted path, not {out}. For checkpoints there, set storage=URI.")
    return (results_folder() / Path(out).expanduser()).resolve()
