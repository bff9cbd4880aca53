"""All that is used of DeepSpeed beyond its public interface."""

from typing import Any

import deepspeed
from torch import Tensor


def skip_shared_memory_op() -> None:
    """It would take two minutes and a C++ compiler to build, and gloo does its job."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def own_partitions(zero: Any, stage: int) -> list[Tensor]:
    """The flat tensors that ZeRO gives the optimiser in place of the parameters."""
    return list(zero.fp32_partitioned_groups_flat if stage == 3 else zero.single_partition_of_fp32_groups)


def map_optimizer_state(zero: Any, stage: int) -> None:
    """Let the optimiser's state be reached by parameter before the first step."""
    if stage < 3:
        zero._lazy_init_hp_params_optimizer_state()


def own_gradients(zero: Any) -> list[Tensor]:
    return [gradient for group in zero.averaged_gradients.values() for gradient in group or ()]
