"""Train and run taggers of clinical-trial text: `pico_ray.load(folder).tag(texts)`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from pico_ray.errors import UserError

if TYPE_CHECKING:
    from pico_ray.tagging.tagger import Tagger

__version__ = "0.1.0"
__all__ = ["UserError", "load"]


def load(folder: str | os.PathLike[str], device: str = "auto") -> Tagger:
    """Open the tagger that a training command wrote to `folder`, on "cpu", "cuda" or the better of them."""
    from pico_ray.tagging.store import load_tagger

    return load_tagger(folder, device)
