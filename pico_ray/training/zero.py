"""The DeepSpeed engine. It needs a torch process group, which Ray Train provides."""

import copy
import math
import os
from datetime import timedelta
from typing import cast

import deepspeed
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from pico_ray.model.batch import Batch
from pico_ray.model.network import Network
from pico_ray.model.torch_private import set_default_group_timeout
from pico_ray.training import deepspeed_private
from pico_ray.training.engines import MOMENTS, Engine, part_of
from pico_ray.training.stream import Step
from pico_ray.training.validation import Weights


class ZeroEngine(Engine):
    def whole_network(self) -> Network:
        if self._whole is not self.network:
            for name, parameter in self.network.learning_parameters():
                self._whole.get_parameter(name).data.copy_(deepspeed.utils.safe_get_full_fp32_param(parameter))
        return self._whole.eval()

    def agree(self, *choices: bool) -> list[bool]:
        values = torch.tensor(choices, dtype=torch.uint8)
        dist.broadcast(values, 0, self._hosts)
        return values.bool().tolist()

    def _start(self, saved: Weights) -> None:
        network, config = self.network, self.network.config
        self.rank, self.world = dist.get_rank(), dist.get_world_size()
        # One worker has nobody to share with, and would only pay for the copying.
        self._stage = config.zero_stage if self.world > 1 else 0
        # ZeRO 3 takes the weights apart and hooks every module, so validation needs a copy that it has not touched.
        self._whole = copy.deepcopy(network) if self._stage == 3 else network
        # DeepSpeed makes process groups of its own, and gives them no timeout but torch's default.
        set_default_group_timeout(timedelta(minutes=config.wait_minutes))
        self._hosts = cast(dist.ProcessGroup, dist.new_group(backend="gloo"))
        deepspeed_private.skip_shared_memory_op()
        if network.device.type == "cuda":
            # DeepSpeed takes this for the GPU's number, which is wrong where workers share one.
            os.environ["LOCAL_RANK"] = str(network.device.index)
        settings = {
            "train_micro_batch_size_per_gpu": math.ceil(config.batch_size / (self.world * config.accumulation)),
            "gradient_accumulation_steps": config.accumulation,
            "gradient_clipping": 0.0,
            # DeepSpeed's gradient norm and its timer would each wait for the GPU at every step.
            "zero_optimization": {
                "stage": self._stage,
                "reduce_bucket_size": 50_000_000,
                "compute_grad_norm": self._stage not in (1, 2),
            },
            "timers": {"throughput": {"enabled": False}},
        }
        self._engine, *_ = deepspeed.initialize(model=network, optimizer=self.optimizer, config=settings)
        self._engine.enable_backward_allreduce = self.world > 1
        if self._stage:
            self._share_out(saved)
        else:
            super()._start(saved)

    def _share_out(self, saved: Weights) -> None:
        # Left to itself, ZeRO maps the optimiser's state to parameters when only its first group has any.
        zero, step = self._engine.optimizer, max(part_of(saved, "step").values(), default=torch.tensor(0.0))
        for flat in deepspeed_private.own_partitions(zero, self._stage):
            moments = {key: torch.zeros_like(flat) for key in MOMENTS}
            self.optimizer.state[flat] = moments | {"step": step.to(flat.device, copy=True)}
        deepspeed_private.map_optimizer_state(zero, self._stage)
        for name, parameter in self.network.learning_parameters():
            if f"step/{name}" not in saved:
                continue
            for key in MOMENTS:
                whole = saved[f"{key}/{name}"].flatten()
                if self._stage == 3:
                    # DeepSpeed's setter of whole tensors fails on a size that the workers do not divide.
                    own = F.pad(whole, (0, -len(whole) % self.world)).chunk(self.world)[self.rank]
                    deepspeed.utils.safe_set_local_optimizer_state(parameter, own, key)
                else:
                    deepspeed.utils.safe_set_full_optimizer_state(parameter, whole, key)

    def _pass(self, batch: Batch, step: Step) -> Tensor:
        loss = self._engine(batch, step.artificial) / step.size
        # DeepSpeed averages over workers and passes, but these losses are already shares of the batch's mean.
        self._engine.backward(loss * self._scale * (self.world * len(step.passes)))
        if not self._engine.is_gradient_accumulation_boundary():
            self._engine.step()  # This only counts the pass.
        return loss.detach()

    def _gradients(self) -> list[Tensor]:
        if not self._stage:
            return super()._gradients()
        return deepspeed_private.own_gradients(self._engine.optimizer)

    def _step(self) -> None:
        self._engine.step()

    def _optimizer_state(self, parameter: nn.Parameter) -> Weights:
        if not self._stage:
            return super()._optimizer_state(parameter)
        moments = {key: deepspeed.utils.safe_get_full_optimizer_state(parameter, key) for key in MOMENTS}
        return moments | {"step": next(iter(self.optimizer.state.values()))["step"].clone()}

    def _sum(self, values: Tensor) -> Tensor:
        dist.all_reduce(values)
        return values
