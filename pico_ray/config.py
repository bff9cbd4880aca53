"""Every setting of a training run: defaults, then a YAML file, then the command line."""

import difflib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pico_ray.errors import UserError

CPU_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
GPU_ENCODER = "microsoft/BiomedNLP-BiomedBERT-base-uncased-abstract-fulltext"
FOLDS = 5
FEWEST_SHARING = 3
"""A tagger keeps nothing about a word that fewer training records share."""
CNN_RATES = {"learning_rate": 1e-3, "head_learning_rate": 1e-3}
# These decide where and how fast a run is computed, and its result only by rounding. A resumed run may change them.
RESOURCES = (
    *("workers", "gpus_per_worker", "cache_gigabytes", "device", "zero_stage", "accumulation"),
    *("experiment", "storage", "checkpoint_seconds", "restarts", "wait_minutes"),
)

Settings = dict[str, Any]
Stage = Literal["pretrain", "finetune"]
Strategy = Literal["none", "li", "lis", "lisa", "lisaas"]
Rate = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(gt=0, lt=1)]
Count = Annotated[int, Field(ge=1)]
Amount = Annotated[float, Field(ge=0)]


class Config(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    encoder: str | None = None
    """A Hugging Face name, or a folder such as a tagger. Unset: BiomedBERT on a GPU, all-MiniLM-L6-v2 on a CPU."""
    head: Literal["label", "paper", "dense", "cnn"] = "label"
    """`label` reads the labels' names; `paper` is the paper's model; `dense` and `cnn` are its baselines."""
    ranker: bool = True
    """Fit the second stage. Only the `label` head has one."""
    trainable_layers: Annotated[int, Field(ge=0)] | Literal["all"] = 0
    """How many of the encoder's top layers learn. `all`, or the encoder's depth, trains the embeddings too."""
    window: Annotated[int, Field(ge=8)] = 128
    """Most tokens that the encoder reads at once, up to its own limit. A longer text is read in several windows."""
    dropout: Rate = 0.4
    """One rate for every dropout layer of encoder and heads, except attention's. Frozen layers have none."""
    attention_dropout: Rate = 0.0
    """Dropout on attention weights. Above 0 it forces a slower attention."""

    strategy: Strategy = "none"
    """How artificial instances are made from label names."""
    noise_fraction: Amount = 0.0
    """Length of the noise added to an artificial instance's vector, as a fraction of that vector's length."""
    threshold: Annotated[float, Field(ge=0, le=1)] | None = None
    """A concept is reported when its score reaches this. Unset: chosen on validation."""
    vary_threshold: bool = False
    """With a ranker, vary a given `threshold` by aspect and concept, as one that is chosen on validation is."""
    tidy_spans: bool = True
    """Give spans as clean phrases. Without it they follow the training data, which may include full stops."""

    epochs: Count = 8
    """Passes over the real records."""
    batch_size: Count = 32
    """Records per update, over all workers together."""
    learning_rate: Amount = 1e-4
    """Peak rate of the encoder."""
    head_learning_rate: Amount = 1e-2
    """Peak rate of the concept head."""
    span_learning_rate: Amount = 3e-3
    """Peak rate of the span head."""
    weight_decay: Amount = 0.01
    """AdamW's decay, for matrices only."""
    warmup_fraction: Rate = 0.05
    """Share of the run in which the rates rise. They then fall linearly to 0."""
    patience: Count | None = 5
    """Stop after this many validations without gain, outside the warm-up and the artificial half. Unset: never."""
    validation_fraction: Share = 0.2
    """Share of the training data that is held out."""
    validation_limit: Count = 5000
    """Most records that are held out."""
    validate_every: Count | None = None
    """Real batches between validations, which also follow every epoch."""
    max_bad_share: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Share of the input records that may be bad, and are then left out. At 0 the first one stops the run."""
    keep_unknown_labels: bool = False
    """Learn labels that --vocabulary lacks, even where it defines their aspect."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Decides the split, the order of batches, initial weights, dropout and noise."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` uses GPUs where the machine or the cluster has any."""
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """`auto` is bf16 where that is native, fp16 on older GPUs, and int8 for frozen layers on x86. Weights are fp32."""
    workers: Count | None = None
    """DeepSpeed workers, or trials at a time in a sweep. Unset: one process, or in a sweep as many as fit."""
    gpus_per_worker: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Below 1, workers or trials share a GPU."""
    zero_stage: Annotated[int, Field(ge=0, le=3)] = 1
    """DeepSpeed's ZeRO stage."""
    accumulation: Count = 1
    """Each worker splits its share of a batch into this many passes. It saves memory and leaves the update alone."""
    cache_gigabytes: Amount = 10.0
    """Disk space for the frozen layers' output. 0 turns that cache off."""
    experiment: str = "pico-ray"
    """Name of the MLflow experiment."""
    storage: str | None = Field(None, exclude=True, repr=False)  # It may hold credentials.
    """A folder or object-store URI for checkpoints and shuffled data, which every node can reach. Unset: --out."""
    checkpoint_seconds: Amount | None = None
    """Time between checkpoints. Unset: 30, or 100 times as long as one takes to write if that is more."""
    restarts: Annotated[int, Field(ge=0)] = 3
    """How often lost workers are replaced with no checkpoint in between, or a lost trial is taken up again."""
    wait_minutes: Annotated[float, Field(gt=0)] = 30.0
    """Longest wait for a node, for data or for another worker."""

    @property
    def ranked(self) -> bool:
        return self.ranker and self.head == "label"

    @property
    def members(self) -> int:
        """Copies of the head. The ranker can learn from all folds only if no encoder has learnt from them."""
        return FOLDS if self.ranked and self.trainable_layers == 0 else 1


_PAPER_DEFAULTS = {
    "trainable_layers": "all",
    "epochs": 20,
    "batch_size": 16,
    "dropout": 0.1,
    "head_learning_rate": 3e-3,
}
_PRETRAIN_DEFAULTS = {
    "trainable_layers": "all",
    "epochs": 1,
    "patience": None,
    "validation_fraction": 0.02,
    "validate_every": 500,
    "dropout": 0.0,
}


def build_config(stage: Stage, settings: Mapping[str, Any]) -> Config:
    """Lay `settings` over the defaults, which depend on the stage and the head."""
    check_names(settings, Config.model_fields, "setting")
    defaults = {
        **(_PAPER_DEFAULTS if settings.get("head", "label") != "label" else {}),
        **(CNN_RATES if settings.get("head") == "cnn" else {}),
        **(_PRETRAIN_DEFAULTS if stage == "pretrain" else {}),
        "window": 512 if settings.get("head", "label") != "label" else 256 if stage == "pretrain" else 128,
    }
    try:
        config = Config.model_validate({**defaults, **settings})
    except ValidationError as error:
        key = error.errors()[0]["loc"][0]
        reasons = " or ".join(e["msg"].removeprefix("Input ") for e in error.errors() if e["loc"][0] == key)
        raise UserError(f"The setting {key} is {settings[str(key)]!r}, but {reasons}.") from None
    if config.noise_fraction and config.strategy == "none":
        raise UserError("noise_fraction applies to artificial instances only, so it needs a strategy such as lisaas.")
    return config


def check_names(names: Iterable[Any], known: Iterable[str], kind: str) -> None:
    known = list(known)
    for name in names:
        if name not in known:
            nearest = difflib.get_close_matches(str(name).lower(), known, n=1, cutoff=0)[0]
            raise UserError(f"There is no {kind} '{name}'; did you mean '{nearest}'?")


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(path.read_bytes()) or {}
    except yaml.YAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if getattr(error, "problem_mark", None) else ""  # type: ignore[attr-defined]
        raise UserError(f"{path}{line}: this is not valid YAML ({getattr(error, 'problem', 'not text')}).") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold 'key: value' lines.")
    return content


def gather_settings(assignments: Iterable[str] | None, **options: Any) -> dict[str, Any]:
    """What the command line asks for: `--set`, then the options that have a flag of their own."""
    settings: Settings = {}
    for assignment in assignments or ():
        key, equals, value = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise UserError(f"--set takes key=value, such as dropout=0.2, not '{assignment}'.")
        settings[key] = None if value == "null" else value
    return settings | {key: value for key, value in options.items() if value is not None}
