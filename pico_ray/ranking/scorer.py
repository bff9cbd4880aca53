"""The small network that turns a candidate's features into a probability."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pico_ray.config import FOLDS
from pico_ray.ranking.features import Features
from pico_ray.records import ASPECTS

_HIDDEN = 64
_BATCH = 512
_EPOCHS = 6
_FIRST_LOGIT = -3.0


class Scorer(nn.Module):
    """One perceptron per fold. Each has its own fold held out, so that fold's scores are those of new texts."""

    mean: Tensor
    scale: Tensor

    def __init__(self, features: Features, spans: bool) -> None:
        super().__init__()
        self._from_text = torch.tensor(2 * features.from_text(spans))
        widths = [len(self._from_text) + len(ASPECTS) + 1, _HIDDEN, _HIDDEN, 1]
        shapes = list(itertools.pairwise(widths))
        self.weights = nn.ParameterList(torch.randn(FOLDS, a, b) * a**-0.5 for a, b in shapes)
        self.biases = nn.ParameterList(torch.full((FOLDS, 1, b), _FIRST_LOGIT if b == 1 else 0.0) for _, b in shapes)
        self.register_buffer("mean", torch.zeros(len(self._from_text)))
        self.register_buffer("scale", torch.ones(len(self._from_text)))

    def forward(self, features: Tensor, aspects: Tensor, trained: Tensor) -> Tensor:
        """Logits of [folds, rows]. A row that is not `trained` is judged by its text features alone."""
        values = ((_spread(features) - self.mean) / self.scale).clamp(-6, 6) * (self._from_text | trained[:, None])
        values = torch.cat([values, F.one_hot(aspects, len(ASPECTS)), trained[:, None]], 1)
        for number, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            values = (F.silu(values) if number else values) @ weight + bias
        return values[:, :, 0]

    def fit(self, features: Tensor, aspects: Tensor, right: Tensor, folds: Tensor) -> None:
        spread = _spread(features[:: 1 + len(features) // 100_000])
        self.mean, self.scale = spread.mean(0), spread.std(0, correction=0) + 1e-3
        steps = min(8000, max(300, _EPOCHS * len(features) // _BATCH))
        # The decay adds up to the same over any number of steps, and so counts for more where candidates are few.
        optimizer = torch.optim.AdamW(self.parameters(), weight_decay=700 / max(1000, steps), fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=steps, pct_start=0.1)
        # A quarter of each batch poses as concepts without training records, to teach the scoring of those.
        trained = torch.arange(_BATCH) % 4 > 0
        for _ in range(steps):
            rows = torch.randint(len(features), (_BATCH,))
            logits = self(features[rows], aspects[rows], trained)
            counts = folds[rows] != torch.arange(FOLDS)[:, None]
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(logits, right[rows].float().expand_as(logits), counts.float()).backward()
            optimizer.step()
            schedule.step()


def _spread(features: Tensor) -> Tensor:
    """Each feature, and its logarithm, since many of them matter most near zero."""
    return torch.cat([features, features.sign() * (20 * features.abs()).log1p()], 1)
