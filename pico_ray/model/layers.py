"""The two operations that stock torch does slowly here: dropout, and attention over a packed row."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from pico_ray.batching.batch import Segments


def dropout(values: Tensor, rate: float, training: bool) -> Tensor:
    if not training or not rate or values.is_cuda:
        return F.dropout(values, rate, training)
    # Torch's CPU generator is serial, so each 64-bit draw is made to serve four values.
    draws = torch.empty(values.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
    keep = draws.view(torch.int16)[: values.numel()].view(values.shape) >= int(rate * 2**16) - 2**15
    return values * keep.to(values.dtype) * (1 / (1 - rate))


def attend(query: Tensor, key: Tensor, value: Tensor, windows: Segments, dropout_rate: float) -> Tensor:
    """Self-attention within each window. All tensors are [tokens, heads, width]."""
    if query.is_cuda and query.dtype == torch.bfloat16 and not dropout_rate and query.shape[2] % 8 == 0:
        longest = max(windows.lengths)
        return varlen_attn(query, key, value, windows.bounds, windows.bounds, longest, longest)  # type: ignore[return-value]
    # Neighbours of equal length go in one call, which matters for thousands of short label names.
    runs = [(length, len(list(run))) for length, run in itertools.groupby(windows.lengths)]
    parts = zip(
        *(tensor.split([length * count for length, count in runs]) for tensor in (query, key, value)), strict=True
    )
    outputs = []
    for (length, count), part in zip(runs, parts, strict=True):
        q, k, v = (tensor.unflatten(0, (count, length)).transpose(1, 2) for tensor in part)
        if q.dtype == torch.bfloat16 and q.requires_grad and not q.is_cuda and not dropout_rate:
            # In bf16 on a CPU, two plain products train faster than the fused kernel.
            output = ((q * q.shape[3] ** -0.5) @ k.mT).softmax(3) @ v
        else:
            output = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout_rate)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)
