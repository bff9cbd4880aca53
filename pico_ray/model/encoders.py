"""Encoders: packed tokens in, a vector per token or per window out."""

import hashlib
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from pico_ray.batching.batch import Batch, Segments
from pico_ray.batching.examples import Windower
from pico_ray.config import Config
from pico_ray.errors import UserError
from pico_ray.model.layers import attend, dropout


class Encoder(nn.Module):
    """`frozen` is the part that never learns, so that its output can be cached. `forward` does the rest."""

    width: int
    has_frozen_part = False

    def frozen(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def frozen_identity(self) -> str:
        """A hash of all that decides what `frozen` returns."""
        raise NotImplementedError

    def learning(self, batch: Batch, states: Tensor | None, first_only: bool) -> Tensor:
        raise NotImplementedError

    def forward(self, batch: Batch, first_only: bool = False) -> Tensor:
        """A vector per token, or with `first_only` one per window: that of its [CLS]."""
        states = batch.states
        if self.has_frozen_part and states is None:
            with torch.no_grad():
                states = self.frozen(batch)
        return self.learning(batch, None if states is None else states.float(), first_only)


class StockEncoder(Encoder):
    """Any Hugging Face encoder, through its own padded forward pass."""

    def __init__(self, model: Any, config: Config) -> None:
        super().__init__()
        self.model, self.width = model, model.config.hidden_size
        self.dropout, self.attention_dropout = config.dropout, config.attention_dropout
        depth = model.config.num_hidden_layers
        self.first_learning_layer = 0 if config.trainable_layers == "all" else max(0, depth - config.trainable_layers)
        self.has_frozen_part = self.first_learning_layer == depth
        for name, module in model.named_modules():
            if isinstance(module, nn.Dropout):
                on_weights = name.endswith(("attention.self.dropout", "attention.dropout", "attn.dropout"))
                module.p = config.attention_dropout if on_weights else config.dropout
        if self.first_learning_layer:
            stacks = [m for m in model.modules() if isinstance(m, nn.ModuleList) and len(m) == depth]
            if not stacks and not self.has_frozen_part:
                raise UserError("This encoder has no stack of separate layers, so trainable_layers must be 0 or all.")
            model.requires_grad_(False)
            for stack in stacks:
                stack[self.first_learning_layer :].requires_grad_(True)
        if isinstance(getattr(model, "pooler", None), nn.Module):
            model.pooler.requires_grad_(False)

    def train(self, mode: bool = True) -> "StockEncoder":
        super().train(mode)
        for module in self.model.modules():
            learns = [parameter.requires_grad for parameter in module.parameters()]
            if learns and not any(learns):
                module.eval()
        return self

    def frozen_identity(self) -> str:
        settings = {k: v for k, v in self.model.config.to_dict().items() if k != "_name_or_path"}
        digest = hashlib.sha256(f"{self.first_learning_layer} {sorted(settings.items())}".encode())
        for name, parameter in self.model.named_parameters():
            # A pooler is never read, and is random where the checkpoint has none.
            if not parameter.requires_grad and not name.startswith("pooler."):
                digest.update(parameter.detach().cpu().contiguous().numpy().data)
        return digest.hexdigest()

    def frozen(self, batch: Batch) -> Tensor:
        lengths = batch.windows.lengths
        ids = pad_sequence(list(batch.ids.split(lengths)), True, self.model.config.pad_token_id or 0)
        mask = torch.arange(ids.shape[1], device=ids.device) < batch.windows.bounds.diff()[:, None]
        return self.model(input_ids=ids, attention_mask=mask.long()).last_hidden_state[mask]

    def learning(self, batch: Batch, states: Tensor | None, first_only: bool) -> Tensor:
        states = self.frozen(batch) if states is None else states
        return states[batch.windows.starts] if first_only else states


class PackedBert(StockEncoder):
    """The weights of a stock BERT, applied to a packed row."""

    def __init__(self, model: Any, config: Config) -> None:
        super().__init__(model, config)
        self.has_frozen_part = self.first_learning_layer > 0
        self.heads = model.config.num_attention_heads

    def frozen(self, batch: Batch) -> Tensor:
        states = self._embed(batch)
        for layer in self.model.encoder.layer[: self.first_learning_layer]:
            states = self._layer(layer, states, batch.windows, training=False, first_only=False)
        return states

    def learning(self, batch: Batch, states: Tensor | None, first_only: bool) -> Tensor:
        if states is None:
            states = dropout(self._embed(batch), self.dropout, self.training)
        layers = self.model.encoder.layer[self.first_learning_layer :]
        for layer in layers:
            states = self._layer(layer, states, batch.windows, self.training, first_only and layer is layers[-1])
        return states[batch.windows.starts] if first_only and not layers else states

    def _embed(self, batch: Batch) -> Tensor:
        tables = self.model.embeddings
        states = tables.word_embeddings(batch.ids) + tables.position_embeddings(batch.windows.positions)
        return tables.LayerNorm(states + tables.token_type_embeddings(batch.ids.new_zeros(1)))

    def _layer(self, layer: Any, states: Tensor, windows: Segments, training: bool, first_only: bool) -> Tensor:
        attention, rate = layer.attention.self, self.attention_dropout * training
        if not states.is_cuda and torch.is_autocast_enabled("cpu"):
            states = states.bfloat16()  # On a CPU, mixing it with fp32 costs a conversion at every operation.
        if first_only:
            mixed, states = self._attend_from_first(attention, states, windows, rate), states[windows.starts]
        else:
            projections = (attention.query, attention.key, attention.value)
            query, key, value = (project(states).unflatten(1, (self.heads, -1)) for project in projections)
            mixed = attend(query, key, value, windows, rate)

        def add_and_norm(block: Any, update: Tensor, residual: Tensor) -> Tensor:
            return block.LayerNorm(residual + dropout(block.dense(update), self.dropout, training))

        states = add_and_norm(layer.attention.output, mixed.flatten(1), states)
        return add_and_norm(layer.output, layer.intermediate(states), states)

    def _attend_from_first(self, attention: Any, states: Tensor, windows: Segments, rate: float) -> Tensor:
        query = attention.query(states[windows.starts]).unflatten(1, (self.heads, -1))
        key, value = (project(states).unflatten(1, (self.heads, -1)) for project in (attention.key, attention.value))
        scores = (query.index_select(0, windows.owners) * key).sum(2, dtype=torch.float32) * query.shape[2] ** -0.5
        peaks = torch.segment_reduce(scores.detach(), "max", offsets=windows.bounds, unsafe=True)
        weights = (scores - peaks[windows.owners]).exp()
        totals = torch.zeros_like(peaks).index_add(0, windows.owners, weights)
        weighted = F.dropout(weights, rate)[:, :, None] * value
        return weighted.new_zeros(query.shape).index_add(0, windows.owners, weighted) / totals[:, :, None]


class Cnn(Encoder):
    """The paper's baseline. It has only a vector per window."""

    def __init__(self, vocabulary_size: int, filters: int = 1024) -> None:
        super().__init__()
        self.embeddings = nn.Embedding(vocabulary_size, 200)
        nn.init.normal_(self.embeddings.weight, std=0.1)
        self.convolutions = nn.ModuleList(nn.Linear(200 * size, filters) for size in (1, 3, 5))
        self.width = 3 * filters

    def learning(self, batch: Batch, states: Tensor | None, first_only: bool) -> Tensor:
        windows = batch.windows
        owners = F.pad(windows.owners, (2, 2), value=-1).unfold(0, 5, 1)
        # [tokens, 5, width]: each token with two neighbours a side, which are zero beyond its own window.
        spans = F.pad(self.embeddings(batch.ids), (0, 0, 2, 2)).unfold(0, 5, 1).mT
        spans = spans * (owners == windows.owners[:, None])[:, :, None]
        maps = [layer(spans[:, 2 - reach : 3 + reach].flatten(1)) for reach, layer in enumerate(self.convolutions)]
        return torch.stack([part.max(0).values for part in torch.cat(maps, 1).split(windows.lengths)]).relu()


def load_encoder(name: str, config: Config) -> tuple[Encoder, Any, Windower]:
    """The encoder called `name`, its tokeniser, and the windower for both."""
    transformers.logging.disable_progress_bar()
    if not Path(name).is_dir() and (Path(name).is_absolute() or name.startswith(".") or Path(name).exists()):
        raise UserError(f"The encoder {name} is not a folder.")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        if config.head == "cnn":
            return Cnn(len(tokenizer)), tokenizer, Windower(tokenizer, config.window)
        model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    except (OSError, ValueError) as error:
        raise UserError(f"The encoder {name} cannot be loaded: {str(error).splitlines()[0]}") from None
    # RoBERTa and its kin number their positions from just above the padding id.
    reserved = getattr(getattr(model, "embeddings", None), "padding_idx", -1) + 1
    window = min(config.window, getattr(model.config, "max_position_embeddings", config.window + reserved) - reserved)
    plain_bert = model.config.model_type == "bert" and not model.config.is_decoder
    return (PackedBert if plain_bert else StockEncoder)(model, config), tokenizer, Windower(tokenizer, window)
