"""The span head: a recurrent network over a text's words, so that it sees across the encoder's windows."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from pico_ray.data.word_features import SHAPES, Words
from pico_ray.model.batch import Batch, on_device
from pico_ray.model.layers import dropout
from pico_ray.records import PICO_ASPECTS

if TYPE_CHECKING:
    from pico_ray.config import Config

INSIDE, START, END = range(3)
"""Per word and aspect: it is in a span; a span starts with it; given that it is in a span, that span ends with it."""

_WIDTH = 192
_REPEATS, _PLACES = 8, 16
_STEPS = 64
"""An LSTM reads a multiple of this many words at a call. oneDNN keeps megabytes for each shape that it meets."""


class WordBatch:
    """The words of those examples of a batch that have any, end to end."""

    def __init__(self, batch: Batch) -> None:
        starts = np.cumsum([0, *batch.tokens_by_record.lengths])
        # A batch without words gets one that counts for nothing, so that every weight has a gradient on every worker.
        texts = [(e.words, start) for e, start in zip(batch.examples, starts, strict=False) if e.words is not None]
        self.sizes = [len(words.shapes) for words, _ in texts]
        texts = [text for text in texts if len(text[0].shapes)] or [(Words.unpacked(np.zeros(6, np.int32)), 0)]
        sizes = np.array([len(words.shapes) for words, _ in texts])
        offsets = sizes.cumsum() - sizes
        places = np.arange(sizes.sum()) - offsets.repeat(sizes)
        pieces = np.concatenate([words.pieces + start for words, start in texts], dtype=np.int64)
        firsts = np.concatenate([words.firsts for words, _ in texts]) + offsets.repeat(sizes)
        repeats = np.bincount(firsts)[firsts]
        traits = (
            np.concatenate([words.shapes for words, _ in texts]),
            SHAPES + np.minimum(1.5 * np.log2(repeats), _REPEATS - 1).astype(np.int64),
            SHAPES + _REPEATS + places * _PLACES // sizes.repeat(sizes),
        )
        counts = pieces[:, 1] - pieces[:, 0] + 1
        bags = counts.cumsum() - counts
        self.grids, cells = _lay_out(sizes, places)
        arrays = (
            np.arange(counts.sum()) + (pieces[:, 0] - bags).repeat(counts),
            bags,
            np.stack(traits, 1),
            firsts,
            repeats[:, None].astype(np.float32),
            cells,
        )
        self.tokens, self.bags, self.traits, self.firsts, self.repeats, self.cells = (
            on_device(array, batch.device) for array in arrays
        )


def _lay_out(sizes: NDArray[np.int64], places: NDArray[np.int64]) -> tuple[list[tuple[int, int]], NDArray[np.int64]]:
    """Texts in columns, longest first, cut into grids that hold those which have not ended.

    Returns each grid's (steps, texts), and the cell of each word when texts are read forwards and backwards.
    """
    columns = np.argsort(np.argsort(-sizes, kind="stable")).repeat(sizes)
    texts = (sizes > np.arange(0, sizes.max(), _STEPS)[:, None]).sum(1)
    grids, steps = np.divmod(np.stack([places, sizes.repeat(sizes) - 1 - places]), _STEPS)
    shapes = [(_STEPS * len(list(run)), count) for count, run in itertools.groupby(texts.tolist())]
    return shapes, _STEPS * (texts.cumsum() - texts)[grids] + steps * texts[grids] + columns


class _BothWays(nn.Module):
    """A bidirectional LSTM. Torch's own is fast only on padded texts, whose padding it would read first in reverse."""

    def __init__(self) -> None:
        super().__init__()
        self.directions = nn.ModuleList(nn.LSTM(_WIDTH, _WIDTH // 2) for _ in range(2))

    def forward(self, values: Tensor, words: WordBatch) -> Tensor:
        sizes, outputs = [steps * texts for steps, texts in words.grids], []
        for lstm, cells in zip(self.directions, words.cells, strict=True):
            read, state = [], None
            grids = values.new_zeros(sum(sizes), _WIDTH).index_copy_(0, cells, values).split(sizes)
            for grid, (steps, texts) in zip(grids, words.grids, strict=True):
                state = state and tuple(part[:, :texts].contiguous() for part in state)
                output, state = lstm(grid.unflatten(0, (steps, texts)), state)
                read.append(output.flatten(0, 1))
            outputs.append(torch.cat(read).index_select(0, cells))
        return torch.cat(outputs, 1)


class SpanHead(nn.Module):
    adam_epsilon = 1e-8

    def __init__(self, width: int, config: Config) -> None:
        super().__init__()
        self.dropout, self.width = config.dropout, width
        self.project = nn.Linear(2 * width, _WIDTH)
        self.traits = nn.EmbeddingBag(SHAPES + _REPEATS + _PLACES, _WIDTH, mode="sum")
        self.layers = nn.ModuleList(_BothWays() for _ in range(2))
        self.norms = nn.ModuleList(nn.LayerNorm(_WIDTH) for _ in range(4))
        self.from_repeats = nn.Linear(_WIDTH, _WIDTH)
        self.hidden, self.output = nn.Linear(_WIDTH, _WIDTH), nn.Linear(_WIDTH, 3 * len(PICO_ASPECTS))
        nn.init.normal_(self.traits.weight, std=0.1)
        self.output.bias.data.copy_(torch.tensor([-2.0, -4.0, -1.0] * len(PICO_ASPECTS)))

    def forward(self, states: Tensor, words: WordBatch) -> Tensor:
        """Logits of [words, aspects, (INSIDE, START, END)], from the encoder's last and lower vectors."""

        def drop(values: Tensor) -> Tensor:
            return dropout(values, self.dropout, self.training)

        means = F.embedding_bag(words.tokens, states, words.bags)
        means = F.layer_norm(means.unflatten(1, (2, self.width)), (self.width,)).flatten(1)
        values = self.project(drop(means)) + self.traits(words.traits)
        values = values + drop(self.layers[0](self.norms[0](values), words))
        # Each word hears of its other occurrences, so that a repeated phrase is marked alike throughout.
        totals = torch.zeros_like(values).index_add(0, words.firsts, self.norms[1](values))
        values = values + self.from_repeats(totals.index_select(0, words.firsts) / words.repeats)
        values = values + drop(self.layers[1](self.norms[2](values), words))
        return self.output(F.gelu(self.hidden(self.norms[3](values)))).unflatten(1, (-1, 3))

    def loss(self, states: Tensor, batch: Batch) -> Tensor:
        """Binary cross-entropy, summed over the words of the examples whose spans are known."""
        words = WordBatch(batch)
        logits = self(states, words)
        if not sum(words.sizes):
            return 0 * logits.sum()
        targets = _targets([e.spans for e in batch.examples if e.spans is not None], words.sizes)
        counts = np.ones_like(targets)
        counts[..., END] = targets[..., INSIDE]
        target, weight = (on_device(array, batch.device) for array in (targets, counts))
        return F.binary_cross_entropy_with_logits(logits, target, weight, reduction="sum")

    def predict(self, states: Tensor, batch: Batch) -> list[NDArray[np.float32]]:
        """The probabilities for each example that has `words`."""
        words = WordBatch(batch)
        return np.split(self(states, words).sigmoid().cpu().numpy(), np.cumsum(words.sizes))[:-1]


def _targets(spans: Sequence[NDArray[np.int32]], sizes: list[int]) -> NDArray[np.float32]:
    targets = np.zeros((sum(sizes), len(PICO_ASPECTS), 3), np.float32)
    for text, rows in zip(np.split(targets, np.cumsum(sizes)), spans, strict=False):
        for aspect, first, last in rows.tolist():
            text[first : last + 1, aspect, INSIDE] = text[first, aspect, START] = text[last, aspect, END] = 1
    return targets
