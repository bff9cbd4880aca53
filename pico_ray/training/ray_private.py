"""All that the worker group needs of Ray Train's private interface."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import ray
from ray.train.torch import TorchTrainer
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.execution import context
from ray.train.v2._internal.execution.scaling_policy.autoscaling_coordinator_client import (
    TrainAutoscalingCoordinatorClient,
)
from ray.util.placement_group import PlacementGroup

from pico_ray import cluster


def silence_reports() -> None:
    """Each worker would log every report in full."""
    context.logger.setLevel(logging.WARNING)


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
