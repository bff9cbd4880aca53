"""Concept heads. Each turns the encoder's vectors into logits of [members, records, outputs]."""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pico_ray.model.batch import Batch
from pico_ray.model.layers import dropout

if TYPE_CHECKING:
    from pico_ray.config import Config


def add_noise(vectors: Tensor, fraction: float) -> Tensor:
    """Move each vector in a Gaussian direction, by `fraction` of its own length."""
    if not fraction:
        return vectors
    direction = F.normalize(torch.randn_like(vectors), dim=-1)
    return vectors + fraction * vectors.norm(dim=-1, keepdim=True).detach() * direction


class Head(nn.Module):
    """It is made from the encoder's width, the number of outputs of each aspect, and the config."""

    first_only: bool
    """It reads a vector per window, that of [CLS], and not one per token."""
    adam_epsilon = 1e-8
    bias: Tensor
    """[members, 1, outputs], which training starts at each label's prior."""


class PaperHead(Head):
    """The paper's model, with one hidden layer for all aspects, and its baselines."""

    first_only = True

    def __init__(self, width: int, sizes: list[int], config: Config) -> None:
        super().__init__()
        hidden = 768 if config.head == "cnn" else width
        self.dropout = config.dropout
        # Tanh is what BERT puts here. All [CLS] vectors are much alike at first, so ReLU units die together.
        self.activation = nn.ReLU() if config.head == "cnn" else nn.Tanh()
        self.norm = nn.LayerNorm(width) if config.head == "paper" or config.noise_fraction else nn.Identity()
        hidden_layers = len(sizes) if config.head == "dense" else 1
        self.hidden = nn.ModuleList(nn.Linear(width, hidden) for _ in range(hidden_layers))
        self.outputs = nn.ModuleList(nn.Linear(hidden, size, bias=False) for size in sizes)
        self.bias = nn.Parameter(torch.zeros(1, 1, sum(sizes)))

    def forward(self, states: Tensor, batch: Batch, noise: float) -> Tensor:
        vectors = self.norm(add_noise(batch.windows_by_record.mean(states), noise))
        vectors = dropout(vectors, self.dropout, self.training)
        hidden = [dropout(self.activation(layer(vectors)), self.dropout, self.training) for layer in self.hidden]
        logits = [output(hidden[number % len(hidden)]) for number, output in enumerate(self.outputs)]
        return torch.cat(logits, 1) + self.bias


class LabelHead(Head):
    """Pools the tokens with attention per aspect, and compares the result with each label's encoded name.

    Its members are independent copies that train together, each with one fold of the records held out.
    """

    first_only = False
    # Far above the gradient of a label that is absent from a batch. Adam would otherwise scale that gradient up,
    # and drive a rare label's vector away from its name.
    adam_epsilon = 1e-2
    names: Tensor

    def __init__(self, width: int, sizes: list[int], config: Config) -> None:
        super().__init__()
        members = config.members
        self.sizes, self.dropout, pools, hidden = sizes, config.dropout, members * len(sizes), 256
        self.register_buffer("names", torch.zeros(sum(sizes), width))
        self.attention = nn.Parameter(torch.zeros(width, pools))
        self.position = nn.Parameter(torch.zeros(pools))
        self.gain = nn.Parameter(torch.zeros(pools, 1, width))
        self.expand = nn.Parameter(torch.randn(pools, width, hidden) * width**-0.5)
        self.shrink = nn.Parameter(torch.zeros(pools, hidden, width))
        self.sharpness = nn.Parameter(torch.zeros(pools, 1, 1))
        self.residuals = nn.ParameterList(torch.zeros(members, size, width) for size in sizes)
        self.bias = nn.Parameter(torch.zeros(members, 1, sum(sizes)))

    def set_names(self, vectors: Tensor) -> None:
        """Take each output's encoded name, less what all names of its aspect have in common."""
        self.names = torch.cat([part - part.mean(0) for part in vectors.split(self.sizes)])

    def attention_scores(self, states: Tensor, batch: Batch) -> Tensor:
        """[tokens, members * aspects], before the softmax."""
        places = batch.tokens_by_record.positions.log1p()[:, None]
        # Tokens differ in number from batch to batch, and oneDNN would keep a bf16 kernel for each number.
        with torch.autocast("cpu", enabled=False):
            return (states @ self.attention + 5 * self.position * places).clamp(-40, 40)

    def forward(self, states: Tensor, batch: Batch, noise: float) -> Tensor:
        width = states.shape[1]
        pooled = batch.tokens_by_record.mean(states, self.attention_scores(states, batch).exp())
        pooled = dropout(F.layer_norm(add_noise(pooled, noise), (width,)), self.dropout, self.training)
        hidden = dropout(F.gelu(pooled @ self.expand), self.dropout, self.training)
        # The constants set how fast each part learns, and where the logits' scale starts.
        vectors = (pooled * (1 + self.gain) + 0.3 * hidden @ self.shrink) * (3 * self.sharpness).exp() * 10 / width**0.5
        by_aspect = vectors.unflatten(0, (-1, len(self.sizes))).unbind(1)
        parts = zip(by_aspect, self.names.split(self.sizes), self.residuals, strict=True)
        logits = [vector.contiguous() @ names.T + (residual @ vector.mT).mT for vector, names, residual in parts]
        return torch.cat(logits, 2) + self.bias


HEADS: dict[str, type[Head]] = {"label": LabelHead, "paper": PaperHead, "dense": PaperHead, "cnn": PaperHead}
"""By the setting `head`."""
