"""Opening an encoder: a tagger's, a local folder, or one from the Hugging Face Hub."""

import contextlib
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from pico_ray.config import Config
from pico_ray.console import say, waiting
from pico_ray.data.tokens import Windower
from pico_ray.errors import UserError
from pico_ray.model.encoders import Cnn, Encoder, PackedBert, StockEncoder
from pico_ray.model.stored import StoredBert, StoredTokenizer, stored_settings
from pico_ray.runtime.paths import TAGGER_FILE


def load_encoder(name: str, config: Config) -> tuple[Encoder, Any, Windower]:
    """The encoder called `name`, its tokeniser, and the windower for both."""
    if not Path(name).is_dir() and (Path(name).is_absolute() or name.startswith(".") or Path(name).exists()):
        raise UserError(f"The encoder {name} is not a folder.")
    try:
        model, tokenizer = _open(name, with_model=config.head != "cnn")
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(f"The encoder {name} cannot be loaded: {str(error).splitlines()[0]}") from None
    if config.head == "cnn":
        return Cnn(len(tokenizer)), tokenizer, Windower(tokenizer, config.window)
    # RoBERTa and its kin number their positions from just above the padding id.
    reserved = getattr(getattr(model, "embeddings", None), "padding_idx", -1) + 1
    window = min(config.window, getattr(model.config, "max_position_embeddings", config.window + reserved) - reserved)
    kind = PackedBert if _is_plain_bert(model.config) else StockEncoder
    return kind(model, config), tokenizer, Windower(tokenizer, window)


def _open(name: str, with_model: bool) -> tuple[Any, Any]:
    folder = Path(name)
    settings = stored_settings(folder) if with_model and (folder / TAGGER_FILE).is_file() else None
    if settings and _is_plain_bert(settings):
        return StoredBert(folder, settings), StoredTokenizer(folder)
    if folder.is_dir():
        return _from_transformers(name, with_model, local_files_only=True)
    # Without a network, transformers would try for minutes before it turned to its cache.
    with contextlib.suppress(OSError, ValueError):
        model, tokenizer = _from_transformers(name, with_model, local_files_only=True)
        # It makes up an empty tokeniser where the cache lacks those files.
        if len(tokenizer) > len(tokenizer.all_special_ids):
            return model, tokenizer
    say(f"Downloading {name} from the Hugging Face Hub.")
    with waiting(f"Downloading {name}"):
        return _from_transformers(name, with_model, local_files_only=False)


def _from_transformers(name: str, with_model: bool, local_files_only: bool) -> tuple[Any, Any]:
    import transformers

    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        name, trust_remote_code=False, local_files_only=local_files_only
    )
    if not with_model:
        return None, tokenizer
    # By default, transformers fetches kernels from the Hub and runs them once the model is on a GPU.
    model = transformers.AutoModel.from_pretrained(
        name, dtype=torch.float32, trust_remote_code=False, local_files_only=local_files_only, use_kernels=False
    )
    return model, tokenizer


def _is_plain_bert(settings: Any) -> bool:
    found = [getattr(settings, name, None) for name in ("model_type", "hidden_act", "is_decoder")]
    return found == ["bert", "gelu", False]
