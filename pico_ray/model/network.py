"""The one model: an encoder and a head."""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pico_ray.batching.batch import Batch, inference_batches
from pico_ray.batching.examples import Example
from pico_ray.config import Config
from pico_ray.hardware import use_bf16
from pico_ray.model.encoders import Encoder
from pico_ray.model.heads import LabelHead, PaperHead


class Network(nn.Module):
    def __init__(self, encoder: Encoder, outputs: dict[str, int], config: Config) -> None:
        super().__init__()
        self.encoder, self.outputs, self.config = encoder, outputs, config
        sizes = list(outputs.values())
        self.head: LabelHead | PaperHead = (
            LabelHead(encoder.width, sizes, config)
            if config.head == "label"
            else PaperHead(encoder.width, sizes, config)
        )
        self.aspect_of_output: Tensor
        self.register_buffer("aspect_of_output", torch.repeat_interleave(torch.tensor(sizes)), persistent=False)

    @property
    def device(self) -> torch.device:
        return self.aspect_of_output.device

    @property
    def bf16(self) -> bool:
        return use_bf16(self.config.precision, self.device)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)

    def forward(self, batch: Batch, artificial: bool = False) -> Tensor:
        """Binary cross-entropy, summed over records and over the labels of their annotated aspects."""
        logits = self.head(self.encode(batch), batch, self.config.noise_fraction * artificial)
        targets = batch.targets(logits.shape[2]).expand_as(logits)
        losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        return (losses * batch.annotated(self.outputs)[:, self.aspect_of_output]).sum(2).mul(~self._held(batch)).sum()

    def encode(self, batch: Batch) -> Tensor:
        with self.autocast():
            return self.encoder(batch, self.head.first_only).float()

    def predict(self, states: Tensor, batch: Batch) -> Tensor:
        """Logits of [records, outputs]: from the member that never saw the record, or else the mean of all."""
        held = self._held(batch)
        voters = held | ~held.any(0)
        return (self.head(states, batch, 0.0) * (voters / voters.sum(0))[:, :, None]).sum(0)

    def _held(self, batch: Batch) -> Tensor:
        """[members, records]: whether the record is kept from the member."""
        return batch.folds == torch.arange(self.config.members, device=self.device)[:, None]

    @torch.no_grad()
    def name_vectors(self, names: Sequence[Example]) -> Tensor:
        """The mean token vector of each name, at unit length."""
        order = sorted(range(len(names)), key=lambda number: len(names[number].ids))
        vectors, done = torch.empty(len(names), self.encoder.width, device=self.device), 0
        self.eval()
        for batch in inference_batches((names[number] for number in order), self.device):
            means = F.normalize(batch.tokens_by_record.mean(self.encode(batch)))
            vectors[order[done : (done := done + len(means))]] = means
        return vectors

    def learning_parameters(self) -> Iterable[tuple[str, nn.Parameter]]:
        return ((name, parameter) for name, parameter in self.named_parameters() if parameter.requires_grad)

    def learnt_weights(self) -> dict[str, Tensor]:
        """A copy of all that differs from the same network when newly made: everything but the frozen layers."""
        tensors = (*self.learning_parameters(), *self.head.named_buffers("head"))
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors}
