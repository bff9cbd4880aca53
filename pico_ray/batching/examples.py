"""Tokenised texts, and the packed batches that the network reads."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer
from torch import Tensor

NO_FOLD = -1


@dataclass(slots=True)
class Example:
    ids: NDArray[np.int32]
    """The tokens of all its windows, each window with its own [CLS] and [SEP]."""
    lengths: list[int]
    """Tokens per window."""
    labels: list[int] = field(default_factory=list)
    """The outputs that should be positive."""
    aspects: Sequence[str] = ()
    """The aspects that count in the loss."""
    fold: int = NO_FOLD
    """The member of the head that must not learn from it."""
    offsets: NDArray[np.int32] | None = None
    """Each token's range of characters, where evidence is wanted."""
    states: NDArray[np.float16] | None = None
    """The frozen layers' output, where it is cached."""


class Windower:
    """Tokenises texts into windows of even length, so that no word is lost and no window is a mere scrap."""

    def __init__(self, tokenizer: Any, window: int) -> None:
        self._tokenizer = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        probe = self._tokenizer.encode("a")
        own = [place for place, special in enumerate(probe.special_tokens_mask) if not special]
        self._before, self._after = probe.ids[: own[0]], probe.ids[own[-1] + 1 :]
        self._room = window - len(self._before) - len(self._after)

    def __call__(self, texts: Sequence[str], offsets: bool = False) -> list[Example]:
        # "[SEP]" in a user's text is text. Pickling drops this flag, so it is set on each call.
        self._tokenizer.encode_special_tokens = True
        encode = self._tokenizer.encode_batch if offsets else self._tokenizer.encode_batch_fast
        return [
            self._example(encoding, offsets)
            for start in range(0, len(texts), 1024)
            for encoding in encode(list(texts[start : start + 1024]), add_special_tokens=False)
        ]

    def _example(self, encoding: Any, offsets: bool) -> Example:
        windows = max(1, -(-len(encoding) // self._room))
        cuts = list(itertools.pairwise(len(encoding) * number // windows for number in range(windows + 1)))

        def framed(items: list[Any], before: list[Any], after: list[Any]) -> NDArray[np.int32]:
            return np.array([item for a, b in cuts for item in before + items[a:b] + after], np.int32)

        lengths = [b - a + len(self._before) + len(self._after) for a, b in cuts]
        example = Example(framed(encoding.ids, self._before, self._after), lengths)
        if offsets:
            example.offsets = framed(encoding.offsets, [(0, 0)] * len(self._before), [(0, 0)] * len(self._after))
        return example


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
