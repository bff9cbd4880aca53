"""Continuing from a ledger of format 1, which has one hash of its settings and data in place of a run file."""

from typing import Any

from pico_ray.config import RESOURCES, Settings
from pico_ray.errors import UserError
from pico_ray.runtime.files import read_manifest
from pico_ray.runtime.hashing import fingerprint
from pico_ray.runtime.output_dir import OutputDir
from pico_ray.runtime.paths import LEDGER_1_FILE, TAGGER_FILE
from pico_ray.runtime.resume import RunFile
from pico_ray.training.inputs import Inputs

_HASHED_RESOURCES = ("device", "zero_stage", "accumulation", "experiment")


def adopt_ledger_1(out: OutputDir, run_file: RunFile, settings: Settings, *identity: Any) -> None:
    """`identity` is what that command hashed besides its settings."""
    if not (out.path / LEDGER_1_FILE).exists() or run_file.mlflow_run:
        return
    manifest = read_manifest(out.path / LEDGER_1_FILE, "trial ledger", 1)
    if run_file.continued:
        run_file.mlflow_run = manifest["run_id"]
    elif (out.path / TAGGER_FILE).exists():
        return
    elif manifest["identity"] in (_hash(settings, hashed, identity) for hashed in (_HASHED_RESOURCES, ())):
        run_file.adopt({}, {}, manifest["run_id"])
    elif not out.overwrite:
        raise UserError(f"{out.path} holds trials of other data or settings; give another --out, or add --overwrite.")


def hash_of_data(inputs: Inputs) -> str:
    sets = [
        [(record.text, record.labels, *(record.spans or ())) for record in records]
        for records in (inputs.records, inputs.validation)
    ]
    return fingerprint([(sets, inputs.concepts)], 64)


def _hash(settings: Settings, hashed_resources: tuple[str, ...], identity: tuple[Any, ...]) -> str:
    hashed = [(key, value) for key, value in settings.items() if key not in RESOURCES or key in hashed_resources]
    return fingerprint([(sorted(hashed), identity)], 64)
