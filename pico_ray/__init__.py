"""Train and run taggers of clinical-trial text: `pico_ray.load(folder).tag(texts)`."""

import os
from typing import TYPE_CHECKING

from pico_ray.errors import UserError

if TYPE_CHECKING:
    from pico_ray.tagger.tagger import Tagger

__version__ = "0.2.0"
__all__ = ["UserError", "load"]

# Both are read when their library is imported. The Hub's client would otherwise call home even for a cached model.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")


def load(folder: str | os.PathLike[str], device: str = "auto", precision: str = "auto") -> Tagger:
    """Open a tagger: the --out of a training command, a Hugging Face Hub id or an MLflow model URI.

    `device` is "cpu", "cuda" or the better of them. `precision` is the machine's quickest, or "fp32", "bf16" or "fp16".
    """
    from pico_ray.tagger.folder import load_tagger

    return load_tagger(folder, device, precision)
