"""The DeepSpeed engine. It needs a torch process group, which Ray Train provides."""

import copy
import os

import deepspeed
import torch
from torch import Tensor

from pico_ray.batching.batch import Batch
from pico_ray.batching.stream import Step
from pico_ray.model.network import Network
from pico_ray.training.engines import Engine


class ZeroEngine(Engine):
    def __init__(self, network: Network) -> None:
        config = network.config
        # ZeRO 3 takes the weights apart and hooks every module, so validation needs a copy that it has not touched.
        self._whole = copy.deepcopy(network) if config.zero_stage == 3 else network
        super().__init__(network)
        self.rank, self.world = torch.distributed.get_rank(), torch.distributed.get_world_size()
        # This op would take two minutes and a C++ compiler to build, and gloo does its job.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        if network.device.type == "cuda":
            # DeepSpeed takes this for the GPU's number, which is wrong where workers share one.
            os.environ["LOCAL_RANK"] = str(network.device.index)
        settings = {
            "train_micro_batch_size_per_gpu": -(-config.batch_size // (self.world * config.accumulation)),
            "gradient_accumulation_steps": config.accumulation,
            "gradient_clipping": 0.0,
            "zero_optimization": {"stage": config.zero_stage, "reduce_bucket_size": 50_000_000},
        }
        self._engine, *_ = deepspeed.initialize(model=network, optimizer=self.optimizer, config=settings)

    def _pass(self, batch: Batch, step: Step) -> Tensor:
        loss = self._engine(batch, step.artificial) / step.size
        # DeepSpeed averages over workers and passes, but these losses are already shares of the batch's mean.
        self._engine.backward(loss * self.world * len(step.passes))
        self._engine.step()
        return loss.detach()

    def _finish(self) -> None:
        """DeepSpeed counts the passes itself, and has stepped after the last."""

    def whole_network(self) -> Network:
        if self._whole is not self.network:
            for name, parameter in self.network.learning_parameters():
                self._whole.get_parameter(name).data.copy_(deepspeed.utils.safe_get_full_fp32_param(parameter))
        return self._whole.eval()

    def total(self, values: Tensor) -> Tensor:
        values = values.to(self.network.device)
        torch.distributed.all_reduce(values)
        return values.cpu()
