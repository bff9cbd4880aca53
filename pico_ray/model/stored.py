"""A tagger's plain BERT and its tokeniser, opened without transformers, whose import takes longer than the rest."""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch import nn

_CONFIG, _WEIGHTS, _TOKENIZER = "config.json", "model.safetensors", "tokenizer.json"


class BertSettings(SimpleNamespace):
    def to_dict(self) -> dict[str, Any]:
        return vars(self)


def stored_settings(folder: Path) -> BertSettings | None:
    """The encoder's settings, if it is stored in the files that this module reads."""
    if all((folder / name).is_file() for name in (_CONFIG, _WEIGHTS, _TOKENIZER)):
        return BertSettings(**json.loads((folder / _CONFIG).read_bytes()))
    return None


class StoredBert(nn.Module):
    """The weights of transformers' BertModel under the same names, with no forward pass."""

    def __init__(self, folder: Path, settings: BertSettings) -> None:
        super().__init__()
        self.config, tensors = settings, load_file(folder / _WEIGHTS)
        for name, shape in _shapes(settings).items():
            if name not in tensors or tensors[name].shape != shape:
                raise ValueError(f"{_WEIGHTS} has no {name} of the shape that {_CONFIG} gives")
        self.encoder = nn.Module()
        self.encoder.layer = nn.ModuleList(nn.Module() for _ in range(settings.num_hidden_layers))
        for name in sorted(tensors):
            *path, last = name.split(".")
            module: nn.Module = self
            for part in path:
                if not hasattr(module, part):
                    module.add_module(part, nn.Module())
                module = module.get_submodule(part)
            module.register_parameter(last, nn.Parameter(tensors[name].float()))

    def save_pretrained(self, folder: Path) -> None:
        (folder / _CONFIG).write_text(json.dumps(self.config.to_dict(), indent=2), encoding="utf-8")
        save_file(self.state_dict(), folder / _WEIGHTS, {"format": "pt"})


def _shapes(settings: BertSettings) -> dict[str, tuple[int, ...]]:
    width, inner = settings.hidden_size, settings.intermediate_size
    tables = {
        "word": settings.vocab_size,
        "position": settings.max_position_embeddings,
        "token_type": settings.type_vocab_size,
    }
    layer: dict[str, tuple[int, ...]] = {
        **{f"attention.{name}": (width, width) for name in ("self.query", "self.key", "self.value", "output.dense")},
        **{"attention.output.LayerNorm": (width,), "output.LayerNorm": (width,)},
        **{"intermediate.dense": (inner, width), "output.dense": (width, inner)},
    }
    biased = {f"encoder.layer.{n}.{name}": layer[name] for n in range(settings.num_hidden_layers) for name in layer}
    biased["embeddings.LayerNorm"] = (width,)
    return {
        **{f"embeddings.{name}_embeddings.weight": (rows, width) for name, rows in tables.items()},
        **{f"{name}.weight": shape for name, shape in biased.items()},
        **{f"{name}.bias": shape[:1] for name, shape in biased.items()},
    }


class StoredTokenizer:
    def __init__(self, folder: Path) -> None:
        self._files = {path.name: path.read_bytes() for path in folder.glob("tokenizer*.json")}
        self.backend_tokenizer = Tokenizer.from_buffer(self._files[_TOKENIZER])

    def save_pretrained(self, folder: Path) -> None:
        for name, content in self._files.items():
            (folder / name).write_bytes(content)
