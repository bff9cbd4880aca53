"""The packed batches that the network reads."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from pico_ray.batching.examples import Example


class Segments:
    """How a packed row divides into consecutive parts, such as windows or records."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.lengths = lengths
        bounds = np.cumsum([0, *lengths])
        owners = np.repeat(np.arange(len(lengths)), lengths)
        self.bounds = torch.as_tensor(bounds, dtype=torch.int32, device=device)
        self.starts = self.bounds[:-1].long()
        self.owners = torch.as_tensor(owners, device=device)
        self.positions = torch.as_tensor(np.arange(bounds[-1]) - bounds[owners], device=device)

    def mean(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        """The mean row of each part: [parts, width], or [columns, parts, width] with weights of [rows, columns]."""
        if weights is None:
            return self.mean(rows, torch.ones(len(rows), 1, device=rows.device))[0]
        count, columns = weights.shape
        totals = weights.new_zeros(len(self.lengths), columns).index_add(0, self.owners, weights)
        shares = (weights / totals[self.owners]).T.flatten()
        indices = torch.arange(count, device=rows.device).repeat(columns)
        starts = (self.starts + count * torch.arange(columns, device=rows.device)[:, None]).flatten()
        sums = torch.nn.functional.embedding_bag(indices, rows.float(), starts, mode="sum", per_sample_weights=shares)
        return sums.view(columns, len(self.lengths), -1)


class Batch:
    """Examples end to end in one row, without padding."""

    def __init__(self, examples: Sequence[Example], device: torch.device) -> None:
        self.examples, self.device = examples, device
        self.ids = torch.as_tensor(np.concatenate([e.ids for e in examples]), dtype=torch.long, device=device)
        self.windows = Segments([length for e in examples for length in e.lengths], device)
        self.tokens_by_record = Segments([len(e.ids) for e in examples], device)
        self.windows_by_record = Segments([len(e.lengths) for e in examples], device)
        self.folds = torch.tensor([e.fold for e in examples], device=device)
        cached = [e.states for e in examples if e.states is not None]
        self.states = torch.as_tensor(np.concatenate(cached), device=device) if len(cached) == len(examples) else None

    def targets(self, outputs: int) -> Tensor:
        places = [row * outputs + label for row, e in enumerate(self.examples) for label in e.labels]
        targets = torch.zeros(len(self.examples) * outputs, device=self.device)
        return targets.index_fill_(0, torch.tensor(places, dtype=torch.long, device=self.device), 1).view(-1, outputs)

    def annotated(self, aspects: Iterable[str]) -> Tensor:
        """[records, aspects]: which of them count."""
        return torch.tensor([[a in e.aspects for a in aspects] for e in self.examples], device=self.device)


def inference_batches(examples: Iterable[Example], device: torch.device) -> Iterator[Batch]:
    """Batches in the given order, of a size in tokens that suits the device."""
    budget = 4096 if device.type == "cpu" else 65536
    group: list[Example] = []
    tokens = 0
    for example in examples:
        if group and tokens + len(example.ids) > budget:
            yield Batch(group, device)
            group, tokens = [], 0
        group.append(example)
        tokens += len(example.ids)
    if group:
        yield Batch(group, device)
