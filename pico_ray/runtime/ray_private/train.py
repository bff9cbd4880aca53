"""What the worker group needs of Ray Train's private interface."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError
from ray.train.torch import TorchConfig, TorchTrainer
from ray.train.torch.config import _TorchBackend
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.exceptions import WorkerGroupStartupFailedError
from ray.train.v2._internal.execution import context
from ray.train.v2._internal.execution.callback import ControllerCallback
from ray.train.v2._internal.execution.controller.state import ReschedulingState
from ray.train.v2._internal.execution.scaling_policy.autoscaling_coordinator_client import (
    TrainAutoscalingCoordinatorClient,
)
from ray.util.placement_group import PlacementGroup

from pico_ray.runtime import cluster


def silence_reports() -> None:
    """Each worker would log every report in full."""
    context.logger.setLevel(logging.WARNING)


class _ForgivingBackend(_TorchBackend):
    def on_shutdown(self, worker_group: Any, backend_config: Any) -> None:
        with contextlib.suppress(OutOfMemoryError):
            super().on_shutdown(worker_group, backend_config)


class ForgivingTorchConfig(TorchConfig):
    """Ray shuts a group down although a worker has died, unless the memory monitor killed it: that ends the run."""

    @property
    def backend_cls(self) -> type[_TorchBackend]:
        return _ForgivingBackend


class OnFailedStart(ControllerCallback):
    """Ray's public callbacks do not hear of a worker that dies while its group starts, and Ray retries for ever."""

    def __init__(self, notify: Callable[[Exception], None]) -> None:
        self._notify = notify

    def after_controller_state_update(self, previous_state: Any, current_state: Any) -> None:
        if isinstance(current_state, ReschedulingState) and current_state is not previous_state:
            failure = getattr(current_state.training_failed_error, "controller_failure", None)
            if isinstance(failure, WorkerGroupStartupFailedError):
                self._notify(failure.__cause__ or failure)


class AbortableTrainer(TorchTrainer):
    _controller: Any = None

    def _register_sigint_handler(self, controller: Any) -> None:
        """Ray's handler of Ctrl-C would abort the workers before they have taken a checkpoint."""
        self._controller = controller

    def _create_default_callbacks(self) -> list[Any]:
        """Ray's cleaner asks the dashboard, so in a private Ray it would only cost a process."""
        unwanted = () if cluster.is_given() else PlacementGroupCleanerCallback
        return [callback for callback in super()._create_default_callbacks() if not isinstance(callback, unwanted)]

    def abort(self) -> None:
        if self._controller:
            ray.kill(self._controller)

    @contextlib.contextmanager
    def leaving_nothing(self) -> Iterator[None]:
        """Give back what a controller that dies would keep from the next group.

        Ray frees its placement group only where there is a dashboard, and its request for nodes after three minutes.
        """
        job, earlier = ray.get_runtime_context().get_job_id(), set(ray.util.placement_group_table())
        try:
            yield
        finally:
            self.abort()
            for id, group in ray.util.placement_group_table().items():
                if id.endswith(job) and id not in earlier and group["state"] != "REMOVED":
                    ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(id)))
            TrainAutoscalingCoordinatorClient(f"train-{self.train_run_context.run_id}").cancel_resource_request()
