"""What does backward and step for the loop. This is the one-process engine; `zero.py` has DeepSpeed's."""

import contextlib
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from pico_ray.errors import UserError
from pico_ray.model.batch import Batch
from pico_ray.model.network import Network
from pico_ray.model.torch_private import guard_next_update
from pico_ray.runtime.hardware import compute_dtype, without_onednn
from pico_ray.training.stream import Step

if TYPE_CHECKING:
    from pico_ray.training.validation import Weights

MOMENTS = ("exp_avg", "exp_avg_sq")
_FIRST_SCALE = 2.0**10
_UPDATES_TO_DOUBLE_SCALE = 1000


def make_optimizer(network: Network) -> torch.optim.Optimizer:
    groups = []
    for module, rate, epsilon in network.parts():
        learning = [parameter for parameter in module.parameters() if parameter.requires_grad]
        matrices = [parameter for parameter in learning if parameter.squeeze().dim() > 1]
        others = [parameter for parameter in learning if parameter.squeeze().dim() <= 1]
        for parameters, decay in ((matrices, network.config.weight_decay), (others, 0.0)):
            if parameters:
                groups.append({"params": parameters, "lr": rate, "peak": rate, "eps": epsilon, "weight_decay": decay})
    return torch.optim.AdamW(groups, fused=True)


class Engine:
    """An update never makes the host wait for the device: even the choice to skip it is made there."""

    rank = 0
    world = 1

    def __init__(self, network: Network, saved: Weights | None = None) -> None:
        """`saved` is the `state` of any engine, with any number of workers."""
        self.network, saved = network, saved or {}
        weights = part_of(saved, "weights")
        if saved and (lacking := [name for name, _ in network.learning_parameters() if name not in weights]):
            raise UserError(f"The checkpoint has no weights for {lacking[0]}, so it is of another model.")
        network.load_state_dict(weights, strict=False)
        self.optimizer = make_optimizer(network)
        dtype = compute_dtype(network.config.precision, network.device)
        self._scaled = dtype == torch.float16
        # In fp32 oneDNN does only GELU, which torch does as fast, and the span head's LSTM, which torch does not.
        self._needs_onednn = dtype != torch.float32 or network.span_head is not None
        first = torch.tensor([_FIRST_SCALE if self._scaled else 1.0, 0.0])
        # The loss scale, and the updates since it last overflowed.
        self._scale, self._good_updates = (
            (saved.get("scale", first) if self._scaled else first).to(network.device).unbind()
        )
        self._start(saved)

    def prepare(self, step: Step) -> list[Batch]:
        return [Batch(examples, self.network.device) for examples in step.passes]

    def update(self, step: Step, rate_factor: float, batches: list[Batch] | None = None) -> Tensor:
        """Learn from one batch, and return this worker's share of its mean loss: NaN if that ruled the update out."""
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * rate_factor
        if not self.network.training:
            self.network.train()
        with contextlib.nullcontext() if self._needs_onednn else without_onednn():
            loss = torch.stack([self._pass(batch, step) for batch in batches or self.prepare(step)]).sum()
        bad = ~self._sum(loss + nn.utils.get_total_norm(self._gradients())).isfinite()
        guard_next_update(self.optimizer, bad, self._scale if self._scaled else None)
        self._step()
        # With a loss scale to lower, an overflow of the gradients is no fault.
        loss = loss.masked_fill(bad & (self._scale <= 1), torch.nan)
        if self._scaled:
            self._good_updates = torch.where(bad, 0.0, self._good_updates + 1)
            factor = torch.where(bad, 0.5, torch.where(self._good_updates % _UPDATES_TO_DOUBLE_SCALE == 0, 2.0, 1.0))
            self._scale = (self._scale * factor).clamp(min=1)
        return loss

    def state(self) -> Weights:
        """The weights and the optimiser's state, by parameter. All workers call this; the first gets it."""
        state = {f"weights/{name}": tensor for name, tensor in self.whole_network().learnt_weights().items()}
        for name, parameter in self.network.learning_parameters():
            for key, tensor in self._optimizer_state(parameter).items():
                if self.rank == 0:
                    state[f"{key}/{name}"] = tensor.cpu()
        return state | ({"scale": torch.stack([self._scale, self._good_updates]).cpu()} if self._scaled else {})

    def whole_network(self) -> Network:
        """The current weights, in a network that one worker can run alone. All workers must call this together."""
        return self.network.eval()

    def total(self, values: Tensor) -> Tensor:
        """The sum over workers."""
        return self._sum(values.to(self.network.device)).cpu()

    def agree(self, *choices: bool) -> list[bool]:
        """The first worker's choices."""
        return list(choices)

    def _start(self, saved: Weights) -> None:
        for name, parameter in self.network.learning_parameters():
            if f"step/{name}" in saved:
                keys = ("step", *MOMENTS)
                self.optimizer.state[parameter] = {
                    k: saved[f"{k}/{name}"].to(parameter.device, copy=True) for k in keys
                }

    def _pass(self, batch: Batch, step: Step) -> Tensor:
        loss = self.network(batch, step.artificial) / step.size
        (loss * self._scale).backward()
        return loss.detach()

    def _gradients(self) -> list[Tensor]:
        """Those that this worker is about to apply."""
        return [p.grad for group in self.optimizer.param_groups for p in group["params"] if p.grad is not None]

    def _step(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _optimizer_state(self, parameter: nn.Parameter) -> Weights:
        return self.optimizer.state.get(parameter, {})

    def _sum(self, values: Tensor) -> Tensor:
        return values


def part_of(tensors: Weights, part: str) -> Weights:
    """The tensors that are named `part/name`, by name."""
    return {key.removeprefix(f"{part}/"): tensor for key, tensor in tensors.items() if key.startswith(f"{part}/")}
