"""What is set or overridden in a library would go unnoticed if it went away. What is called fails by itself."""

import importlib
import inspect

import pytest
import torch


def test_ray_core_and_data():
    from ray._private import services
    from ray.data._internal.cluster_autoscaler import rate_based_cluster_autoscaler
    from ray.data._internal.execution import streaming_executor_state

    assert "ray_constants.ENABLE_RAY_CLUSTER" in inspect.getsource(services)
    assert "ConsolePopen(" in inspect.getsource(services.start_ray_process)
    assert "= select_over_utilized_shapes(" in inspect.getsource(rate_based_cluster_autoscaler)
    assert "WAIT_FOR_TASK_COMPLETION_TIMEOUT_S" in inspect.getsource(streaming_executor_state.process_completed_tasks)
    assert "time.sleep(" in inspect.getsource(streaming_executor_state.OpState.get_output_blocking)
    assert inspect.getsource(streaming_executor_state).count("sleep(") == 1


def test_ray_train():
    from pico_ray.runtime.ray_private.train import AbortableTrainer, ForgivingTorchConfig, OnFailedStart

    for name in ("_register_sigint_handler", "_create_default_callbacks"):
        assert hasattr(AbortableTrainer.__base__, name)
    assert hasattr(OnFailedStart.__base__, "after_controller_state_update")
    assert ForgivingTorchConfig().backend_cls.__base__ is ForgivingTorchConfig.__base__().backend_cls


def test_deepspeed(monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    deepspeed = pytest.importorskip("deepspeed")
    assert "deepspeed_shm_comm" in deepspeed.ops.__compatible_ops__
    assert "__compatible_ops__" in inspect.getsource(importlib.import_module("deepspeed.comm.torch").build_shm_op)


def test_torch():
    source = inspect.getsource(torch.distributed.distributed_c10d._get_default_timeout)
    assert "return default_pg_timeout" in source and "return default_pg_nccl_timeout" in source
    assert all(f'"{name}"' in inspect.getsource(torch.optim.Adam.step) for name in ("found_inf", "grad_scale"))
