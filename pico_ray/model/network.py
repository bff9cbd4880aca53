"""The one model: an encoder, with a concept head, a span head or both."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pico_ray.data.tokens import Example
from pico_ray.errors import UserError
from pico_ray.model.batch import Batch, inference_batches
from pico_ray.model.encoders import Encoder
from pico_ray.model.heads import HEADS, LabelHead
from pico_ray.model.spans import SpanHead
from pico_ray.runtime.hardware import compute_dtype, parallel_map

if TYPE_CHECKING:
    from pico_ray.config import Config


class Prediction(NamedTuple):
    logits: Tensor
    """[records, outputs]."""
    attention: Tensor | None = None
    """[tokens, aspects], before the softmax, where the head has any."""


class Network(nn.Module):
    def __init__(self, encoder: Encoder, outputs: dict[str, int], config: Config, spans: bool = False) -> None:
        super().__init__()
        if spans and config.head == "cnn":
            raise UserError("The CNN has no vector per word, so it cannot learn spans; choose another head.")
        self.encoder, self.outputs, self.config = encoder, outputs, config
        sizes = list(outputs.values())
        self.head = HEADS[config.head](encoder.width, sizes, config) if sizes else None
        self.span_head = SpanHead(encoder.width, config) if spans else None
        encoder.with_lower = spans
        self.aspect_of_output: Tensor
        aspects = torch.repeat_interleave(torch.tensor(sizes, dtype=torch.long))
        self.register_buffer("aspect_of_output", aspects, persistent=False)

    @property
    def device(self) -> torch.device:
        return self.aspect_of_output.device

    def autocast(self) -> torch.autocast:
        dtype = compute_dtype(self.config.precision, self.device)
        return torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32)

    def parts(self) -> list[tuple[nn.Module, float, float]]:
        """Each part, with its peak learning rate and Adam's epsilon."""
        heads = ((self.head, self.config.head_learning_rate), (self.span_head, self.config.span_learning_rate))
        encoder = (self.encoder, self.config.learning_rate, 1e-8)
        return [encoder, *((head, rate, head.adam_epsilon) for head, rate in heads if head)]

    def forward(self, batch: Batch, artificial: bool = False) -> Tensor:
        """Binary cross-entropy, summed over records, and over the labels and words that are annotated in them."""
        states, token_states = self.encode_for_both(batch)
        losses = [self.span_head.loss(token_states, batch)] if self.span_head else []
        if self.head:
            with self.autocast():
                logits = self.head(states, batch, self.config.noise_fraction if artificial else 0.0)
            logits = logits.float()
            # The loss of a label is softplus(logit), less the logit if it is positive. Most labels are not.
            by_aspect = [part.sum(2) for part in F.softplus(logits).split(list(self.outputs.values()), 2)]
            by_record = (torch.stack(by_aspect, 2) * batch.annotated(self.outputs)).sum(2)
            rows, places = batch.positives(logits.shape[2])
            by_record = by_record.index_add(1, rows, logits.flatten(1).index_select(1, places), alpha=-1)
            losses.append(by_record.mul(~self._held(batch)).sum())
        return torch.stack(losses).sum()

    def encode(self, batch: Batch) -> Tensor:
        """What the concept head reads."""
        return self.encode_for_both(batch)[0]

    def encode_for_both(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """What the concept head reads and what the span head reads, from one pass."""
        first_only = self.head is not None and self.head.first_only
        with self.autocast():
            states = self.encoder(batch, first_only and not self.span_head).float()
        if not self.span_head:
            return states, states
        last = states[:, : self.encoder.width]
        return last.index_select(0, batch.windows.starts) if first_only else last.contiguous(), states

    def predict(self, states: Tensor, batch: Batch) -> Prediction:
        """From the member that never saw the record, or else the mean of all."""
        assert self.head
        held = self._held(batch)
        voters = held | ~held.any(0)
        shares = voters / voters.sum(0)
        logits = (self.head(states, batch, 0.0) * shares[:, :, None]).sum(0)
        if not isinstance(self.head, LabelHead):
            return Prediction(logits)
        scores = self.head.attention_scores(states, batch).unflatten(1, (len(shares), -1))
        return Prediction(logits, (scores * shares.T.index_select(0, batch.tokens_by_record.owners)[:, :, None]).sum(1))

    def _held(self, batch: Batch) -> Tensor:
        """[members, records]: whether the record is kept from the member."""
        return batch.folds == torch.arange(self.config.members, device=self.device)[:, None]

    @torch.no_grad()
    def name_vectors(self, names: Sequence[Example]) -> Tensor:
        """The mean token vector of each name, at unit length."""
        order = sorted(range(len(names)), key=lambda number: len(names[number].ids))
        self.eval()

        def encode(batch: Batch) -> Tensor:
            return F.normalize(batch.tokens_by_record.mean(self.encode(batch)))

        batches = inference_batches((names[number] for number in order), self.device)
        vectors, done = torch.empty(len(names), self.encoder.width, device=self.device), 0
        for means in parallel_map(encode, batches, self.device):
            vectors[order[done : done + len(means)]] = means
            done += len(means)
        return vectors

    def learning_parameters(self) -> Iterable[tuple[str, nn.Parameter]]:
        return ((name, parameter) for name, parameter in self.named_parameters() if parameter.requires_grad)

    def learnt_weights(self) -> dict[str, Tensor]:
        """A copy of all that differs from the same network when newly made: everything but the frozen layers."""
        tensors: dict[str, Tensor] = dict(self.learning_parameters())
        if self.head:
            tensors.update(self.head.named_buffers("head"))
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
