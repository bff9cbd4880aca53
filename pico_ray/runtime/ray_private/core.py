"""What is needed of the private interfaces of Ray Core and Ray Data."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from types import SimpleNamespace

from ray._private import ray_constants, services
from ray._private.utils import get_num_cpus
from ray.data._internal.cluster_autoscaler import rate_based_cluster_autoscaler
from ray.data._internal.execution import streaming_executor_state


def available_cpus() -> int:
    """As Ray would count them, within a container's limit."""
    return int(get_num_cpus())


@contextlib.contextmanager
def local_daemons(process_group: int | None) -> Iterator[None]:
    """The daemons that start in this block listen on loopback alone, and join that process group."""
    # Ray reads its variable for this once, at import, and the calling program may have imported it already.
    ray_constants.ENABLE_RAY_CLUSTER = False
    popen = services.ConsolePopen
    services.ConsolePopen = functools.partial(popen, process_group=process_group)
    try:
        yield
    finally:
        services.ConsolePopen = popen


def keep_data_within_limits() -> None:
    """While its tasks are busy, Ray Data asks for one more than its limits allow, which starts an idle node."""
    rate_based_cluster_autoscaler.select_over_utilized_shapes = lambda *arguments: []


@contextlib.contextmanager
def data_polling() -> Iterator[Callable[[float], None]]:
    """Yield a function that is told how long a task takes, and has Ray Data look at its tasks 20 times in that time.

    Its own ten times a second cost the command 2% of a core, however long the tasks are. Looking for a result 100
    times a second costs another 1%, so that is slowed in proportion.
    """
    state = streaming_executor_state
    shortest = state.WAIT_FOR_TASK_COMPLETION_TIMEOUT_S

    def set_task_seconds(seconds: float) -> None:
        state.WAIT_FOR_TASK_COMPLETION_TIMEOUT_S = min(max(shortest, seconds / 20), 1.0)

    def sleep(_: float) -> None:
        time.sleep(state.WAIT_FOR_TASK_COMPLETION_TIMEOUT_S / 2)

    state.time = SimpleNamespace(vars(time), sleep=sleep)
    try:
        yield set_task_seconds
    finally:
        set_task_seconds(0)
        state.time = time
