"""A BERT layer over a packed row, and the two operations that stock torch does slowly: dropout and attention."""

import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pico_ray.model.batch import Segments
from pico_ray.model.torch_private import compile_error, efficient_attention, flash_attention, mark_rows_dynamic


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor

    def __call__(self, rows: Tensor) -> Tensor:
        return F.linear(rows, self.weight, self.bias)


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor
    epsilon: float

    def __call__(self, rows: Tensor) -> Tensor:
        return F.layer_norm(rows, self.weight.shape, self.weight, self.bias, self.epsilon)


class Layer(NamedTuple):
    """The parts of one layer, apart from its modules so that int8 products can stand in and one graph serves all."""

    project: Callable[[Tensor], Tensor]
    """Gives query, key and value in one product."""
    merge: Callable[[Tensor], Tensor]
    first_norm: Norm
    expand: Callable[[Tensor], Tensor]
    shrink: Callable[[Tensor], Tensor]
    second_norm: Norm

    @staticmethod
    def of(stock: Any, epsilon: float, linear: Callable[[Tensor, Tensor], Any] = Linear) -> Layer:
        """From a layer that is laid out as transformers' BertLayer."""
        own, merge, shrink = stock.attention.self, stock.attention.output, stock.output
        parts = (own.query, own.key, own.value)
        return Layer(
            linear(torch.cat([part.weight for part in parts]), torch.cat([part.bias for part in parts])),
            linear(merge.dense.weight, merge.dense.bias),
            Norm(merge.LayerNorm.weight, merge.LayerNorm.bias, epsilon),
            linear(stock.intermediate.dense.weight, stock.intermediate.dense.bias),
            linear(shrink.dense.weight, shrink.dense.bias),
            Norm(shrink.LayerNorm.weight, shrink.LayerNorm.bias, epsilon),
        )


def after_attention(layer: Layer, mixed: Tensor, states: Tensor, dropout_rate: float) -> Tensor:
    """The rest of a layer, which treats each token by itself."""
    states = layer.first_norm(states + dropout(layer.merge(mixed), dropout_rate, True))
    return layer.second_norm(states + dropout(layer.shrink(F.gelu(layer.expand(states))), dropout_rate, True))


class Compiled:
    """`after_attention` as one graph for all layers and numbers of tokens, or as it is where nothing can compile."""

    def __init__(self, backend: Any = "inductor") -> None:
        self._run = torch.compile(after_attention, backend=backend)

    def __call__(self, layer: Layer, mixed: Tensor, states: Tensor, dropout_rate: float) -> Tensor:
        for rows in (mixed, states):
            mark_rows_dynamic(rows)
        try:
            return self._run(layer, mixed, states, dropout_rate)
        except compile_error() as error:
            warnings.warn(f"Training goes on without torch.compile: {str(error).splitlines()[0]}", stacklevel=1)
            self._run = after_attention
            return after_attention(layer, mixed, states, dropout_rate)


compiled = functools.cache(Compiled)


def dropout(values: Tensor, rate: float, training: bool) -> Tensor:
    if not training or not rate:
        return values
    if not values.is_cpu:
        return F.dropout(values, rate)
    # Torch's CPU generator is serial, so each 64-bit draw is made to serve four values.
    draws = torch.empty(values.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
    keep = draws.view(torch.int16)[: values.numel()].view(values.shape) >= int(rate * 2**16) - 2**15
    return values * keep.to(values.dtype).mul_(1 / (1 - rate))


def attend(projected: Tensor, windows: Segments, dropout_rate: float) -> Tensor:
    """Self-attention within each window: [tokens, 3, heads, width] to [tokens, heads, width]."""
    if not projected.is_cpu and projected.shape[3] % 8 == 0 and projected.shape[3] <= 128:
        if projected.dtype != torch.float32 and has_flash_attention(projected.device):
            return flash_attention(projected, windows.bounds, windows.longest, dropout_rate)
        if not dropout_rate:
            return efficient_attention(projected, windows.bounds, windows.longest)
    # Neighbours of equal length go in one call, which matters for thousands of short label names.
    runs = [(length, len(list(run))) for length, run in itertools.groupby(windows.lengths)]
    sizes = [length * count for length, count in runs]
    mixed = []
    for (length, count), *part in zip(runs, *(tensor.split(sizes) for tensor in projected.unbind(1)), strict=True):
        q, k, v = (tensor.unflatten(0, (count, length)).transpose(1, 2) for tensor in part)
        if q.dtype == torch.bfloat16 and q.requires_grad and q.is_cpu and not dropout_rate:
            # In bf16 on a CPU, two plain products train faster than the fused kernel.
            output = ((q * q.shape[3] ** -0.5) @ k.mT).softmax(3) @ v
        else:
            output = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout_rate)
        mixed.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(mixed)


def attend_from_first(projected: Tensor, windows: Segments, dropout_rate: float) -> Tensor:
    """As `attend`, but only for each window's first token."""
    query, key, value = projected.unbind(1)
    query = query.index_select(0, windows.starts)
    scores = (query.index_select(0, windows.owners) * key).sum(2, dtype=torch.float32) * query.shape[2] ** -0.5
    peaks = torch.segment_reduce(scores.detach(), "max", offsets=windows.bounds, unsafe=True)
    weights = (scores - peaks[windows.owners]).exp()
    totals = torch.zeros_like(peaks).index_add(0, windows.owners, weights)
    weighted = F.dropout(weights, dropout_rate)[:, :, None] * value
    return weighted.new_zeros(query.shape).index_add(0, windows.owners, weighted) / totals[:, :, None]


@functools.cache
def has_flash_attention(device: torch.device) -> bool:
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device)[0] >= 8
