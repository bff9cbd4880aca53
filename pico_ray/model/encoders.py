"""Encoders: packed tokens in, a vector per token or per window out."""

import functools
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pico_ray.errors import UserError
from pico_ray.model.batch import Batch, Segments
from pico_ray.model.int8 import Int8Linear, int8_pays
from pico_ray.model.layers import Layer, Norm, after_attention, attend, attend_from_first, compiled, dropout
from pico_ray.runtime.hashing import fingerprint
from pico_ray.runtime.iterators import groups_within

if TYPE_CHECKING:
    from pico_ray.config import Config

_CACHED_TOKENS = 768
"""Tokens that go through the frozen layers together on a CPU: few enough to stay in its cache."""
_ROUNDING = threading.Lock()


class Encoder(nn.Module):
    """`frozen` is the part that never learns, so that its output can be cached. `forward` does the rest."""

    width: int
    has_frozen_part = False
    with_lower = False
    """Follow each token's vector with the mean of those from the lower two thirds of the layers."""

    def token_vectors(self) -> Tensor:
        """The embedding table, with a row per word piece."""
        raise NotImplementedError

    def frozen(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def frozen_identity(self) -> str:
        """A hash of all that decides what `frozen` returns."""
        raise NotImplementedError

    def learning(self, batch: Batch, states: Tensor | None, first_only: bool) -> Tensor:
        raise NotImplementedError

    def freeze(self) -> None:
        """Make all of it the frozen part, which is the quicker to run."""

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
        self.has_frozen_part, self.lower_layers = self.first_learning_layer == depth, max(1, 2 * depth // 3)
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

    def token_vectors(self) -> Tensor:
        return self.model.get_input_embeddings().weight

    def freeze(self) -> None:
        self.model.requires_grad_(False).eval()
        self.first_learning_layer, self.has_frozen_part = self.model.config.num_hidden_layers, True

    def train(self, mode: bool = True) -> StockEncoder:
        super().train(mode)
        for module in self.model.modules():
            learns = [parameter.requires_grad for parameter in module.parameters()]
            if learns and not any(learns):
                module.eval()
        return self

    def frozen_identity(self) -> str:
        settings = {k: v for k, v in self.model.config.to_dict().items() if k != "_name_or_path"}
        # A pooler is never read, and is random where the checkpoint has none.
        parameters = self.model.named_parameters()
        frozen = (p for name, p in parameters if not p.requires_grad and not name.startswith("pooler."))
        header = f"{self.first_learning_layer} {self.with_lower} {sorted(settings.items())}".encode()
        return fingerprint([header, *(p.detach().cpu().contiguous().numpy().data for p in frozen)], 64)

    def frozen(self, batch: Batch) -> Tensor:
        windows = batch.windows
        mask = torch.arange(windows.longest, device=batch.device) < windows.bounds.diff()[:, None]
        # Indices, because picking by a mask makes the host wait for a GPU.
        places = windows.owners * windows.longest + windows.positions
        ids = batch.ids.new_full((mask.numel(),), self.model.config.pad_token_id or 0).index_copy_(0, places, batch.ids)
        output = self.model(
            input_ids=ids.view(mask.shape), attention_mask=mask.long(), output_hidden_states=self.with_lower
        )
        states = output.last_hidden_state
        if self.with_lower:
            states = torch.cat([states, torch.stack(output.hidden_states[1 : 1 + self.lower_layers]).mean(0)], 2)
        return states.flatten(0, 1).index_select(0, places)

    def learning(self, batch: Batch, states: Tensor | None, first_only: bool) -> Tensor:
        states = self.frozen(batch) if states is None else states
        return states.index_select(0, batch.windows.starts) if first_only else states


class PackedBert(StockEncoder):
    """The weights of a stock BERT, applied to a packed row. On a CPU, frozen layers multiply in eight bits."""

    def __init__(self, model: Any, config: Config) -> None:
        super().__init__(model, config)
        self.has_frozen_part = self.first_learning_layer > 0
        self.heads, self.epsilon = model.config.num_attention_heads, model.config.layer_norm_eps
        self.precision = config.precision
        self._rounded: list[Layer] = []

    def __getstate__(self) -> dict[str, Any]:
        # oneDNN's packed weights cannot be copied.
        return super().__getstate__() | {"_rounded": []}

    def token_vectors(self) -> Tensor:
        return self.model.embeddings.word_embeddings.weight

    @property
    def int8(self) -> bool:
        return self.precision == "auto" and int8_pays(self.width, self.model.embeddings.LayerNorm.weight.device)

    def frozen_identity(self) -> str:
        return f"{super().frozen_identity()} {self.int8}"

    def frozen(self, batch: Batch) -> Tensor:
        stock = list(self.model.encoder.layer)[: self.first_learning_layer]
        if self.int8:
            with _ROUNDING:
                self._rounded += [Layer.of(layer, self.epsilon, Int8Linear) for layer in stock[len(self._rounded) :]]
            layers, states = self._rounded, self._embed(batch)
        else:
            layers, states = [Layer.of(layer, self.epsilon) for layer in stock], _lowered(self._embed(batch))
        pieces = [batch.windows]
        if states.is_cpu:
            pieces = [Segments(run, batch.device) for run in groups_within(_CACHED_TOKENS, batch.windows.lengths, int)]
        parts = zip(states.split([sum(piece.lengths) for piece in pieces]), pieces, strict=True)
        return torch.cat([self._through(enumerate(layers), rows, windows, False, False) for rows, windows in parts])

    def learning(self, batch: Batch, states: Tensor | None, first_only: bool) -> Tensor:
        if states is None:
            states = dropout(self._embed(batch), self.dropout, self.training)
        stock = list(enumerate(self.model.encoder.layer))[self.first_learning_layer :]
        if not stock:
            return super().learning(batch, states, first_only)
        layers = ((number, Layer.of(layer, self.epsilon)) for number, layer in stock)
        return self._through(layers, _lowered(states), batch.windows, self.training, first_only)

    def _through(
        self, layers: Iterable[tuple[int, Layer]], states: Tensor, windows: Segments, training: bool, first_only: bool
    ) -> Tensor:
        """Apply numbered layers. Above a frozen part, `states` brings that part's share of the lower layers' mean."""
        lower: list[Tensor] = []
        if states.shape[1] > self.width:
            states, *lower = states.split(self.width, 1)
        for number, layer in layers:
            last = number == self.model.config.num_hidden_layers - 1
            states = self._layer(layer, states.contiguous(), windows, training, first_only and last)
            if self.with_lower and number < self.lower_layers:
                lower.append(states / self.lower_layers)
        return torch.cat([states, functools.reduce(torch.add, lower)], 1) if lower else states

    def _embed(self, batch: Batch) -> Tensor:
        tables = self.model.embeddings
        places = tables.position_embeddings.weight + tables.token_type_embeddings.weight[0]
        states = F.embedding(batch.ids, tables.word_embeddings.weight) + F.embedding(batch.windows.positions, places)
        return Norm(tables.LayerNorm.weight, tables.LayerNorm.bias, self.epsilon)(states)

    def _layer(self, layer: Layer, states: Tensor, windows: Segments, training: bool, first_only: bool) -> Tensor:
        projected = layer.project(states).unflatten(1, (3, self.heads, -1))
        dropout_rate, attention_rate = (self.dropout, self.attention_dropout) if training else (0.0, 0.0)
        if first_only:
            mixed = attend_from_first(projected, windows, attention_rate)
            states = states.index_select(0, windows.starts)
        else:
            mixed = attend(projected, windows, attention_rate)
        finish = compiled() if training and states.is_cuda and not first_only else after_attention
        return finish(layer, mixed.flatten(1), states, dropout_rate)


def _lowered(states: Tensor) -> Tensor:
    """On a CPU, mixing bf16 with fp32 costs a conversion at every operation."""
    return states.bfloat16() if states.is_cpu and torch.is_autocast_enabled("cpu") else states


class Cnn(Encoder):
    """The paper's baseline. It has only a vector per window."""

    def __init__(self, vocabulary_size: int, filters: int = 1024) -> None:
        super().__init__()
        self.embeddings = nn.Embedding(vocabulary_size, 200)
        nn.init.normal_(self.embeddings.weight, std=0.1)
        self.convolutions = nn.ModuleList(nn.Linear(200 * size, filters) for size in (1, 3, 5))
        self.width = 3 * filters

    def token_vectors(self) -> Tensor:
        return self.embeddings.weight

    def learning(self, batch: Batch, states: Tensor | None, first_only: bool) -> Tensor:
        windows = batch.windows
        owners = F.pad(windows.owners, (2, 2), value=-1).unfold(0, 5, 1)
        # [tokens, 5, width]: each token with two neighbours a side, which are zero beyond its own window.
        spans = F.pad(self.embeddings(batch.ids), (0, 0, 2, 2)).unfold(0, 5, 1).mT
        spans = spans * (owners == windows.owners[:, None])[:, :, None]
        maps = [layer(spans[:, 2 - radius : 3 + radius].flatten(1)) for radius, layer in enumerate(self.convolutions)]
        return torch.stack([part.max(0).values for part in torch.cat(maps, 1).split(windows.lengths)]).relu()
