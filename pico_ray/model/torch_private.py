"""All that is used of torch beyond its public interface."""

from datetime import timedelta

import torch
from torch import Tensor


def pack_int8(weight: Tensor) -> Tensor:
    """An int8 matrix, in the layout that `int8_product` takes."""
    return torch.ops.onednn.qlinear_prepack(weight, None)


def quantise_rows(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """In one pass: the rows as bytes, and each row's step and least value as a column."""
    packed = torch.ops.quantized.embedding_bag_byte_prepack(rows.float())
    steps, least = packed[:, -8:].contiguous().view(torch.float32).split(1, 1)
    return packed[:, :-8], steps, least


def int8_product(rows: Tensor, weight: Tensor, scales: Tensor, zero_points: Tensor) -> Tensor:
    """Rows of bytes times a packed matrix, in fp32, with no bias or activation."""
    return torch.ops.onednn.qlinear_pointwise(
        rows, 1.0, 0, weight, scales, zero_points, None, 1.0, 0, torch.float32, "none", [], ""
    )


def flash_attention(projected: Tensor, bounds: Tensor, longest: int, dropout_rate: float) -> Tensor:
    """A kernel behind scaled_dot_product_attention, called as torch's nested tensors call it."""
    extent = (bounds, bounds, longest, longest)
    return torch.ops.aten._flash_attention_forward(*projected.unbind(1), *extent, dropout_rate, False, False)[0]


def efficient_attention(projected: Tensor, bounds: Tensor, longest: int) -> Tensor:
    """The kernel for fp32 and for older GPUs."""
    extent, unmasked = (bounds, bounds, longest, longest), 0
    outputs = torch.ops.aten._efficient_attention_forward(
        *projected[None].unbind(2), None, *extent, 0.0, unmasked, projected.requires_grad
    )
    return outputs[0].squeeze(0)


def mark_rows_dynamic(rows: Tensor) -> None:
    """So that one compiled graph serves any number of them."""
    torch._dynamo.maybe_mark_dynamic(rows, 0)


def compile_error() -> type[Exception]:
    """A function, because importing the compiler takes a second."""
    return torch._dynamo.exc.TorchDynamoException


def guard_next_update(optimizer: torch.optim.Optimizer, skip: Tensor, loss_scale: Tensor | None) -> None:
    """A fused optimiser reads these on the device, as it does for torch's GradScaler."""
    vars(optimizer).update(found_inf=skip.float(), grad_scale=loss_scale)


def set_default_group_timeout(timeout: timedelta) -> None:
    c10d = torch.distributed.distributed_c10d
    c10d.default_pg_timeout = c10d.default_pg_nccl_timeout = timeout
