"""The packed batches that the network reads."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pico_ray.data.tokens import Example
from pico_ray.runtime.iterators import groups_within


def on_device(values: NDArray[Any], device: torch.device) -> Tensor:
    """A copy from pageable memory would make the host wait for all that a GPU has queued."""
    tensor = torch.from_numpy(values)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class Segments:
    """How a packed row divides into consecutive parts, such as windows or records. Each tensor is made when read."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.lengths, self.longest, self._device = lengths, max(lengths), device
        self._bounds = np.cumsum([0, *lengths])

    @cached_property
    def bounds(self) -> Tensor:
        return on_device(self._bounds.astype(np.int32), self._device)

    @cached_property
    def starts(self) -> Tensor:
        return on_device(self._bounds[:-1], self._device)

    @cached_property
    def owners(self) -> Tensor:
        return on_device(np.arange(len(self.lengths)).repeat(self.lengths), self._device)

    @cached_property
    def positions(self) -> Tensor:
        return on_device(np.arange(self._bounds[-1]) - self._bounds[:-1].repeat(self.lengths), self._device)

    def mean(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        """The mean row of each part: [parts, width], or [columns, parts, width] with weights of [rows, columns]."""
        if weights is None:
            return self.mean(rows, torch.ones(len(rows), 1, device=rows.device))[0]
        count, columns = weights.shape
        totals = weights.new_zeros(len(self.lengths), columns).index_add(0, self.owners, weights)
        shares = (weights / totals.index_select(0, self.owners)).T.flatten()
        indices = torch.arange(count, device=rows.device).repeat(columns)
        starts = (self.starts + count * torch.arange(columns, device=rows.device)[:, None]).flatten()
        sums = torch.nn.functional.embedding_bag(indices, rows.float(), starts, mode="sum", per_sample_weights=shares)
        return sums.view(columns, len(self.lengths), -1)


class Batch:
    """Examples end to end in one row, without padding."""

    def __init__(self, examples: Sequence[Example], device: torch.device) -> None:
        self.examples, self.device = examples, device
        self.ids = on_device(np.concatenate([e.ids for e in examples], dtype=np.int64), device)
        self.windows = Segments([length for e in examples for length in e.lengths], device)
        self.tokens_by_record = Segments([len(e.ids) for e in examples], device)
        self.windows_by_record = Segments([len(e.lengths) for e in examples], device)
        self.folds = on_device(np.array([e.fold for e in examples]), device)
        cached = [e.states for e in examples if e.states is not None]
        self.states = on_device(np.concatenate(cached), device) if len(cached) == len(examples) else None

    def positives(self, outputs: int) -> tuple[Tensor, Tensor]:
        """The record of each label that should be positive, and its place among [records * outputs]."""
        places = np.array(
            [row * outputs + label for row, e in enumerate(self.examples) for label in e.labels], np.int64
        )
        return on_device(places // outputs, self.device), on_device(places, self.device)

    def annotated(self, aspects: Iterable[str]) -> Tensor:
        """[records, aspects]: which of them count."""
        return on_device(np.array([[a in e.aspects for a in aspects] for e in self.examples], bool), self.device)


def inference_batches(examples: Iterable[Example], device: torch.device) -> Iterator[Batch]:
    """Batches in the given order, of a size that suits the device."""
    return (Batch(run, device) for run in groups_within(token_budget(device), examples, lambda e: len(e.ids)))


def token_budget(device: torch.device) -> int:
    return 2048 if device.type == "cpu" else 65536
